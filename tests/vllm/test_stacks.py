"""The experts of gpt-oss and Llama 4 among ranks, and the layers that vLLM keeps in 16 bits."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from layers import EXPERTS, HIDDEN, TOKENS, in_vllm, quant_config, route
from stored import CONVENTIONS, E4M3, FP8_BLOCK, Checkpoint, assert_matches, compressed
from twins import as_layers, as_stack, biases_apart, random_stack
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.models.gpt_oss import GptOssRoutedExperts

PREFIX, INNER = "layers.0.mlp.experts", 128
SHAPES = {"gate_up_proj": (2 * INNER, HIDDEN), "down_proj": (HIDDEN, INNER)}
GPT_OSS = {"has_bias": True, "activation": "swigluoai", "routed_experts_cls": GptOssRoutedExperts}
BY_ROW = CONVENTIONS["compressed-tensors, weights only"]
WEIGHT_BLOCKS = compressed({"strategy": "block", "block_structure": [128, 128]})
IN_BLOCKS = replace(BY_ROW, config=WEIGHT_BLOCKS, block=(128, 128))


def load(settings, tensors, **options):
    from fp8kit.integrations.vllm.stacks import ExpertTensor, load_experts  # only with the flag

    experts = FusedMoEFactory(
        EXPERTS, 2, HIDDEN, INNER, quant_config=quant_config(settings), prefix=PREFIX,
        custom_routing_function=route, **options,
    )  # fmt: skip
    for name, tensor in tensors.items():
        load_experts(experts.routed_experts, ExpertTensor.named(name), tensor)
    experts.routed_experts.quant_method.process_weights_after_loading(experts.routed_experts)
    return experts


def experts_match(form, is_gpt_oss, expert_parallel):
    tensors, weights, biases = {}, [], []
    checkpoint = Checkpoint(BY_ROW if form == "stacks by row" else IN_BLOCKS)
    store = {"mxfp4": random_stack, "apart": partial(as_layers, checkpoint, interleaved=True)}.get(
        form, partial(as_stack, checkpoint)
    )
    for projection, shape in SHAPES.items():
        name = f"{PREFIX}.{projection}"
        stored, weight = store(name, EXPERTS, *shape)
        bias = torch.randn(EXPERTS, shape[0]) * is_gpt_oss
        if is_gpt_oss:
            parts = ["gate_proj", "up_proj"] if form == "apart" else None
            stored |= biases_apart(parts, f"{name}_bias", bias)
        tensors |= stored
        weights.append(weight.double())
        biases.append(bias[:, None])
    x, logits = torch.randn(TOKENS, HIDDEN), torch.randn(TOKENS, EXPERTS)
    with in_vllm(expert_parallel):
        settings = {"quant_method": "mxfp4"} if form == "mxfp4" else checkpoint.convention.config
        found = load(settings, tensors, **GPT_OSS if is_gpt_oss else {})(x, logits)

    product = x.double() @ weights[0] + biases[0]
    if is_gpt_oss:
        gate, up = product[..., ::2].clamp(max=7), product[..., 1::2].clamp(-7, 7)
        inner = gate * (1.702 * gate).sigmoid() * (up + 1)
    else:
        gate, up = product.chunk(2, 2)
        inner = gate * gate.sigmoid() * up
    shares, ids = route(x, logits, 2, False)
    shares = torch.zeros(TOKENS, EXPERTS).scatter(1, ids.long(), shares)
    assert_matches(found, ((inner @ weights[1] + biases[1]) * shares.T[..., None]).sum(0))


@pytest.mark.parametrize("expert_parallel", [False, True])
@pytest.mark.parametrize(
    ("form", "is_gpt_oss"),
    [
        ("mxfp4", True),
        ("apart", True),
        *((f"stacks {each}", kind) for each in ("by row", "in blocks") for kind in (True, False)),
    ],
)
def test_experts_are_cut_among_ranks(two_ranks, form, is_gpt_oss, expert_parallel):
    two_ranks(experts_match, form, is_gpt_oss, expert_parallel)


def load_one(name, shape):
    tensors = {}
    for projection, size in SHAPES.items():
        tensors |= as_stack(Checkpoint(BY_ROW), f"{PREFIX}.{projection}", EXPERTS, *size)[0]
    tensors[f"{PREFIX}.{name}"] = torch.ones(shape).to(torch.float32 if "scale" in name else E4M3)
    with in_vllm():
        load(BY_ROW.config, tensors, **GPT_OSS)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        # K and N are equal here, as they are in gpt-oss's down_proj.
        ("gate_up_proj_weight_scale", (EXPERTS, HIDDEN), "must have 3 axes"),
        ("gate_up_proj_weight_scale", (EXPERTS, HIDDEN, 1), r"must have shape \(256, 1\)"),
        ("gate_up_proj", (EXPERTS - 1, HIDDEN, 2 * INNER), "the first for its 4 experts"),
        ("gate_up_proj", (EXPERTS, HIDDEN, INNER), "must have 256 rows; got 128"),
        ("gate_up_proj_weight_scale_2", (), "has no place for"),
        (f"{EXPERTS}.down_proj.weight", (HIDDEN, INNER), "has no place for"),
    ],
)
def test_a_bad_stack_is_an_error(one_rank, name, shape, message):
    with pytest.raises(ValueError, match=message):
        one_rank(load_one, name, shape)


def decode(settings, kinds):
    stored = {"weight": torch.ones(4, 4).to(E4M3), "weight_scale_inv": torch.full((1, 1), 0.25)}
    mapper = quant_config(settings).get_checkpoint_weight_mapper()
    ((name, weight),) = mapper.apply((f"m.indexer.wk.{kind}", stored[kind]) for kind in kinds)
    assert name == "m.indexer.wk.weight"
    assert torch.equal(weight, torch.full((4, 4), 0.25))


def test_an_indexers_scale_may_come_before_its_weight(one_rank):
    one_rank(decode, FP8_BLOCK, ["weight_scale_inv", "weight"])


@pytest.mark.parametrize(
    ("settings", "kind", "message"),
    [
        (FP8_BLOCK, "weight", "m.indexer.wk has no weight scale"),
        (FP8_BLOCK, "weight_scale_inv", "m.indexer.wk has a scale but no FP8 weight"),
        (FP8_BLOCK | {"ignored_layers": ["m.indexer.wk"]}, "weight", "config leaves it out"),
        (None, "weight", "config leaves it out"),
    ],
)
def test_an_indexers_codes_are_never_taken_for_values(one_rank, settings, kind, message):
    with pytest.raises(ValueError, match=message):
        one_rank(decode, settings, [kind])
