import pytest
import torch

import fp8kit
from fp8kit import QTensor, grouped_gemm
from tests.support import (
    BLOCKS,
    BLOCKWISE,
    E4M3,
    E4M3FNUZ,
    E5M2,
    E5M2FNUZ,
    FORMATS,
    NAN,
    ROW,
    assert_grouped_product,
    assert_same,
    exact_operand,
    inside_nans,
    name_of,
    offsets_of,
    random_operand,
    row_and_block_scales,
    strided,
)

pytestmark = pytest.mark.usefixtures("poisoned_allocations")

FP32 = torch.float32
RAGGED = [3, 0, 18, 1]
INT32_MAX = 2**31 - 1


def operands(sizes, n, k, device, blocks=ROW, dtypes=(E4M3, E4M3), unused=0):
    return (
        random_operand((sum(sizes) + unused, k), blocks[0], dtypes[0], device),
        random_operand((len(sizes), n, k), blocks[1], dtypes[1], device),
        offsets_of(sizes, device),
    )


def check(a, b, offsets, bias=None):
    result = grouped_gemm(a, b, offsets, bias=bias, out_dtype=FP32)
    assert_grouped_product(result, a, b, offsets, bias)
    return result


def bias_for(b, dtype=FP32):
    return torch.randn(b.shape[:2], device=b.device, dtype=dtype)


def test_each_group_meets_its_own_matrix(device):
    a = exact_operand([[1, 1], [2, 2], [4, 4], [NAN, NAN]], device)
    b = exact_operand(torch.eye(2) * torch.tensor([1, 2, 4]).view(3, 1, 1), device)
    result = grouped_gemm(a, b, offsets_of([2, 0, 1], device))
    assert result.dtype == torch.bfloat16
    assert_same(result, [[1, 1], [2, 2], [16, 16], [0, 0]])


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("sizes", "unused", "n", "k"),
    [
        ([0, 0, 5, 0, 0, 70, 1, 0], 0, 48, 144),
        ([33], 0, 17, 131),
        ([1], 0, 1, 1),
        ([2, 3], 140, 16, 32),
        ([0, 0, 0], 9, 16, 32),
        ([0, 0, 0], 0, 16, 32),
        ([], 9, 16, 32),
        ([], 0, 16, 32),
        (RAGGED, 2, 0, 32),
        (RAGGED, 2, 16, 0),
        ([1, *[0] * 126, 2, 0, 3], 1, 16, 16),
    ],
    ids=lambda value: f"{len(value)}groups" if isinstance(value, list) else None,
)
@row_and_block_scales
def test_any_sizes(fast_device, sizes, unused, n, k, blocks):
    a, b, offsets = operands(sizes, n, k, fast_device, blocks, unused=unused)
    check(a, b, offsets, bias_for(b))


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("sizes", "k", "blocks", "dtype", "shuffled"),
    [
        ([1, *[0] * 127, 67, 2], 32, ROW, E4M3, False),
        ([17, 0, 2], 131, BLOCKWISE, E4M3FNUZ, True),
    ],
    ids=["row", "block"],
)
def test_ragged_and_empty_groups_with_a_bias(device, sizes, k, blocks, dtype, shuffled):
    a, b, offsets = operands(sizes, 19, k, device, blocks, (dtype, dtype), unused=3)
    a.scale[-3:] = NAN
    check(a, b.preshuffle() if shuffled else b, offsets, bias_for(b))


@pytest.mark.ragged
@pytest.mark.parametrize("edge", [16, 64, 128, 192, 256])
@pytest.mark.parametrize("shape", [(144, 272), (130, 131)], ids=name_of)
@row_and_block_scales
def test_every_size_and_end_around_an_edge(fast_device, edge, shape, blocks):
    sizes = [edge - 1, 1, 1, edge - 1, edge, 0, edge + 1]
    a, b, offsets = operands(sizes, *shape, fast_device, blocks, unused=edge + 1)
    check(a, b, offsets, bias_for(b))


@pytest.mark.ragged
@row_and_block_scales
def test_many_small_groups(fast_device, blocks):
    a, b, offsets = operands(torch.randint(4, (130,)).tolist(), 16, 144, fast_device, blocks)
    check(a, b, offsets, bias_for(b))


@pytest.mark.ragged
@pytest.mark.parametrize(
    "blocks", list(zip(BLOCKS, BLOCKS[3:] + BLOCKS[:3], strict=True)), ids=name_of
)
def test_every_block_on_either_side(fast_device, blocks):
    check(*operands([4, 0, 7], 9, 131, fast_device, blocks, unused=1))


@pytest.mark.parametrize("a_block", BLOCKS, ids=name_of)
def test_every_pair_of_blocks_with_groups_that_start_inside_one(fast_device, a_block):
    a, offsets = random_operand((140, 144), a_block, device=fast_device), [100, 0, 37]
    for b_block in BLOCKS:
        b = random_operand((3, 130, 144), b_block, device=fast_device)
        check(a, b, offsets_of(offsets, fast_device))


@pytest.mark.parametrize(
    "dtypes",
    [*zip(FORMATS, FORMATS, strict=True), (E5M2, E4M3), (E4M3FNUZ, E5M2FNUZ), (E4M3, E4M3FNUZ)],
    ids=name_of,
)
def test_formats(fast_device, dtypes):
    check(*operands([3, 18], 16, 144, fast_device, dtypes=dtypes))


@pytest.mark.ragged
@pytest.mark.parametrize("shape", [(32, 160), (19, 133)], ids=name_of)
@row_and_block_scales
def test_preshuffled_operands(fast_device, shape, blocks):
    a, b, offsets = operands([3, 0, 5], *shape, fast_device, blocks)
    for left in (a, a.preshuffle()):
        result = grouped_gemm(left, b.preshuffle(), offsets, out_dtype=FP32)
        assert_grouped_product(result, a, b, offsets)


def _rows_inside_nans(data, row_padding, col_padding):
    return inside_nans(data.flatten(0, -2), row_padding, col_padding).unflatten(0, data.shape[:-1])


def _first_rows(data):
    """As `data[:, :n]` of a taller stack, whose other rows are NaN."""
    codes = data.view(torch.uint8)
    taller = torch.cat([codes, torch.full_like(codes[..., :3, :], 0x7F)], -2)
    return taller[..., : data.shape[-2], :].view(data.dtype)


def _with_gaps_between_matrices(data):
    """The gap is aligned, but is no whole number of rows."""
    flat = _rows_inside_nans(data.flatten(1), 0, 16)
    return flat.unflatten(1, data.shape[1:])


VIEWS = {
    "every other": strided,
    "transposed": lambda data: data.mT.contiguous().mT,
    "groups inside rows": lambda data: data.transpose(0, 1).contiguous().transpose(0, 1),
    "aligned window": lambda data: _rows_inside_nans(data, 1, 16),
    "unaligned window": lambda data: _rows_inside_nans(data, 1, 3),
    "first rows": _first_rows,
    "gaps": _with_gaps_between_matrices,
    "expanded": lambda data: data[:1].expand(data.shape),
}


@pytest.mark.ragged
@pytest.mark.parametrize("view", VIEWS)
@row_and_block_scales
def test_views_of_the_codes(fast_device, view, blocks):
    a, b, offsets = operands([3, 0, 70], 136, 160, fast_device, blocks)
    check(QTensor(VIEWS[view](a.data), a.scale, a.block), b, offsets)
    check(a, QTensor(VIEWS[view](b.data), b.scale, b.block), offsets)


@row_and_block_scales
def test_views_of_scales_bias_and_offsets(device, blocks):
    a, b, offsets = operands([3, 0, 5], 9, 144, device, blocks)
    a, b = (QTensor(side.data, strided(side.scale), side.block) for side in (a, b))
    check(a, b, strided(offsets), strided(bias_for(b)))


@row_and_block_scales
def test_one_scale_bias_or_offset_repeated(fast_device, blocks):
    a, b, offsets = operands([3, 0, 5], 24, 144, fast_device, blocks)
    a, b = (QTensor(side.data, side.scale.flatten()[1], side.block) for side in (a, b))
    check(a, b, offsets, bias_for(b)[0].expand(3, -1))
    check(a, b, offsets[0].expand(3))


@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float16], ids=name_of)
@pytest.mark.parametrize("n", [16, 13])
def test_the_bias_is_added_before_the_one_rounding(fast_device, out_dtype, n):
    """Each sum lies at a tie, which a bias that is too small to survive alone then breaks."""
    half_step = torch.finfo(out_dtype).eps / 2
    a = exact_operand([[256, 256 * half_step, *[0] * 14]] * 2, fast_device)
    b = exact_operand(torch.ones(2, n, 16), fast_device, scale=1 / 256)
    bias = torch.tensor([[2.0**-14] * n, [-(2.0**-14)] * n]).to(fast_device, out_dtype)
    result = grouped_gemm(a, b, offsets_of([1, 1], fast_device), bias=bias, out_dtype=out_dtype)
    assert result.dtype == out_dtype
    assert_same(result, [[1 + 2 * half_step] * n, [1] * n])


@row_and_block_scales
def test_fast_accumulation(fast_device, blocks):
    a, b, offsets = operands([3, 18], 16, 528, fast_device, blocks)
    result = grouped_gemm(a, b, offsets, out_dtype=FP32, fast_accum=True)
    assert_grouped_product(result, a, b, offsets, tolerance=2e-3)


def test_long_positive_sums_are_accurate_by_default(fast_device):
    a = random_operand((70, 16384), device=fast_device, positive=True)
    b = random_operand((2, 16, 16384), device=fast_device, positive=True)
    offsets = offsets_of([5, 65], fast_device)
    result = grouped_gemm(a, b, offsets, out_dtype=FP32)
    assert_grouped_product(result, a, b, offsets, tolerance=1e-3)


@pytest.mark.parametrize("exponents", [(-60, -60), (60, -60), (-60, 60), (50, 50)], ids=name_of)
@row_and_block_scales
def test_extreme_scales(fast_device, exponents, blocks):
    a, b, offsets = operands(RAGGED, 16, 272, fast_device, blocks)
    a, b = (
        QTensor(side.data, torch.full_like(side.scale, 2.0**exponent), side.block)
        for side, exponent in zip((a, b), exponents, strict=True)
    )
    check(a, b, offsets)


@pytest.mark.ragged
@pytest.mark.parametrize(
    "ends",
    [
        [9, 4, 2, 15],
        [-5, 7, -1, 12],
        [3, 500, 4, 600],
        [-(2**31), 5, INT32_MAX, -(2**31)],
        [INT32_MAX] * 4,
        [-1, -2, -3, -4],
        [12, 15, 0, 0],
    ],
    ids=name_of,
)
def test_bad_offsets_count_as_no_less_than_those_before_and_no_more_than_m(device, ends):
    a, b, _ = operands(RAGGED, 16, 32, device)
    check(a, b, torch.tensor(ends, dtype=torch.int32, device=device), bias_for(b))


@pytest.mark.ragged
@pytest.mark.parametrize("dtype", [E4M3, E4M3FNUZ], ids=name_of)
@row_and_block_scales
def test_nans_reach_only_what_depends_on_them(fast_device, dtype, blocks):
    a, b, offsets = operands([3, 0, 5], 16, 144, fast_device, blocks, (dtype, dtype), unused=2)
    bias, nan_code = bias_for(b), 0x7F if dtype == E4M3 else 0x80
    expected = check(a, b, offsets, bias)
    a_codes, b_codes = a.data.view(torch.uint8), b.data.view(torch.uint8)
    a_codes[8:], a.scale[8:] = nan_code, NAN  # past the last group
    b_codes[1], b.scale[1], bias[1] = nan_code, NAN, NAN  # an empty group's
    a_codes[3, 140], expected[3] = nan_code, NAN
    b_codes[0, 7, 2], expected[:3, 7] = nan_code, NAN
    assert_same(grouped_gemm(a, b, offsets, bias=bias, out_dtype=FP32), expected)


def test_every_run_gives_the_same_bits(fast_device):
    a, b, offsets = operands([1, 70, 0, 9], 48, 4096, fast_device)
    first, *others = (grouped_gemm(a, b, offsets, out_dtype=FP32) for _ in range(3))
    assert all(torch.equal(first, other) for other in others)


def test_the_result_has_no_gradient(default_device):
    a, b, offsets = operands(RAGGED, 16, 32, default_device)
    a.scale.requires_grad_()
    assert not grouped_gemm(a, b, offsets, bias=bias_for(b).requires_grad_()).requires_grad


def test_vendor_refuses(default_device):
    a, b, offsets = operands([16, 16], 16, 32, default_device)
    with fp8kit.use_backend("vendor"), pytest.raises(ValueError, match="backend 'vendor'"):
        grouped_gemm(a, b, offsets)
