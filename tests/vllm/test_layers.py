from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
from layers import (
    EXPERTS,
    GATE_UP,
    HIDDEN,
    INNER,
    QKV,
    TOKENS,
    Model,
    dense_checkpoint,
    dense_model,
    in_vllm,
    moe_checkpoint,
    moe_model,
    moe_result,
    quant_config,
    rank_count,
    route,
)
from stored import CONVENTIONS, E4M3, Checkpoint, assert_matches
from torch.nn import functional
from vllm.distributed import get_tensor_model_parallel_rank as this_rank
from vllm.model_executor.layers.attention.mla_attention import _get_kv_b_proj_input_dtype
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    MergedColumnParallelLinear,
    RowParallelLinear,
)
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.model_executor.model_loader import reload
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.models.utils import AutoWeightsLoader
from vllm.utils.torch_utils import set_default_torch_dtype

from fp8kit.devices import known_gpu

ONE_OF_EACH_KIND = ["fp8 static", "fp8 block", "16 bits", "mxfp4"]


def share(columns):
    return columns.chunk(rank_count(), dim=1)[this_rank()]


def check_dense(layers, checkpoint):
    x, inner = torch.randn(TOKENS, HIDDEN), torch.randn(TOKENS, INNER)
    q, k, v = checkpoint.product(x, QKV).split([len(checkpoint.values[name]) for name in QKV], 1)
    gate, up = checkpoint.product(x, GATE_UP).chunk(2, dim=1)
    assert_matches(layers.qkv_proj(x), torch.cat([share(q), k, v], 1))
    assert_matches(layers.gate_up_proj(x), torch.cat([share(gate), share(up)], 1))
    assert_matches(layers.replicated(x), checkpoint.product(x, ["m.replicated"]))
    expected = checkpoint.product(inner, ["m.down_proj"], rank_count())
    assert_matches(layers.down_proj(inner), expected)


def check_moe(run, checkpoint, cuts=1, top_k=2, weigh_input=False):
    x, logits = torch.randn(TOKENS, HIDDEN), torch.randn(TOKENS, EXPERTS)
    logits[:, 1] -= 100  # an expert with no tokens
    assert_matches(run(x, logits), moe_result(checkpoint, x, logits, cuts, top_k, weigh_input))


def dense_matches(convention):
    checkpoint = dense_checkpoint(convention)
    with in_vllm():
        model = dense_model(quant_config(checkpoint.convention.config))
        assert all(layer.weight.element_size() == 1 for layer in model.m.values())  # from the start
        layers = model.load(checkpoint.tensors)
        check_dense(layers, checkpoint)
    return layers


def moe_matches(convention, expert_parallel=False, top_k=2, **options):
    checkpoint = moe_checkpoint(convention, options.get("has_bias", False))
    with in_vllm(expert_parallel):
        model = moe_model(quant_config(checkpoint.convention.config), top_k, **options)
        experts = model.load(checkpoint.tensors).experts
        held = EXPERTS // rank_count() if expert_parallel else EXPERTS
        assert len(experts.routed_experts.w13_weight) == held
        weigh_input = options.get("apply_router_weight_on_input", False)
        check_moe(experts, checkpoint, 1 if expert_parallel else rank_count(), top_k, weigh_input)
    return experts.routed_experts


@pytest.mark.parametrize("convention", CONVENTIONS)
@pytest.mark.parametrize("check", [dense_matches, moe_matches])
def test_layers_match_the_oracle(on_ranks, check, convention):
    on_ranks(check, convention)


@pytest.mark.parametrize("convention", ONE_OF_EACH_KIND)
def test_experts_match_the_oracle_under_expert_parallel(two_ranks, convention):
    two_ranks(moe_matches, convention, expert_parallel=True)


@pytest.mark.parametrize(
    "options",
    [
        {"has_bias": True},
        {"apply_router_weight_on_input": True, "top_k": 1},
        {"apply_router_weight_on_input": True, "has_bias": True, "expert_parallel": True},
    ],
    ids=str,
)
def test_the_options_of_experts_are_applied(two_ranks, options):
    two_ranks(moe_matches, "compressed-tensors", **options)


def padding_adds_nothing(id_dtype):
    checkpoint = moe_checkpoint("fp8 static")
    with in_vllm():
        model = moe_model(quant_config(checkpoint.convention.config))
        experts = model.load(checkpoint.tensors).experts.routed_experts

        def run(x, logits):
            weights, ids = route(x, logits, 2, False)
            ids = functional.pad(ids, (0, 1), value=-1).to(id_dtype)
            return experts.forward_modular(x, functional.pad(weights, (0, 1), value=1), ids)

        check_moe(run, checkpoint)


@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64, torch.uint32], ids=str)
def test_ids_may_have_any_routers_type_and_be_padded(one_rank, id_dtype):
    one_rank(padding_adds_nothing, id_dtype)


def matches_in_fnuz(convention):
    fnuz = torch.float8_e4m3fnuz
    with (
        mock.patch("fp8kit.integrations.vllm.weight.fp8_dtype", return_value=fnuz),
        mock.patch.object(Checkpoint, "input_format", fnuz),  # it saturates one code later
    ):
        assert dense_matches(convention).qkv_proj.weight.dtype == fnuz
        assert moe_matches(convention).w2_weight.dtype == fnuz


@pytest.mark.parametrize("convention", ["fp8 dynamic", "fp8 block", "quark", "16 bits", "mxfp8"])
def test_weights_and_static_scales_move_to_the_cards_encoding(one_rank, convention):
    one_rank(matches_in_fnuz, convention)


def fused_on_disk_matches(convention):
    """Its blocks straddle gate and up, and vLLM adds rows of padding."""
    checkpoint, x = Checkpoint(CONVENTIONS[convention]), torch.randn(TOKENS, HIDDEN)
    checkpoint.add("m.fused", 2 * INNER, HIDDEN)
    with in_vllm():
        config = quant_config(checkpoint.convention.config)
        layer = MergedColumnParallelLinear(
            HIDDEN, [INNER, INNER], False, quant_config=config, prefix="m.fused", padding_size=16
        )
        result, padding = (
            Model(config, fused=layer)
            .load(checkpoint.tensors)
            .fused(x)[0]
            .split([2 * INNER // rank_count(), 16], dim=1)
        )
    gate, up = checkpoint.product(x, ["m.fused"]).chunk(2, dim=1)
    assert_matches(result, torch.cat([share(gate), share(up)], 1))
    assert not padding.any()


@pytest.mark.parametrize("convention", ONE_OF_EACH_KIND)
def test_a_layer_that_is_fused_on_disk_matches_the_oracle(two_ranks, convention):
    two_ranks(fused_on_disk_matches, convention)


def latent_layer(checkpoint):
    config = quant_config(checkpoint.convention.config)
    layer = ColumnParallelLinear(HIDDEN, INNER, False, quant_config=config, prefix="m.kv_b_proj")
    return Model(config, kv_b_proj=layer).load(checkpoint.tensors).kv_b_proj


def latent_weight_is_read_exactly():
    checkpoint = Checkpoint(CONVENTIONS["fp8 static"])
    checkpoint.add("m.kv_b_proj", INNER, HIDDEN)
    with in_vllm():
        layer = latent_layer(checkpoint)
    assert_matches(get_and_maybe_dequant_weights(layer), checkpoint.values["m.kv_b_proj"])


def test_a_static_input_scale_does_not_distort_the_weight_that_latent_attention_reads(one_rank):
    one_rank(latent_weight_is_read_exactly)


def cached_latents_match(convention):
    """With --kv-cache-dtype fp8 and FP8 prefill, they come as they lie in the cache."""
    checkpoint, cached = Checkpoint(CONVENTIONS[convention]), torch.randn(TOKENS, HIDDEN + 64)
    checkpoint.add("m.kv_b_proj", INNER, HIDDEN)
    with in_vllm():
        layer = latent_layer(checkpoint)
    latents = cached.to(_get_kv_b_proj_input_dtype(layer, use_fp8_prefill=True))[:, :HIDDEN]
    assert latents.dtype == E4M3
    assert_matches(layer(latents)[0], latents.double() @ checkpoint.values["m.kv_b_proj"].T)


@pytest.mark.parametrize("convention", [*ONE_OF_EACH_KIND, "mxfp8"])
def test_an_fp8_input_is_multiplied_as_it_is(one_rank, convention):
    one_rank(cached_latents_match, convention)


def multiply_rounded_latents():
    stored = CONVENTIONS["quark e5m2"]
    weights_only = {"weight": stored.config["global_quant_config"]["weight"]}
    config = stored.config | {"global_quant_config": weights_only}
    checkpoint = Checkpoint(replace(stored, config=config, inputs=None))
    checkpoint.add("m.kv_b_proj", INNER, HIDDEN)
    with in_vllm():
        layer = latent_layer(checkpoint)
    layer(torch.randn(TOKENS, HIDDEN).to(_get_kv_b_proj_input_dtype(layer, use_fp8_prefill=False)))


def test_an_input_that_vllm_has_rounded_against_the_checkpoint_is_refused(one_rank):
    with pytest.raises(ValueError, match=r"rounded the input of m\.kv_b_proj to E5M2"):
        one_rank(multiply_rounded_latents)


def scales_load_quietly(convention):
    checkpoint = dense_checkpoint(convention)
    scales = {name: each for name, each in checkpoint.tensors.items() if "down_proj." in name}
    with in_vllm(), set_default_torch_dtype(torch.bfloat16):
        layer = dense_model(quant_config(checkpoint.convention.config)).m.down_proj
    with mock.patch("vllm.model_executor.models.utils.logger") as logger:
        AutoWeightsLoader(layer).load_weights(
            (name.rpartition(".")[2], each) for name, each in scales.items() if "scale" in name
        )
    logger.warning.assert_not_called()


@pytest.mark.parametrize("convention", ["fp8 static", "compressed-tensors", "mxfp8"])
def test_a_bfloat16_model_takes_its_scales_without_a_warning(one_rank, convention):
    one_rank(scales_load_quietly, convention)


def whole_blocks_stay():
    assert moe_matches("fp8 block").w13_scale_of_weight.shape == (EXPERTS, 2, 2)
    assert dense_matches("fp8 block").replicated.scale_of_weight.shape == (2, 2)


def test_blocks_that_nothing_cuts_keep_one_scale_each(one_rank):
    one_rank(whole_blocks_stay)


def as_on_a_card_without_scaled_instructions():
    return mock.patch("fp8kit.nn.frozen.regrouping.architecture_of", return_value=known_gpu("sm90"))


def regrouped_matches():
    with as_on_a_card_without_scaled_instructions():
        dense, moe = dense_matches("mxfp4"), moe_matches("mxfp4")
        if rank_count() == 1:
            reloaded_matches("mxfp4", starts_as_dummy=True)
    assert dense.down_proj.scale_of_weight.shape == (HIDDEN, 1)
    assert moe.w2_scale_of_weight.shape == (EXPERTS, HIDDEN, 1)


def test_mx_weights_are_regrouped_for_their_card(on_ranks):
    on_ranks(regrouped_matches)


def cut_inside_a_run_matches():
    checkpoint, x = Checkpoint(CONVENTIONS["mxfp8"]), torch.randn(TOKENS, 96)
    checkpoint.add("m.down_proj", HIDDEN, 96)
    with in_vllm():
        config = quant_config(checkpoint.convention.config)
        layer = RowParallelLinear(
            96, HIDDEN, False, False, quant_config=config, prefix="m.down_proj"
        )
        Model(config, down_proj=layer).load(checkpoint.tensors)
        assert_matches(layer(x)[0], checkpoint.product(x, ["m.down_proj"], 2))


def test_ranks_may_cut_mx_weights_inside_a_run(two_ranks):
    two_ranks(cut_inside_a_run_matches)


def traced_matches(convention):
    """A whole graph has no place for a value that is read on the host."""
    compiled = partial(torch.compile, fullgraph=True, dynamic=True, backend="aot_eager")
    dense, moe = dense_checkpoint(convention), moe_checkpoint(convention)
    torch.compiler.reset()
    with in_vllm():
        config = quant_config(dense.convention.config)
        qkv = dense_model(config).load(dense.tensors).qkv_proj
        x = torch.randn(TOKENS, HIDDEN)
        assert_matches(compiled(qkv)(x), dense.product(x, QKV))
        experts = compiled(
            moe_model(config).load(moe.tensors).experts.routed_experts.forward_modular
        )
        check_moe(lambda x, logits: experts(x, *route(x, logits, 2, False)), moe)


@pytest.mark.parametrize("convention", ["fp8 static", "fp8 block", "mxfp8"])
def test_the_methods_trace_as_one_graph(one_rank, convention):
    one_rank(traced_matches, convention)


def reloaded_matches(convention, starts_as_dummy):
    first, second = dense_checkpoint(convention), dense_checkpoint(convention)
    with in_vllm() as config:
        config.load_config.load_format = "dummy" if starts_as_dummy else "auto"
        model = dense_model(quant_config(first.convention.config))
        reload.record_metadata_for_reloading(model)
        if starts_as_dummy:
            DummyModelLoader(config.load_config).load_weights(model, None)
        layers = model.load({} if starts_as_dummy else first.tensors)
        assert layers.qkv_proj(torch.randn(TOKENS, HIDDEN)).isfinite().all()
        addresses = {name: each.data_ptr() for name, each in model.named_parameters()}
        assert all(layer.quantizes_on_load for layer in layers.values())  # so no copy is replayed

        reload.initialize_layerwise_reload(model)
        model.load_weights(second.tensors.items())
        reload.finalize_layerwise_reload(model, None)
        check_dense(layers, second)

        # vLLM's direct reload calls the loaders on the finished layers.
        model.load_weights(first.tensors.items())
        assert layers.replicated(torch.randn(TOKENS, HIDDEN)).isnan().all()  # it is half done
        check_dense(model.load(first.tensors), first)
        assert addresses == {name: each.data_ptr() for name, each in model.named_parameters()}


@pytest.mark.parametrize("starts_as_dummy", [False, True])
@pytest.mark.parametrize("convention", ONE_OF_EACH_KIND)
def test_new_weights_replace_old_ones_at_the_same_addresses(one_rank, convention, starts_as_dummy):
    one_rank(reloaded_matches, convention, starts_as_dummy)
