import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from fp8kit.onnx import Session, quantization_report, quantize
from tests.support.onnx.quantized import (
    batches,
    fp8_products,
    maker_of,
    mlp,
    node_named,
    quantized,
    run_by_default,
    scale_of,
    sqnr,
    stored,
    worst_sqnr,
)
from tests.support.onnx.text import ONNXRUNTIME_RELEASE, floats, model_of, oracle

FORMATS = {
    torch.float8_e4m3fn: (ml_dtypes.float8_e4m3fn, 448),
    torch.float8_e4m3fnuz: (ml_dtypes.float8_e4m3fnuz, 224),
    torch.float8_e5m2: (ml_dtypes.float8_e5m2, 57344),
    torch.float8_e5m2fnuz: (ml_dtypes.float8_e5m2fnuz, 28672),
}


def declared(*shape):
    return f"float[{', '.join(map(str, shape))}]" if shape else "float"


@pytest.mark.parametrize("dtype", FORMATS)
def test_scales_and_codes_follow_the_rule(dtype, default_device):
    model, data, (kind, top) = mlp(), batches(16, 32), FORMATS[dtype]
    result = quantized(model, data, dtype=dtype, device=default_device)

    assert (result.ir_version, result.opset_import[0].version) == (10, 21)
    assert fp8_products(result) == ["first", "second"]
    amax = max(np.abs(batch["x"]).max() for batch in data)
    np.testing.assert_array_equal(scale_of(result, "first", 0), amax / np.float32(top), strict=True)
    weight = stored(model)["w2"]
    scale = np.abs(weight).max(0) / np.float32(top)
    np.testing.assert_array_equal(scale_of(result, "second", 1), scale, strict=True)
    codes = stored(result)[maker_of(result, node_named(result, "second").input[1]).input[0]]
    assert codes.dtype == kind
    assert codes.tobytes() == (weight / scale).astype(kind).tobytes()
    assert {"w1", "w2"}.isdisjoint(stored(result))
    assert stored(result)["b1"].tobytes() == stored(model)["b1"].tobytes()
    assert worst_sqnr(result, model, data[0]) > (24 if top < 500 else 18)


@pytest.mark.parametrize(
    ("options", "kind"),
    [
        ({"target": "gfx942:sramecc+:xnack-"}, TensorProto.FLOAT8E4M3FNUZ),
        ({"target": "gfx950"}, TensorProto.FLOAT8E4M3FNUZ),
        ({"target": "gfx1201"}, TensorProto.FLOAT8E4M3FNUZ),
        ({"target": "sm90"}, TensorProto.FLOAT8E4M3FN),
        ({"target": "gfx942", "dtype": torch.float8_e4m3fn}, TensorProto.FLOAT8E4M3FN),
    ],
)
def test_the_format_follows_the_target_unless_it_is_given(options, kind):
    """MIGraphX parses no other than E4M3FNUZ, and needs every zero point."""
    result = quantized(mlp(), batches(4, 32), **options)
    nodes = [each for each in result.graph.node if each.op_type.endswith("uantizeLinear")]
    assert [len(node.input) for node in nodes] == [3] * 6
    for scale, zero in (map(stored(result).get, node.input[1:]) for node in nodes):
        assert (helper.np_dtype_to_tensor_dtype(zero.dtype), zero.shape) == (kind, scale.shape)
        assert not any(zero.tobytes())


@pytest.mark.parametrize(
    ("call", "x", "w", "y", "axis"),
    [
        ("MatMul(x, w)", (3, 5, 16), (16, 12), (3, 5, 12), 1),
        ("MatMul(x, w)", (3, 5, 16), (3, 16, 12), (3, 5, 12), 2),
        ("MatMul(x, w)", (16,), (16, 40), (40,), 1),
        ("MatMul(x, w)", (40, 16), (16,), (40,), None),
        ("MatMul(w, x)", (3, 16, 5), (12, 16), (3, 12, 5), 0),
        ("MatMul(w, x)", (16, 40), (16,), (40,), None),
        ("Gemm(x, w)", (5, 16), (16, 12), (5, 12), 1),
        ("Gemm<transA = 1, transB = 1, alpha = 0.5>(x, w)", (16, 5), (12, 16), (5, 12), 0),
        ("Gemm<transA = 1>(w, x)", (16, 5), (16, 12), (12, 5), 1),
        ("Conv<group = 2>(x, w)", (2, 4, 6, 6), (6, 2, 3, 3), (2, 6, 4, 4), 0),
        ("Conv(x, w)", (2, 4, 9), (6, 4, 3), (2, 6, 7), 0),
        ("Conv(w, x)", (6, 4, 3), (2, 4, 9), (2, 6, 7), None),
    ],
)
def test_a_weight_has_a_scale_for_each_output_channel(call, x, w, y, axis, default_device):
    weight = floats(*w)
    model = model_of(f"g ({declared(*x)} x) => ({declared(*y)} y) {{ [p] y = {call} }}", w=weight)
    data = batches(*x)
    result = quantized(model, data, device=default_device)

    others = tuple(each for each in range(len(w)) if each != axis)
    scale = scale_of(result, "p", int(call.endswith("w)")))
    np.testing.assert_array_equal(scale, np.abs(weight).max(others) / np.float32(448), strict=True)
    assert worst_sqnr(result, model, data[0]) > 25
    ours = Session(result, default_device).run(None, data[0])[0]
    assert sqnr(ours, run_by_default(result, data[0])[0]) > 50


def test_readers_share_one_pair_and_others_keep_the_float_value():
    text = """g (float[8, 16] x) => (float[8, 16] y, float[16, 16] z) {
        [a] first = MatMul(x, w)
        same = Identity(w)
        [b] second = MatMul(x, same)
        [c] third = Gemm<transB = 1>(x, w)
        [sum] y = Sum(first, second, third, x)
        [square] z = Gemm<transA = 1>(x, x)
    }"""
    model, data = model_of(text, w=floats(16, 16)), batches(8, 16)
    result = quantized(model, data)

    assert fp8_products(result) == ["a", "b", "c", "square"]
    assert [node.op_type for node in result.graph.node].count("QuantizeLinear") == 1
    assert node_named(result, "sum").input[3] == "x"
    assert node_named(result, "a").input == node_named(result, "b").input
    assert (
        sorted(each.shape for each in stored(result).values() if each.ndim == 2) == [(16, 16)] * 2
    )
    assert "w" not in stored(result)
    assert worst_sqnr(result, model, data[0]) > 25


@pytest.mark.parametrize("is_read_elsewhere", [False, True])
def test_a_computed_weight_is_stored_and_its_source_goes_unless_it_is_read(is_read_elsewhere):
    text = f"""g (float[8, 16] x) => (float[8, 12] y, float z) {{
        two = Constant<value = float {{2}}>()
        doubled = Mul(w, two)
        turned = Transpose(doubled)
        [p] y = MatMul(x, turned)
        z = ReduceMax<keepdims = 0>({"w" if is_read_elsewhere else "x"})
    }}"""
    model, data = model_of(text, w=floats(12, 16)), batches(8, 16)
    result = quantized(model, data)

    ops = sorted(node.op_type for node in result.graph.node)
    pair = ["Concat", "QuantizeLinear", "DequantizeLinear", "Sum"]
    assert ops == sorted([*pair, "DequantizeLinear", "MatMul", "ReduceMax"])
    assert ("w" in stored(result)) == is_read_elsewhere
    assert worst_sqnr(result, model, data[0]) > 25


def test_a_weight_that_one_reader_keeps_in_float_stays():
    text = "g (float[8, 16] x) => (float[8, 16] y) { [a] h = MatMul(x, w) [b] y = MatMul(h, w) }"
    model, data = model_of(text, w=floats(16, 16)), batches(8, 16)
    result = quantized(model, data, skip="b")
    assert node_named(result, "b").input == ["h", "w"]
    assert worst_sqnr(result, model, data[0]) > 25


BETWEEN = {
    "nothing": "g = Identity(h)",
    "relu": "g = Relu(h)",
    "clip": "g = Clip(h, low, high)",
    "pool": "r = Relu(h) g = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(r)",
    "transpose": "g = Transpose<perm = [0, 2, 3, 1]>(h)",
    "reshape": "r = Flatten(h) g = Reshape(r, cube)",
    "scale": "g = Div(h, high)",
    "softmax": "g = Softmax(h)",
}
WITH_BIAS = {
    "conv": "[{0}] {2} = Conv({1}, {0}_filter, bias)",
    "matmul": "[{0}] {0}_raw = MatMul({1}, {0}_matrix) {2} = Add({0}_raw, bias)",
    "gemm": "{0}_rows = Flatten<axis = 3>({1}) "
    "[{0}] {0}_raw = Gemm<transB = 1>({0}_rows, {0}_matrix, bias) {2} = Reshape({0}_raw, cube)",
}


def two_layers(kind, between, gains=1.0, dtype=np.float32):
    """`gains` multiplies the first layer's output channels."""
    first, second = WITH_BIAS[kind].format("a", "x", "h"), WITH_BIAS[kind].format("b", "g", "y")
    port = f"{'float' if dtype == np.float32 else 'float16'}[8, 8, 8, 8]"
    text = f"g ({port} x) => ({port} y) {{ {first} {BETWEEN[between]} {second} }}"
    a, b = floats(8, 8, seed=1) * np.reshape(gains, (-1, 1)) / 3, floats(8, 8, seed=2) / 3
    values = {"low": 0, "high": 2, "bias": floats(8, seed=3)}
    values |= {"a_filter": a[..., None, None], "b_filter": b[..., None, None]}
    values |= {"a_matrix": a if kind == "gemm" else a.T, "b_matrix": b}
    used = {name: np.asarray(value, dtype) for name, value in values.items() if name in text}
    return model_of(text, **used, cube=np.array([8] * 4))


@pytest.mark.parametrize("between", BETWEEN)
@pytest.mark.parametrize("kind", WITH_BIAS)
@pytest.mark.parametrize("dtype", FORMATS)
def test_onnxruntimes_default_optimisations_keep_the_meaning(dtype, kind, between):
    """Channels that are nearly or wholly dead would put a bias outside onnxruntime's int32."""
    model = two_layers(kind, between, gains=[1, 1, 1, 1, 1e-2, 1e-6, 1e-12, 0])
    feeds = {"x": floats(8, 8, 8, 8)}
    result = quantized(model, [feeds], dtype=dtype, min_sqnr=None)

    assert fp8_products(result) == ["a", "b"]
    assert sqnr(run_by_default(result, feeds)[0], oracle(result).run(None, feeds)[0]) > 45
    assert worst_sqnr(result, model, feeds) > (24 if FORMATS[dtype][1] < 500 else 18)


@pytest.mark.parametrize("low", [-1e9, -3.4e38])
@pytest.mark.parametrize(
    ("keys", "rows"), [("fed", slice(None)), ("fed", 4), ("stored", slice(None)), ("stored", 4)]
)
def test_a_stored_mask_is_not_taken_for_a_bias(keys, rows, low):
    text = f"""g (float[8, 16] x, float[16, 8] fed) => (float[8, 8] y) {{
        [scores] raw = MatMul(x, {keys})  masked = Add(raw, mask)  y = Softmax(masked)
    }}"""
    feeds = {"x": floats(8, 16) / 2, "fed": floats(16, 8, seed=1) / 2}
    mask = np.triu(np.full((8, 8), low, np.float32), 1)[rows]
    model = model_of(text, mask=mask, stored=feeds["fed"])
    result = quantized(model, [feeds], min_sqnr=None)

    assert fp8_products(result) == ["scores"]
    assert worst_sqnr(result, model, feeds) > 28


@pytest.mark.parametrize(
    "way",
    [
        "turned = Transpose(keys)",
        "same = Identity(keys) turned = Transpose(same)",
        "half = Transpose(keys) turned = Reshape(half, shape)",
    ],
)
def test_onnxruntime_does_not_round_an_output_that_a_product_also_reads(way):
    text = f"""g (float[8, 8] x) => (float[8, 8] keys, float[8, 8] y) {{
        keys = Sin(x) {way} [p] y = MatMul(x, turned)
    }}"""
    data = batches(8, 8)
    result = quantized(model_of(text, shape=np.array([8, 8])), data)
    assert fp8_products(result) == ["p"]
    np.testing.assert_allclose(run_by_default(result, data[0])[0], np.sin(data[0]["x"]), atol=1e-5)


@pytest.mark.parametrize("kind", WITH_BIAS)
def test_a_float16_model_keeps_its_types_and_gets_float32_scales(kind, default_device):
    model = two_layers(kind, "relu", dtype=np.float16)
    feeds = {"x": floats(8, 8, 8, 8).astype(np.float16)}
    result = quantized(model, [feeds], device=default_device)

    assert fp8_products(result) == ["a", "b"]
    assert scale_of(result, "a", 1).dtype == np.float32
    assert worst_sqnr(result, model, feeds) > 24
    ours = Session(result, default_device).run(None, feeds)[0]
    assert ours.dtype == np.float16
    assert sqnr(ours, run_by_default(result, feeds)[0]) > 35


@pytest.mark.parametrize("opset", [11, 13, 17, 20, 22, 23])
def test_other_opsets_are_converted_and_metadata_survives(opset):
    text = """g (float[batch, 3, 32] x) => (float[batch, 3, 40] y) {
        [p] h = MatMul(x, w)
        y = Softmax<axis = 1>(h)
    }"""
    model, data = model_of(text, opset, w=floats(32, 40) / 8), batches(4, 3, 32)
    model.doc_string, model.producer_name, model.model_version = "about", "maker", 7
    model.graph.doc_string = model.graph.node[0].doc_string = "more"
    model.metadata_props.add(key="labels", value="cat,dog")
    model.graph.node[0].metadata_props.add(key="source", value="line 3")
    before = model.SerializeToString()
    result = quantized(model, data)

    assert model.SerializeToString() == before
    assert (result.ir_version, result.opset_import[0].version) == (10, 21)
    assert (result.doc_string, result.producer_name, result.model_version) == ("about", "maker", 7)
    assert result.graph.doc_string == node_named(result, "p").doc_string == "more"
    assert result.metadata_props == model.metadata_props
    assert node_named(result, "p").metadata_props == model.graph.node[0].metadata_props
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    assert worst_sqnr(result, model, data[0]) > 25


@pytest.mark.parametrize("size", [2, 6], ids=["by group", "by channel"])
@pytest.mark.parametrize("opset", [18, 20])
def test_a_group_norm_keeps_its_meaning_at_opset_21(opset, size):
    text = """g (float[n, 6, 3, 3] x) => (float[n, 6, 3, 3] y, float[n, 6, 3, 3] normal) {
        normal = GroupNormalization<num_groups = 2>(x, scale, bias)
        [conv] y = Conv(normal, w)
    }"""
    scale, bias, data = floats(size, seed=1), floats(size, seed=2), batches(4, 6, 3, 3)
    model = model_of(text, opset, scale=scale, bias=bias, w=floats(6, 6, 1, 1))
    result = quantized(model, data)

    groups = data[0]["x"].reshape(4, 2, -1).astype(np.float64)
    unit = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    expected = (unit.reshape(4, size, -1) * scale[:, None] + bias[:, None]).reshape(4, 6, 3, 3)
    assert fp8_products(result) == ["conv"]
    for _, normal in (run_by_default(result, data[0]), Session(result).run(None, data[0])):
        np.testing.assert_allclose(normal, expected, atol=1e-5)


def test_a_newer_opset_stays_if_an_operator_needs_it():
    text = """g (float[4, 32] x) => (float[4, 8] y) {
        normal = RMSNormalization(x, gain)
        [p] y = MatMul(normal, w)
    }"""
    model, data = model_of(text, 23, gain=floats(32), w=floats(32, 8)), batches(4, 32)
    result = quantized(model, data)
    assert (result.ir_version, result.opset_import[0].version) == (11, 23)
    assert fp8_products(result) == ["p"]
    if ONNXRUNTIME_RELEASE < (1, 24):  # it has no QuantizeLinear at this opset
        (found,) = ReferenceEvaluator(result).run(None, data[0])
    else:
        (found,) = run_by_default(result, data[0])
    assert sqnr(found, oracle(model).run(None, data[0])[0]) > 24


def test_a_conversion_that_changes_the_outputs_is_refused(monkeypatch):
    def faulty(model, opset):
        converted = onnx.version_converter.convert_version(model, opset)
        converted.graph.node[1].op_type = "Abs"
        return converted

    monkeypatch.setattr("fp8kit.onnx.quantizer.conversion.convert_version", faulty)
    with pytest.raises(ValueError, match="conversion to opset 21 changes the output 'y'"):
        quantized(mlp(13), batches(4, 32))


@pytest.mark.parametrize(("ir_version", "inputs"), [(3, ["x"]), (8, ["x", "b1"])])
def test_weights_that_are_listed_as_inputs_are_weights(ir_version, inputs):
    model, data = mlp(11), batches(4, 32)
    model.ir_version = ir_version
    for tensor in model.graph.initializer:
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    result = quantized(model, data)
    assert [port.name for port in result.graph.input] == inputs
    assert worst_sqnr(result, mlp(), data[0]) > 22


def test_nodes_without_names_or_order_and_names_that_clash():
    text = """g (float[8, 16] x) => (float[8, 16] y) {
        y = MatMul(x_fp8, x_scale)
        x_fp8 = MatMul(x, x_scale)
    }"""
    model, data = model_of(text, x_scale=floats(16, 16)), batches(8, 16)
    result = quantized(model, data)
    assert fp8_products(result) == ["MatMul_1", "MatMul_0"]
    assert worst_sqnr(result, model, data[0]) > 23


def test_products_in_functions_are_quantised():
    text = """g (float[8, 16] x) => (float[8, 16] y) { h = local.dense(x, w) y = local.dense(h, w) }
    <domain: "local", opset_import: ["" : 17]>
    dense (a, b) => (c) { [product] d = MatMul(a, b) c = Relu(d) }"""
    model, data = model_of(text, 17, w=floats(16, 16)), batches(8, 16)
    result = quantized(model, data)
    assert fp8_products(result) == ["dense_0/product", "dense_1/product"]
    assert worst_sqnr(result, model, data[0]) > 23


def test_what_cannot_be_quantised_is_left_with_its_reason():
    text = """g (float[8, 16] x) => (float[8, 16] y, int32[8, 8] i, double[8, 8] d)
    <float zero = {0}> {
        [kept] h = MatMul(x, w)
        [unused] spare = MatMul(h, w)
        [constant] square = MatMul(w, w)
        nothing = Mul(x, zero)
        [silent] quiet = MatMul(nothing, square)
        top = ReduceMax<keepdims = 0>(x)
        is_up = Greater(top, zero)
        [branch] chosen = If(is_up) <
            then_branch = t () => (float[8, 16] a) { [inner] a = MatMul(x, w) },
            else_branch = e () => (float[8, 16] b) { b = Neg(x) }>
        y = Sum(h, quiet, chosen)
        whole = Cast<to = 6>(x)
        turned = Transpose(whole)
        [integers] i = MatMul(whole, turned)
        wide = Cast<to = 11>(x)
        [doubles] d = Gemm<transB = 1>(wide, wide)
    }"""
    model, data = model_of(text, w=floats(16, 16)), batches(8, 16)
    result = quantized(model, data)

    report = quantization_report(result)
    assert report.quantized == fp8_products(result) == ["kept"]
    words = {"constant": "constants", "silent": "all zeros", "branch/inner": "subgraph"}
    words |= {"integers": "int32", "doubles": "float64", "unused": "no output"}
    assert report.left.keys() == words.keys()
    assert all(word in report.left[name] for name, word in words.items())
    assert worst_sqnr(result, model, data[0]) > 25


def test_a_model_without_products_warns():
    model = model_of("g (float[4] x) => (float[4] y) { y = Relu(x) }")
    with pytest.warns(UserWarning, match="Nothing was quantised: 0 of 0 products"):
        quantized(model, batches(4))


def test_a_generator_that_fills_one_array_is_read_once():
    data, buffer = batches(16, 32, count=40), np.empty((16, 32), np.float32)

    def refilled():
        for batch in data:
            buffer[...] = batch["x"]
            yield {"x": buffer}

    result = quantized(mlp(), refilled())
    assert result == quantized(mlp(), [{"x": torch.from_numpy(each["x"])} for each in data])
    assert quantization_report(result).batches == 40


@pytest.mark.parametrize(
    ("percentile", "rank"), [(50, 4000), (99, 7920), (99.9, 7992), (100, 8000)]
)
def test_a_percentile_is_taken_over_all_batches(percentile, rank, default_device):
    data = batches(100, 32, count=3)
    data[0]["x"][0, 0] = 1e4
    data[1]["x"] *= 3
    data[2]["x"][:50] = 0
    result = quantized(mlp(), data, percentile=percentile, min_sqnr=None, device=default_device)

    magnitudes = np.abs(np.concatenate([each["x"] for each in data]))
    expected = np.sort(magnitudes[magnitudes > 0])[rank - 1]
    assert 1 - 1e-6 <= scale_of(result, "first", 0) * 448 / expected <= 1.004


def test_skip_takes_names_and_patterns():
    for skip in (["first"], "first", ["f*t"], iter(["first"])):
        report = quantization_report(result := quantized(mlp(), batches(4, 32), skip=skip))
        assert fp8_products(result) == ["second"]
        assert report.left == {"first": "named in skip"}
        assert report.fp8_share == pytest.approx(10 / 42)


def spoilt(value):
    batch = batches(4, 32)[0]
    batch["x"][1, 2] = value
    return [*batches(4, 32), batch]


@pytest.mark.parametrize(
    ("calibration", "error", "message"),
    [
        (None, ValueError, "never made up"),
        ([], ValueError, "at least one batch"),
        (iter(()), ValueError, "at least one batch"),
        (batches(0, 32), ValueError, "batch 1 must hold at least one sample"),
        (batches(4, 32)[0], TypeError, "single batch in a list"),
        ("data.npz", TypeError, "read_batches"),
        ([floats(4, 32)], TypeError, "batch 1.*must map input names"),
        ([{}], ValueError, "batch 1.*lack the input 'x'"),
        (batches(4, 31), ValueError, r"'x' must have shape \[batch, 32\]"),
        ([{"x": np.ones((4, 32))}], TypeError, "'x' must be float32; got float64"),
        (spoilt(np.nan), ValueError, "batch 3: input 'x' must be finite"),
        (spoilt(np.inf), ValueError, "batch 3: input 'x' must be finite"),
        (spoilt(-np.inf), ValueError, "'first'.*input 'x' holds NaN or infinity"),
    ],
)
def test_bad_calibration_data_is_refused(calibration, error, message):
    with pytest.raises(error, match=message):
        quantize(mlp(), calibration)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"skip": ["frist"]}, ValueError, "'frist'.*Did you mean 'first'"),
        ({"skip": [3]}, TypeError, "skip must hold node names"),
        ({"percentile": 0.999}, ValueError, "percentile must be from 50 to 100"),
        ({"percentile": "99"}, TypeError, "percentile must be a number"),
        ({"min_sqnr": float("nan")}, ValueError, "min_sqnr must be from 0 to 100"),
        ({"dtype": torch.int8}, TypeError, "dtype must be one of"),
        ({"target": 9.42}, TypeError, "target must be"),
        ({"device": "tpu"}, ValueError, "device must be"),
    ],
)
def test_bad_settings_are_refused(options, error, message):
    with pytest.raises(error, match=message):
        quantize(mlp(), batches(4, 32), **options)


def test_bad_models_are_refused():
    data = batches(4, 32)
    with pytest.raises(ValueError, match="quantised already: node 'first'"):
        quantize(quantized(mlp(), data), data)
    square = model_of("g (float[32, 32] x) => (float[32, 32] y) { [p] y = MatMul(x, x) }")
    with pytest.raises(ValueError, match="quantised already: node 'p'"):
        quantize(quantized(square, batches(32, 32)), batches(32, 32))
    with pytest.raises(ValueError, match="holds no report"):
        quantization_report(mlp())

    broken = mlp()
    broken.graph.initializer[2].CopyFrom(numpy_helper.from_array(floats(64, 10) * np.nan, "w2"))
    with pytest.raises(ValueError, match=r"'second'.*weight 'w2' holds NaN"):
        quantize(broken, data)
    assert fp8_products(quantized(broken, data, skip=["second"])) == ["first"]
