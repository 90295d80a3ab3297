"""A weight's codes with the other axis contiguous, as an input's gradient needs them."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.backends.arguments import Operand
from fp8kit.blocks import Block, block_extents
from fp8kit.ops.dispatch import backend_for, detached, is_traced, on_device
from fp8kit.tensor import QTensor


def transpose(
    source: Tensor, scale: Tensor, block: Block, dtype: torch.dtype
) -> tuple[QTensor, Tensor]:
    """A contiguous `.mT` of a matrix or a stack, and which of its rows are occupied.

    `source` is not empty. It holds codes, or the floats that `scale` was found for. A row is
    occupied if it has a finite element other than zero. That is found only for "row" blocks.
    """
    source, scale = detached(source), detached(scale)
    stack = source if source.ndim == 3 else source[None]
    block_rows, block_cols = block_extents(block, source.shape)[-2:]
    divisors = None
    if source.dtype != dtype:
        divisors = scale.expand(stack.shape[0], *(scale.shape[-2:] or (1, 1)))
    run = _traced_transpose if is_traced(source, scale) else _transpose
    codes, occupied = run(stack, divisors, block_rows, block_cols, dtype)
    if source.ndim == 2:
        codes, occupied = codes[0], occupied[0]
    return QTensor(codes.mT, scale, block).mT, occupied


def _allocate(
    source: Tensor, scale: Tensor | None, rows: int | None, cols: int | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    watched_rows = source.shape[1] if rows == 1 and cols is None else 0
    occupied = source.new_zeros((source.shape[0], watched_rows), dtype=torch.float32)
    return source.new_empty(source.mT.shape, dtype=dtype), occupied


def _transpose(
    source: Tensor,
    scale: Tensor | None,
    block_rows: int | None,
    block_cols: int | None,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    backend = backend_for(source.device)
    codes, occupied = _allocate(source, scale, block_rows, block_cols, dtype)
    with on_device(source.device):
        operand = Operand(source, scale, block_rows, block_cols)
        backend.transpose_codes(operand, codes, occupied if occupied.numel() else None)
    return codes, occupied


_traced_transpose = torch.library.custom_op("fp8kit::transpose", _transpose, mutates_args=())
_traced_transpose.register_fake(_allocate)
