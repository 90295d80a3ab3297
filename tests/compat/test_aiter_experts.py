"""AITER's entries to a layer of experts beside `fused_moe`, its MXFP8 form and its routing."""

import pytest
import torch

from fp8kit import Activation
from fp8kit.check.oracles import moe_oracle, oracle
from fp8kit.compat import aiter
from fp8kit.compat.aiter import QuantType, triton
from tests.compat.layouts import microscaled, swizzled
from tests.compat.test_aiter import stored
from tests.compat.test_aiter_moe import BLOCK, EXPERTS, HIDDEN, INNER, TOKEN, TOKENS, Layer
from tests.support import E4M3, assert_close, assert_same, random_operand
from tests.support.expert_layers import assert_mixture

RUNS, FP32 = (1, 32), torch.float32
ORDER = "hidden_states", "w1", "w2", "topk_weight", "topk_ids", "w1_scale", "w2_scale"


def in_order(layer):
    return [layer.arguments[name] for name in ORDER]


def test_the_assembly_entries_are_the_layer(fast_device):
    layer, blocks = Layer(TOKEN, fast_device), Layer(BLOCK, fast_device)
    assert_mixture(aiter.asm_moe(*in_order(layer)), layer.expected())
    assert_mixture(aiter.asm_moe_tkw1(*in_order(layer)), layer.expected(doweight_stage1=True))
    assert_mixture(aiter.asm_moe(*in_order(blocks), block_shape=(128, 128)), blocks.expected())
    scale = torch.tensor([0.01], device=fast_device)
    result = aiter.asm_moe(*in_order(layer), per_tensor_quant_scale=scale)
    tokens = layer.rounded(layer.arguments["hidden_states"].cpu(), scale)
    assert_mixture(result, layer.expected(tokens=tokens))


@pytest.mark.parametrize("call", [aiter.asm_moe, aiter.asm_moe_tkw1])
def test_each_expert_smooths_its_own_inputs(fast_device, call):
    layer = Layer(TOKEN, fast_device)
    x, _, _, shares, ids, *_ = arguments = in_order(layer)
    smooth = [0.5 + torch.rand(EXPERTS, 1, size) for size in (HIDDEN, INNER)]
    mask = torch.tensor([1, 0, 1, 1], device=fast_device)
    result = call(*arguments, *[each.to(fast_device) for each in smooth], expert_mask=mask)
    expected = moe_oracle.mixture(
        x.double().cpu(),
        layer.values,
        torch.tensor([0, -1, 1])[ids.cpu()],
        shares.double().cpu(),
        Activation(),
        rounding=lambda rows, which, expert: layer.rounded(rows * smooth[which][expert]),
        weigh_input=call is aiter.asm_moe_tkw1,
    )
    assert_mixture(result, expected)


def test_slots_are_sorted_by_expert_in_whole_blocks(default_device):
    ids = torch.tensor([[2, 0], [3, 2], [1, 2]], dtype=torch.int32, device=default_device)
    weights = torch.arange(1.0, 7, device=default_device).view(3, 2)
    mask = torch.tensor([1, 0, 1, 1], device=default_device)
    slots, shares, experts, counts, zeros = aiter.moe_sorting(ids, weights, 4, 8, FP32, 2, mask)
    second, spare = 1 << 24, 2 << 24 | 3
    assert counts.tolist() == [8, 3]
    assert slots[:8].tolist() == [second, spare, 0, second | 1, second | 2, spare, 1, spare]
    assert shares[:8].tolist() == [2, 0, 1, 4, 6, 0, 3, 0]
    assert experts[:4].tolist() == [0, 1, 1, 2]
    assert_same(zeros, torch.zeros(3, 8))


@pytest.mark.parametrize("tokens", [2, TOKENS])  # with 2 the scales are square
def test_sorted_slots_give_the_layers_result(fast_device, tokens):
    layer = Layer(BLOCK, fast_device)
    for name in ("hidden_states", "topk_weight", "topk_ids"):
        layer.arguments[name] = layer.arguments[name][:tokens]
    x, w1, w2, shares, ids, *scales = in_order(layer)
    codes, lying = aiter.per_group_quant_hip(x, quant_dtype=E4M3, transpose_scale=True)
    for scale in (lying, lying.view(2, tokens).clone()):
        *slots, out = aiter.moe_sorting(ids, shares, EXPERTS, HIDDEN, FP32)
        aiter.fmoe_fp8_blockscale_g1u1(out, codes, w1, w2, *slots, 2, scale, *scales)
        assert_mixture(out, layer.expected())
    with pytest.raises(ValueError, match="a1_scale must hold plain scales; got transposed"):
        layer(hidden_states=codes, a1_scale=lying, dtype=FP32)


def test_shared_experts_serve_only_this_ranks_tokens(fast_device):
    layer = Layer(TOKEN, fast_device)
    x, w1, w2, _, _, w1_scale, w2_scale = in_order(layer)
    result = aiter.fused_moe_dp_share_expert(
        x, w1, w2, quant_type=TOKEN, w1_scale=w1_scale, w2_scale=w2_scale, dp_size=2, dp_rank=1
    )
    ids = torch.arange(EXPERTS).repeat(TOKENS, 1)
    ids[:4] = -1
    assert_mixture(result, layer.expected(topk_ids=ids, topk_weight=torch.ones(ids.shape)))


@pytest.mark.parametrize("mode", list(aiter.GateMode))
def test_mxfp8_experts(fast_device, mode):
    w1, w2 = (microscaled(shape, RUNS, fast_device) for shape in ((3, 128, 96), (3, 96, 64)))
    x, bias = torch.randn(7, 96, device=fast_device), torch.randn(3, 128, device=fast_device)
    shares, ids = aiter.fused_topk(x, x[:, :3], 2, False)
    assert_close(shares, x[:, :3].double().softmax(1).topk(2).values, 1e-6)

    flags = {"is_guinterleave": mode == "interleave", "gate_up": True}
    first = aiter.shuffle_weight(w1.data, **flags)
    scale = aiter.shuffle_scale(w1.scale.flatten(0, 1), 3, **flags)
    rows = torch.arange(128)
    if flags["is_guinterleave"]:
        rows = rows // 32 * 16 + rows % 16 + rows % 32 // 16 * 64
    assert_same(first.float(), stored(w1.data.float()[:, rows].to(E4M3), True).float())
    by_formula = swizzled(w1.scale.view(torch.uint8)[:, rows].flatten(0, 1), 32)
    assert_same(scale.view(torch.uint8)[:384], by_formula)

    def call(gate_mode):
        return aiter.fused_moe(
            x, first, stored(w2.data, True), shares, ids, quant_type=QuantType.per_1x32,
            w1_scale=scale, w2_scale=swizzled(w2.scale.flatten(0, 1)), bias1=bias,
            gate_mode=gate_mode,
        )  # fmt: skip

    expected = moe_oracle.mixture(
        x.double(), (oracle.values(w1), oracle.values(w2)), ids, shares.double(), Activation(),
        (bias.double(), None),
        lambda rows, *_: oracle.microscaled_values(rows, E4M3).to(x.device),
    )  # fmt: skip
    assert_mixture(call(mode), expected.cpu())
    with pytest.raises(ValueError, match="gate_mode"):
        call("separated" if flags["is_guinterleave"] else "interleave")


def routed_product(x, w, logits, bias, function):
    """Each token's two best experts, under a softmax of the two."""
    best, ids = logits.double().topk(2)
    rows = torch.einsum("tk,tsnk->tsn", oracle.values(x), oracle.values(w)[ids]) + bias[ids]
    return (function(rows) * best.softmax(1)[..., None]).sum(1)


def gpt_oss(rows):
    gate, up = rows[..., ::2].clamp(max=2), rows[..., 1::2].clamp(-2, 2)
    return gate * (1.7 * gate).sigmoid() * (up + 1)


@pytest.mark.parametrize("kind", ["plain", "swizzled", "static", "blocks", "rows of blocks"])
def test_routed_products(fast_device, kind):
    logits, bias = torch.randn(131, 4, device=fast_device), torch.randn(4, 160, device=fast_device)
    routes, gather, scatter = triton.routing(logits, 2)
    options = {"bias": bias, "routing_data": routes, "gammas": routes.gate_scal, "out_dtype": FP32}
    options |= {"gather_indx": gather, "scatter_indx": scatter}
    options |= {"apply_swiglu": True, "alpha": 1.7, "limit": 2.0}
    shapes = (131, 256), (4, 160, 256)
    if kind in ("plain", "swizzled"):
        x, w = (microscaled(shape, RUNS, fast_device) for shape in shapes)
        arch = "gfx950" if kind == "swizzled" else None
        scales, layout = triton.shuffle_scale_moe(w.scale.mT, arch, return_layout=True)
        if arch:
            assert_same(
                scales[1].mT.view(torch.uint8),
                swizzled(w.scale[1], 32).view(5, -1).view(torch.uint8),
            )
        result = triton.moe_gemm_a8w8(
            x.data, w.data.mT, x.scale, scales, swizzle_mx_scale=layout, **options
        )
    elif kind == "static":
        x, w = (random_operand(shape, "tensor", device=fast_device) for shape in shapes)
        scales = x.scale, w.scale, torch.tensor(0.25, device=fast_device)
        result = triton.moe_gemm_a8w8(x.data, w.data.mT, None, None, *scales, **options) / 4
    else:
        x = random_operand(shapes[0], (128 if kind == "blocks" else 1, 128), device=fast_device)
        w = random_operand(shapes[1], (128, 128), device=fast_device)
        result = triton.moe_gemm_a8w8_blockscale(
            x.data, w.data.mT, x.scale, w.scale.mT, per_row_x_scale=kind != "blocks", **options
        )
    assert oracle.relative_error(result, routed_product(x, w, logits, bias, gpt_oss)) < 5e-3
