import numpy as np
import pytest
import torch

import fp8kit
from tests.support import (
    E4M3,
    E4M3FNUZ,
    E5M2,
    E5M2FNUZ,
    INF,
    NAN,
    assert_same,
    block_slices,
    code_values,
    codes_of,
    each_block,
    each_format,
    every_value,
    expected_quantization,
    name_of,
)


def quantized(rows, device, **options):
    return fp8kit.quantize(torch.tensor(rows, dtype=torch.float32, device=device), E4M3, **options)


def assert_quantizes(x, dtype, block, pow2=False, scale=None):
    result = fp8kit.quantize(x, dtype, block=block, pow2=pow2, scale=scale)
    codes, scales = expected_quantization(x, dtype, block, pow2, scale)
    assert (result.dtype, result.block, result.shape) == (dtype, block, x.shape)
    assert_same(result.scale, scales)
    assert_same(codes_of(result.data), codes)


def uneven(shape, device, dtype=torch.float32):
    return (torch.randn(shape) * torch.randn(shape).mul(2).exp()).to(device, dtype)


def sample_shape(block):
    """Two matrices with short edge blocks, but few blocks: the interpreter is slow."""
    return (2, 7, 23) if block == (3, 5) else (2, 131, 150)


@each_block
@pytest.mark.parametrize("pow2", [False, True])
@pytest.mark.ragged
def test_codes_and_scales_are_exact_for_every_block(device, block, pow2):
    assert_quantizes(uneven(sample_shape(block), device), E4M3, block, pow2)


@each_block
@pytest.mark.ragged
def test_given_scales_of_any_strides_are_used(device, block):
    x = uneven(sample_shape(block), device)
    scale = (torch.rand((*block_slices(x.shape, block)[0], 2), device=device) + 0.01)[..., 1]
    assert_quantizes(x, E4M3, block, scale=scale)


@each_format
@pytest.mark.parametrize("source", [torch.bfloat16, torch.float16], ids=name_of)
def test_every_16_bit_value_is_quantized_exactly(device, dtype, source):
    x = every_value(source)
    assert_quantizes(x.view(-1, 256).to(device), dtype, "row")
    assert_quantizes(x[torch.randperm(len(x))].view(-1, 256).to(device), dtype, "row")


@each_format
def test_the_quotient_is_correctly_rounded_under_scales_of_every_size(device, dtype):
    scale = (1 + torch.rand(254, 1)) * 2.0 ** torch.arange(-126, 128).view(-1, 1)
    scale[::9] = scale[::9].log2().floor().exp2().mul(2 - 2**-23).clamp(max=3e38)
    ties = every_value(torch.bfloat16)[::8].float()
    ties = ties[(ties.abs() > 2**-18) & (ties.abs() < 2**17)]
    near = ties[torch.randint(len(ties), (254, 84))] * scale
    extremes = torch.tensor([0.0, -0.0, 3e38, -1e-45]).expand(254, 4)
    x = torch.cat([near, near * (1 + 2**-23), near * (1 - 2**-24), extremes], 1)
    assert_quantizes(x.to(device), dtype, "row", scale=scale.to(device))


@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((), "tensor"),
        ((9000,), "tensor"),
        ((5,), "row"),
        ((5,), "outer"),
        ((1, 1), "row"),
        ((3, 7168), "row"),
        ((2, 40001), "row"),
        ((2, 70000), (1, 40000)),
        ((300, 520), (256, 256)),
        ((130, 33), (128, 1)),
        ((4, 5), (1, 1)),
        ((4, 5), (10**6, 10**6)),
        ((3, 2, 4, 5), "outer"),
        ((3, 2, 4, 5), "column"),
    ],
    ids=name_of,
)
@pytest.mark.ragged
def test_odd_shapes_and_blocks(device, shape, block):
    assert_quantizes(uneven(shape, device, torch.bfloat16), E4M3, block)


@each_block
@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0, 3, 4)], ids=name_of)
def test_empty_tensors_get_scales_of_one(device, block, shape):
    assert_quantizes(torch.empty(shape, device=device), E4M3, block)


def test_a_zero_row_gets_scale_one(device):
    result = quantized([[0, 0, 0], [1, -2, 3.5]], device)
    assert code_values(result.data) == [[0, 0, 0], [128, -256, 448]]
    assert result.scale.tolist() == [[1], [2**-7]]


@each_format
@pytest.mark.parametrize("options", [{}, {"block": "tensor"}, {"scale": 2**-5}], ids=str)
def test_nan_and_infinity_become_nan_and_harm_nothing_else(device, dtype, options):
    x = torch.tensor([[1, NAN, 3.5], [1, INF, 3.5], [1, -2, 3.5], [-INF, NAN, 0]], device=device)
    result = fp8kit.quantize(x, dtype, **options).dequantize()
    assert_same(result, [[1, NAN, 3.5], [1, NAN, 3.5], [1, -2, 3.5], [NAN, NAN, 0]])


def test_a_tie_is_decided_by_the_true_quotient(device):
    result = quantized([[49, 21.875]], device)
    assert (code_values(result.data), result.scale.item()) == ([[448, 192]], 0.109375)


def test_power_of_two_scales_round_up_exactly(device):
    result = quantized([[0.4375 + 2**-25], [7], [5]], device, pow2=True)
    assert result.scale.flatten().tolist() == [2**-9, 2**-6, 2**-6]
    assert result.dequantize()[2].item() == 5
    assert quantized([[5]], device, scale=0.3, pow2=True).scale.item() == 0.5


def test_tiny_values_survive(device):
    result = quantized([[2**-125, -(2**-126)], [1e-15, -5e-16]], device)
    assert code_values(result.data) == [[2, -1], [448, -224]]
    assert result.scale[0].item() == 2**-126


@pytest.mark.parametrize(("ocp", "fnuz"), [(E4M3, E4M3FNUZ), (E5M2, E5M2FNUZ)])
def test_both_encodings_hold_the_same_values(device, ocp, fnuz):
    x = uneven((9, 256), device)
    assert_same(fp8kit.quantize(x, fnuz).dequantize(), fp8kit.quantize(x, ocp).dequantize())


def test_overflow_under_a_given_scale_saturates(device):
    result = quantized([[3e38, -1000, 1e-30]], device, scale=1e-30)
    assert code_values(result.data) == [[448, -448, 1]]


@pytest.mark.parametrize("pow2", [False, True])
def test_a_bad_element_of_a_given_scale_makes_its_block_nan(device, pow2):
    scale = torch.tensor([0, -1, NAN, INF, 1e-40, 2], device=device).view(-1, 1)
    result = quantized([[4, 0]] * 6, device, scale=scale, pow2=pow2)
    assert_same(result.dequantize(), [[NAN, NAN]] * 5 + [[4, 0]])


def test_the_result_does_not_follow_later_changes_to_a_given_scale(device):
    scale = torch.tensor(0.5, device=device)
    result = quantized([[3, 4], [5, 6]], device, scale=scale)
    scale.mul_(2)
    assert result.dequantize().tolist() == [[3, 4], [5, 6]]


def test_a_numpy_number_is_a_scale():
    assert quantized([[3]], "cpu", scale=np.float32(0.5)).scale.item() == 0.5


def test_amax_limit_saturates_outliers(device):
    result = quantized([[3e38, -7, 1, INF], [0.875, 0, 0, 0]], device, amax_limit=7)
    assert_same(result.dequantize(), [[7, -7, 1, NAN], [0.875, 0, 0, 0]])


def test_float64_is_rounded_once_and_stays_finite(device):
    rows = [[448, 21 + 2**-30, INF], [1e300, -1e300, 0], [1e-300, 0, 0]]
    result = fp8kit.quantize(torch.tensor(rows, dtype=torch.float64, device=device), E4M3)
    assert_same(torch.tensor(code_values(result.data)), [[448, 22, NAN], [448, -448, 0], [0, 0, 0]])
    assert result.scale[2].item() == 2**-126


@pytest.mark.parametrize(
    ("view", "row_amax"),
    [
        (lambda x: x[1:, 1:4], [9, 15, 21]),
        (lambda x: x[:, ::2], [4, 10, 16, 22]),
        (lambda x: x.T, [18, 19, 20, 21, 22, 23]),
        (lambda x: x[1].expand(2, 6), [11, 11]),
    ],
)
def test_views_give_the_bytes_of_their_copies(device, view, row_amax):
    x = view(torch.arange(24.0, device=device).view(4, 6))
    assert_same(fp8kit.quantize(x, E4M3).scale.flatten(), torch.tensor(row_amax).double() / 448)
    for block in ("row", "tensor", (2, 2)):
        assert_quantizes(x, E4M3, block)


def test_the_default_format_is_the_devices_own(device):
    weight = torch.nn.Parameter(torch.ones(2, 2, device=device))
    result = fp8kit.quantize(weight)
    assert result.dtype == fp8kit.fp8_dtype(device)
    assert not result.data.requires_grad
    assert not result.scale.requires_grad


@pytest.mark.gpu
@pytest.mark.ragged
@pytest.mark.parametrize("cols", [5121, 6144, 6160, 24576])
def test_rows_on_either_side_of_three_quarters_of_a_tile(cols):
    x = torch.randn(3, cols, device="cuda", dtype=torch.bfloat16)
    x[1, -1] = 100
    assert_quantizes(x, E4M3, "row")
