"""AITER's quantisers that write to the caller's tensors, its MXFP8 ones and the indexer's cache."""

import pytest
import torch

from fp8kit import QTensor
from fp8kit.check.oracles import oracle
from fp8kit.compat import aiter
from fp8kit.compat.aiter import QuantType, triton
from tests.compat.layouts import E8M0, by_column, moved, swizzled, tiled
from tests.support import E4M3, E4M3FNUZ, assert_close, assert_same
from tests.support.fused import assert_codes, inputs_of

BF16, FP32, BYTE = torch.bfloat16, torch.float32, torch.uint8
GROUPS, RUNS = (1, 128), (1, 32)


def outputs(x, *scale_shape, dtype=E4M3, scale_dtype=FP32):
    codes = torch.full(x.shape, torch.nan, device=x.device).to(dtype)
    return codes, torch.zeros(scale_shape, dtype=scale_dtype, device=x.device)


def by_row(scales):
    return scales.view(scales.shape[::-1]).t()


def clamped_product(x, limit):
    gate, up = x.double().chunk(2, -1)
    return oracle.activation(gate.clamp(max=limit)) * up.clamp(-limit, limit)


@pytest.mark.parametrize(("dtype", "top"), [(E4M3, 448), (E4M3FNUZ, 240)])
def test_plain_quantisers(fast_device, dtype, top):
    x = inputs_of((5, 256), fast_device)[0]

    def check(codes, scales, block, exact=x, **options):
        assert_codes(QTensor(codes, scales, block), exact.double(), lambda a: a / top, **options)

    triton.dynamic_per_tensor_quant_fp8_i8((out := outputs(x, 1, dtype=dtype))[0], x, out[1])
    check(*out, "tensor")
    scale = torch.tensor([0.0317], device=fast_device)
    aiter.static_per_tensor_quant(out[0], x, scale)
    check(out[0], scale, "tensor", given=0.0317)
    check(
        triton.static_per_tensor_quant_fp8_i8(out[0], x, -scale), scale, "tensor", -x, given=0.0317
    )
    codes, scales = outputs(x, 5, dtype=dtype)
    triton.dynamic_per_token_quant_fp8_i8(codes, x, scales)
    check(codes, scales[:, None], "row")
    codes, scales = outputs(x, 5, 2, dtype=dtype)
    aiter.dynamic_per_token_scaled_quant(codes, x.view(-1, 128), scales, shuffle_scale=True)
    check(codes, by_row(scales), GROUPS)
    for get in (aiter.get_hip_quant, aiter.get_torch_quant):
        check(*get(QuantType.per_Tensor)(x, quant_dtype=dtype), "tensor")
        check(*get(QuantType.per_Token)(x, quant_dtype=dtype), "row")
        check(*get(QuantType.per_1x128)(x, quant_dtype=dtype), GROUPS)
    check(*triton.fused_flatten_fp8_group_quant(x.view(5, 4, 64), 128, dtype, True), GROUPS)


def test_a_cap_on_amax(fast_device):
    x = inputs_of((5, 64), fast_device)[0]
    (codes, scales), cap = outputs(x, 5, 1), torch.ones(1, device=fast_device)
    aiter.dynamic_per_token_scaled_quant(codes, x, scales, cap)
    assert_close(scales, x.double().abs().amax(1, keepdim=True).clamp(max=1) / 448, 1e-6)


def test_shuffled_e8m0_scales_are_swizzled_for_runs_of_32_and_else_transposed(fast_device):
    x = inputs_of((37, 384), fast_device)[0]
    for size, lay_out in ((32, swizzled), (128, by_column)):
        options = {"quant_dtype": E4M3, "group_size": size, "scale_type": E8M0}
        codes, plain = aiter.per_group_quant_hip(x, **options)
        assert_codes(QTensor(codes, plain, (1, size)), x.double(), pow2=True)
        expected = lay_out(plain.view(BYTE))
        shuffled = aiter.per_group_quant_hip(x, transpose_scale=True, **options)[1]
        assert_same(shuffled.view(BYTE), expected)
        out = outputs(x, *expected.shape, scale_dtype=BYTE)
        aiter.dynamic_per_group_scaled_quant(out[0], x, out[1], size)
        assert_same(out[1], expected)


def test_tritons_mxfp8_takes_the_next_scale_at_the_top(fast_device):
    x = torch.zeros(1, 96, device=fast_device)
    x[0, ::32] = torch.tensor([448 - 2**-15, 448, 450])
    assert triton.dynamic_mxfp8_quant(x)[1].tolist() == [[127, 128, 128]]
    assert triton.downcast_to_mxfp(x, E4M3, 1)[1].tolist() == [[127, 127, 128]]


def test_mxfp8_quantisers(fast_device):
    x, k, weight = inputs_of((5, 256), fast_device, FP32)

    def check(codes, scales, exact):
        assert_codes(QTensor(codes, scales.view(E8M0), RUNS), exact, pow2=True)

    check(*triton.fused_flatten_mxfp8_quant(x.view(5, 4, 64)), x.double())
    check(*aiter.per_1x32_f8_scale_f8_quant(x, None, E4M3, E8M0), x.double())
    codes, scales, second = triton.fused_dual_rmsnorm_mxfp8_quant(x, k, weight, -weight, 0.1, 0.5)
    check(codes, scales, oracle.rms_norm(x, weight, 0.1))
    assert_close(second, oracle.rms_norm(k, -weight, 0.5), 1e-5)
    old = aiter.per_group_quant_hip(x, quant_dtype=E4M3FNUZ)
    found = QTensor((new := triton.fp8_legacy_to_mxfp8(*old))[0], new[1].view(E8M0), RUNS)
    assert oracle.relative_error(oracle.values(found), oracle.values(QTensor(*old, GROUPS))) < 0.04
    back = triton.upcast_from_mxfp(*triton.downcast_to_mxfp(x.t(), E4M3, 0), FP32, 0)
    assert_same(back.t(), oracle.microscaled_values(x, E4M3))


@pytest.mark.parametrize("gemma", [False, True])
def test_norms_may_write_over_their_residual(fast_device, gemma):
    x, residual, weight = inputs_of((5, 256), fast_device)
    total = x.double() + residual
    (codes, scales), sums = outputs(x, 5, 2), residual.clone()
    aiter.add_rmsnorm_quant(codes, x, sums, sums, scales, weight, 0.1, 128, True, gemma)
    exact = oracle.rms_norm(total, weight + gemma, 0.1)
    assert_codes(QTensor(codes, by_row(scales), GROUPS), exact)
    assert_close(sums, total, 0)

    (codes, scales), norm, k_out = outputs(x, 5, 1), torch.empty_like(x), x[:, :64].clone()
    aiter.fused_qk_rmsnorm(
        codes, scales, x, weight, 0.1, norm, k_out, sums, residual[:, :64], weight[:64], 0.5,
        residual, gemma, QuantType.per_Token,
    )  # fmt: skip
    assert_codes(QTensor(codes, scales, "row"), exact)
    assert_close(norm, exact, 1e-5)
    assert_close(k_out, oracle.rms_norm(residual[:, :64], weight[:64] + gemma, 0.5), 1e-5)


def test_smooth_scales_multiply_before_the_codes(fast_device):
    x, residual, weight = inputs_of((6, 64), fast_device)
    (codes, scales), factors = outputs(x, 6, 1), torch.randn(3, 64, device=fast_device)
    sums, norm = torch.empty_like(x), torch.empty_like(x)
    aiter.rmsnorm2d_fwd_with_add_smoothquant(
        codes, x, residual, sums, factors[0], scales, weight, 0.1, norm
    )
    exact = oracle.rms_norm(x.double() + residual, weight, 0.1)
    assert_codes(QTensor(codes, scales, "row"), exact * factors[0])
    assert_close(norm, exact, 1e-5)
    ids = torch.tensor([2, 0, 0, 1, 2, 1], device=fast_device)
    aiter.smooth_per_token_scaled_quant(codes, x, scales, factors, ids)
    assert_codes(QTensor(codes, scales, "row"), x.double() * factors[ids])


def test_a_gated_norm_spans_one_head(fast_device):
    x, z, weight = inputs_of((5, 3, 128), fast_device)
    exact = (oracle.rms_norm(x, weight, 0.1) * oracle.activation(z.double())).flatten(1)
    codes, scales = outputs(exact, 5, 3)
    aiter.gated_rmsnorm_fp8_group_quant(codes, scales, x, z, weight, 0.1, 128, True)
    assert_codes(QTensor(codes, by_row(scales), GROUPS), exact)
    codes, scales = outputs(exact, 5)
    aiter.gated_rmsnorm_fp8_per_token_quant(codes, scales, x, z, weight, 0.1)
    assert_codes(QTensor(codes, scales[:, None], "row"), exact)


def test_activations_are_clamped_and_weighed(fast_device):
    x, weights = inputs_of((5, 512), fast_device)[0], torch.randn(5, 1, device=fast_device)
    exact = clamped_product(x, 0.7)
    codes, scales = outputs(exact, 5, 2)
    aiter.silu_and_mul_quant(codes, x, scales, 128, 0.7)
    assert_codes(QTensor(codes, scales, GROUPS), exact)
    options = {"swiglu_limit": 0.7, "weights": weights}
    assert_close(triton.fused_clamp_act_mul(x, **options), exact * weights, 1e-5)
    codes, scales = triton.fused_clamp_act_mul(
        x, dtype_quant=E4M3, quant_block_size=32, scale_dtype_fmt="ue8m0", **options
    )
    assert_codes(QTensor(codes, scales.view(E8M0), RUNS), exact * weights, pow2=True)
    aiter.scaled_silu_and_mul(codes, x, scale := torch.tensor(0.0517, device=fast_device))
    assert_codes(QTensor(codes, scale, "tensor"), clamped_product(x, torch.inf), given=0.0517)


def test_partial_sums_are_added_first(fast_device):
    x, other, weight = inputs_of((3, 5, 256), fast_device, FP32)
    total, other_total = x.double().sum(0), other.double().sum(0)
    quantized, second = triton.fused_reduce_act_mul_fp8_group_quant(x, x2=other, dtype_quant=E4M3)
    assert_codes(QTensor(*quantized, GROUPS), clamped_product(total, torch.inf))
    assert_close(second, other_total, 1e-5)
    quantized, _, second, _, third = triton.fused_reduce_rms_fp8_group_quant(
        x, weight, 0.1, other, weight, 0.5, x, dtype_quant=E4M3, dtype=BF16
    )
    assert_codes(QTensor(*quantized, GROUPS), oracle.rms_norm(total, weight, 0.1))
    assert (second.dtype, third.dtype) == (BF16, BF16)
    assert_close(second, oracle.rms_norm(other_total, weight, 0.5), 1e-5)
    assert_close(third, total, 1e-5)


def test_rope_is_undone_before_the_codes(fast_device):
    x = inputs_of((35, 4, 128), fast_device, FP32)[0]
    angles, positions = 6 * torch.rand(9, 16, device=fast_device), torch.arange(35) % 9
    turns = torch.polar(torch.ones_like(angles), angles)[positions, None].cdouble()
    pairs = torch.view_as_complex(x[..., 96:].double().unflatten(2, (16, 2)).contiguous())
    exact = torch.cat([x[..., :96], torch.view_as_real(pairs / turns).flatten(2)], 2)

    def call(*options):
        caches = angles.cos(), angles.sin()
        out = torch.empty(35, 2, 256, dtype=E4M3, device=fast_device)
        where = positions.to(fast_device)
        codes, scales = aiter.inverse_rope_group_quant(x, where, *caches, 2, *options, out)
        return codes, scales.view(BYTE)

    codes, scales = call(32, "row")
    assert_codes(QTensor(codes, scales.view(E8M0), RUNS), exact.view(35, 2, 256), pow2=True)
    assert_same(call(32, "mfma_tile")[1][1], swizzled(scales[:, 1], 32))
    assert_same(call(32, "n32k4")[1][:, 1], tiled(scales[:, 1], 32, 4).view(2, -1))

    def offset(m, k, cols):
        return m // 32 * 32 * cols + k // 2 * 64 + m % 16 * 4 + k % 2 * 2 + m % 32 // 16

    assert_same(call(128, "mfma_tile")[1][1], moved(call(128, "row")[1][:, 1], offset, 32, 2))


@pytest.mark.parametrize("preshuffle", [False, True])
def test_the_indexers_keys_come_back_from_their_pages(fast_device, preshuffle):
    k = inputs_of((45, 64), fast_device)[0]
    table = torch.tensor([[3, 0], [-1, -1], [1, -1]], dtype=torch.int32, device=fast_device)
    slots = torch.cat([96 + torch.arange(32), torch.arange(8), 32 + torch.arange(5)])
    cache = torch.zeros(4, 32, 68, device=fast_device).to(E4M3)
    aiter.indexer_k_quant_and_cache(k, cache, slots.to(fast_device), 64, "ue8m0", preshuffle)

    codes, scales = outputs(torch.empty(47, 64, device=fast_device), 47, 1)
    bounds = torch.tensor([0, 40, 40, 45], dtype=torch.int32, device=fast_device)
    aiter.cp_gather_indexer_k_quant_cache(cache, codes, scales, table, bounds, preshuffle)
    assert_codes(QTensor(codes[:45], scales[:45], "row"), k.double(), pow2=True)
    assert codes[45:].float().isnan().all()


X, WEIGHT = torch.ones(4, 256), torch.ones(256)
CODES, SCALES = outputs(X, 4, 2)
WRONG = {
    "out must have a floating type": lambda: aiter.rmsnorm_quant(X.char(), X, SCALES, WEIGHT, 0.1),
    r"scale must have shape \(4, 1\)": lambda: aiter.rmsnorm_quant(CODES, X, SCALES, WEIGHT, 0.1),
    r"scale must have shape \(4, 2\)": lambda: aiter.dynamic_per_group_scaled_quant(
        CODES, X, SCALES.view(2, 4), 128, False
    ),
    "use_model_sensitive_rmsnorm must be 0": lambda: aiter.rmsnorm2d_fwd_with_dynamicquant(
        CODES, X, SCALES, WEIGHT, 0.1, 1
    ),
    "num_rows must be None": lambda: aiter.dynamic_per_group_scaled_quant(
        CODES, X, SCALES, 128, num_rows=WEIGHT
    ),
    "k and k_out must both": lambda: aiter.fused_qk_rmsnorm_group_quant(
        CODES, SCALES, X, WEIGHT, k=X
    ),
    "when there is no residual": lambda: aiter.fused_qk_rmsnorm_group_quant(
        CODES, SCALES, X, WEIGHT, q_res_out=X
    ),
    "quant_dtype must be.*float4": lambda: aiter.per_1x32_mx_quant_hip(X),
    "qType must be one of": lambda: aiter.get_torch_quant(QuantType.per_1x32)(X),
    "shuffle_scale needs": lambda: triton.fused_clamp_act_mul(X, shuffle_scale=True),
    "must be ROUND_UP": lambda: triton.downcast_to_mxfp(
        X, E4M3, 1, triton.DequantScaleRoundingMode.ROUND_DOWN
    ),
}


@pytest.mark.parametrize("message", WRONG)
def test_the_error_names_the_argument(message):
    with pytest.raises((TypeError, ValueError), match=message):
        WRONG[message]()


def adapters_that_write(x, weight):
    (codes, scales), sums = outputs(x, len(x), 2), torch.empty_like(x)
    aiter.add_rmsnorm_quant(codes, x, x, sums, scales, weight, 0.1, 128, True)
    other, by_token = outputs(x, len(x), 1)
    aiter.dynamic_per_token_scaled_quant(other, x, by_token)
    options = {"dtype_quant": E4M3, "quant_block_size": 32, "scale_dtype_fmt": "ue8m0"}
    gated = triton.fused_clamp_act_mul(x, shuffle_scale=True, **options)
    mx, mx_scales = triton.dynamic_mxfp8_quant(x)
    product = triton.gemm_afp8wfp8(mx, mx, mx_scales, mx_scales, w_scale_group_size=RUNS)
    return codes, scales, sums, other, by_token, *gated, product


def test_compiled_calls_give_the_same_bits(default_device):
    x, _, weight = inputs_of((5, 256), default_device)
    compiled = torch.compile(adapters_that_write, fullgraph=True, backend="aot_eager")
    for found, expected in zip(compiled(x, weight), adapters_that_write(x, weight), strict=True):
        assert_same(found.float(), expected.float())
