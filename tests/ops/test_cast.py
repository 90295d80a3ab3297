import ml_dtypes
import numpy as np
import pytest
import torch

import fp8kit
from fp8kit.check.oracles import oracle
from tests.support import (
    E4M3,
    E4M3FNUZ,
    E5M2,
    E5M2FNUZ,
    INF,
    NAN,
    assert_same,
    code_values,
    codes_of,
    each_format,
    every_value,
    expected_codes,
    from_codes,
    name_of,
)


@each_format
def test_the_oracle_reads_every_code_as_ml_dtypes_does(dtype):
    numpy_type = getattr(ml_dtypes, str(dtype).removeprefix("torch."))
    expected = np.arange(256, dtype=np.uint8).view(numpy_type).astype(np.float64)
    assert_same(oracle.code_values(dtype), expected)


@each_format
@pytest.mark.parametrize("source", [torch.float16, torch.bfloat16], ids=name_of)
@pytest.mark.parametrize("saturate", [True, False])
def test_every_16_bit_value_gets_the_code_that_ml_dtypes_gives(device, dtype, source, saturate):
    x = every_value(source)
    result = fp8kit.cast(x.to(device), dtype, saturate=saturate)
    assert result.dtype == dtype
    assert_same(codes_of(result), expected_codes(x.float(), dtype, saturate))


@each_format
@pytest.mark.parametrize("saturate", [True, False])
def test_float32_next_to_every_tie_rounds_to_the_nearer_code(device, dtype, saturate):
    grid = every_value(torch.bfloat16).float()[::8]  # holds every midpoint between two codes
    x = torch.cat([grid.nextafter(torch.tensor(INF)), grid.nextafter(torch.tensor(-INF))])
    result = fp8kit.cast(x.to(device), dtype, saturate=saturate)
    assert_same(codes_of(result), expected_codes(x, dtype, saturate))


@pytest.mark.parametrize(
    ("dtype", "x", "saturated", "unsaturated"),
    [
        (E4M3, [464, 465, INF, -INF, NAN], [448, 448, 448, -448, NAN], [448, NAN, NAN, NAN, NAN]),
        (E4M3FNUZ, [247, 248, INF, NAN], [240, 240, 240, NAN], [240, NAN, NAN, NAN]),
        (E5M2, [61439, 61440, -INF, NAN], [57344, 57344, -57344, NAN], [57344, INF, -INF, NAN]),
        (E5M2FNUZ, [61439, 61440, INF, NAN], [57344, 57344, 57344, NAN], [57344, NAN, NAN, NAN]),
    ],
)
def test_overflow_follows_the_onnx_table(device, dtype, x, saturated, unsaturated):
    x = torch.tensor(x, device=device)
    assert_same(torch.tensor(code_values(fp8kit.cast(x, dtype))), saturated)
    assert_same(torch.tensor(code_values(fp8kit.cast(x, dtype, saturate=False))), unsaturated)


def test_there_is_no_second_rounding(device):
    single = torch.tensor([1.3125 + 2**-20], device=device)
    double = [21 + 2**-30, 21, 23 - 2**-30, -21 - 2**-30, 1e300, -1e-300, 2**-10 + 2**-60]
    assert code_values(fp8kit.cast(single, E4M3)) == [1.375]
    result = fp8kit.cast(torch.tensor(double, dtype=torch.float64, device=device), E4M3)
    assert code_values(result) == [22, 20, 22, -22, 448, 0, 2**-9]


def test_values_that_tritons_own_cast_gets_wrong(device):
    result = fp8kit.cast(torch.tensor([2.125, 7.9, 500, NAN], device=device), E4M3)
    assert_same(torch.tensor(code_values(result)), [2, 8, 448, NAN])


@each_format
def test_one_format_casts_to_another_by_value(device, dtype):
    result = fp8kit.cast(from_codes(range(256), E5M2FNUZ, device), dtype)
    assert_same(codes_of(result), expected_codes(oracle.code_values(E5M2FNUZ), dtype))


@pytest.mark.parametrize(
    "view",
    [lambda x: x.T, lambda x: x[1:, ::2], lambda x: x[:, 1], lambda x: x[2, 3], lambda x: x[:0]],
)
@pytest.mark.ragged
def test_views_keep_their_shape_and_values(device, view):
    x = view(torch.randn(5, 7, device=device))
    assert_same(codes_of(fp8kit.cast(x, E4M3)), expected_codes(x.cpu(), E4M3))
