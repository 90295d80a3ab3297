"""Fused graphs give what the file says, and fuse what they should."""

import math

import numpy as np
import pytest
import torch
from onnx import TensorProto

import fp8kit
from fp8kit.devices import ARCHITECTURES
from fp8kit.formats import FORMATS
from fp8kit.onnx import fusion
from tests.support import PRODUCT_TOLERANCE
from tests.support.onnx.fusion_graphs import E4M3, E4M3FNUZ, E5M2, E5M2FNUZ, Builder
from tests.support.onnx.patterns import PRODUCTS, chain, ranks_of
from tests.support.onnx.quantized import in_the_first_form, quantized

# Where a sum is quantised again, the few that lie near a tie may round the other way.
TWICE_ROUNDED = 1e-2


@pytest.fixture
def graphs(monkeypatch):
    fuse, seen = fusion.fuse, []
    monkeypatch.setattr(fusion, "fuse", lambda *given: seen.append(fuse(*given)) or seen[-1])
    return seen


@pytest.fixture
def check(graphs):
    """Gives the operators that were left, and the nodes that ran in FP8."""

    def check(builder, outputs, device="cpu", tolerance=PRODUCT_TOLERANCE, **options):
        outputs = [outputs] if isinstance(outputs, str) else outputs
        session = fp8kit.onnx.Session(builder.model(*outputs), device, **options)
        expected = builder.expected(*outputs)
        for _ in range(3 if device == "cuda" else 1):  # the last is a replay
            for found, right in zip(session.run(None, builder.feeds), expected, strict=True):
                assert found.shape == right.shape
                assert np.linalg.norm(found - right) <= tolerance * np.linalg.norm(right)
        return [node.op for node in graphs[-1].nodes], session.fp8_nodes

    return check


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((2, 5, 48), (48, 32)),
        ((2, 3, 5, 33), (2, 3, 33, 7)),
        ((3, 1, 5, 16), (4, 16, 7)),
        ((5, 16), (2, 16, 7)),
        ((16,), (2, 16, 7)),
        ((2, 5, 16), (16,)),
        ((16,), (16,)),
        ((0, 5, 16), (1, 16, 7)),
        ((2, 5, 0), (2, 0, 7)),
    ],
)
def test_matmul_of_two_activations(check, device, a_shape, b_shape):
    g = Builder()
    y = g.op("MatMul", g.rounded(g.feed(*a_shape)), g.rounded(g.feed(*b_shape), 5.0))
    assert check(g, y, device)[1] == ["MatMul0"]


@pytest.mark.parametrize("batch", [(), (3,)])
@pytest.mark.parametrize(
    ("axis", "block_size"), [(None, 0), (-1, 0), (-2, 0), (0, 0), (-2, 32), (-1, 5), (0, 2)]
)
def test_every_granularity_of_a_square_weight(check, device, batch, axis, block_size):
    g = Builder()
    weight = g.weight(*batch, 48, 48, axis=axis, block_size=block_size)
    y = g.op("MatMul", g.rounded(g.feed(3, 48, 48)), weight)
    assert check(g, y, device)[1] == ["MatMul0"]


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_an_activation_with_a_scale_along_an_axis(check, device, axis):
    g = Builder()
    x = g.rounded(g.feed(6, 6, 6), np.arange(1, 7), axis=axis)
    assert check(g, g.op("MatMul", x, g.weight(6, 6, axis=1)), device)[1] == ["MatMul0"]


@pytest.mark.parametrize("c_shape", [None, (), (16,), (1, 16), (16, 1), (16, 16)])
@pytest.mark.parametrize(
    "attributes", [{}, {"transB": 1, "alpha": -0.5}, {"transA": 1, "beta": 3.0}], ids=str
)
def test_gemm(check, fast_device, attributes, c_shape):
    g = Builder()
    weight = g.weight(16, 16, axis=1 - attributes.get("transB", 0))
    c = [] if c_shape is None else [g.normal(*c_shape)]
    y = g.op("Gemm", g.rounded(g.feed(16, 16)), weight, *c, **attributes)
    assert check(g, y, fast_device)[1] == ["Gemm0"]


@pytest.mark.parametrize("fuse", [True, False])
@pytest.mark.parametrize("has_c", [True, False])
def test_an_alpha_of_zero_leaves_only_c_and_nans(fast_device, fuse, has_c):
    g = Builder()
    x, c = g.normal(3, 16), g.normal(16)
    x[1, 5] = np.nan
    inputs = g.rounded(g.feed(value=x)), g.weight(16, 16, axis=1), *[c] * has_c
    model = g.model(g.op("Gemm", *inputs, alpha=0.0, beta=2.0))
    [y] = fp8kit.onnx.Session(model, fast_device, fuse=fuse).run(None, g.feeds)
    np.testing.assert_array_equal(y, [2 * c * has_c, [np.nan] * 16, 2 * c * has_c])


def test_views_between_the_scale_and_the_product(check, device):
    g = Builder()
    x = g.op("Reshape", g.op("Transpose", g.rounded(g.feed(16, 2, 3))), np.array([6, 16]))
    y = g.op("MatMul", x, g.op("Transpose", g.op("Identity", g.weight(16, 16, axis=0))))
    assert check(g, y, device) == (["Encode", "Transpose", "Reshape", "FP8MatMul"], ["MatMul0"])


@pytest.mark.parametrize(
    ("x_shape", "weight_shape", "attributes"),
    [
        ((2, 16, 7, 6), (16, 16, 3, 3), {"pads": [1, 0, 2, 1], "strides": [2, 1]}),
        ((1, 4, 7, 6), (6, 2, 2, 3), {"group": 2, "dilations": [2, 1]}),
        ((1, 3, 7, 6), (5, 3, 2, 2), {"auto_pad": "SAME_LOWER"}),
        ((1, 8, 5, 5), (8, 1, 3, 3), {"group": 8, "auto_pad": "SAME_UPPER"}),
        ((2, 16, 11), (8, 16, 3), {"pads": [2, 1], "strides": [2]}),
    ],
)
@pytest.mark.parametrize("fed_bias", [False, True])
def test_conv(check, device, x_shape, weight_shape, attributes, fed_bias):
    g = Builder()
    bias = (g.feed if fed_bias else g.normal)(weight_shape[0])
    x, weight = g.rounded(g.feed(*x_shape)), g.weight(*weight_shape, axis=0)
    y = g.op("Conv", x, weight, bias, **attributes)
    y = g.op("Relu", g.op("Add", g.feed(*g.expected(y)[0].shape), y))
    assert check(g, y, device) == (["Encode", "FP8Conv+Add+Relu"], ["Conv0"])


@pytest.mark.parametrize(
    "case", ["input channels", "three axes", "fed scale", "float input", "int8"]
)
def test_what_the_kernels_lack_stays_as_the_file_has_it(check, default_device, case):
    g, sizes = Builder(), (3, 3, 3)[: 3 if case == "three axes" else 2]
    x, weight = g.feed(1, 4, *sizes), g.weight(4, 4, *sizes, axis=int(case == "input channels"))
    if case in ("fed scale", "int8"):
        scale = g.feed(value=np.array(0.02, np.float32)) if case == "fed scale" else 0.02
        zero = np.zeros((), np.int8 if case == "int8" else g.codes_type)
        x = g.op("DequantizeLinear", g.op("QuantizeLinear", x, scale, zero), scale, zero)
    elif case != "float input":
        x = g.rounded(x)
    assert check(g, g.op("Conv", x, weight), default_device, 1e-5)[1] == []


def test_zero_points_unequal_scales_and_fed_codes(check, device):
    g = Builder()
    codes = g.op("QuantizeLinear", g.feed(5, 16), 0.01, np.zeros((), g.codes_type))
    a = g.op("DequantizeLinear", codes, 0.03, np.zeros((), g.codes_type))
    b = g.op("DequantizeLinear", g.feed(value=g.normal(16, 8).astype(g.codes_type)), 0.5)
    assert check(g, g.op("MatMul", a, b), device)[1] == ["MatMul0"]


def test_a_zero_point_other_than_zero_is_not_dropped(default_device):
    """ONNX's own evaluator ignores or refuses one, so the value is worked out here."""
    g = Builder()
    x, ones = g.feed(value=np.ones((4, 4), np.float32)), np.ones((4, 4), g.codes_type)
    codes = g.op("QuantizeLinear", x, 0.5, np.array(4, g.codes_type))
    a = g.op("DequantizeLinear", codes, 0.5, np.array(1, g.codes_type))
    model = g.model(g.op("MatMul", a, g.op("DequantizeLinear", ones, 1.0)))
    (result,) = fp8kit.onnx.Session(model, default_device).run(None, g.feeds)
    assert (result == 4 * (1 / 0.5 + 4 - 1) * 0.5).all()


def test_infinity_saturates_as_the_file_says(check, device):
    g = Builder()
    x = g.feed(value=np.array([[np.inf, -np.inf, 1e30, 1]] * 4, np.float32))
    check(g, g.op("MatMul", g.rounded(x), g.weight(4, 8)), device)


def conv(g, x, kernel=1):
    weight = g.weight(16, 16, kernel, kernel, axis=0)
    return g.op("Conv", g.rounded(x), weight, g.normal(16), pads=[kernel // 2] * 4)


@pytest.mark.parametrize("float_dtype", [torch.float32, torch.float16])
def test_residual_blocks_are_a_kernel_for_each_convolution(check, device, float_dtype):
    g = Builder()
    x = g.feed(2, 16, 9, 9)
    first = g.op("Relu", g.op("Add", conv(g, g.op("Clip", conv(g, x, 3), 0.0, 2.0)), x))
    y = conv(g, first)
    y = g.op("Add", first, g.op("Mul", y, g.op("Sigmoid", y)))
    ops, in_fp8 = check(g, y, device, 2 * TWICE_ROUNDED, float_dtype=float_dtype)
    assert ops == ["Encode", "FP8Conv+Clip+Encode", "FP8Conv+Add+Relu+Encode", "FP8Conv+Swish+Add"]
    assert in_fp8 == ["Conv0", "Conv1", "Conv2"]


@pytest.mark.parametrize("fp8", [E4M3, E4M3FNUZ])
def test_shortcuts_in_fp8_are_read_as_codes(check, device, fp8):
    g = Builder(fp8)
    x = g.rounded(g.feed(2, 16, 9, 9))
    projection, branch = (g.op("Conv", x, g.weight(16, 16, 1, 1, axis=0)) for _ in range(2))
    x = g.rounded(g.op("Relu", g.op("Add", branch, g.rounded(projection, 2.0))), 4.0)
    y = g.op("Add", x, g.op("Conv", x, g.weight(16, 16, 1, 1, axis=0)))
    assert check(g, y, device, TWICE_ROUNDED)[0] == [
        "Encode",
        "FP8Conv+Encode",
        "FP8Conv+Decode+Add+Relu+Encode",
        "FP8Conv+Decode+Add",
    ]


@pytest.mark.parametrize("float_dtype", [torch.float16, torch.bfloat16])
def test_float_nodes_write_the_codes_that_follow_them(check, device, float_dtype):
    g = Builder()
    x = g.op("Relu", g.op("Conv", g.feed(2, 3, 11, 10), g.normal(16, 3, 1, 1) / 2, g.normal(16)))
    x = g.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1])
    y = g.op("Conv", conv(g, x), g.normal(16, 16, 1, 1) / 4, g.normal(16))
    y = conv(g, g.op("Relu", g.op("Add", y, x)))
    tolerance = TWICE_ROUNDED * (1 if float_dtype == torch.float16 else 3)
    ops, in_fp8 = check(g, y, device, tolerance, float_dtype=float_dtype)
    assert ops == ["Conv+Relu", "MaxPool+Encode", "FP8Conv", "Conv+Add+Relu+Encode", "FP8Conv"]
    assert in_fp8 == ["Conv1", "Conv3"]


def test_a_value_that_is_also_an_output_is_kept(check, device):
    g = Builder()
    inner = conv(g, g.feed(2, 16, 9, 9))
    activated = g.op("Relu", inner)
    ops, _ = check(g, [inner, activated, conv(g, activated)], device, TWICE_ROUNDED)
    assert ops == ["Encode", "FP8Conv", "Relu+Encode", "FP8Conv"]


@pytest.mark.parametrize("shape", [(16, 1, 1), (3, 2, 16, 4, 4), (4,), ()])
def test_an_addend_that_broadcasts(check, device, shape):
    g = Builder()
    y = g.op("Relu", g.op("Add", conv(g, g.feed(2, 16, 4, 4)), g.feed(*shape)))
    check(g, conv(g, g.op("Reshape", y, np.array([-1, 16, 4, 4]))), device, TWICE_ROUNDED)


def gelu(g, x, half=0.5):
    erf = g.op("Erf", g.op("Div", x, math.sqrt(2)))
    return g.op("Mul", g.op("Mul", x, g.op("Add", erf, 1.0)), half)


def tanh_gelu(g, x):
    inner = g.op("Add", x, g.op("Mul", g.op("Pow", x, 3.0), 0.044715))
    tanh = g.op("Tanh", g.op("Mul", inner, math.sqrt(2 / math.pi)))
    return g.op("Mul", g.op("Mul", x, 0.5), g.op("Add", tanh, 1.0))


def layer_norm(g, x, axis=-1):
    centred = g.op("Sub", x, g.op("ReduceMean", x, np.array([axis])))
    variance = g.op("ReduceMean", g.op("Pow", centred, 2.0), np.array([axis]))
    normed = g.op("Div", centred, g.op("Sqrt", g.op("Add", variance, 0.1)))
    return g.op("Add", g.op("Mul", normed, g.normal(8)), g.normal(8))


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (gelu, "Gelu"),
        (tanh_gelu, "Gelu"),
        (layer_norm, "LayerNormalization"),
        (lambda g, x: gelu(g, x, 0.501), None),
        (lambda g, x: layer_norm(g, x, 0), None),
        (lambda g, x: g.op("Mul", x, g.op("Sigmoid", g.feed(8, 8))), None),
    ],
)
def test_a_function_is_named_only_if_it_is_that_function(check, default_device, function, op):
    g = Builder()
    ops, _ = check(g, function(g, g.feed(8, 8)), default_device, 1e-6)
    assert ops == ([op] if op else [node.op_type for node in g.nodes])


@pytest.mark.parametrize("activation", [gelu, tanh_gelu])
def test_a_feed_forward_block_is_two_kernels(check, fast_device, activation):
    g = Builder()
    x = g.feed(4, 200, 64)
    y = g.op("Add", g.normal(256), g.op("MatMul", g.rounded(x), g.weight(64, 256, axis=1)))
    y = g.op("MatMul", g.rounded(activation(g, y)), g.weight(256, 64, axis=1))
    ops, _ = check(g, g.op("Add", g.op("Add", y, g.normal(64)), x), fast_device, TWICE_ROUNDED)
    assert ops == ["Encode", "FP8MatMul+Add+Gelu+Encode", "FP8MatMul+Add+Add"]


def attention(g, batch, depth, mask_shape, rounded, axis=-1):
    q, k, v = (g.feed(*batch, *shape) for shape in ((9, depth), (depth, 9), (9, depth)))
    scores = g.op("Div", g.op("MatMul", rounded(q), rounded(k)), math.sqrt(depth))
    scores = scores if mask_shape is None else g.op("Add", g.feed(*mask_shape), scores)
    return g.op("MatMul", rounded(g.op("Softmax", scores, axis=axis)), rounded(v))


each_attention = pytest.mark.parametrize(
    ("batch", "depth", "mask_shape", "axis"),
    [
        ((2, 3), 32, (2, 1, 1, 9), -1),
        ((6,), 20, (9, 9), 2),
        ((2, 3), 16, None, -1),
        ((), 32, (9,), -1),
        ((2, 3), 160, None, -1),
        ((1, 3), 16, (2, 1, 9, 9), -1),
        ((2, 3), 16, None, 2),
    ],
)


@each_attention
def test_attention_in_fp8(check, device, batch, depth, mask_shape, axis):
    g = Builder()
    y = attention(g, batch, depth, mask_shape, g.rounded, axis)
    y = g.op("MatMul", g.rounded(y), g.weight(depth, 16, axis=1))
    ops, in_fp8 = check(g, y, device, TWICE_ROUNDED)
    assert ops[3].endswith("Softmax+Encode+FP8MatMul+Encode")
    assert in_fp8 == ["MatMul0", "MatMul1", "MatMul2"]


@each_attention
def test_attention_in_float16(check, default_device, batch, depth, mask_shape, axis):
    g = Builder()
    y = attention(g, batch, depth, mask_shape, lambda x: x, axis)
    (*before, op), _ = check(g, y, default_device, 2e-3, float_dtype=torch.float16)
    assert before == ["NarrowMask"] * (mask_shape is not None)
    assert op.endswith("Softmax+MatMul")


@pytest.mark.parametrize("float_dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("pads", [[1, 1, 1, 1], [2, 0, 0, 2]], ids=str)
def test_float_products_with_what_follows_them(check, default_device, float_dtype, pads):
    g = Builder()
    x = g.feed(2, 16, 8, 8)

    def float_conv(x):
        return g.op("Conv", x, g.normal(16, 16, 3, 3) / 12, g.normal(16), pads=pads)

    y = g.op("Relu", g.op("Add", float_conv(g.op("Relu", float_conv(x))), x))
    y = g.op(
        "Add",
        g.op("MatMul", g.op("Add", float_conv(y), float_conv(x)), g.normal(8, 8)),
        g.normal(8),
    )
    tolerance = 1e-5 if float_dtype == torch.float32 else 2e-3
    assert check(g, y, default_device, tolerance, float_dtype=float_dtype)[0][-1] == "MatMul+Add"


@pytest.mark.parametrize("op", ["MatMul", "Conv", "MaxPool"])
def test_positions_stay_in_float32(check, default_device, op):
    """bfloat16 counts only to 256, so the sine of a later position would be noise."""
    g = Builder()
    x, zero, one = g.feed(1000, 1), np.array(0), np.array(1)
    count = g.op("Gather", g.op("Shape", x), zero)
    angles = g.op("Cast", g.op("Range", zero, count, one), to=TensorProto.FLOAT)
    angles = g.op("Reshape", angles, np.array([1, 1, -1, 1]))
    if op == "MatMul":
        angles = g.op("Add", g.op(op, angles, g.normal(1, 4)), g.normal(4))
    elif op == "Conv":
        angles = g.op(op, angles, g.normal(4, 1, 1, 1))
    else:
        angles = g.op(op, angles, kernel_shape=[1, 1])
    y = g.op("Add", x, g.op("Sin", angles))
    check(g, y, default_device, 1e-2, float_dtype=torch.bfloat16)


def test_a_mask_after_a_product_stays_finite(default_device):
    g = Builder()
    y = g.op("MatMul", g.rounded(g.feed(4, 16)), g.weight(16, 8))
    model = g.model(g.op("Add", y, np.full(8, -1e9, np.float32)))
    session = fp8kit.onnx.Session(model, default_device, float_dtype=torch.float16)
    assert (session.run(None, g.feeds)[0] == -1e9).all()


def test_a_division_in_a_stated_precision_is_kept(default_device):
    """In float16, the value is the tie between the codes 1 and 1.125, which goes to the first."""
    g = Builder()
    x = g.feed(value=np.full((4, 4), 1.0625 + 2**-12, np.float32))
    codes = g.op("QuantizeLinear", x, 1.0, output_dtype=E4M3, precision=TensorProto.FLOAT16)
    ones = g.op("DequantizeLinear", np.ones((4, 4), g.codes_type), 1.0)
    model = g.model(g.op("MatMul", g.op("DequantizeLinear", codes, 1.0), ones))
    model.opset_import[0].version = 23
    session = fp8kit.onnx.Session(model, default_device)
    assert (session.run(None, g.feeds)[0] == 4).all()
    assert session.fp8_nodes == ["MatMul0"]


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize("with_residual", [False, True])
def test_a_float_convolutions_relu_keeps_a_nan(default_device, kernel, with_residual):
    g = Builder()
    x = g.feed(value=np.full((2, 16, 8, 8), np.nan, np.float32))
    y = g.op("Conv", x, g.normal(16, 16, kernel, kernel), g.normal(16), pads=[kernel // 2] * 4)
    model = g.model(g.op("Relu", g.op("Add", y, g.feed(2, 16, 8, 8)) if with_residual else y))
    session = fp8kit.onnx.Session(model, default_device, float_dtype=torch.float16)
    assert np.isnan(session.run(None, g.feeds)[0]).all()


@pytest.mark.parametrize("fp8", [E4M3, E4M3FNUZ, E5M2, E5M2FNUZ])
@pytest.mark.parametrize("card", ["sm90", "gfx942"])
def test_a_format_that_the_card_lacks_is_converted(check, graphs, monkeypatch, card, fp8):
    monkeypatch.setattr(fusion.operands, "architecture_of", lambda _: ARCHITECTURES[card])
    g = Builder(fp8)
    y = g.op("MatMul", g.rounded(g.feed(8, 64), 1.5), g.weight(64, 32, axis=1))
    check(g, y, tolerance=1e-5)
    encode, product = graphs[-1].nodes
    dtypes = encode.kernel.encoding.dtype, graphs[-1].constants[product.inputs[1]].dtype
    assert [FORMATS[dtype].fnuz for dtype in dtypes] == [card == "gfx942"] * 2


@pytest.mark.parametrize("fp8", [E4M3FNUZ, E5M2, E5M2FNUZ])
def test_every_format(check, device, fp8):
    g = Builder(fp8)
    check(g, conv(g, g.op("Relu", conv(g, g.feed(2, 16, 9, 9)))), device, 2 * TWICE_ROUNDED)


def test_shapes_that_do_not_fit_name_the_node():
    g = Builder()
    y = g.op("MatMul", g.rounded(g.feed(4, 15)), g.weight(16, 8))
    with pytest.raises(ValueError, match=r"'MatMul0'.*\(4, 15\) and \(16, 8\)"):
        fp8kit.onnx.Session(g.model(y), "cpu").run(None, g.feeds)


@pytest.mark.parametrize("float_dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("step", PRODUCTS)
def test_the_quantisers_copies_cost_nothing(graphs, step, float_dtype):
    """A file of the first release, which has none, gives the same kernels and the same bits."""
    model, feeds = chain([step, "relu", step], min(ranks_of(step)[-1], 4))
    model = quantized(model, [feeds], min_sqnr=None)
    sessions = [
        fp8kit.onnx.Session(each, "cpu", float_dtype=float_dtype)
        for each in (model, in_the_first_form(model))
    ]
    new, old = ([node.op for node in graph.nodes] for graph in graphs)
    assert new == old
    for session in sessions:
        assert sorted(session.fp8_nodes) == sorted(fp8kit.onnx.quantization_report(model).quantized)
    np.testing.assert_array_equal(*(session.run(None, feeds)[0] for session in sessions))
