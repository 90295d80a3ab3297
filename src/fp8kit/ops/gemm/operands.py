"""The operands of a product: their plain form, and what a planner needs of them."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from fp8kit.backends.arguments import Operand
from fp8kit.blocks import block_extents, spread
from fp8kit.ops.dispatch import detached
from fp8kit.plans.plan import OperandLayout, Problem
from fp8kit.tensor import QTensor


def as_operand(tensor: QTensor | Tensor) -> Operand:
    """Fold the leading dimensions into rows."""
    if isinstance(tensor, Tensor):
        return Operand(as_matrix(detached(tensor)), None, None, None)
    if needs_unshuffling(tensor):
        tensor = tensor.unshuffle()
    data, scale, preshuffled = detached(tensor.data), detached(tensor.scale), tensor.preshuffled
    if preshuffled:
        data = data[: tensor.shape[0], : tensor.shape[1]]
    if tensor.block == "tensor":
        return Operand(as_matrix(data), scale.view(1, 1), None, None, preshuffled)

    *row_extents, block_cols = block_extents(tensor.block, data.shape)
    block_rows = row_extents[0] if data.ndim == 2 else 1
    if data.ndim > 2 and any([extent != 1 for extent in row_extents]):  # noqa: C419 (for Dynamo)
        # Blocks restart in each matrix of the batch, so give every row its own scale.
        scale = spread(scale, row_extents, data.shape).expand(*data.shape[:-1], -1)
    if block_cols is not None and 0 < data.shape[-1] <= block_cols:
        block_cols = None
    return Operand(as_matrix(data), as_matrix(scale), block_rows, block_cols, preshuffled)


def as_stack(tensor: QTensor) -> Operand:
    """[E, N, K] as it is, with scales of three dimensions too."""
    if needs_unshuffling(tensor, ndim=3):
        tensor = tensor.unshuffle()
    groups, rows, cols = tensor.shape
    data, scale = detached(tensor.data), detached(tensor.scale)
    _, block_rows, block_cols = block_extents(tensor.block, tensor.shape)
    if tensor.block == "tensor":
        scale = scale.expand(groups, 1, 1)
    if block_cols is not None and 0 < cols <= block_cols:
        block_cols = None
    data = data[:, :rows, :cols] if tensor.preshuffled else data
    return Operand(data, scale, block_rows, block_cols, tensor.preshuffled)


def needs_unshuffling(tensor: QTensor, ndim: int = 2) -> bool:
    """Kernels read preshuffled codes in place, unless they are a strided view or a batch."""
    return tensor.preshuffled and not (tensor.ndim == ndim and tensor.data.is_contiguous())


def traced_fields(operand: Operand, tensor: QTensor | Tensor) -> tuple[list[Any], list[int] | None]:
    """A tracer may copy a view, so preshuffled codes go in as their whole buffer and a shape."""
    data, scale, block_rows, block_cols, preshuffled = operand
    if preshuffled:
        return [detached(tensor.data), scale, block_rows, block_cols], list(data.shape)
    return [data, scale, block_rows, block_cols], None


def untraced(operand: Operand, shape: list[int] | None) -> Operand:
    if shape is None:
        return operand
    corner = operand.data.contiguous()[..., : shape[-2], : shape[-1]]
    return operand._replace(data=corner, preshuffled=True)


def describe(a: Operand, b: Operand, bias: Tensor | None, out_dtype: torch.dtype) -> Problem:
    m, k = a.data.shape
    bias_dtype = None if bias is None else bias.dtype
    dense = a.data.stride(0) == b.data.stride(-2) == k
    return Problem(m, b.data.shape[-2], k, _layout(a), _layout(b), out_dtype, bias_dtype, dense)


def as_matrix(tensor: Tensor) -> Tensor:
    if tensor.ndim == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])


def _layout(operand: Operand) -> OperandLayout:
    data, _, block_rows, block_cols, preshuffled = operand
    return OperandLayout(data.dtype, block_rows, block_cols, operand.aligned, preshuffled)
