"""What is read from an ONNX file, and what is refused before anything runs."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper

from fp8kit.onnx import Session
from fp8kit.onnx.files.loading import load_model
from fp8kit.onnx.files.reading import node_names
from fp8kit.onnx.runtime import folding
from fp8kit.onnx.runtime.interpreter import Interpreter
from fp8kit.onnx.tensors import to_array, to_tensor
from tests.support import run_python
from tests.support.onnx.text import floats, header, model_of

WEIGHT, X = floats(4), floats(4, seed=1)
ADD = "g (float[4] x) => (float[4] y) { y = Add(x, weight) }"


@pytest.mark.parametrize(
    "name", ["bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"]
)
def test_narrow_floats_keep_their_values_in_both_kinds_of_storage(name):
    array = np.array([[1.5, -2.0, 0.25]], getattr(ml_dtypes, name))
    raw = numpy_helper.from_array(array)
    listed = helper.make_tensor("t", raw.data_type, [1, 3], [1.5, -2.0, 0.25])
    for source in (raw, listed, array):
        tensor = to_tensor(source)
        assert (tensor.dtype, tensor.tolist()) == (getattr(torch, name), [[1.5, -2.0, 0.25]])
        np.testing.assert_array_equal(to_array(tensor.T), array.T, strict=True)


@pytest.mark.parametrize(
    "array",
    [
        floats(3, 4)[::-1, ::2],
        floats(1)[::-1],
        floats(1, 3)[::-1],
        floats(2, 3).astype(">f4"),
        np.broadcast_to(np.int64(7), (2, 3)),
        np.zeros((0, 3), np.uint16),
        np.array([1, 2], np.longlong),
        np.float32(2.5),
        np.array(True),
    ],
)
def test_arrays_of_any_layout_become_tensors(array):
    back = to_array(to_tensor(array))
    assert (back.shape, back.dtype.name, back.tolist()) == (
        array.shape,
        array.dtype.name,
        array.tolist(),
    )


def test_a_model_comes_as_a_path_bytes_or_a_proto(tmp_path):
    model, path = model_of(ADD, weight=WEIGHT), tmp_path / "model.onnx"
    onnx.save(model, path)
    for source in (model, path, str(path), path.read_bytes()):
        np.testing.assert_array_equal(Session(source, "cpu").run(None, {"x": X})[0], X + WEIGHT)
    with pytest.raises(TypeError, match=r"a path, bytes or an onnx\.ModelProto; got GraphProto"):
        Session(model.graph)
    with pytest.raises(FileNotFoundError, match=r"absent\.onnx"):
        Session(tmp_path / "absent.onnx")
    with pytest.raises(ValueError, match="is not a file"):
        Session(tmp_path)


def test_a_file_cut_at_any_byte_is_called_truncated(tmp_path):
    model, path = model_of(ADD, weight=WEIGHT), tmp_path / "cut.onnx"
    del model.opset_import[1:]
    whole = model.SerializeToString()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(ValueError, match=r"cut\.onnx is truncated"):
            Session(path)


def test_a_file_with_any_one_byte_damaged_loads_or_is_refused():
    whole, refused = model_of(ADD, weight=WEIGHT).SerializeToString(), 0
    for position in range(len(whole)):
        for bit in (0x02, 0x08, 0x80):
            damaged = bytearray(whole)
            damaged[position] ^= bit
            try:
                Session(bytes(damaged), "cpu")
            except ValueError:
                refused += 1
    assert refused > len(whole)


def test_a_git_lfs_pointer_is_named():
    with pytest.raises(ValueError, match="Git LFS pointer"):
        load_model(b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")


def test_a_tensor_with_too_little_data_is_named():
    model = model_of(ADD, weight=WEIGHT)
    model.graph.initializer[0].raw_data = bytes(8)
    with pytest.raises(ValueError, match=r"tensor 'weight' of shape \(4,\) cannot be read"):
        Session(model)


def save_with_external_weight(path, **entries):
    model = model_of(ADD)
    weight = model.graph.initializer.add(
        name="weight", dims=[4], data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL
    )
    for key, value in entries.items():
        weight.external_data.add(key=key, value=str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def assert_adds_the_weight(path):
    np.testing.assert_array_equal(Session(path, "cpu").run(None, {"x": X})[0], X + WEIGHT)


def test_external_data_is_read_from_a_subfolder_and_past_4_gib(tmp_path):
    (tmp_path / "data").mkdir()
    with (tmp_path / "data/weights").open("wb") as file:
        file.seek(offset := 2**32 + 12)  # which leaves a hole
        file.write(WEIGHT.tobytes() + b"more")
    path = save_with_external_weight(tmp_path / "m.onnx", location="data/weights", offset=offset)
    assert_adds_the_weight(path)
    with pytest.raises(ValueError, match=r"'weight' has its data in another file.*model's path"):
        Session(path.read_bytes())


@pytest.mark.parametrize(
    "location", ["../secret", "sub/../../secret", "..\\secret", "{}/secret", "link", "up/secret"]
)
def test_external_data_may_not_lie_outside_the_folder(tmp_path, location):
    (tmp_path / "secret").write_bytes(WEIGHT.tobytes())
    path = save_with_external_weight(tmp_path / "model/m.onnx", location=location.format(tmp_path))
    (path.parent / "sub").mkdir()
    (path.parent / "link").symlink_to(tmp_path / "secret")
    (path.parent / "up").symlink_to(tmp_path)
    with pytest.raises(ValueError, match=r"tensor 'weight'.*lies outside the model's folder"):
        Session(path)


@pytest.mark.parametrize("store", ["models--a--b/blobs", "blobs/3f"])
def test_a_snapshot_in_the_hugging_face_cache_reaches_blobs_but_no_other_file(tmp_path, store):
    blobs, snapshot = tmp_path / "models--a--b/blobs", tmp_path / "models--a--b/snapshots/1/onnx"
    save_with_external_weight(blobs / "aa", location="m.data")
    for folder in (snapshot, tmp_path / store):
        folder.mkdir(parents=True, exist_ok=True)
    (tmp_path / store / "cc").write_bytes(WEIGHT.tobytes())
    (blobs / "bb").symlink_to(tmp_path / store / "cc")
    (snapshot / "m.onnx").symlink_to("../../../blobs/aa")
    (snapshot / "m.data").symlink_to("../../../blobs/bb")
    assert_adds_the_weight(snapshot / "m.onnx")

    (tmp_path / "other").write_bytes(WEIGHT.tobytes())
    (blobs / "bb").unlink()
    (blobs / "bb").symlink_to(tmp_path / "other")
    with pytest.raises(ValueError, match="lies outside"):
        Session(snapshot / "m.onnx")


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"offset": 4}, "truncated or the offset is wrong.*bytes 4 to 20, and the file has 16"),
        ({"offset": -4}, "offset of tensor 'weight'.*got '-4'"),
        ({"length": "all"}, "length of tensor 'weight'.*got 'all'"),
        ({"length": 12}, "needs 16 bytes of external data; its length is 12"),
        ({"length": 2**60}, "needs 16 bytes"),
        ({"location": "absent"}, "'absent', is missing"),
        ({"location": ""}, "is missing"),
    ],
)
def test_the_place_and_length_of_external_data_are_checked(tmp_path, entries, message):
    (tmp_path / "weights").write_bytes(WEIGHT.tobytes())
    path = save_with_external_weight(tmp_path / "m.onnx", **{"location": "weights", **entries})
    with pytest.raises(ValueError, match=message):
        Session(path)


def test_all_unsupported_operators_are_listed_at_once():
    model = model_of(f"""
        g (string[1] x, bool c) => (float[1] y) {{
            a = StringNormalizer(x)
            b = StringNormalizer(a)
            d = com.example.Relu(b)
            e = local.Inner(d)
            y = If(c) <then_branch = t () => (float[1] u) {{ u = Nonesuch(e) }},
                       else_branch = f () => (float[1] v) {{ v = Swish(e) }}>
        }}
        <domain: "local", {header()}> Inner (p) => (q) {{ q = TfIdfVectorizer(p) }}""")
    with pytest.raises(ValueError, match="does not support") as refusal:
        Session(model)
    assert str(refusal.value).endswith(
        ": Nonesuch (1 node), StringNormalizer (2 nodes), Swish at opset 21 (1 node), "
        "TfIdfVectorizer (1 node), com.example.Relu (1 node)."
    )


@pytest.mark.parametrize("opset", [6, 10, 99])
def test_an_opset_out_of_range_is_named(opset):
    with pytest.raises(ValueError, match=f"uses opset {opset}; fp8kit runs opsets 11 to"):
        Session(model_of("g (float[4] x) => (float[4] y) { y = Clip(x) }", opset))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add(x, z)", "node 'Add_0' reads the value 'z', which no node"),
        ("z = Relu(x)", "the graph gives the value 'y', which no node"),
        ("y = Relu(x) y = Neg(x)", "'y' is defined twice"),
        ("y = Add(x, z) z = Neg(y)", "a cycle, through the nodes 'Add_0' -> 'Neg_1' -> 'Add_0'"),
        ("y = Add(x)", r"node 'Add_0' \(Add\): it must have at least 2 inputs; got 1"),
        ('y = Add(x, "")', "'Add_0'.*lacks its input B"),
        ("y = Cast(x)", "'Cast_0'.*lacks the attribute 'to'"),
        ("y = Relu<alpha = 1.0>(x)", "'Relu_0'.*'alpha', which opset 21 does not define"),
        ('y = Softmax<axis = "last">(x)', "'axis' must be INT; got STRING"),
        ('y = Gelu<approximate = "roughly">(x)', "'Gelu_0'.*roughly"),
        ('y = Constant<value_string = "a">()', "'Constant_0'.*one value, of numbers"),
    ],
)
def test_a_malformed_graph_is_named(body, message):
    with pytest.raises(ValueError, match=message):
        Session(model_of(f"g (float[4] x) => (float[4] y) {{ {body} }}"))


@pytest.mark.parametrize(
    ("declared", "message"),
    [("string[1]", "'x'.*STRING is not supported"), ("seq(float[1])", "'x' is an ONNX sequence")],
)
def test_an_unsupported_type_is_named(declared, message):
    with pytest.raises(ValueError, match=message):
        Session(model_of(f"g ({declared} x) => ({declared} y) {{ y = Identity(x) }}"))


def test_every_node_gets_a_name_of_its_own():
    model = model_of("g (float x) => (float y) { a = Neg(x) b = Neg(a) c = Neg(b) y = Neg(c) }")
    for node, name in zip(model.graph.node, ["", "Neg_0", "twin", "twin"], strict=True):
        node.name = name
    first, *rest = node_names(model)
    assert rest == ["Neg_0", "twin_2", "twin_3"]
    assert first not in ("", *rest)


def nested_branches(depth):
    model = model_of("g (bool c) => (bool y) {}")
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=[graph.output[0].name])
        graph, other = (
            node.attribute.add(name=f"{side}_branch", type=onnx.AttributeProto.GRAPH).g
            for side in ("then", "else")
        )
        graph.output.add(name=f"y{level}")
        other.output.add(name="c")
    graph.node.add(op_type="Not", input=["c"], output=[graph.output[0].name])
    return model


def nested_calls(depth, calls=1):
    text = "g (bool c) => (bool y) { y = local.F1(c) }"
    for level in range(1, depth + 1):
        callee = "Not" if level == depth else f"local.F{level + 1}"
        body = " ".join(f"v{i + 1} = {callee}(v{i})" for i in range(calls))
        text += f'<domain: "local", {header()}> F{level} (v0) => (v{calls}) {{ {body} }}'
    return model_of(text)


@pytest.mark.parametrize("nested", [nested_branches, nested_calls])
def test_nesting_has_a_limit(nested):
    assert Session(nested(16), "cpu").run(None, {"c": np.array(True)}) == [False]
    for model in (nested(17), nested(17).SerializeToString(), nested(60).SerializeToString()):
        with pytest.raises(ValueError, match="nest more than 16 deep"):
            Session(model)


def test_functions_may_not_recurse_or_multiply_without_bound():
    recursive = nested_calls(2)
    recursive.functions[1].node[0].CopyFrom(helper.make_node("F1", ["v0"], ["v1"], domain="local"))
    with pytest.raises(ValueError, match="function 'F1' calls itself"):
        Session(recursive)
    with pytest.raises(ValueError, match="11,111,111,111 nodes once its functions are expanded"):
        Session(nested_calls(10, calls=10))


@pytest.mark.parametrize("runner", [Session, Interpreter])
@pytest.mark.parametrize(
    "body",
    [
        "y = ConstantOfShape(huge)",
        "y = Expand(one, huge)",
        "y = Tile(one, huge)",
        "y = Range(start, stop, step)",
        "y = Pad(one, pads)",
        "a = Expand(one, tall) b = Transpose(a) y = Add(a, b)",
        "a = Expand(one, tall) b = Transpose(a) y = MatMul(a, b)",
    ],
)
def test_a_huge_constant_is_refused_before_it_is_allocated(runner, body):
    """Each would take terabytes, so to try would end in another error."""
    model = model_of(f"""g () => (float[N, N] y)
        <int64[2] huge = {{1000000, 1000000}}, int64[2] tall = {{1000000, 1}},
         int64[4] pads = {{0, 0, 999999, 999999}}, float[1, 1] one = {{1}},
         float start = {{0}}, float stop = {{1e12}}, float step = {{1}}> {{ {body} }}""")
    with pytest.raises(ValueError, match=r"would create a constant of [\d,]{17} bytes.*1 GiB"):
        runner(model, "cpu")


def test_the_limit_is_on_the_constants_that_are_held_together(monkeypatch):
    monkeypatch.setattr(folding, "ALLOWANCE_BYTES", 10_000)
    start = "g () => (float[1000] y) <int64[1] size = {1000}> { a = ConstantOfShape(size)"
    chain = model_of(start + " b = Cos(a) c = Neg(b) y = Neg(c) }")
    np.testing.assert_array_equal(Session(chain, "cpu").run(None, {})[0], np.ones(1000))
    with pytest.raises(ValueError, match=r"'Neg_2'.*4,000 bytes beside 8,000"):
        Session(model_of(start + " b = Cos(a) c = Neg(b) y = Sum(a, b, c) }"), "cpu")


def test_without_the_onnx_package_the_extra_is_named():
    script = (
        "import sys; sys.modules['onnx'] = None; import fp8kit\n"
        "try: import fp8kit.onnx\n"
        "except ImportError as error: print(error)"
    )
    assert "pip install 'fp8kit[onnx]'" in run_python("-c", script)
