"""Small Q/DQ graphs for the tests of fusion, and their results by ONNX's reference evaluator."""

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

E4M3, E4M3FNUZ = TensorProto.FLOAT8E4M3FN, TensorProto.FLOAT8E4M3FNUZ
E5M2, E5M2FNUZ = TensorProto.FLOAT8E5M2, TensorProto.FLOAT8E5M2FNUZ


class Builder:
    def __init__(self, fp8=E4M3):
        self.fp8, self.codes_type = fp8, helper.tensor_dtype_to_np_dtype(fp8)
        self.largest = float(ml_dtypes.finfo(self.codes_type).max)
        self.nodes, self.constants, self.feeds = [], [], {}
        self.random = np.random.default_rng(0)

    def normal(self, *shape):
        return self.random.standard_normal(shape).astype(np.float32)

    def feed(self, *shape, value=None):
        self.feeds[name := f"x{len(self.feeds)}"] = self.normal(*shape) if value is None else value
        return name

    def constant(self, value):
        value = np.float32(value) if isinstance(value, float) else value
        name = f"c{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value), name))
        return name

    def op(self, op, *inputs, **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        name = f"{op}{sum(node.op_type == op for node in self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [name], name, **attributes))
        return name

    def rounded(self, x, limit=3.0, **attributes):
        """Quantised and dequantised. Some values are beyond `limit`, and saturate."""
        scale = self.constant(np.float32(np.divide(limit, self.largest)))
        codes = self.op("QuantizeLinear", x, scale, output_dtype=self.fp8, **attributes)
        return self.op("DequantizeLinear", codes, scale, **attributes)

    def weight(self, *shape, axis=None, block_size=0):
        """Codes up to the format's largest, with scales that differ."""
        codes = (self.normal(*shape) * self.largest / 2).clip(-self.largest, self.largest)
        scale_shape, attributes = [], {}
        if axis is not None:
            scale_shape, attributes = [shape[axis]], {"axis": axis, "block_size": block_size}
        if block_size:
            scale_shape = list(shape)
            scale_shape[axis] = -(-shape[axis] // block_size)
        scale = np.float32(self.random.uniform(0.1, 0.4, scale_shape) / self.largest)
        return self.op("DequantizeLinear", codes.astype(self.codes_type), scale, **attributes)

    def model(self, *outputs):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in self.feeds.items()
        ]
        results = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs]
        graph = helper.make_graph(self.nodes, "test", inputs, results, self.constants)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)

    def expected(self, *outputs):
        return ReferenceEvaluator(self.model(*outputs)).run(None, self.feeds)
