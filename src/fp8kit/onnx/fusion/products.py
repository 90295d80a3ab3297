"""MatMul and Gemm on two FP8 operands become fp8kit's products."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fp8kit.backends.epilogues import Results
from fp8kit.blocks import block_extents, spread
from fp8kit.onnx.fusion.editing import Editor
from fp8kit.onnx.fusion.heads import Head, Tail
from fp8kit.onnx.fusion.operands import Operand, Operands
from fp8kit.onnx.graph import Node
from fp8kit.onnx.operators.quantization import scale_shape
from fp8kit.ops.gemm.epilogue import finish, gemm_with_epilogue
from fp8kit.ops.gemm.grouped import grouped_gemm
from fp8kit.tensor import QTensor


@dataclass(eq=False)
class Product(Head):
    """Its inputs are the codes of `a` and of `b`."""

    a: Operand
    b: Operand
    transposes_a: bool
    transposes_b: bool

    takes_bias = True

    def run(self, inputs: Sequence[Tensor], tail: Tail) -> Results | None:
        a, b = _quantized(self.a, inputs[0]), _quantized(self.b, inputs[1])
        a_is_vector, b_is_vector = (each.ndim == 1 for each in inputs)
        a = a.mT if self.transposes_a and not a_is_vector else a
        b = b if self.transposes_b or b_is_vector else b.mT
        if a.shape[-1] != b.shape[-1]:
            shapes = " and ".join(str(tuple(each.shape)) for each in inputs)
            raise ValueError(f"Shapes {shapes} cannot be multiplied.")
        batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        shape = (*batch, *a.shape[-2:-1] * (not a_is_vector), *b.shape[-2:-1] * (not b_is_vector))
        is_plain = b.ndim == 2 and not (a_is_vector or b_is_vector)
        if not tail.fits(shape) or (tail.bias is not None and not is_plain):
            return None
        dtype, (bias, epilogue, wants_values) = self.a.dtype, tail
        if is_plain:
            bias = None if bias is None else bias.flatten()
            return gemm_with_epilogue(_dense(a), _dense(b), bias, epilogue, dtype, wants_values)
        sums = _batched_product(a, b, batch, dtype).view(shape)
        if (
            epilogue.residual is None
            and epilogue.activation == "identity"
            and not epilogue.encoding
        ):
            return Results(sums)
        return finish(sums, epilogue, dtype if wants_values else None)


def fuse_products(editor: Editor, operands: Operands) -> None:
    for node in editor.nodes("MatMul", "Gemm"):
        if any(operands.stated(name) is None for name in node.inputs[:2]):
            continue
        a, b = (operands.placed(name) for name in node.inputs[:2])
        transposes_b = bool(node.attributes.get("transB"))
        a = replace(a, scale=(a.scale * node.attributes.get("alpha", 1.0)).to(editor.device))
        b = _with_k_contiguous(editor, replace(b, scale=b.scale.to(editor.device)), transposes_b)
        kernel = Product(a, b, bool(node.attributes.get("transA")), transposes_b)
        result, later = _addition_of_c(editor, node)
        product = Node("FP8" + node.op, node.name, [a.codes, b.codes], [result], kernel=kernel)
        editor.replace([node], replace(product, fp8_nodes=(node.name,)), *later)


def _with_k_contiguous(editor: Editor, b: Operand, is_transposed: bool) -> Operand:
    codes = editor.constants.get(b.codes)
    if codes is None or codes.ndim < 2 or is_transposed:
        return b
    return replace(b, codes=editor.new_constant(b.codes, _contiguous(codes.mT).mT))


def _addition_of_c(editor: Editor, node: Node) -> tuple[str, list[Node]]:
    """A name for the bare product, and the nodes that add Gemm's third input to it."""
    beta = node.attributes.get("beta", 1.0)
    if not any(node.inputs[2:]) or beta == 0:
        return node.outputs[0], []
    result, c, scaling = editor.new_name(node.outputs[0]), node.inputs[2], []
    if beta != 1:
        c = editor.new_name(c)
        scaling = [Node("Times", node.name, node.inputs[2:], [c], kernel=lambda x: x * beta)]
    return result, [*scaling, Node("Add", node.name, [result, c], node.outputs, wide=node.wide)]


def _quantized(operand: Operand, codes: Tensor) -> QTensor:
    """A vector becomes one row."""
    scale, size, rank = operand.scale, operand.block_size, codes.ndim
    if rank == 0:
        raise ValueError("A product's operands need at least one axis; got a scalar.")
    matrix = codes if rank > 1 else codes[None]
    if scale.ndim == 0:
        return QTensor(matrix, scale, "tensor")
    axis = operand.axis if rank > 1 else 0
    if not -rank <= axis < rank or scale.shape != scale_shape(codes.shape, axis, size):
        raise ValueError(
            f"A scale of shape {tuple(scale.shape)}, with axis {axis} and block size {size}, does "
            f"not fit codes of shape {tuple(codes.shape)}."
        )
    from_end = rank - 1 - axis % rank
    if not size:
        scale = scale.view(-1, *[1] * from_end)
        if from_end == 0:
            return QTensor(matrix, scale.expand(*matrix.shape[:-2], 1, -1), "column")
        return QTensor(matrix, scale.expand(*matrix.shape[:-1], 1), "row")
    if from_end < 2:
        return QTensor(
            matrix, scale if rank > 1 else scale[None], (size, 1) if from_end else (1, size)
        )
    extents = [size if each == axis % rank else 1 for each in range(rank)]
    return QTensor(matrix, spread(scale, extents, codes.shape), (1, 1))


def _contiguous(codes: Tensor) -> Tensor:
    return codes.view(torch.uint8).contiguous().view(codes.dtype)


def _dense(tensor: QTensor) -> QTensor:
    return QTensor(_contiguous(tensor.data), tensor.scale, tensor.block)


def _batched_product(a: QTensor, b: QTensor, batch: torch.Size, dtype: torch.dtype) -> Tensor:
    """Each matrix of the batch is a group."""
    count, rows = math.prod(batch), a.shape[-2]
    if count * rows == 0:
        return a.scale.new_empty((0,), dtype=dtype)
    offsets = torch.arange(rows, count * rows + 1, rows, dtype=torch.int32, device=a.device)
    left, right = _stacked(a, batch), _stacked(b, batch)
    scale = left.scale if left.block == "tensor" else left.scale.flatten(0, 1)
    return grouped_gemm(
        QTensor(left.data.flatten(0, 1), scale, left.block), right, offsets, out_dtype=dtype
    )


def _stacked(tensor: QTensor, batch: torch.Size) -> QTensor:
    """As [matrices, rows, K], with no block that spans rows."""
    count, (rows, depth) = math.prod(batch), tensor.shape[-2:]
    data = _contiguous(tensor.data.expand(*batch, rows, depth)).view(count, rows, depth)
    if tensor.block == "tensor":
        return QTensor(data, tensor.scale, "tensor")
    *row_extents, cols = block_extents(tensor.block, tensor.shape)
    scale = spread(tensor.scale, row_extents, tensor.shape).expand(*batch, rows, -1)
    scale = scale.reshape(count, rows, scale.shape[-1])
    return QTensor(data, scale, "row" if cols is None else (1, cols))
