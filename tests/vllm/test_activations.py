"""Each of vLLM's activations in a loaded layer of experts, against vLLM's own PyTorch versions."""

from functools import partial
from unittest import mock

import pytest
import torch
from layers import (
    EXPERT_INNER,
    EXPERTS,
    HIDDEN,
    TOKENS,
    in_vllm,
    moe_checkpoint,
    moe_model,
    quant_config,
    rank_count,
    route,
)
from stored import CONVENTIONS, FP8, Checkpoint, assert_matches
from vllm.model_executor.layers import activation as ops
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation, apply_moe_activation
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

ROWWISE = "compressed-tensors"
CLAMP = {"swiglu_limit": 1.5}
OAI = {"swiglu_limit": 1.5, "swiglu_alpha": 1.25, "swiglu_beta": 0.5}
SITU = {"activation_situ_beta": 2.0}


def squared_relu_and_mul(product):
    """vLLM has this one only as CUDA source."""
    gate, up = product.chunk(2, 1)
    return ops.ReLUSquaredActivation().forward_native(gate) * up


def ungated(name, product):
    return apply_moe_activation(MoEActivation(name), torch.empty_like(product), product)


# Each is built inside vLLM's config, which its modules ask for.
CASES = {
    "gelu": ("gelu", {}, ops.GeluAndMul),
    "gelu_tanh": ("gelu_tanh", {}, partial(ops.GeluAndMul, "tanh")),
    "relu2": ("relu2", {}, lambda: squared_relu_and_mul),
    "neutral settings": ("silu", {"swiglu_limit": 0.0, "swiglu_alpha": 1.0}, ops.SiluAndMul),
    "clamped": ("silu", CLAMP, partial(ops.SiluAndMulWithClamp, 1.5)),
    "oai": ("swigluoai", {}, ops.SwigluOAIAndMul),
    "oai, spelt out": ("swigluoai", {"swiglu_limit": 7.0}, ops.SwigluOAIAndMul),
    "oai in halves": (
        "swigluoai_uninterleave", OAI, partial(ops.SiluAndMulWithClamp, *OAI.values())
    ),
    "only a limit": ("swigluoai_uninterleave", CLAMP, partial(ops.SiluAndMulWithClamp, 1.5)),
    "step": ("swiglustep", {}, ops.SwigluStepAndMul),
    "step with a limit": ("swiglustep", CLAMP, partial(ops.SwigluStepAndMul, 1.5)),
    "situ": ("situ", SITU, partial(ops.SituAndMul, 2.0)),
    "situ on both": (
        "situ", SITU | {"activation_situ_linear_beta": 3.0}, partial(ops.SituAndMul, 2.0, 3.0)
    ),
    **{
        each.value: (each.value, {}, partial(partial, ungated, each.value))
        for each in MoEActivation
        if not each.is_gated
    },
}  # fmt: skip


def experts_for(checkpoint, name, inner=EXPERT_INNER, **options):
    if not MoEActivation(name).is_gated:
        options["ckpt_names"] = ("up_proj", "down_proj", None)
    # On a CPU vLLM refuses experts without a gate, for the sake of its own kernels.
    platform = mock.Mock(wraps=moe_config.current_platform, is_xpu=lambda: True)
    with mock.patch.object(moe_config, "current_platform", platform):
        config = quant_config(checkpoint.convention.config)
        model = moe_model(config, inner=inner, activation=name, has_bias=True, **options)
    return model.load(checkpoint.tensors).experts


def activation_matches(case, convention=ROWWISE, inner=EXPERT_INNER, parallel=None, traced=False):
    name, options, make_function = CASES[case]
    firsts = {"up_proj": inner}
    if MoEActivation(name).is_gated:
        firsts = (
            {"gate_up_proj": 2 * inner} if name == "swigluoai" else {"gate_proj": inner} | firsts
        )
    checkpoint = Checkpoint(CONVENTIONS[convention])
    for expert in range(EXPERTS):
        for first, rows in firsts.items():
            checkpoint.add(f"m.experts.{expert}.{first}", rows, HIDDEN, bias=True, magnitude=4.0)
        checkpoint.add(f"m.experts.{expert}.down_proj", HIDDEN, inner, bias=True)
    x, logits = torch.randn(TOKENS, HIDDEN), torch.randn(TOKENS, EXPERTS)
    weights, ids = route(x, logits, 2, False)

    with in_vllm(expert_parallel=parallel == "experts"):
        experts, function = experts_for(checkpoint, name, inner, **options), make_function()
        function, expected = getattr(function, "forward_native", function), 0
        for expert in range(EXPERTS):
            rows = checkpoint.product(x, [f"m.experts.{expert}.{first}" for first in firsts])
            cuts = 1 if parallel == "experts" else rank_count()
            rows = checkpoint.product(function(rows), [f"m.experts.{expert}.down_proj"], cuts)
            expected += rows * (weights * (ids == expert)).sum(1, keepdim=True)
        if traced:
            torch.compiler.reset()
            forward = experts.routed_experts.forward_modular
            compiled = torch.compile(forward, fullgraph=True, dynamic=True, backend="aot_eager")
        assert_matches(compiled(x, weights, ids) if traced else experts(x, logits), expected)


@pytest.mark.parametrize("case", CASES)
def test_an_activation_means_what_it_does_in_vllm(one_rank, case):
    one_rank(activation_matches, case)


@pytest.mark.parametrize(
    ("case", "convention", "parallel"),
    [
        ("oai", "fp8 block", "experts"),
        ("oai", "16 bits", "experts"),
        ("oai in halves", "fp8 block", "tensor"),
        ("step", "fp8 static", "experts"),
        ("situ", "fp8 block", "tensor"),
        ("relu2_no_mul", "fp8 static", "tensor"),
        ("relu2_no_mul", "16 bits", "experts"),
    ],
)
def test_on_two_ranks(two_ranks, case, convention, parallel):
    two_ranks(activation_matches, case, convention, parallel=parallel)


def test_experts_without_a_gate_may_end_inside_a_block(on_ranks):
    on_ranks(activation_matches, "relu2_no_mul", "fp8 block", inner=192)


@pytest.mark.parametrize(("case", "convention"), [("oai", ROWWISE), ("step", "fp8 static")])
def test_it_traces_as_one_graph(one_rank, case, convention):
    one_rank(activation_matches, case, convention, traced=True)


def load_gate_and_up(name, **options):
    with in_vllm():
        experts_for(moe_checkpoint(ROWWISE, bias=True), name, **options)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gelu", CLAMP, "m.experts with activation=gelu and swiglu_limit=1.5"),
        ("silu_no_mul", CLAMP, "activation=silu_no_mul and swiglu_limit=1.5"),
        ("silu", OAI, "swiglu_alpha=1.25 and swiglu_beta=0.5"),
        ("silu", {"swiglu_limit": -1.0}, "swiglu_limit=-1.0"),
        ("silu", SITU, "activation_situ_beta=2.0"),
        ("situ", {}, "with activation=situ"),
        ("situ", SITU | CLAMP, "activation=situ and swiglu_limit=1.5"),
        ("swiglustep", OAI, "activation=swiglustep and"),
        ("swiglustep", {"swiglu_limit": 0.0}, "swiglu_limit=0.0"),
        ("swigluoai_uninterleave", {}, "with activation=swigluoai_uninterleave"),
        ("swigluoai", CLAMP, "activation=swigluoai and swiglu_limit=1.5"),
        ("swigluoai", {}, r"one matrix with their rows in turn; got \d.(gate|up)_proj"),
    ],
)
def test_what_has_no_single_meaning_is_named(one_rank, name, options, message):
    with pytest.raises(ValueError, match=message):
        one_rank(load_gate_and_up, name, **options)


def test_interleaved_rows_are_not_cut_among_ranks(two_ranks):
    with pytest.raises(ValueError, match="swigluoai under tensor parallel"):
        two_ranks(load_gate_and_up, "swigluoai")


def load_as_gpt_oss():
    with in_vllm():
        options = {"activation": "swigluoai", "routed_experts_cls": GptOssRoutedExperts}
        weight = moe_model(quant_config(FP8), **options).m.experts.routed_experts.w13_weight
        weight.weight_loader(weight, weight[0].T, "w13_weight", "gpt_oss_w13", 0)


def test_a_models_own_kind_of_shard_is_refused(one_rank):
    with pytest.raises(ValueError, match=r"m.experts is loaded in a way .* 'gpt_oss_w13'"):
        one_rank(load_as_gpt_oss)
