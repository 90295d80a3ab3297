"""Every operator with every element type is right, or is refused when the file is loaded."""

import itertools

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, defs, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from fp8kit.onnx import Session
from fp8kit.onnx.runtime.interpreter import Interpreter
from tests.support.onnx.node_cases import FAMILIES
from tests.support.onnx.nodes import FAULTY_IN_OLD_ONNXRUNTIME, Case, in_onnxruntime, stored
from tests.support.onnx.text import OLD_ONNXRUNTIME, floats, header, model_of

FP8 = ["float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"]
UNSIGNED = ["uint16", "uint32", "uint64"]
OTHERS = ["bool", "int8", "int16", "int32", "int64", "uint8", "float16", "bfloat16", "float64"]
TOLERANCES = {"float16": 4e-3, "bfloat16": 3e-2}
NEWEST = defs.onnx_opset_version()
E4M3 = ml_dtypes.float8_e4m3fn

# The manual lets these take FP8, which ONNX does not.
MOVING = {"CenterCropPad", "Compress", "Concat", "DepthToSpace", "Expand", "Gather", "Slice"}
MOVING |= {"GatherElements", "GatherND", "OneHot", "ReverseSequence", "ScatterElements", "Split"}
MOVING |= {"ScatterND", "SpaceToDepth", "Tile", "Trilu", "Where"}
# The type decides how these round or saturate, which test_onnx_operator_types.py checks.
QUANTISING = {"QuantizeLinear", "DequantizeLinear", "QLinearMatMul", "QLinearConv"}

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on NaN and overflow


def chosen_cases():
    """One for each operator and way of scattering, by preference of floats and many inputs."""
    cases = sorted(
        itertools.chain(*FAMILIES.values()),
        key=lambda case: ("float32" in repr(case), len(case.inputs)),
    )
    # Values that no type turns into a zero divisor, an overflow or a question of rounding.
    x = np.float32([[0.5, 1], [2, 0.25]])
    cases += [
        Case("BitShift", *np.uint8([[100, 7], [3, 0]]), direction="RIGHT"),
        *(Case(op, x, x.T) for op in ("CastLike", "Div", "SwiGLU")),
        Case("CumProd", x, stored(1, np.int64)),
        Case("Pad", x, pads=[1, 2, 0, 1], constant_value=stored(2)),
        Case("Pow", x, stored(0.5)),
        Case("ReduceProd", x),
        Case("Resize", x, sizes=[4, 3]),
    ]
    cases = [case for case in cases if defs.has(case.op) and case.opsets[-1] > 20]
    return list({(case.op, case.settings.get("reduction")): case for case in cases}.values())


def retyped(model, feeds, names, convert):
    changed = onnx.ModelProto.FromString(model.SerializeToString())
    feeds = {name: convert(name, x) if name in names else x for name, x in feeds.items()}
    for port in changed.graph.input:
        port.type.tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(feeds[port.name].dtype)
    for tensor in changed.graph.initializer:
        if tensor.name in names:
            value = convert(tensor.name, numpy_helper.to_array(tensor))
            tensor.CopyFrom(numpy_helper.from_array(value, tensor.name))
    return changed, feeds


def variants(case, dtype):
    """The case with `dtype` for each of its type variables, and those values in its own types."""
    model, feeds = case.model(NEWEST)
    formals, (node,) = defs.get_schema(case.op, NEWEST).inputs, model.graph.node
    variables = {x: formals[min(at, len(formals) - 1)].type_str for at, x in enumerate(node.input)}
    variables.pop("", None)

    def convert(_, x):
        x = np.round(x * 4) if dtype.kind in "biu" and x.dtype.kind == "f" else x
        x = np.abs(x) if dtype.kind == "u" or "e8m0" in dtype.name else x
        return np.asarray(x).astype(dtype)

    def there_and_back(name, x):
        return convert(name, x).astype(x.dtype)

    for variable in dict.fromkeys(variables.values()):
        names = [name for name in variables if variables[name] == variable]
        is_data = variable == defs.get_schema(case.op, NEWEST).outputs[0].type_str
        both = (retyped(model, feeds, names, each) for each in (convert, there_and_back))
        yield is_data, *both


def onnx_allows(model):
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError as error:
        # For these, onnx 1.19 infers types more strictly than its own schemas ask.
        strict = model.graph.node[0].op_type in ("MeanVarianceNormalization", "RMSNormalization")
        return strict and "unsupported type" not in str(error)
    return True


def expected_of(case, model, feeds):
    """onnxruntime has few kernels for the newest opset, and none for the newest operators."""
    # On CPUs without VNNI, onnxruntime saturates pairs of uint8 by int8 products at 16 bits.
    saturates = case.op.endswith("Integer")
    if not (saturates or (OLD_ONNXRUNTIME and case.op in FAULTY_IN_OLD_ONNXRUNTIME)):
        for opset in reversed(case.versions()):
            older = case.model(opset)[0]
            if older.graph.node == model.graph.node:
                model.opset_import[0].version = opset
                if (results := in_onnxruntime(model, feeds)) is not None:
                    return results
    model.opset_import[0].version = NEWEST
    return ReferenceEvaluator(model).run(None, feeds)


@pytest.mark.parametrize("name", [*FP8, *UNSIGNED, *OTHERS])
def test_each_operator_is_right_in_a_type_or_refuses_it_at_load(name, default_device):
    dtype, tolerance = np.dtype(name), TOLERANCES.get(name, 1e-4)
    for case in chosen_cases():
        for is_data, (model, feeds), plain in variants(case, dtype):
            moves = case.op in MOVING and "reduction" not in case.settings
            if not (onnx_allows(model) or (moves and is_data and name in FP8)):
                with pytest.raises(ValueError, match=rf"'tested' \({case.op}\).* {name}\b"):
                    Session(model, default_device)
                continue
            session = Session(model, default_device)
            results = session.run(None, feeds)
            declared = [each.type for each in session.get_outputs()]
            numbers = [helper.np_dtype_to_tensor_dtype(x.dtype) for x in results]
            assert declared == [f"tensor({TensorProto.DataType.Name(n).lower()})" for n in numbers]
            if case.op in QUANTISING:
                continue
            # A boolean mask is not added, and uint8 cannot stand in for int8.
            if (case.op, name) == ("Attention", "bool") or case.op.endswith("Integer"):
                plain = model, feeds
            for ours, theirs in zip(results, expected_of(case, *plain), strict=True):
                rounded = theirs.astype(ours.dtype).astype(np.float64)
                theirs = np.where(theirs == 0, 0, rounded)  # E8M0 has only a value next to zero
                spread = np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
                np.testing.assert_allclose(
                    ours.astype(np.float64), theirs, 0, tolerance * spread, err_msg=repr(case)
                )


SUM = "s = Add(q, q)  y = Cast<to = 1>(s)"
CODES = "q = Cast<to = 17>(x)"
PLACES = {
    "plain": f"{{ {CODES} {SUM} }}",
    "folded": f"{{ q = Cast<to = 17>(w) {SUM} }}",
    "quantised": f"{{ q = QuantizeLinear<output_dtype = 17>(x, w) t = Tile(q, n) {SUM} }}",
    "branch": f"""{{ {CODES} y = If(c) <then_branch = t () => (float[1] r) {{ r = Neg(x) }},
        else_branch = f () => (float[1] y) {{ {SUM} }}> }}""",
    "state": f"""{{ {CODES} s = Loop(n, c, q) <body = b (i, on, p) => (on, r) {{ r = Add(p, p) }}>
        y = Cast<to = 1>(s) }}""",
    "scanned": f"""{{ {CODES} y = Scan(q) <num_scan_inputs = 1, body = b (q) => (y) {{ {SUM} }}> }}
        """,
    "function": f"""{{ {CODES} y = local.Twice(q) }}
        <domain: "local", {header()}> Twice (q) => (y) {{ {SUM} }}""",
}
HEAD = "g (float[1] x, bool c) => (float[1] y) <float[1] w = {3.25}, int64[1] n = {1}>"


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    "load", [Session, Interpreter, lambda model: Session(model, float_dtype=torch.float16)]
)
def test_a_sum_of_fp8_is_refused_wherever_it_stands(place, load):
    with pytest.raises(ValueError, match=r"\(Add\): its input .* is float8_e4m3fn.*Dequantise"):
        load(model_of(f"{HEAD} {PLACES[place]}"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            f"{CODES} r = Cast<to = 19>(x) s = Concat<axis = 0>(q, r) y = Cast<to = 1>(s)",
            "'q' and input 'r' must have one type; got float8_e4m3fn and float8_e5m2",
        ),
        (
            "u = Cast<to = 12>(x) i = Cast<to = 6>(x) s = Max(u, i) y = Cast<to = 1>(s)",
            "must have one type; got uint32 and int32",
        ),
        (
            f"{CODES} s = QuantizeLinear<output_dtype = 19>(x, w, q) y = Cast<to = 1>(s)",
            "'q' and output 's' must have one type",
        ),
        ("y = Cast<to = 17>(x)", "'y' is declared as float32, but is float8_e4m3fn"),
        (
            """y = If(c) <then_branch = t () => (r) { r = Neg(x) },
                          else_branch = f () => (r) { r = Cast<to = 17>(x) }>""",
            "else_branch must be float32; got float8_e4m3fn",
        ),
        (
            "y = Loop(n, c, x) <body = b (i, on, p) => (on, r) { r = Cast<to = 17>(p) }>",
            "must be bool, float32; got bool, float8_e4m3fn",
        ),
    ],
)
def test_types_that_contradict_each_other_are_refused(body, message):
    with pytest.raises(ValueError, match=message):
        Session(model_of(f"{HEAD} {{ {body} }}"))


def test_a_feed_cannot_bring_a_type_that_was_not_checked():
    with pytest.raises(ValueError, match="input 'x' declares no element type"):
        Session(model_of("g (x) => (y) { y = Add(x, x) }"))
    session = Session(model_of("g (x) => (y) { y = Add(x, x) }", x=floats(1)))
    with pytest.raises(TypeError, match="'x' must be float32; got float8_e4m3fn"):
        session.run(None, {"x": np.ones(1, E4M3)})


@pytest.mark.parametrize("name", [*FP8, *UNSIGNED])
def test_a_scan_carries_any_type_backwards(name, default_device):
    x = np.array([[1, 2], [4, 8], [16, 32]]).astype(name)
    kind = TensorProto.DataType.Name(helper.np_dtype_to_tensor_dtype(x.dtype)).lower()
    model = model_of(f"""g ({kind}[3, 2] x) => (y) {{
        y = Scan(x) <num_scan_inputs = 1, scan_output_directions = [1],
                     body = b (row) => (same) {{ same = Identity(row) }}>
    }}""")
    [y] = Session(model, default_device).run(None, {"x": x})
    assert (y.dtype, y.tobytes()) == (x.dtype, x[::-1].tobytes())
