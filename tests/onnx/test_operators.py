"""Each operator in each of its forms since opset 11, and what the runner relies on in kernels."""

from contextlib import contextmanager

import numpy as np
import pytest
import torch
from onnx.reference import ReferenceEvaluator

from fp8kit.onnx import Session
from fp8kit.onnx.files.reading import read_graph
from fp8kit.onnx.operators import OPERATORS, Context, kernel_for
from fp8kit.onnx.tensors import to_tensor
from tests.support.onnx.node_cases import FAMILIES, array, floats
from tests.support.onnx.nodes import (
    FAULTY_IN_OLD_ONNXRUNTIME,
    MISSING_IN_OLD_ONNXRUNTIME,
    Case,
    in_onnxruntime,
)
from tests.support.onnx.text import OLD_ONNXRUNTIME

each_family = pytest.mark.parametrize("family", FAMILIES)


@contextmanager
def naming(*subject):
    try:
        yield
    except Exception as error:
        raise AssertionError(f"{subject}: {error}") from error


def assert_close(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5, strict=True)


def expected_of(case, opset):
    model, feeds = case.model(opset)
    if OLD_ONNXRUNTIME and case.op in MISSING_IN_OLD_ONNXRUNTIME | FAULTY_IN_OLD_ONNXRUNTIME:
        return ReferenceEvaluator(model).run(None, feeds)
    return in_onnxruntime(model, feeds)


def kernel_and_inputs(case, device="cpu"):
    model, feeds = case.model()
    graph = read_graph(model)
    (node,), entry = graph.nodes, OPERATORS[case.op]
    values = {name: to_tensor(x).clone() for name, x in feeds.items()} | graph.constants
    inputs = [
        values[name].to("cpu" if place in entry.host_inputs else device) if name else None
        for place, name in enumerate(node.inputs)
    ]
    kernel = kernel_for(node, Context(torch.device(device)))

    def run(*inputs):
        results = kernel(*inputs)
        return [results] if torch.is_tensor(results) else results[: case.outputs]

    return run, inputs


@each_family
def test_every_opset_agrees_with_onnxruntime(family, default_device):
    for case in FAMILIES[family]:
        compared = 0
        for opset in case.versions():
            with naming(case, opset):
                if (expected := expected_of(case, opset)) is not None:
                    assert_close(case.run(default_device, opset), expected)
                    compared += 1
        assert compared or default_device != "cpu", case


def test_every_operator_has_a_case():
    only_in_the_newest_opsets = {"CumProd", "SwiGLU"}  # which ONNX's own cases cover
    tested = {case.op for cases in FAMILIES.values() for case in cases}
    assert tested == set(OPERATORS) - only_in_the_newest_opsets


@each_family
def test_kernels_take_any_strides_and_leave_their_inputs_alone(family, default_device):
    for case in FAMILIES[family]:
        kernel, inputs = kernel_and_inputs(case, default_device)
        strided = [x if x is None else torch.stack([x, x], -1)[..., 1] for x in inputs]
        strided = [x if x is None or x.ndim < 2 else x.mT.contiguous().mT for x in strided]
        with naming(case):
            results = kernel(*strided)
            torch.testing.assert_close(strided, inputs, rtol=0, atol=0, equal_nan=True)
            torch.testing.assert_close(results, kernel(*inputs), rtol=1e-4, atol=1e-5)


@each_family
def test_kernels_that_do_not_wait_never_read_their_data_on_the_host(family):
    """Tensors on the meta device have no values to read."""
    for case in FAMILIES[family]:
        if not OPERATORS[case.op].waits:
            with naming(case):
                (blind, shapes), (kernel, inputs) = (
                    kernel_and_inputs(case, device) for device in ("meta", "cpu")
                )
                for predicted, result in zip(blind(*shapes), kernel(*inputs), strict=True):
                    assert (predicted.shape, predicted.dtype) == (result.shape, result.dtype)
                    assert predicted.is_meta != OPERATORS[case.op].host_output


@pytest.mark.gpu
@each_family
def test_kernels_that_do_not_wait_are_replayed_as_a_graph(family):
    for case in FAMILIES[family][:: 5 if family == "resizing" else 1]:
        model, feeds = case.model()
        if not OPERATORS[case.op].waits and not OPERATORS[case.op].host_output and feeds:
            with naming(case):
                session = Session(model, "cuda")
                first, _, third = (session.run(None, feeds) for _ in range(3))
                assert session.replayed, session.why_no_replay
                assert_close(third, first)


@each_family
def test_float16_in_place_of_float32_changes_only_the_rounding(family, default_device):
    for case in FAMILIES[family]:
        if case.op in ("QuantizeLinear", "DynamicQuantizeLinear", "NonMaxSuppression"):
            continue  # rounding an input moves their results by whole steps
        model, feeds = case.model()
        for name, x in feeds.items():
            feeds[name] = x.astype(np.float16).astype(x.dtype) if x.dtype == np.float32 else x
        with naming(case):
            narrow = Session(model, default_device, float_dtype=torch.float16).run(None, feeds)
            for ours, wide in zip(narrow, Session(model, "cpu").run(None, feeds), strict=True):
                assert (ours.shape, ours.dtype.kind) == (wide.shape, wide.dtype.kind)
                spread = np.abs(wide).max(initial=0) if wide.dtype.kind == "f" else 0
                np.testing.assert_allclose(ours, wide, rtol=0, atol=3e-3 * spread)


def test_image_operators_keep_channels_last(default_device):
    x = floats(2, 8, 6, 6)
    for case in (
        Case("Conv", x, floats(8, 8, 3, 3), pads=[0, 0, 1, 1]),
        Case("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1),
        Case("AveragePool", x, kernel_shape=[2, 2]),
        Case("BatchNormalization", x, *np.ones((4, 8), np.float32)),
        Case("Resize", x, sizes=[2, 8, 12, 12]),
        Case("Resize", x, sizes=[2, 8, 9, 9], mode="linear"),
        Case("Pad", x, pads=[0, 0, 1, 1] * 2),
    ):
        kernel, (image, *rest) = kernel_and_inputs(case, default_device)
        (y,) = kernel(image.contiguous(memory_format=torch.channels_last), *rest)
        assert y.stride(1) == 1, case


def test_a_recurrence_with_the_batch_first_is_the_transposed_one():
    x, weights, states = floats(5, 3, 4), (floats(2, 8, 4), floats(2, 8, 2)), floats(2, 2, 3, 2)
    settings = {"hidden_size": 2, "direction": "bidirectional", "outputs": 3}
    rest = (*weights, None, array([5, 1, 3], np.int32))
    y, h, c = in_onnxruntime(*Case("LSTM", x, *rest, *states, **settings).model(14))

    swapped = Case("LSTM", x.swapaxes(0, 1), *rest, *states.swapaxes(1, 2), layout=1, **settings)

    assert_close(swapped.run(), [y.transpose(2, 0, 1, 3), h.swapaxes(0, 1), c.swapaxes(0, 1)])


def test_group_normalization_at_opset_18_has_a_scale_for_each_group():
    x, scale, bias = floats(2, 6, 5), floats(3), floats(3)
    groups = x.reshape(2, 3, 10)
    centred = (groups - groups.mean(2, keepdims=True)) / np.sqrt(
        groups.var(2, keepdims=True) + 1e-5
    )
    expected = (centred * scale[:, None] + bias[:, None]).reshape(x.shape)

    assert_close(Case("GroupNormalization", x, scale, bias, num_groups=3).run(opset=18), [expected])


def test_a_query_masked_with_the_lowest_float_attends_evenly(default_device):
    """That is what the sum of such a mask and the scores comes to; only -inf gives zeros."""
    q, k, v = floats(3, 1, 1, 2, 8)
    mask = array([[np.finfo(np.float32).min] * 2, [-np.inf] * 2], np.float32)

    (y,) = Case("Attention", q, k, v, mask).run(default_device)

    assert_close(y[0, 0], [v[0, 0].mean(0), np.zeros(8, np.float32)])


def test_wrapping_further_than_the_axis_is_long(default_device):
    """Against NumPy, since onnxruntime 1.30 reads outside the tensor here."""
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    (found,) = Case("Pad", x, pads=[7, 4], axes=[-1], mode="wrap").run(default_device, 19)
    np.testing.assert_array_equal(found, np.pad(x, [(0, 0), (7, 4)], "wrap"))
