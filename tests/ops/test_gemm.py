from unittest import mock

import pytest
import torch

import fp8kit
from fp8kit import QTensor
from fp8kit.check.oracles import oracle
from fp8kit.ops.gemm.joined import joined_gemm
from tests.conftest import SLOW_ON_INTERPRETER
from tests.support import (
    BLOCKS,
    BLOCKWISE,
    E4M3,
    E4M3FNUZ,
    E5M2,
    FORMATS,
    INF,
    NAN,
    ROW,
    assert_product,
    assert_same,
    exact_operand,
    from_codes,
    inside_nans,
    name_of,
    random_operand,
    row_and_block_scales,
)

few_and_many_rows = pytest.mark.parametrize("m", [5, 300])


def operands(m, n, k, device, blocks=ROW, **options):
    return (
        random_operand((m, k), blocks[0], device=device, **options),
        random_operand((n, k), blocks[1], device=device, **options),
    )


def product(a, b, **options):
    """Into memory that starts as NaN, so that a cell left unwritten shows."""
    out = torch.full((*a.shape[:-1], b.shape[0]), NAN, device=a.device)
    assert fp8kit.gemm(a, b, out_dtype=torch.float32, out=out, **options) is out
    return out


@pytest.mark.parametrize("a_block", BLOCKS, ids=name_of)
@pytest.mark.parametrize(
    "b_block",
    [pytest.param(each, marks=SLOW_ON_INTERPRETER * (each != "row")) for each in BLOCKS],
    ids=name_of,
)
def test_every_pair_of_blocks(device, a_block, b_block):
    a, b = operands(133, 144, 272, device, (a_block, b_block))
    assert_product(product(a, b), a, b)


@pytest.mark.parametrize("a_dtype", FORMATS, ids=name_of)
@pytest.mark.parametrize("b_dtype", FORMATS, ids=name_of)
@row_and_block_scales
def test_every_pair_of_formats(device, a_dtype, b_dtype, blocks):
    a = random_operand((33, 272), blocks[0], a_dtype, device)
    b = random_operand((144, 272), blocks[1], b_dtype, device)
    assert_product(product(a, b), a, b)


@pytest.mark.parametrize("dtype", FORMATS, ids=name_of)
@pytest.mark.parametrize(("k", "place"), [(32, 0), (32, 5), (32, 18), (32, 31), (31, 3)])
def test_every_code_keeps_its_value(device, dtype, k, place):
    codes = torch.zeros(256, k, dtype=torch.uint8)
    codes[:, place] = torch.arange(256)
    every_code = QTensor(from_codes(codes, dtype, device), torch.ones((), device=device), "tensor")
    ones = exact_operand(torch.ones(1, k), device, dtype=dtype)
    assert_same(product(every_code, ones).flatten(), oracle.code_values(dtype))
    assert_same(product(ones, every_code).flatten(), oracle.code_values(dtype))


@pytest.mark.parametrize(
    "shape",
    [
        (0, 16, 128), (16, 0, 128), (3, 5, 0), (1, 1, 1), (1, 1, 16), (1, 257, 1), (7, 3, 100),
        (4, 64, 128), (65, 129, 131), (257, 72, 400), (2, 48, 4112),
    ],
    ids=name_of,
)  # fmt: skip
@row_and_block_scales
@pytest.mark.ragged
def test_shapes_from_empty_to_odd(device, shape, blocks):
    a, b = operands(*shape, device, blocks)
    bias = torch.randn(shape[1], device=device)
    assert_product(product(a, b, bias=bias), a, b, bias)


def test_the_bound_holds_on_a_single_output_whose_terms_cancel(device):
    a, b = operands(1, 64, 1024, device)
    smallest = int((oracle.product(a, b) / b.scale.T).abs().argmin())
    b = QTensor(b.data[smallest : smallest + 1], b.scale[smallest : smallest + 1], "row")
    assert_product(product(a, b), a, b)


def test_k_of_zero_gives_zeros(device):
    assert_same(product(*operands(3, 5, 0, device)), torch.zeros(3, 5))


@pytest.mark.parametrize("block", BLOCKS, ids=name_of)
@pytest.mark.ragged
def test_leading_dimensions_are_a_batch(device, block):
    a = random_operand((2, 3, 7, 144), block, device=device)
    b = random_operand((16, 144), device=device)
    assert_product(product(a, b), a, b)


def test_a_vector_is_one_row(device):
    a, b = random_operand((48,), device=device), random_operand((16, 48), device=device)
    assert_product(fp8kit.gemm(a, b), a, b)


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float16], ids=name_of)
@few_and_many_rows
def test_the_result_is_rounded_once_after_the_bias(device, out_dtype, m):
    a = exact_operand(torch.randint(-4, 5, (m, 64)), device, scale=0.125)
    b = exact_operand(torch.randint(-4, 5, (80, 64)), device)
    bias = (torch.randint(-(2**15), 2**15, (80,)) / 2**12).to(device)
    result = fp8kit.gemm(a, b, bias=bias, out_dtype=out_dtype)
    assert result.dtype == out_dtype
    assert_same(result, oracle.product(a, b, bias).to(out_dtype))


def test_sums_of_positive_data_do_not_drift(device):
    a, b = operands(4, 16, 32768, device, positive=True)
    assert_product(product(a, b), a, b, tolerance=1e-3)


@pytest.mark.parametrize("rows", [1, 4])
def test_small_terms_survive_a_large_one(device, rows):
    a = exact_operand([[256] + [1] * 4096 + [0] * 15] * rows, device)
    # Hopper's FP8 units may drop what shares its run of 128 with the large term, but no more.
    allowed_loss = 127 if fp8kit.explain(a, a).fp8_units else 0
    assert 69632 - allowed_loss <= product(a, a)[-1, -1].item() <= 69632


@few_and_many_rows
def test_fast_accumulation_is_close_on_short_sums(device, m):
    a, b = operands(m, 80, 512, device)
    assert_product(product(a, b, fast_accum=True), a, b, tolerance=2e-3)


@pytest.mark.parametrize("blocks", [ROW, BLOCKWISE, ("column", "row")], ids=name_of)
@pytest.mark.parametrize("exponents", [(60, -60), (-60, 60), (-60, -60), (60, 40)], ids=name_of)
def test_scales_far_from_one(device, blocks, exponents):
    a, b = (
        QTensor(side.data, side.scale * 2.0 ** (exponent + 6), side.block)
        for side, exponent in zip(operands(33, 144, 272, device, blocks), exponents, strict=True)
    )
    assert_product(product(a, b), a, b)


@pytest.mark.parametrize(("k", "padding"), [(130, 3), (144, 16), (130, 15)])
@few_and_many_rows
def test_nothing_beyond_the_operands_is_read(device, m, k, padding):
    a, b = (
        QTensor(
            inside_nans(torch.ones(rows, k, device=device).to(E4M3), 2, padding),
            torch.ones((), device=device),
            "tensor",
        )
        for rows in (m, 5)
    )
    assert_same(product(a, b), torch.full((m, 5), k))


@row_and_block_scales
@few_and_many_rows
@pytest.mark.ragged
def test_scales_bias_and_out_may_be_strided(device, blocks, m):
    a, b = (
        QTensor(
            side.data, torch.stack([side.scale.T * NAN, side.scale.T], -1)[..., 1].T, side.block
        )
        for side in operands(m, 144, 272, device, blocks)
    )
    bias = torch.randn(144, 3, device=device, dtype=torch.bfloat16)[:, 1]
    canvas = torch.full((146, 2 * m + 2), INF, device=device, dtype=torch.bfloat16)
    out = canvas[1:-1, 1:-1:2].T
    fp8kit.gemm(a, b, bias=bias, out=out)
    assert_product(out, a, b, bias)
    assert canvas.isfinite().sum() == out.numel()


@pytest.mark.parametrize("n", [72, 75])
@few_and_many_rows
def test_out_inside_a_wider_buffer_leaves_its_neighbours_alone(device, m, n):
    a, b = operands(m, n, 144, device)
    canvas = torch.full((m + 2, 96), INF, device=device, dtype=torch.bfloat16)
    out = fp8kit.gemm(a, b, out=canvas[1:-1, 8 : 8 + n])
    assert_product(out, a, b)
    assert canvas.isfinite().sum() == out.numel()


def test_out_may_be_a_batch_that_cannot_be_flattened(device):
    a, b = random_operand((2, 3, 32), device=device), random_operand((16, 32), device=device)
    out = torch.full((3, 2, 16), NAN, device=device).transpose(0, 1)
    fp8kit.gemm(a, b, out_dtype=torch.float32, out=out)
    assert_product(out, a, b)


def test_the_bias_may_be_a_row_of_out(device):
    a, b = operands(300, 16, 32, device)
    out = torch.randn(300, 16, device=device)
    bias = out[0].clone()
    fp8kit.gemm(a, b, bias=out[0], out_dtype=torch.float32, out=out)
    assert_product(out, a, b, bias)


@pytest.mark.parametrize("block", ["row", "column", (128, 128)], ids=name_of)
@pytest.mark.parametrize("dtype", [E4M3, E4M3FNUZ], ids=name_of)
@pytest.mark.ragged
def test_transposed_operands(device, block, dtype):
    a = random_operand((272, 48), block, dtype, device).mT
    b = random_operand((272, 144), block, dtype, device).mT
    assert_product(product(a, b), a, b)


@pytest.mark.gpu
@pytest.mark.ragged
@row_and_block_scales
@pytest.mark.parametrize(("k", "copied"), [(523, "ab"), (528, "a")])
def test_large_unaligned_operands_run_on_aligned_copies(blocks, k, copied):
    own = fp8kit.fp8_dtype("cuda")
    b, bias = random_operand((1040, k), blocks[1], own, "cuda"), torch.randn(1040, device="cuda")
    for rows in (515, 700):
        a = random_operand((rows, k), blocks[0], own, "cuda")
        a = QTensor(inside_nans(a.data, 1, 3), a.scale, a.block)
        assert fp8kit.explain(a, b).copied == copied
        assert_product(fp8kit.gemm(a, b, bias=bias), a, b, bias)


@pytest.mark.hopper
def test_joined_products_align_their_input_first():
    a, *weights = (random_operand((rows, 512), "row", E4M3, "cuda") for rows in (8, 128, 128))
    a = QTensor(inside_nans(a.data, 1, 3), a.scale, a.block)
    assert fp8kit.explain(a, weights[0]).copied == "a"
    for result, b in zip(joined_gemm(a, weights, torch.float32).chunk(2, 1), weights, strict=True):
        assert_product(result, a, b)


@pytest.mark.hopper
def test_few_rows_are_joined_even_where_one_weight_would_get_another_kernel():
    a, *weights = (random_operand((rows, 4096), "row", E4M3, "cuda") for rows in (64, 3072, 1024))
    assert (
        fp8kit.explain(a, random_operand((4096, 4096), "row", E4M3, "cuda")).kernel == "persistent"
    )
    with mock.patch("fp8kit.ops.gemm.joined.launch_gemm") as apart:
        results = joined_gemm(a, weights, torch.float32).split([3072, 1024], 1)
    apart.assert_not_called()
    for result, b in zip(results, weights, strict=True):
        assert_product(result, a, b)


def test_a_row_repeated_with_stride_zero(device):
    row, b = operands(1, 16, 64, device)
    a = QTensor(row.data.expand(300, 64), row.scale, "row")
    assert_product(product(a, b), a, b)


@pytest.mark.parametrize("shape", [(5, 37, 100), (48, 48, 144), (300, 144, 256)], ids=name_of)
@pytest.mark.parametrize("blocks", [ROW, BLOCKWISE, ("tensor", "tensor")], ids=name_of)
@pytest.mark.parametrize("dtype", [E4M3, E4M3FNUZ], ids=name_of)
@pytest.mark.ragged
def test_preshuffled_codes_give_the_same_product(device, shape, blocks, dtype):
    a, b = operands(*shape, device, blocks, dtype=dtype)
    assert_product(product(a, b.preshuffle()), a, b)
    assert_product(product(a.preshuffle(), b), a, b)


@pytest.mark.parametrize("k", [100, 144])
def test_the_padding_of_preshuffled_codes_is_not_read(device, k):
    a, b = operands(5, 37, k, device)
    padding = QTensor(torch.ones_like(b.data.float()).to(E4M3), b.scale, "row").preshuffle().data
    shuffled = b.preshuffle()
    shuffled.data.view(torch.uint8).masked_fill_(padding.view(torch.uint8) == 0, 0x7F)
    assert_product(product(a, shuffled), a, b)


def test_kernels_read_preshuffled_weights_without_a_copy(device, monkeypatch):
    a, b = operands(5, 48, 160, device)
    shuffled = b.preshuffle()
    if fp8kit.explain(a, shuffled).backend != "reference":
        monkeypatch.delattr(fp8kit.preshuffle, "unshuffle")
    assert_product(product(a, shuffled), a, b)


def test_preshuffled_codes_may_be_a_batch_or_a_strided_view(device):
    a, b = random_operand((2, 5, 64), device=device), random_operand((32, 64), device=device)
    view = inside_nans(b.preshuffle().data, 1, 16)
    strided = QTensor(view, b.scale, "row", preshuffled=True)
    assert_product(product(a.preshuffle(), strided), a, b)
    assert "first copied" in fp8kit.explain(a, strided).reason


@pytest.mark.parametrize("dtype", [E4M3, E5M2, E4M3FNUZ], ids=name_of)
@few_and_many_rows
def test_a_nan_reaches_its_own_row_and_column_only(device, dtype, m):
    x, weight = torch.randn(m, 144, device=device), torch.randn(80, 144, device=device)
    x[2, 7], weight[79, 143] = NAN, INF
    expected = torch.zeros(m, 80, dtype=torch.bool)
    expected[2], expected[:, 79] = True, True
    result = product(fp8kit.quantize(x, dtype), fp8kit.quantize(weight, dtype))
    assert_same(~result.isfinite(), expected)


def test_autocast_and_tf32_settings_do_not_reach_the_product(device):
    a, b = operands(64, 144, 272, device, BLOCKWISE)
    c, d = operands(64, 144, 272, device)
    expected = product(a, b), product(c, d)
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, torch.bfloat16):
            results = product(a, b), product(c, d)
    finally:
        torch.set_float32_matmul_precision("highest")
    for result, exact in zip(results, expected, strict=True):
        assert oracle.relative_error(result, exact.double()) < 1e-6


def test_an_aligned_view_of_unaligned_storage():
    a, b = operands(5, 16, 64, "cpu")
    storage = torch.frombuffer(bytearray(2048), dtype=torch.uint8, offset=1)
    codes = storage[-storage.data_ptr() % 16 :][:1024].view(16, 64).copy_(b.data.view(torch.uint8))
    b = QTensor(codes.view(E4M3), b.scale, "row")
    assert "unaligned" in fp8kit.explain(a, b, target="gfx1100").reason
