"""The operands of a GEMM in the plain form that backends take."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp8kit.backends.arguments import Operand, converted
from fp8kit.blocks import MX_BLOCK, block_extents, spread
from fp8kit.tensor import QTensor


def as_operand(tensor: QTensor | Tensor) -> Operand:
    """Fold the leading dimensions into rows."""
    if isinstance(tensor, Tensor):
        return Operand(as_matrix(tensor), None, None, None)
    if needs_unshuffling(tensor):
        tensor = tensor.unshuffle()
    data, scale, preshuffled = tensor.data, tensor.scale, tensor.preshuffled
    if preshuffled:
        data = data[: tensor.shape[0], : tensor.shape[1]]
    if tensor.block == "tensor":
        return Operand(as_matrix(data), widened(scale).view(1, 1), None, None, preshuffled)

    *row_extents, block_cols = block_extents(tensor.block, data.shape)
    block_rows = row_extents[0] if data.ndim == 2 else 1
    if data.ndim > 2 and any(extent != 1 for extent in row_extents):
        # Blocks restart in each matrix of the batch, so give every row its own scale.
        scale = spread(widened(scale), row_extents, data.shape).expand(*data.shape[:-1], -1)
    if block_cols is not None and 0 < data.shape[-1] <= block_cols:
        block_cols = None
    scale = scale if (block_rows, block_cols) == MX_BLOCK else widened(scale)
    return Operand(as_matrix(data), as_matrix(scale), block_rows, block_cols, preshuffled)


def as_stack(tensor: QTensor) -> Operand:
    """[E, N, K] as it is, with scales of three dimensions too."""
    if needs_unshuffling(tensor, ndim=3):
        tensor = tensor.unshuffle()
    groups, rows, cols = tensor.shape
    data, scale = tensor.data, tensor.scale
    _, block_rows, block_cols = block_extents(tensor.block, tensor.shape)
    if block_cols is not None and 0 < cols <= block_cols:
        block_cols = None
    scale = scale if (block_rows, block_cols) == MX_BLOCK else widened(scale)
    if tensor.block == "tensor":
        scale = scale.expand(groups, 1, 1)
    data = data[:, :rows, :cols] if tensor.preshuffled else data
    return Operand(data, scale, block_rows, block_cols, tensor.preshuffled)


def widened(scale: Tensor) -> Tensor:
    """Kernels read E8M0 only in microscaling's own blocks."""
    return converted(scale, torch.float32)


def needs_unshuffling(tensor: QTensor, ndim: int = 2) -> bool:
    """Kernels read preshuffled codes in place, unless they are a strided view or a batch."""
    return tensor.preshuffled and not (tensor.ndim == ndim and tensor.data.is_contiguous())


def as_matrix(tensor: Tensor) -> Tensor:
    if tensor.ndim == 2:
        return tensor
    return tensor.reshape(math.prod(tensor.shape[:-1]), tensor.shape[-1])
