import numpy as np
import onnx
import pytest
import torch
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from torch import nn

from fp8kit.onnx import Session
from tests.support.onnx.exports import (
    Detector,
    Streamer,
    Tagger,
    exported,
    mobilenet,
    with_statistics,
)
from tests.support.onnx.text import OLD_ONNXRUNTIME, oracle

CELLS = pytest.mark.parametrize("cell", [nn.GRU, nn.LSTM])
OPSETS = pytest.mark.parametrize("opset", [11, 14, 20])
IMAGE_AXES = {0: "batch", 2: "height", 3: "width"}


def normal(*shape):
    return torch.randn(shape).numpy()


def check_against_onnxruntime(model, device, make_feeds, shapes, operators):
    """Each shape runs three times with new values: on a GPU the last is a graph's replay."""
    assert operators <= {node.op_type for node in model.graph.node}
    miscounts = OLD_ONNXRUNTIME and "AveragePool" in operators  # windows that cross an edge
    session, peer = Session(model, device), (ReferenceEvaluator if miscounts else oracle)(model)
    for shape in [*shapes] * 3:
        feeds = make_feeds(*shape)
        for found, expected in zip(session.run(None, feeds), peer.run(None, feeds), strict=True):
            assert expected.std() > 0.01
            np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3, strict=True)


@CELLS
@OPSETS
def test_a_tagger_of_padded_rows_matches_onnxruntime(default_device, cell, opset):
    def make_feeds(batch, steps):
        lengths = torch.randint(1, steps + 1, (batch,))
        lengths[-1] = steps
        return {"tokens": torch.randint(50, (batch, steps)).numpy(), "lengths": lengths.numpy()}

    inputs = {
        "tokens": (torch.ones(2, 5, dtype=torch.int64), {0: "batch", 1: "steps"}),
        "lengths": (torch.tensor([3, 5]), {0: "batch"}),
    }
    outputs = {"tags": {0: "batch", 1: "steps"}, "state": {1: "batch"}}
    model = exported(Tagger(cell), inputs, outputs, opset)
    shapes = [(1, 1), (3, 9), (5, 4)]
    check_against_onnxruntime(model, default_device, make_feeds, shapes, {cell.__name__})


@CELLS
@OPSETS
def test_a_step_that_carries_its_state_matches_onnxruntime(default_device, cell, opset):
    parts = 2 if cell is nn.LSTM else 1

    def make_feeds(batch, steps):
        return {"frames": normal(batch, 10, steps), "state": normal(parts, batch, 16)}

    inputs = {
        "frames": (torch.zeros(2, 10, 5), {0: "batch", 2: "steps"}),
        "state": (torch.zeros(parts, 2, 16), {1: "batch"}),
    }
    outputs = {"speech": {0: "steps", 1: "batch"}, "next_state": {1: "batch"}}
    model = Streamer(cell)
    nn.init.normal_(model.head.weight)
    model = exported(model, inputs, outputs, opset)
    shapes = [(1, 12), (4, 3)]
    check_against_onnxruntime(model, default_device, make_feeds, shapes, {cell.__name__, "Conv"})


def images(batch, height, width):
    return {"image": normal(batch, 3, height, width)}


@OPSETS
def test_a_mobilenet_matches_onnxruntime(default_device, opset):
    example = torch.randn(4, 3, 32, 32)
    model = with_statistics(mobilenet(), example)
    model = exported(model, {"image": (example, IMAGE_AXES)}, {"logits": {0: "batch"}}, opset)
    shapes, operators = [(1, 32, 32), (3, 41, 26)], {"Clip", "HardSigmoid", "Pad", "AveragePool"}
    check_against_onnxruntime(model, default_device, images, shapes, operators)


def detector(opset):
    example = torch.randn(2, 3, 32, 32)
    model = with_statistics(Detector(), example)
    outputs = {"detections": {0: "batch", 2: "cells"}}
    return exported(model, {"image": (example, IMAGE_AXES)}, outputs, opset)


@OPSETS
def test_a_detector_matches_onnxruntime(default_device, opset):
    shapes, operators = [(1, 32, 32), (3, 24, 56)], {"Resize", "Range", "MaxPool", "Softmax"}
    check_against_onnxruntime(detector(opset), default_device, images, shapes, operators)


def test_a_detector_that_suppresses_overlaps_picks_the_same_boxes(default_device):
    suppression = onnx.parser.parse_graph(
        """suppression (float[N, 7, C] detections) => (int64[K, 3] picks) {
            sizes = Constant<value_ints = [4, 3]>()
            corners, scores = Split<axis = 1>(detections, sizes)
            boxes = Transpose<perm = [0, 2, 1]>(corners)
            most = Constant<value_ints = [5]>()
            overlap = Constant<value_floats = [0.3]>()
            least = Constant<value_floats = [0.5]>()
            picks = NonMaxSuppression(boxes, scores, most, overlap, least)
        }"""
    )
    model = detector(17)
    model.graph.node.extend(suppression.node)
    model.graph.output.append(helper.make_tensor_value_info("picks", TensorProto.INT64, ["K", 3]))
    shapes = [(1, 32, 32), (2, 24, 40)]
    check_against_onnxruntime(model, default_device, images, shapes, {"NonMaxSuppression"})
