"""The products with block scales, and those of `aiter.ops.triton`."""

import pytest
import torch

import fp8kit
from fp8kit import QTensor
from fp8kit.check.oracles import oracle
from fp8kit.compat import aiter
from fp8kit.compat.aiter import triton
from fp8kit.compat.torch import scaled_mm
from tests.compat.layouts import by_column, microscaled, tiled
from tests.compat.test_aiter import BF16, FP32, operands, shuffled_by_formula
from tests.support import E4M3, assert_close, assert_product, assert_same, random_operand

BLOCKS, RUNS = ((1, 128), (128, 128)), (1, 32)
SPLIT = {"config": {"NUM_KSPLIT": 4}, "skip_reduce": True}


def folded(weight):
    return shuffled_by_formula(weight).view(weight.shape[0] // 16, -1)


def empty(*shape, like):
    return torch.full(shape, torch.nan, device=like.device)


READERS_BY_COLUMN = {
    "bpreshuffle": lambda x, w, xs, ws: aiter.gemm_a8w8_blockscale_bpreshuffle(x, w, xs, ws, FP32),
    "asm": lambda x, w, xs, ws: aiter.gemm_a8w8_blockscale_bpreshuffle_asm(
        x, w, empty(len(x), len(w), like=x), xs, ws
    ),
    "cktile": lambda x, w, xs, ws: aiter.gemm_a8w8_blockscale_cktile_tune(
        x, w, xs, ws, empty(len(x), len(w), like=x), preshuffleB=True
    ),
    "triton": lambda x, w, xs, ws: triton.gemm_a8w8_blockscale_preshuffle(
        x, w.view(len(w) // 16, -1), xs, ws, FP32
    ),
}


@pytest.mark.parametrize("m", [1, 3, 5])  # with 3 the scales are square
@pytest.mark.parametrize("reader", READERS_BY_COLUMN)
def test_scales_beside_a_shuffled_weight_lie_by_column(fast_device, reader, m):
    x, w = operands(m, 144, 384, fast_device, BLOCKS)
    for scale in (by_column(x.scale), x.scale.t().contiguous().t()):
        result = READERS_BY_COLUMN[reader](x.data, shuffled_by_formula(w.data), scale, w.scale)
        assert_product(result, x, w)


def quantized(x, **flags):
    return aiter.per_group_quant_hip(x, quant_dtype=E4M3, **flags)


def uneven(m, device):
    return (torch.randn(m, 3, 128) * 4 ** torch.randn(m, 3, 1)).flatten(1).to(device)


def through_a_shuffled_weight(x, weight, scale):
    codes, scales = quantized(x, transpose_scale=True)
    return (
        aiter.gemm_a8w8_blockscale_bpreshuffle(codes, weight, scales, scale, FP32),
        aiter.gemm_a8w8_blockscale(codes, weight, scales, scale, FP32, isBpreshuffled=True),
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_a_quantisers_transposed_scales_are_read_rightly(default_device, compiled):
    x, w = uneven(5, default_device), random_operand((32, 384), BLOCKS[1], device=default_device)
    call = through_a_shuffled_weight
    call = torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call
    for result in call(x, shuffled_by_formula(w.data), w.scale):
        assert_product(result, QTensor(*quantized(x), BLOCKS[0]), w)


def written(x):
    out, scales = torch.empty_like(x, dtype=E4M3), x.new_empty(len(x), 3)
    aiter.rmsnorm_quant(out, x, scales, x[0], 1e-6, 128, shuffle_scale=True)
    return out, scales


@pytest.mark.parametrize("m", [3, 5])
@pytest.mark.parametrize(
    "writer",
    [
        lambda x: quantized(x, transpose_scale=True),
        lambda x: aiter.fused_rms_fp8_group_quant(x, x[0], 1e-6, transpose_scale=True)[0],
        lambda x: triton.fused_clamp_act_mul(
            x.repeat(1, 2), dtype_quant=E4M3, transpose_scale=True
        ),
        written,
    ],
)
def test_no_call_reads_transposed_scales_by_row(writer, m):
    (codes, scales), w = writer(uneven(m, "cpu")), random_operand((128, 384), BLOCKS[1])
    readers = (
        lambda s: aiter.gemm_a8w8_blockscale(codes, w.data, s, w.scale),
        lambda s: triton.gemm_a8w8_blockscale(codes, w.data, s, w.scale),
        lambda s: triton.gemm_a8w8_blockscale_preshuffle(
            codes, folded(w.data), s, w.scale, is_x_scale_tranposed=False
        ),
        lambda s: triton.fp8_legacy_to_mxfp8(codes, s),
        lambda s: scaled_mm(codes, w.data.t(), s, w.scale.t(), out_dtype=BF16),
    )
    for reader in readers:
        for given in (scales, scales.view(m, 3), scales.detach()):
            with pytest.raises(ValueError, match="must hold plain scales; got transposed"):
                reader(given)
    true = scales.view(3, m).t()
    assert_product(readers[0](true), QTensor(codes, true, BLOCKS[0]), w)


def test_transposed_scales_are_refused_in_a_graph_too():
    (codes, scales), w = written(uneven(5, "cpu")), random_operand((128, 384), BLOCKS[1])
    call = torch.compile(aiter.gemm_a8w8_blockscale, fullgraph=True, backend="aot_eager")
    unmarked_view = torch.empty(0).set_(scales.untyped_storage()).view(scales.shape)
    with pytest.raises(ValueError, match="got transposed"):
        call(codes, w.data, unmarked_view, w.scale)
    with pytest.raises(torch._dynamo.exc.Unsupported, match="got transposed"):  # while tracing
        call(codes, w.data, scales.clone(), w.scale)


@pytest.mark.parametrize("reader", READERS_BY_COLUMN)
def test_no_call_reads_a_quantisers_plain_scales_by_column(reader):
    (codes, scales), w = quantized(uneven(5, "cpu")), random_operand((32, 384), BLOCKS[1])
    with pytest.raises(ValueError, match="must hold transposed scales; got plain"):
        READERS_BY_COLUMN[reader](codes, shuffled_by_formula(w.data), scales, w.scale)


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("reader", READERS_BY_COLUMN)
def test_a_slice_of_transposed_scales_is_refused(reader, rows):
    codes, scales = quantized(uneven(5, "cpu"), transpose_scale=True)
    w = random_operand((32, 384), BLOCKS[1])
    with pytest.raises(ValueError, match="A slice of transposed"):
        READERS_BY_COLUMN[reader](codes[:rows], w.data, scales[:rows], w.scale)


def test_one_tile_is_its_own_plain_order():
    x, w = microscaled((32, 128), RUNS, "cpu"), microscaled((32, 128), RUNS, "cpu")
    codes = aiter.shuffle_mxfp8fp4_a(x.data), aiter.shuffle_mxfp8fp4_b(w.data)
    scales = [aiter.shuffle_mxfp8fp4_scale(each.scale) for each in (x, w)]
    assert_product(aiter.gemm_a8w8_mxfp8(*codes, *scales), x, w)


def test_a_buffer_of_scales_is_read_as_it_was_last_written():
    x, w = uneven(5, "cpu"), random_operand((32, 384), BLOCKS[1])
    codes, scales = written(x)
    aiter.dynamic_per_group_scaled_quant(codes, x, scales, 128, shuffle_scale=False)
    result = aiter.gemm_a8w8_blockscale(codes, w.data, scales, w.scale)
    assert_product(result, QTensor(*quantized(x), BLOCKS[0]), w)


def test_products_with_scales_for_rows(fast_device):
    x, w = operands(5, 32, 32, fast_device)
    bias, y = torch.randn(32, device=fast_device), empty(5, 32, like=x.data)
    scales = x.scale[:, 0], w.scale.t()
    assert triton.gemm_a8w8(x.data, w.data, *scales, bias, y=y) is y
    assert_product(y, x, w, bias)
    assert_product(triton.gemm_a8w8_preshuffle(x.data, folded(w.data), *scales, bias), x, w, bias)
    assert_product(triton.gemm_a8w8_per_token_scale(x.data, w.data, *scales), x, w)
    partial = triton.gemm_a8w8(x.data, w.data, *scales, **SPLIT)
    assert (partial.ndim, partial.dtype) == (3, FP32)
    assert_product(partial.sum(0), x, w)

    x, w = operands(5, 32, 32, fast_device, ("tensor", "tensor"))
    aiter.wvSplitKQ(w.data, x.data, y, w.scale, x.scale, 80)
    assert_product(y, x, w)


@pytest.mark.parametrize("prequant", [False, True])
def test_a_wide_input_by_block_scales(fast_device, prequant):
    x, w = uneven(5, fast_device), random_operand((144, 384), BLOCKS[1], device=fast_device)
    x = x.bfloat16()
    values = oracle.quantized_values(x, E4M3, 1, 128).to(x.device) if prequant else x.double()
    for call, weight in (
        (triton.gemm_a16w8_blockscale, w.data),
        (triton.gemm_a16w8_blockscale_preshuffle, folded(w.data)),
    ):
        result = call(x, weight, w.scale, FP32, prequant=prequant)
        assert oracle.relative_error(result, values @ oracle.values(w).T) < 5e-3


def test_products_with_a_neighbouring_step(fast_device):
    x, w = operands(5, 48, 256, fast_device, BLOCKS)
    arguments, exact = (x.data, w.data, x.scale, w.scale), oracle.product(x, w)
    term = torch.randn(5, 48, device=fast_device)
    mul_add = triton.fused_gemm_a8w8_blockscale_mul_add
    assert_close(mul_add(*arguments, 3, term, FP32), 3 * exact + term, 1e-3)
    assert_close(mul_add(*arguments, 3, term, FP32, fuse_type=1), exact + 3 * term, 1e-3)

    tail, heads = term[:, :6].reshape(5, 3, 2), exact.view(5, 3, 16)
    for first, second in (
        triton.fused_gemm_a8w8_blockscale_split_cat(x.data, w.data, tail, *arguments[2:], 10, 6),
        triton.fused_gemm_a8w8_blockscale_preshuffle_split_cat(
            x.data, folded(w.data), tail, by_column(x.scale), w.scale, 10, 6
        ),
    ):
        assert_close(first, torch.cat([heads[..., :10], tail], 2), 1e-3)
        assert_close(second, heads[..., 10:], 1e-3)

    a, b = torch.randn(5, 64, device=fast_device), torch.randn(48, 64, device=fast_device)
    narrow, wide = triton.fused_gemm_a8w8_blockscale_a16w16(*arguments, a, b, term[0], term[1])
    assert_product(narrow, x, w, term[0])
    assert_close(wide, a.double() @ b.double().T + term[1], 1e-3)
    wide, codes, scales = triton.fused_gemm_a16w16_quant_x(a, b, activation="relu")
    assert_close(wide, (a.double() @ b.double().T).relu(), 1e-3)
    found = oracle.values(QTensor(codes, scales.view(torch.float8_e8m0fnu), RUNS))
    assert_same(found, oracle.microscaled_values(a, E4M3))


def test_microscaled_products(fast_device):
    x, w = microscaled((6, 256), RUNS, fast_device), microscaled((48, 256), RUNS, fast_device)
    shuffled, bytes_ = shuffled_by_formula(w.data), x.scale.view(torch.uint8)
    tiles = tiled(x.scale, 32, 4), tiled(w.scale, 32, 4)
    assert_same(aiter.shuffle_mxfp8fp4_scale(bytes_), tiles[0].view(torch.uint8))
    assert_same(aiter.shuffle_mxfp8fp4_a(x.data).float(), tiled(x.data, 2, 128).float())
    for result in (
        aiter.gemm_a8w8_mxfp8(tiled(x.data, 2, 128), shuffled, *tiles),
        aiter.gemm_a8w8_mxfp8(x.data, aiter.shuffle_mxfp8fp4_b(w.data), *tiles, a_preshuffle=False),
        aiter.gemm_a8w8_mxfp8_bpreshuffle(x.data, shuffled, x.scale, w.scale),
        aiter.gemm_a8w8_blockscale_bpreshuffle(x.data, shuffled, x.scale, w.scale),
        triton.gemm_afp8wfp8(x.data, w.data, bytes_, w.scale, w_scale_group_size=RUNS),
    ):
        assert_product(result, x, w)
    w = microscaled((144, 256), BLOCKS[1], fast_device)
    result = triton.gemm_afp8wfp8_preshuffle(x.data, shuffled_by_formula(w.data), bytes_, w.scale)
    assert_product(result, x, w)


def batch_products(x, w):
    return oracle.values(x) @ oracle.values(w).mT


@pytest.mark.parametrize("blocks", [BLOCKS, (RUNS, (32, 32))])
def test_batches_with_e8m0_scales(fast_device, blocks):
    x = microscaled((3, 5, 256), blocks[0], fast_device)
    w = microscaled((3, 160, 256), blocks[1], fast_device)
    codes, scales, out = x.data.transpose(0, 1), x.scale.transpose(0, 1), empty(3, 5, 160, like=x)
    aiter.bmm_a8w8_mxscale_opus(codes, w.data, scales, w.scale, out.transpose(0, 1))
    for result in (
        out.transpose(0, 1),
        aiter.batched_gemm_a8w8_mxscale(codes, w.data, scales, w.scale),
        aiter.batched_gemm_a8w8_mxscale_bpreshuffle(
            codes, shuffled_by_formula(w.data), scales, w.scale
        ),
    ):
        assert_close(result.transpose(0, 1), batch_products(x, w), 1e-3)


def test_deepgemm_writes_only_the_rows_in_use(fast_device):
    x, w = (random_operand((3, rows, 64), device=fast_device) for rows in (5, 32))
    counts, out = torch.tensor([2, 0, 5], device=fast_device), empty(3, 5, 32, like=x).fill_(7)
    aiter.deepgemm(x.data, shuffled_by_formula(w.data), out, counts, x.scale, w.scale)
    expected = batch_products(x, w)
    expected[0, 2:] = expected[1] = 7
    assert_close(out, expected, 1e-3)


def test_batches_that_are_quantised_on_the_way(fast_device):
    x, w = uneven(6, fast_device), random_operand((2, 24, 384), "tensor", device=fast_device)
    bias = torch.randn(2, 1, 24, device=fast_device)
    call = triton.batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant
    result = call(x.view(3, 2, -1), w.data, w.scale, 128, bias, FP32, None, None, True, True)
    values = oracle.quantized_values(x, E4M3, 1, 128).to(x.device).view(3, 2, -1).transpose(0, 1)
    assert_close(result.transpose(0, 1), values @ oracle.values(w).mT + bias, 1e-3)


X, W = operands(4, 32, 256, "cpu", BLOCKS)
PLAIN, TRUE = (X.data, W.data, X.scale, W.scale), X.scale.t().contiguous().t()
ONE, BYTES = torch.ones(1), torch.zeros(32, 8, dtype=torch.uint8)
WRONG = {
    "x_scale must lie by column": lambda: aiter.gemm_a8w8_blockscale_bpreshuffle(
        X.data, W.data, torch.ones(4, 4)[:, :2], W.scale
    ),
    "out must be of type dtype": lambda: aiter.gemm_a8w8_blockscale_bpreshuffle(
        X.data, W.data, TRUE, W.scale, out=torch.empty(4, 32)
    ),
    r"Out must have shape \(4, 32\)": lambda: aiter.gemm_a8w8_blockscale_ck(*PLAIN, ONE),
    "w must be in plain order": lambda: triton.gemm_a8w8_blockscale(
        X.data, aiter.shuffle_weight(W.data), X.scale, W.scale
    ),
    "skip_reduce must be False": lambda: triton.gemm_a8w8(*PLAIN[:2], ONE, ONE, ONE, **SPLIT),
    "fuse_type must be": lambda: triton.fused_gemm_a8w8_blockscale_mul_add(
        *PLAIN, 1, 1, fuse_type=2
    ),
    "w_scale must hold plain scales; got swizzled": lambda: aiter.gemm_a8w8_mxfp8_bpreshuffle(
        X.data, W.data, BYTES[:4], aiter.shuffle_mxfp8fp4_scale(BYTES)
    ),
}


@pytest.mark.parametrize("message", WRONG)
def test_the_error_names_the_argument(message):
    with pytest.raises((TypeError, ValueError), match=message):
        WRONG[message]()


def test_a_qtensor_refuses_transposed_scales():
    codes, scales = quantized(torch.randn(6, 384), transpose_scale=True)
    with pytest.raises(ValueError, match="must hold plain scales"):
        fp8kit.QTensor(codes, scales, (1, 128))
