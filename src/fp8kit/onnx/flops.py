"""The work in a product, by which the quantiser and the benchmark weigh their nodes."""

from __future__ import annotations

import math

from torch import Tensor

from fp8kit.onnx.graph import Node


def product_flops(node: Node, first: Tensor, second: Tensor, output: Tensor) -> int:
    """Of a MatMul, Gemm, Conv or ConvTranspose, from its operands and its result."""
    if node.op in ("MatMul", "Gemm"):
        is_transposed = node.attributes.get("transA") and first.ndim > 1
        return 2 * output.numel() * first.shape[-2 if is_transposed else -1]
    return 2 * (output if node.op == "Conv" else first).numel() * math.prod(second.shape[1:])
