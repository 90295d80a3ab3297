"""Quantised ONNX models, taken apart and run without fp8kit."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from fp8kit.onnx import quantize
from tests.support.onnx.text import floats, model_of, oracle

MLP = """
g (float[batch, 32] x) => (float[batch, 10] y) {
    [first] hidden = Gemm<transB = 1>(x, w1, b1)
    active = Relu(hidden)
    [second] y = MatMul(active, w2)
}"""


def mlp(opset=21):
    weights = {"w1": floats(64, 32, seed=1), "b1": floats(64, seed=2), "w2": floats(64, 10, seed=3)}
    return model_of(MLP, opset, **weights)


def batches(*shape, count=2, first_seed=100):
    return [{"x": floats(*shape, seed=first_seed + index)} for index in range(count)]


def quantized(model, calibration, **options):
    """On the CPU, in OCP unless told otherwise, and checked."""
    result = quantize(model, calibration, **{"target": "cpu", "device": "cpu", **options})
    onnx.checker.check_model(result, full_check=True)
    return result


def run_by_default(model, feeds, level=None):
    """With onnxruntime's default optimisations, or those of `level`. `model` may be a path."""
    options = onnxruntime.SessionOptions()
    if level is not None:
        options.graph_optimization_level = level
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    session = onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])
    return session.run(None, feeds)


def sqnr(actual, expected):
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    with np.errstate(divide="ignore"):
        return 10 * np.log10(np.square(expected).sum() / np.square(actual - expected).sum())


def worst_sqnr(result, model, feeds):
    return min(map(sqnr, run_by_default(result, feeds), oracle(model).run(None, feeds)))


def stored(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def node_named(model, name):
    return next(node for node in model.graph.node if node.name == name)


def maker_of(model, tensor):
    """A Sum of one input is passed over."""
    node = next((node for node in model.graph.node if tensor in node.output), None)
    return maker_of(model, node.input[0]) if is_lone_sum(node) else node


def is_lone_sum(node):
    return node is not None and node.op_type == "Sum" and len(node.input) == 1


def attributes(node):
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def scale_of(model, product, position):
    return stored(model)[maker_of(model, node_named(model, product).input[position]).input[1]]


def fp8_products(model):
    """The names of the nodes that read a dequantised operand, by the graph alone."""
    decoded = {node.output[0] for node in model.graph.node if node.op_type == "DequantizeLinear"}
    sums = [node for node in model.graph.node if is_lone_sum(node) and node.input[0] in decoded]
    decoded |= {node.output[0] for node in sums}
    return [n.name for n in model.graph.node if decoded & set(n.input) and not is_lone_sum(n)]


def in_the_first_form(model):
    """As the first release wrote it: each pair right before its product, and no zero points."""
    types = {tensor.name: tensor.data_type for tensor in model.graph.initializer}
    old, sources = onnx.ModelProto(), {}
    old.CopyFrom(model)
    del old.graph.node[:]
    for node in model.graph.node:
        if node.op_type in ("Sum", "Concat") and len(node.input) == 1:
            sources[node.output[0]] = node.input[0]
            continue
        old.graph.node.append(node)
        copy = old.graph.node[-1]
        copy.input[:] = [sources.get(name, name) for name in node.input]
        if node.op_type == "QuantizeLinear":
            copy.attribute.append(helper.make_attribute("output_dtype", types[node.input[2]]))
        if node.op_type in ("QuantizeLinear", "DequantizeLinear"):
            del copy.input[2:]
    return old
