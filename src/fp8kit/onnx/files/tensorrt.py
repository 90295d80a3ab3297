"""TensorRT's Q/DQ nodes, which ModelOpt exports, as the standard ones that mean the same."""

from __future__ import annotations

from onnx import NodeProto, TensorProto, helper

_OPSET = 21  # the first whose QuantizeLinear needs no zero point to name its type
_FP8_PREFIX, _OPS = "TRT_FP8", ("QuantizeLinear", "DequantizeLinear")


def standard_node(node: NodeProto) -> tuple[NodeProto, int | None]:
    """And the opset to read it in, if that is not its graph's."""
    if node.domain != "trt" or (op := str(node.op_type).removeprefix(_FP8_PREFIX)) not in _OPS:
        return node, None
    standard = helper.make_node(op, node.input, node.output, node.name)
    standard.attribute.extend(node.attribute)
    if node.op_type == f"{_FP8_PREFIX}QuantizeLinear":
        standard.attribute.append(helper.make_attribute("output_dtype", TensorProto.FLOAT8E4M3FN))
    return standard, _OPSET
