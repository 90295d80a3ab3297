"""FP8 in ONNX's operators, byte for byte, and the other types that PyTorch has few kernels for."""

import itertools
import operator

import ml_dtypes
import numpy as np
import pytest
import torch
from onnx import TensorProto, helper

from fp8kit.onnx.operators.products import summed_labels, summed_terms
from tests.support.onnx.node_cases import FAMILIES, array, floats, integers
from tests.support.onnx.nodes import Case, Stored, stored

FP8 = [
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e5m2,
    ml_dtypes.float8_e4m3fnuz,
    ml_dtypes.float8_e5m2fnuz,
]
UNSIGNED = [np.uint8, np.uint16, np.uint32, np.uint64]
each_fp8 = pytest.mark.parametrize("fp8", FP8)
EVERY_HALF = np.arange(2**16, dtype=np.uint16).view(np.float16)

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on NaN and overflow


def number_of(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def rounded(x, fp8, saturate=1):
    top = float(ml_dtypes.finfo(fp8).max)
    x = x.astype(np.float32)
    return (x.clip(-top, top) if saturate else x).astype(fp8)


def assert_same_bits(actual, expected):
    """Any NaN will do for another."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    nan, bits = np.isnan(expected.astype(np.float32)), f"u{expected.itemsize}"
    np.testing.assert_array_equal(np.isnan(actual.astype(np.float32)), nan)
    np.testing.assert_array_equal(actual.view(bits)[~nan], expected.view(bits)[~nan])


@each_fp8
@pytest.mark.parametrize("saturate", [0, 1])
def test_every_float16_is_cast_and_quantised_exactly(fp8, saturate, default_device):
    x, zero, scale = EVERY_HALF, stored(0, fp8), np.float32(0.37)
    expected = rounded(x, fp8, saturate)
    quotients = rounded(x.astype(np.float32) / scale, fp8, saturate)
    for case, wanted in (
        (Case("Cast", x, to=number_of(fp8)), expected),
        (Case("CastLike", x.astype(np.float64), zero), expected),
        (Case("QuantizeLinear", x.astype(np.float32), stored(scale), zero), quotients),
        (Case("QuantizeLinear", x, stored(scale), output_dtype=number_of(fp8)), quotients),
    ):
        case.settings["saturate"] = saturate
        assert_same_bits(case.run(default_device)[0], wanted)


@each_fp8
def test_every_code_is_decoded_exactly(fp8, default_device):
    codes = np.arange(256, dtype=np.uint8).view(fp8)
    values = codes.astype(np.float32)
    for case, expected in (
        (Case("Cast", codes, to=TensorProto.FLOAT), values),
        (Case("Cast", codes, to=TensorProto.FLOAT16), values.astype(np.float16)),
        (Case("DequantizeLinear", codes, stored(0.3), stored(0, fp8)), values * np.float32(0.3)),
        (Case("DequantizeLinear", codes, stored(0.5, np.float16)), (values / 2).astype(np.float16)),
        (Case("IsNaN", codes), np.isnan(values)),
        (Case("IsInf", codes), np.isinf(values)),
        *((Case("Cast", codes, to=number_of(other)), rounded(values, other)) for other in FP8),
    ):
        assert_same_bits(case.run(default_device)[0], expected)


@each_fp8
@pytest.mark.parametrize(("axis", "block"), [(0, 0), (-1, 0), (1, 3), (-1, 4), (0, 9)])
def test_scales_along_an_axis_or_in_blocks(fp8, axis, block, default_device):
    x, settings = floats(4, 7, 10) * 100, {"axis": axis, "block_size": block}
    if block:
        scales = np.abs(floats(*x.shape)).take(range(0, x.shape[axis], block), axis)
        spread = scales.repeat(block, axis).take(range(x.shape[axis]), axis)
    else:
        scales = np.abs(floats(x.shape[axis]))
        spread = np.moveaxis(scales[:, None, None], 0, axis)
    parameters = Stored(scales), Stored(np.zeros(scales.shape, fp8))

    (codes,) = Case("QuantizeLinear", x, *parameters, **settings).run(default_device)
    (values,) = Case("DequantizeLinear", codes, *parameters, **settings).run(default_device)

    assert_same_bits(codes, rounded(x / spread, fp8))
    assert_same_bits(values, codes.astype(np.float32) * spread)


@each_fp8
def test_the_quotient_has_the_type_of_the_scale_unless_a_precision_is_given(fp8, default_device):
    x, scale = EVERY_HALF, np.float16(0.37)
    in_half, in_single = rounded(x / scale, fp8), rounded(x.astype(np.float32) / scale, fp8)
    assert in_half.tobytes() != in_single.tobytes()
    for dtype, precision, expected in (
        (np.float16, 0, in_half),
        (np.float16, TensorProto.FLOAT, in_single),
        (np.float32, TensorProto.FLOAT16, in_half),
    ):
        case = Case("QuantizeLinear", x, stored(scale, dtype), stored(0, fp8), precision=precision)
        assert_same_bits(case.run(default_device)[0], expected)


@each_fp8
def test_an_fp8_zero_point_is_added_and_subtracted(fp8, default_device):
    x, parameters = floats(50), (stored(0.25), stored(2, fp8))

    (codes,) = Case("QuantizeLinear", x, *parameters).run(default_device)
    (values,) = Case("DequantizeLinear", codes, *parameters).run(default_device)

    assert_same_bits(codes, rounded(x * 4 + 2, fp8))
    assert_same_bits(values, (codes.astype(np.float32) - 2) / 4)


@each_fp8
def test_qlinear_matmul_takes_fp8(fp8, default_device):
    a, b, zero = integers(-4, 5, 3, 8), integers(-4, 5, 8, 5), stored(0, fp8)
    operands = a.astype(fp8), stored(0.5), zero, b.astype(fp8), stored(3), zero

    (y,) = Case("QLinearMatMul", *operands, stored(0.25), zero).run(default_device)

    assert_same_bits(y, rounded(a @ b * 6, fp8))


@pytest.mark.parametrize("dtype", [*FP8, np.uint16, np.uint64, np.bool_])
def test_moving_data_keeps_its_bits(dtype, default_device):
    """The oracle is the same case in float32, which is compared with onnxruntime elsewhere."""
    moving = {"Reshape", "Transpose", "Expand", "Tile", "Concat", "Split", "Flatten", "Slice"}
    moving |= {"Squeeze", "Unsqueeze", "Gather", "GatherElements", "GatherND", "DepthToSpace"}
    moving |= {"ScatterElements", "ScatterND", "Pad", "Trilu", "Where", "Identity", "Compress"}
    for case in itertools.chain(*FAMILIES.values()):
        is_data = [isinstance(x, np.ndarray) and x.dtype == np.float32 for x in case.inputs]
        if case.op not in moving or "reduction" in case.settings or not any(is_data):
            continue
        results = []
        for held in (dtype, np.float32):
            inputs = [
                np.asarray(np.abs(x) * 9).astype(dtype).astype(held) if data else x
                for x, data in zip(case.inputs, is_data, strict=True)
            ]
            changed = Case(case.op, *inputs, outputs=case.outputs, **case.settings)
            results.append(changed.run(default_device))
        for ours, plain in zip(*results, strict=True):
            assert (ours.dtype, ours.tobytes()) == (dtype, plain.astype(dtype).tobytes()), case


@pytest.mark.parametrize("dtype", UNSIGNED)
def test_unsigned_arithmetic_is_right_above_the_sign_bit(dtype, default_device):
    top = int(np.iinfo(dtype).max)
    b = array([1, 2, 3, 7, top // 2, top // 2 + 1, top // 2 + 2, top - 1, top], dtype)
    a = np.append(b, dtype(0))[:, None]
    binary = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Mod": operator.mod}
    binary |= {"Div": operator.floordiv, "Less": operator.lt, "GreaterOrEqual": operator.ge}
    binary |= {"Equal": operator.eq, "Max": np.maximum, "Min": np.minimum}
    for case, expected in (
        *((Case(op, a, b), function(a, b)) for op, function in binary.items()),
        (Case("Clip", a, stored(2, dtype), stored(top - 1, dtype)), a.clip(2, top - 1)),
        (Case("ArgMax", a), a.argmax(0, keepdims=True)),
        (Case("TopK", b, K=[3], outputs=2), b[:-4:-1]),
        (Case("Sign", a), np.sign(a)),
        (Case("Cast", a, to=TensorProto.DOUBLE), a.astype(np.float64)),
        (Case("Einsum", a, b[None], equation="ij,jk"), a @ b[None]),
        # ONNX defines these for some widths only.
        *[(Case("ReduceMax", a), a.max(keepdims=True))] * (dtype != np.uint16),
        *[(Case("MatMul", a, b[None]), a @ b[None])] * (top > 2**16),
        *[(Case("Gemm", a[5:6], a[:1], alpha=0.5), a[5:6] // 2)] * (top > 2**16),
    ):
        actual = case.run(default_device)[0]
        np.testing.assert_array_equal(actual, expected, repr(case), strict=True)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_dividing_the_lowest_integer_by_minus_one_wraps(dtype, default_device):
    """The processor's own instruction would end the process."""
    a, b = array([np.iinfo(dtype).min, 7, -7], dtype), array([-1, -1, 2], dtype)
    assert Case("Div", a, b).run(default_device)[0].tolist() == [a[0], -7, -3]
    assert Case("Mod", a, b).run(default_device)[0].tolist() == [0, 0, 1]
    assert Case("Mod", a, b, fmod=1).run(default_device)[0].tolist() == [0, 0, -1]


@pytest.mark.parametrize(
    "shapes", [((40,), (40,)), ((2, 1, 3, 33), (5, 33, 2)), ((4,), (2, 4, 3)), ((3, 0), (0, 2))]
)
def test_the_integer_product_for_gpus_is_exact(shapes):
    a, b = (integers(-(2**28), 2**28, *shape) for shape in shapes)
    product = summed_terms(torch.from_numpy(a), torch.from_numpy(b))
    np.testing.assert_array_equal(product.numpy(), a @ b, strict=True)


@pytest.mark.parametrize("equation", ["bij,bjk->bki", "...ij,...jk", "bij,bjk", "bii,bjk->bijk"])
def test_the_integer_einsum_for_gpus_is_exact(equation):
    a, b = integers(-(2**28), 2**28, 2, 3, 3), integers(-(2**28), 2**28, 2, 3, 4)
    product = summed_labels(equation, torch.from_numpy(a), torch.from_numpy(b))
    np.testing.assert_array_equal(product.numpy(), np.einsum(equation, a, b), strict=True)
