"""A weight as an input's gradient needs it: with the other axis contiguous, or as floats."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from fp8kit.backends import backend_for
from fp8kit.backends.arguments import Factors, Operand
from fp8kit.blocks import Block, block_extents, transposed_block
from fp8kit.ops.gemm.operands import as_operand, widened
from fp8kit.runtime import operator
from fp8kit.tensor import QTensor


def transpose(source: Tensor, scale: Tensor, block: Block, dtype: torch.dtype) -> QTensor:
    """A contiguous `.mT` of a matrix or a stack that is not empty.

    `source` holds codes, or the floats that `scale` was found for.
    """
    codes, _, _ = transposer(source, scale, block, dtype, False)
    scale = scale if block == "tensor" else scale.mT
    return QTensor(codes, scale, transposed_block(block, source.ndim))


@operator
def transposer(
    source: Tensor, scale: Tensor, block: Block, dtype: torch.dtype, finds_factors: bool
) -> Iterator[tuple[Tensor, Tensor | None, Tensor | None]]:
    """The codes, and for row scales their `Factors`, with a row of those for each matrix.

    A row of zeros gets the factor 0, since its scale of 1 would drown the others.
    """
    stack = source[None] if source.ndim == 2 else source
    codes = source.new_empty(source.mT.shape, dtype=dtype)
    rows = stack.new_empty(stack.shape[:2], dtype=torch.float32) if finds_factors else None
    one = stack.new_empty((), dtype=torch.float32) if finds_factors else None
    yield codes, rows, one
    scales = widened(scale).expand(stack.shape[0], *(scale.shape[-2:] or (1, 1)))
    backend_for(source.device).transpose_codes(
        Operand(stack, scales, *block_extents(block, source.shape)[-2:]),  # type: ignore[arg-type]
        codes.view(stack.mT.shape),
        None if rows is None or one is None else Factors(rows, one),
    )


@operator
def dequantized(weight: QTensor, dtype: torch.dtype) -> Iterator[Tensor]:
    """`weight.dequantize(dtype)` for a matrix, in one pass."""
    yield (out := weight.data.new_empty(weight.shape, dtype=dtype))
    if out.numel():
        backend_for(out.device).dequantize(as_operand(weight.unshuffle()), out)
