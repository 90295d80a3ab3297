"""Settings and shapes that ONNX's own cases leave out, to be compared with onnxruntime."""

from itertools import product

import numpy as np
from onnx import TensorProto, numpy_helper

from tests.support.onnx.nodes import Case, stored

_random = np.random.default_rng(0)
BIG = 2**63 - 1


def floats(*shape):
    return _random.standard_normal(shape).astype(np.float32)


def positive(*shape):
    return _random.uniform(0.1, 0.9, shape).astype(np.float32)


def integers(low, high, *shape, dtype=np.int64):
    return _random.integers(low, high, shape, dtype)


def array(values, dtype=np.int64):
    return np.array(values, dtype)


def since(opset):
    return range(opset, 29)


def elementwise():
    x, y, flags = floats(2, 3, 4), floats(3, 1), floats(2, 3) > 0
    for op in ("Abs", "Asinh", "Atan", "Ceil", "Cos", "Cosh", "Erf", "Exp", "Floor", "Neg", "Sin"):
        yield Case(op, x)
    for op in ("Sign", "Sinh", "Tanh", "Round", "Relu", "Sigmoid", "Softplus", "Softsign", "Mish"):
        yield Case(op, x)
    for op in ("HardSwish", "HardSigmoid", "Selu", "Gelu", "Identity", "Shrink", "Swish"):
        yield Case(op, x)
    for op in ("Acos", "Asin", "Atanh", "Log", "Reciprocal", "Sqrt", "Tan"):
        yield Case(op, positive(5))
    for op in ("LeakyRelu", "Elu", "Celu", "ThresholdedRelu", "HardSigmoid", "Swish"):
        yield Case(op, x, alpha=0.3)
    for op in ("Add", "Sub", "Mul", "Div", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"):
        yield Case(op, x, y)
        yield Case(op, integers(-9, 9, 12), integers(1, 5, 12) * array([1, -1] * 6))
    for op in ("Max", "Min"):
        yield Case(op, x, y, floats())
    for op in ("Sum", "Mean"):
        yield Case(op, x, -2 * x, floats(2, 3, 4))
    for op in ("And", "Or", "Xor", "Equal"):
        yield Case(op, flags, flags[0])
    for op in ("BitwiseAnd", "BitwiseOr", "BitwiseXor"):
        yield Case(op, integers(-99, 99, 6), integers(-99, 99, 6))
    for op, axis in product(("Softmax", "LogSoftmax", "Hardmax"), ({}, {"axis": 0}, {"axis": -2})):
        yield Case(op, x, **axis)
    for op in ("IsNaN", "IsInf"):
        yield Case(op, array([0, np.nan, np.inf, -np.inf], np.float32))
    for fmod in (0, 1):
        yield Case("Mod", integers(-9, 9, 12), integers(1, 5, 12) * array([1, -1] * 6), fmod=fmod)
    for direction in ("LEFT", "RIGHT"):
        wide = integers(0, 2**32, 5, dtype=np.uint32) | np.uint32(2**31)
        yield Case("BitShift", wide, array([0, 1, 7, 30, 31], np.uint32), direction=direction)
    yield Case("Acosh", 1 + positive(5))
    yield Case("BitwiseNot", integers(-9, 9, 6))
    yield Case("Not", flags)
    yield Case("Gelu", x, approximate="tanh")
    yield Case("HardSigmoid", x * 3, alpha=1 / 6)
    yield Case("PRelu", x, y)
    yield Case("Where", flags, floats(3), floats())
    yield Case("Dropout", x)
    yield Case("Clip", x, stored(-0.5), stored(0.25))
    yield Case("Clip", x, None, array(0.25, np.float32))
    yield Case("Clip", x, stored(1), array(-1, np.float32))
    yield Case("Pow", x, stored(2))
    yield Case("Pow", positive(3), stored([[-0.5]]))
    yield Case("Pow", positive(2, 3), floats(3))
    yield Case("Pow", x, stored(3, np.int64), opsets=since(12))
    yield Case("Pow", integers(-9, 9, 6), stored(3, np.int64), opsets=since(12))
    for to in (TensorProto.INT32, TensorProto.BOOL, TensorProto.DOUBLE, TensorProto.FLOAT16):
        yield Case("Cast", array([-2.5, -0.5, 0, 0.75, 300], np.float32), to=to)
    yield Case("CastLike", integers(-9, 9, 6), floats(1))


def reductions():
    x = positive(2, 3, 4) + 0.5
    kinds = ("Sum", "Mean", "Prod", "Max", "Min", "L1", "L2", "LogSum", "LogSumExp", "SumSquare")
    for kind in kinds:
        yield Case(f"Reduce{kind}", x, axes=[-1, 0], keepdims=0)
        yield Case(f"Reduce{kind}", x)
    for kind in ("Sum", "Mean", "Prod", "Max", "L1"):
        yield Case(f"Reduce{kind}", integers(-9, 9, 4, 3, dtype=np.int32), axes=[1])
    yield Case("ReduceSum", x, noop_with_empty_axes=1)
    ties = integers(0, 3, 3, 8).astype(np.float32)
    for op in ("ArgMax", "ArgMin"):
        yield Case(op, ties, axis=-1, keepdims=0)
        yield Case(op, ties, axis=1, select_last_index=1)
    for exclusive, reverse in product((0, 1), repeat=2):
        yield Case("CumSum", x, stored(-2, np.int32), exclusive=exclusive, reverse=reverse)
    for largest in (0, 1):
        yield Case("TopK", ties, K=[5], largest=largest, outputs=2)
    yield Case("NonZero", ties)
    yield Case("Compress", x, array([True, False, True], bool), axis=-1)
    yield Case("Unique", ties, sorted=0, outputs=4)
    yield Case("Unique", integers(0, 2, 2, 9), axis=1, outputs=4)


def rearranging():
    x, image = floats(2, 1, 6), floats(2, 8, 4, 6)
    yield Case("Shape", x)
    yield Case("Shape", x, start=-9, end=-1)
    yield Case("Size", x)
    yield Case("Reshape", x, shape=[0, -1, 2])
    yield Case("Reshape", floats(0, 3), shape=[3, 0], allowzero=1)
    yield Case("Squeeze", x)
    yield Case("Squeeze", x, axes=[-2])
    yield Case("Unsqueeze", x, axes=[-1, 0])
    yield Case("Transpose", x)
    yield Case("Expand", x, shape=[3, 1, 5, 1])
    yield Case("Expand", x, shape=[1])
    yield Case("Tile", x, repeats=[1, 3, 2])
    yield Case("Concat", x, floats(2, 1, 0), x, axis=-1)
    yield Case("Split", x, axis=-1, split=[1, 0, 5], outputs=3)
    yield Case("Split", x, axis=2, outputs=3, opsets=range(11, 18))
    yield Case("Split", floats(7), num_outputs=4, outputs=4)
    for axis in (-3, 0, 2, 3):
        yield Case("Flatten", x, axis=axis)
    for start, end, step in product((-BIG, -2, 1, BIG), (-BIG, -3, 0, 4, 99), (-2, 1, 4)):
        yield Case("Slice", x, starts=[start], ends=[end], axes=[-1], steps=[step], opsets=[11])
    yield Case("Slice", image, starts=[1, -1], ends=[BIG, -BIG], steps=[BIG, -1])
    for mode in ("DCR", "CRD"):
        yield Case("DepthToSpace", image, blocksize=2, mode=mode)
    yield Case("SpaceToDepth", image, blocksize=2)
    yield Case("Trilu", image, k=-1, upper=0)
    for mode in ("constant", "reflect", "edge"):
        yield Case("Pad", image, pads=[0, 0, 2, -1, 0, 0, 1, 3], mode=mode)
    yield Case("Pad", image, pads=[5, 2], axes=[-1], mode="wrap", opsets=since(19))
    yield Case("Pad", array([1]), pads=[1, 1], constant_value=stored(2**62 + 1, np.int64))
    yield Case("CenterCropPad", image, shape=[7, 3], axes=[2, 3])
    yield Case("ConstantOfShape", stored([2, 0, 3], np.int64))
    yield Case(
        "ConstantOfShape", stored([3], np.int64), value=numpy_helper.from_array(array([BIG]))
    )
    yield Case("Range", stored(0.1), stored(1.0), stored(0.25))
    yield Case("Range", *(stored(each, np.int64) for each in (7, -4, -3)))
    yield Case("Range", *(stored(each, np.int64) for each in (7, 0, 1)))
    yield Case("EyeLike", floats(3, 5), k=1)
    yield Case("OneHot", array([[0, -1], [3, 2]]), stored(3, np.int64), floats(2), axis=1)


def indexing():
    x = floats(3, 4, 5)
    yield Case("Gather", x, stored(-1, np.int64), axis=1)
    yield Case("Gather", x, stored([[2]], np.int64))
    yield Case("Gather", x, integers(-5, 5, 2, 3, dtype=np.int32), axis=-1)
    yield Case("Gather", x, integers(0, 1, 0))
    yield Case("GatherElements", x, integers(-4, 4, 2, 6, 5), axis=1)
    yield Case("GatherND", x, integers(-3, 3, 2, 4, 2))
    yield Case("GatherND", x, integers(-4, 4, 3, 2, 1), batch_dims=1)
    yield Case("ScatterElements", x, array([[[0, -1], [2, 1]]]), floats(1, 2, 2), axis=-1)
    yield Case("ScatterND", x, array([[0, -1], [2, 1]]), floats(2, 5))
    for reduction, opset in (("add", 16), ("mul", 16), ("max", 18), ("min", 18)):
        settings = {"reduction": reduction, "opsets": since(opset)}
        yield Case("ScatterElements", x, integers(-3, 3, 6, 2, 5), floats(6, 2, 5), **settings)
        yield Case("ScatterND", x, integers(0, 2, 6, 2), floats(6, 5), **settings)
    yield Case("ReverseSequence", x, array([1, 3, 2, 3]))
    yield Case("TensorScatter", x, floats(3, 2, 5), array([0, 3, 2]), mode="circular")


def products():
    shapes = [((4,), (4,)), ((2, 1, 3, 40), (5, 40, 2)), ((4,), (2, 4, 3)), ((3, 4), (4,))]
    for left, right in shapes:
        yield Case("MatMul", floats(*left), floats(*right))
        yield Case("MatMul", integers(-(2**28), 2**28, *left), integers(-(2**28), 2**28, *right))
    yield Case("Gemm", floats(4, 3), floats(5, 4), floats(3, 1), transA=1, transB=1, beta=0.5)
    yield Case("Gemm", floats(3, 4), floats(4, 5), alpha=-2.0)
    yield Case("Einsum", floats(2, 3, 4), floats(2, 5, 4), equation="...id, ...jd -> ...ji")
    yield Case("Det", floats(2, 3, 3))
    codes, zero = integers(0, 256, 2, 3, 9, 9, dtype=np.uint8), stored(120, np.uint8)
    weight, zeros = integers(0, 128, 4, 3, 3, 3, dtype=np.uint8), stored([60] * 4, np.uint8)
    yield Case("MatMulInteger", codes, weight.reshape(9, 12), zero, stored(range(12), np.uint8))
    yield Case("ConvInteger", codes, weight, zero, zero, pads=[1, 0, 2, 1])
    scaled, result = (codes, stored(0.125), zero), (stored(64), zero)
    yield Case("QLinearMatMul", *scaled, weight.reshape(9, 12), stored(0.25), zero, *result)
    bias = stored([5, -900, 0, 70], np.int32)
    yield Case("QLinearConv", *scaled, weight, stored([1, 2, 0.5, 0.25]), zeros, *result, bias)
    x, scales = floats(2, 3, 4) * 40, stored([0.5, 0.1, 3])
    yield Case("DynamicQuantizeLinear", x, outputs=3)
    yield Case("QuantizeLinear", x, stored(0.5))
    yield Case("QuantizeLinear", x, scales, stored([1, -9, 0], np.int8), axis=1)
    yield Case("DequantizeLinear", codes, stored(0.3), zero)
    yield Case("DequantizeLinear", codes, scales, stored([1, 9, 0], np.uint8), axis=-3)


def convolutions():
    x, weight, bias = floats(2, 4, 9, 8), floats(4, 2, 3, 2), floats(4)
    paddings = [{}, {"pads": [1, 1, 1, 1]}, {"pads": [0, 1, 2, 0]}]
    paddings += [{"auto_pad": each} for each in ("SAME_UPPER", "SAME_LOWER", "VALID")]
    for padding in paddings:
        for op in ("Conv", "ConvTranspose"):
            yield Case(op, x, weight, bias, group=2, strides=[2, 1], **padding)
        window = {"kernel_shape": [3, 2], "strides": [2, 2], **padding}
        yield Case("LpPool", x, p=3, **window)
        for ceil_mode, option in product((0, 1) if "pads" in padding else (0,), (0, 1)):
            window["ceil_mode"] = ceil_mode
            yield Case("MaxPool", x, outputs=2, storage_order=option, **window)
            yield Case("AveragePool", x, count_include_pad=option, **window)
            yield Case("MaxPool", x, **window)
    for rank, op in product((1, 2, 3), ("Conv", "ConvTranspose")):
        operands = floats(1, 3, *[6] * rank), floats(3, 3, *[2] * rank)
        yield Case(op, *operands, dilations=[2] * rank, pads=[1] * rank + [0] * rank)
    for rank, op in product((1, 2, 3), ("MaxPool", "AveragePool", "LpPool")):
        window = {"kernel_shape": [3] * rank, "pads": [1] * 2 * rank}
        yield Case(op, floats(1, 2, *[7] * rank), dilations=[2] * rank, **window)
        yield Case(op, floats(1, 2, *[2] * rank), **window)
    for extra in ({"output_padding": [1, 2]}, {"output_shape": [18, 22]}):
        yield Case("ConvTranspose", x, weight, bias[:2], strides=[2, 3], **extra)
    codes = integers(-128, 0, 1, 2, 4, 4, dtype=np.int8)
    yield Case("MaxPool", codes, kernel_shape=[2, 2], pads=[1] * 4, opsets=since(12))
    for op in ("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"):
        yield Case(op, x)
    places = array([[[[0, 3], [13, 10]]]])
    yield Case("MaxUnpool", floats(1, 1, 2, 2), places, kernel_shape=[2, 2], strides=[2, 2])
    window = {"pads": [1, 0, 0, 1], "strides": [2, 1], "dilations": [1, 2]}
    yield Case("Col2Im", floats(2, 12, 8), image_shape=[4, 5], block_shape=[3, 2], **window)
    displaced = floats(2, 24, 4, 7) * 2, bias, positive(2, 12, 4, 7)
    yield Case("DeformConv", x, weight, *displaced, group=2, offset_group=2, **window)


def normalizations():
    x, scale, bias = floats(2, 6, 3, 4), floats(6), floats(6)
    yield Case("BatchNormalization", x, scale, bias, floats(6), positive(6), epsilon=0.1)
    yield Case("InstanceNormalization", x, scale, bias)
    yield Case("GroupNormalization", x, scale, bias, num_groups=3, opsets=since(21))
    yield Case("LayerNormalization", x, floats(4), floats(4))
    yield Case("LayerNormalization", x, floats(3, 4), axis=2, outputs=3)
    yield Case("LayerNormalization", x, floats(3, 1), floats(3, 1))
    yield Case("RMSNormalization", x, floats(4))
    yield Case("MeanVarianceNormalization", x, axes=[0, 2, 3])
    yield Case("LpNormalization", x * (floats(2, 1, 3, 4) > 0), axis=1, p=1)
    yield Case("LRN", x, size=3, alpha=0.5)


def resizing():
    x = floats(1, 2, 5, 10)
    mappings = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")
    roundings = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    modes = [{"mode": "linear"}, {"mode": "cubic"}, *({"nearest_mode": r} for r in roundings)]
    targets = [{"scales": stored([1, 1, *pair])} for pair in ([2, 3], [0.6, 0.7], [1.5, 0.25])]
    targets.append({"sizes": [1, 2, 8, 4]})
    for mapping, mode, target in product(mappings, modes, targets):
        yield Case(
            "Resize", x, coordinate_transformation_mode=mapping, **mode, **target, opsets=[11]
        )
    for mode, target in product(modes[:3], targets):
        symmetric = {"coordinate_transformation_mode": "half_pixel_symmetric", "opsets": [19]}
        yield Case("Resize", x, **symmetric, **mode, **target)
        crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
        yield Case(
            "Resize", x, roi=stored([0, 0, -0.2, 0.25, 1, 1, 0.7, 1.3]), **crop, **mode, **target
        )
    for mode, exclude in product(modes[:2], (0, 1)):
        yield Case("Resize", x, sizes=[1, 2, 3, 4], antialias=1, exclude_outside=exclude, **mode)
    shifted = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "opsets": [11]}
    yield Case("Resize", x, sizes=[1, 2, 8, 4], **shifted)
    yield Case("Resize", x, sizes=[7, 7], axes=[3, 2], keep_aspect_ratio_policy="not_larger")
    yield Case("Resize", floats(1, 2, 3, 4, 5), scales=stored([1, 1, 2, 2, 2]), mode="linear")
    yield Case("Resize", floats(1, 4, 5, 3), scales=stored([1, 2, 2, 1]), mode="linear")
    yield Case("Resize", integers(0, 256, 1, 1, 3, 3, dtype=np.uint8), sizes=[1, 1, 5, 6])


def detection():
    x, grid = floats(2, 3, 8, 9), floats(2, 4, 5, 2)
    for mode, padding in product(("bilinear", "nearest"), ("zeros", "border", "reflection")):
        yield Case("GridSample", x, grid, mode=mode, padding_mode=padding, opsets=[16])
    yield Case("GridSample", x, grid, mode="cubic", align_corners=1, opsets=since(20))
    yield Case("AffineGrid", floats(2, 2, 3), size=[2, 1, 4, 5])
    rois = array([[0, 1, 15, 12], [3, 3, 3.5, 4], [-6, -5, 9, 30], [2, 1, 16, 9]], np.float32)
    for mode, ratio in product(("avg", "max"), (0, 2)):
        sizes = {"output_height": 3, "output_width": 2, "spatial_scale": 0.5}
        yield Case(
            "RoiAlign", x, rois, array([1, 0, 0, 1]), mode=mode, sampling_ratio=ratio, **sizes
        )
    boxes, scores = positive(2, 60, 4), positive(2, 3, 60).round(1)
    for centred in (0, 1):
        limits = stored([20], np.int64), stored([0.25]), stored([0.5])
        yield Case("NonMaxSuppression", boxes, scores, *limits, center_point_box=centred)
    yield Case("NonMaxSuppression", boxes, scores, stored([BIG], np.int64))
    yield Case("NonMaxSuppression", boxes, scores)


def recurrences():
    x, lengths = floats(5, 3, 4), array([5, 2, 4], np.int32)
    for (op, gates), direction in product(
        (("RNN", 1), ("GRU", 3), ("LSTM", 4)), ("forward", "reverse", "bidirectional")
    ):
        sides, states = 1 + (direction == "bidirectional"), 1 + (op == "LSTM")
        weights = floats(sides, 6 * gates, 4) / 2, floats(sides, 6 * gates, 6) / 2
        rest = [floats(sides, 12 * gates), lengths, *floats(states, sides, 3, 6)]
        settings = {"hidden_size": 6, "direction": direction, "outputs": 1 + states}
        yield Case(op, x, *weights, **settings)
        yield Case(op, x, *weights, *rest, clip=0.8, **settings)
        names = {"RNN": ["ScaledTanh"], "GRU": ["Sigmoid", "Affine"]}
        chosen = {
            "activations": names.get(op, ["HardSigmoid", "Tanh", "Softsign"]) * sides,
            "activation_alpha": [0.3, 0.1][:sides],
            "activation_beta": [0.4, 0.6][:sides],
        }
        yield Case(op, x, *weights, *rest, **chosen, **settings)
        if op == "GRU":
            yield Case(op, x, *weights, *rest, linear_before_reset=1, **settings)
        if op == "LSTM":
            yield Case(op, x, *weights, *rest, floats(sides, 18), **settings)
            yield Case(op, x, *weights, *rest, input_forget=1, **settings)


def attention_and_spectra():
    q, k, v = floats(2, 4, 3, 8), floats(2, 2, 5, 8), floats(2, 2, 5, 8)
    yield Case("Attention", q, k, v, is_causal=1)
    yield Case("Attention", q, k, v, np.tri(3, 5, 1, bool))
    yield Case("Attention", q, k, v, floats(2, 1, 3, 10), -k, -v, scale=0.2, outputs=3)
    angles = floats(7, 2)
    turns = np.cos(angles), np.sin(angles), integers(0, 7, 2, 3)
    yield Case("RotaryEmbedding", q, *turns, rotary_embedding_dim=4, interleaved=1)
    yield Case("DFT", floats(2, 8, 1), dft_length=16, onesided=1, axis=1)
    yield Case("DFT", floats(2, 3, 8, 2), inverse=1, axis=-2)
    yield Case("STFT", floats(2, 40, 1), frame_step=5, window=stored(positive(16)))


FAMILIES = {
    family.__name__: list(family())
    for family in (
        elementwise,
        reductions,
        rearranging,
        indexing,
        products,
        convolutions,
        normalizations,
        resizing,
        detection,
        recurrences,
        attention_and_spectra,
    )
}
