"""The backend interface, and what operators say to settings and values that they cannot take."""

import numpy as np
import pytest
import torch
from onnx import TensorProto, helper

from fp8kit.onnx import Session, backend
from fp8kit.onnx.graph import Node
from fp8kit.onnx.operators import Context, kernel_for
from tests.support.onnx.node_cases import array, floats
from tests.support.onnx.nodes import Case, stored

X = np.arange(6, dtype=np.float32).reshape(2, 3)
IMAGE = floats(1, 2, 4, 4)


def test_inputs_go_by_position_or_name_and_so_do_outputs(default_device):
    model, feeds = Case("Sub", X, X[0]).model()
    prepared = backend.prepare(model, default_device.upper())
    for results in (
        prepared.run([X, X[0]]),
        prepared.run(feeds),
        backend.run_model(model, (X, X[0]), default_device.upper()),
    ):
        assert results[0].tolist() == results["out0"].tolist() == [[0, 0, 0], [3, 3, 3]]


def test_a_node_runs_alone_at_the_opset_asked_for():
    node, zeros = helper.make_node("Softmax", ["x"], ["y"], axis=0), np.zeros((2, 4), np.float32)
    assert backend.run_node(node, zeros)[0].max() == 1 / 2
    assert backend.run_node(node, [zeros], opset_version=11)[0].max() == 1 / 8


def test_a_node_may_leave_out_an_input_and_take_a_numpy_scalar():
    node = helper.make_node("Clip", ["x", "", "top"], ["y"])
    assert backend.run_node(node, [X[0], np.float32(1)])[0].tolist() == [0, 1, 1]


def test_options_reach_the_session():
    model, _ = Case("Relu", X).model()
    assert backend.prepare(model, float_dtype=torch.float16).session.float_dtype == torch.float16
    with pytest.raises(TypeError, match="float_type"):
        backend.prepare(model, float_type=torch.float16)


def test_devices_are_named_as_onnx_names_them():
    assert backend.supports_device("CPU")
    assert backend.supports_device("CUDA") == torch.cuda.is_available()
    for device in ("CUDA:99", "TPU", "CUDA:x", ""):
        assert not backend.supports_device(device)
        with pytest.raises(ValueError, match=f"device must be 'CPU'.*got '{device}'"):
            backend.prepare(Case("Relu", X).model()[0], device)


def test_compatibility_is_whether_the_model_loads():
    assert backend.is_compatible(Case("Relu", X).model()[0])
    assert not backend.is_compatible(Case("Bernoulli", X).model()[0])
    assert not backend.is_compatible(Case("Cast", X, to=TensorProto.INT4).model()[0])


def test_wrong_inputs_are_named():
    prepared = backend.prepare(Case("Sub", X, X).model()[0])
    with pytest.raises(ValueError, match=r"each of \['in0', 'in1'\]; got 1"):
        prepared.run([X])
    with pytest.raises(TypeError, match=r"'in1'.*got str"):
        prepared.run([X, "x"])


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (Case("Resize", IMAGE, sizes=[1, 2, 8, 8], mode="area"), "mode must be one of.*'area'"),
        (Case("Conv", IMAGE, floats(2, 2, 1, 1), auto_pad="SAME"), "auto_pad must be one of"),
        (Case("Pad", X, pads=[0] * 4, mode="symmetric"), "mode must be one of"),
        (Case("Gelu", X, approximate="fast"), "approximate must be one of"),
        (Case("Cast", X, to=TensorProto.STRING), "STRING is not supported"),
        (Case("QuantizeLinear", X, stored(1), output_dtype=TensorProto.INT4), "INT4"),
        (Case("RNN", X, X, X, activations=["Gelu"]), r"activations out of.*\['Gelu'\]"),
        (Case("GRU", X, X, X, direction="both"), "direction must be one of"),
        (Case("BatchNormalization", *[X] * 5, outputs=5, opsets=[11]), "training mode"),
    ],
    ids=lambda value: getattr(value, "op", ""),
)
def test_an_unsupported_setting_is_refused_on_loading(case, words):
    with pytest.raises(ValueError, match=f"'tested'.*{words}"):
        Session(case.model()[0], "cpu")


def test_an_attribute_that_a_kernel_does_not_know_is_refused():
    with pytest.raises(ValueError, match="attribute slope of Relu"):
        kernel_for(Node("Relu", "n", ["x"], ["y"], {"slope": 2.0}))


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (Case("Squeeze", X, axes=[0]), r"size 1 on axes \[0\]"),
        (Case("Softmax", X, axis=2), "axis must be from -2 to 1; got 2"),
        (Case("Split", X, axis=1, outputs=2, opsets=[13]), "axis of 3 into 2 equal parts"),
        (Case("Tile", X, repeats=[1, 1, 2]), "needs 2 repeats"),
        (Case("Expand", X, shape=[-1, 3]), "must not be negative"),
        (Case("TopK", X, K=[4], outputs=2), "from 0 to 3"),
        (Case("Pad", X, pads=[1, 1]), "needs 4 pads"),
        (Case("Resize", IMAGE, scales=stored([1, 1, 0, 2])), "4 positive scales"),
        (Case("MaxPool", IMAGE, kernel_shape=[5, 5]), "does not fit"),
        (Case("QuantizeLinear", X, stored([1, 2])), r"must have shape \(3,\); got \(2,\)"),
        (Case("Range", array(0), array(5), array(0)), "delta must not be 0"),
        (Case("RoiAlign", IMAGE, floats(1, 4), array([1])), "from 0 to 0; got 1"),
    ],
    ids=lambda value: getattr(value, "op", ""),
)
def test_values_that_do_not_fit_are_named(case, words):
    with pytest.raises(ValueError, match=f"'tested'.*{words}"):
        case.run()


@pytest.mark.parametrize("bad", [2, -3, 2**40])
@pytest.mark.parametrize(
    "op", ["Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"]
)
def test_an_index_out_of_range_raises_and_the_session_goes_on(op, bad, default_device):
    updates = {"ScatterElements": [floats(1, 1)], "ScatterND": [floats(1, 3)]}.get(op, [])
    model, feeds = Case(op, X, array([[1]]), *updates).model()
    session = Session(model, default_device)
    (expected,) = session.run(None, feeds)
    for _ in range(3):  # on a GPU, until it is a graph
        with pytest.raises(ValueError, match=r"'tested'.*(from -2 to 1; got|outside its data)"):
            session.run(None, feeds | {"in1": array([[bad]])})
        np.testing.assert_array_equal(session.run(None, feeds)[0], expected)


def test_without_waiting_a_bad_index_is_moved_into_range_and_reported_once():
    context, node = Context(), Node("Gather", "lookup", [], [])

    positions, bad = context._positions_without_waiting(torch.tensor([-5, -4, 3, 4]), 4, node)

    assert (positions.tolist(), bad.tolist()) == ([0, 0, 3, 3], [True, False, False, True])
    with pytest.raises(ValueError, match="Gather node 'lookup' got an index outside"):
        context.check_indices()
    context.check_indices()


@pytest.mark.parametrize("dtype", ["float32", "float8_e4m3fn", "float8_e5m2fnuz", "float8_e8m0fnu"])
def test_without_waiting_no_float_hides_a_bad_index(default_device, monkeypatch, dtype):
    monkeypatch.setattr(Context, "positions", Context._positions_without_waiting)  # as on a GPU
    x, index = np.ones((2, 3), dtype), array([[2]])
    cases = [
        Case("Gather", x, index),
        Case("GatherElements", x, index),
        Case("GatherND", x, index),
        Case("ScatterElements", x, index, x[:1, :1]),
        Case("ScatterND", x, index, x[:1]),
        Case("TensorScatter", x[None], x[None, :1], index[0]),
    ]
    if dtype == "float32":
        cases.append(Case("MaxUnpool", x[None, :1, :1], index[None], kernel_shape=[2]))
    for case in cases:
        model, feeds = case.model()
        (y,) = Session(model, default_device).run_tensors(None, feeds)
        assert y.cpu().float().isnan().all(), case


@pytest.mark.gpu
def test_a_caller_that_does_not_wait_gets_nan_for_a_bad_index():
    model, feeds = Case("Gather", X, array([1, 2])).model()
    (rows,) = Session(model, "cuda").run_tensors(None, feeds)
    assert rows.isnan().tolist() == [[False] * 3, [True] * 3]
