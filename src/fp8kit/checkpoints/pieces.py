"""Quantising and dequantising a few rows at a time, because the temporaries are float32."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fp8kit.blocks import Block, block_extents
from fp8kit.formats import E4M3FN
from fp8kit.nn.inputs import weight_block_of
from fp8kit.ops.quantize.plain import quantize
from fp8kit.tensor import QTensor, empty_quantized, matrices_of

PIECE_ELEMENTS = 2**20
Rounding = Callable[[QTensor, Tensor], QTensor]  # from the nearest codes and the float32 values


def quantize_in_pieces(
    name: str,
    weight: Tensor,
    block: Block,
    pow2: bool,
    device: torch.device,
    rounding: Rounding | None = None,
) -> QTensor:
    """The bytes of `quantize` in OCP, on the CPU. A stack's matrices are scaled apart."""
    if weight.ndim == 3:
        return _quantize_stack(name, weight, block, pow2, device, rounding)
    if weight.numel():
        extremes = torch.stack(weight.aminmax(dim=0 if block == "column" else None))
    else:
        extremes = weight.new_zeros(1, weight.shape[1])
    if not extremes.isfinite().all():
        raise ValueError(f"{name} must be finite to be quantised; it holds NaN or infinity.")
    given = None
    if block in ("tensor", "column"):  # whose scales are for all pieces
        given = quantize(extremes.to(device), E4M3FN.dtype, block=block, pow2=pow2).scale
    whole = empty_quantized(weight.shape, block, E4M3FN.dtype, weight.device)
    for rows, target in _pieces(whole):
        piece = weight[rows].contiguous().to(device)
        codes = quantize(piece, E4M3FN.dtype, block=block, scale=given, pow2=pow2)
        target.data.copy_(codes.data)
        target.scale.copy_(codes.scale)
    return whole if rounding is None else rounding(whole, weight.float().contiguous())


def dequantize_in_pieces(weight: QTensor, dtype: torch.dtype) -> Tensor:
    values = torch.empty(weight.shape, dtype=dtype, device=weight.device)
    pairs = (
        zip(values, matrices_of(weight), strict=True) if weight.ndim == 3 else [(values, weight)]
    )
    for target, matrix in pairs:
        for rows, piece in _pieces(matrix):
            target[rows] = piece.dequantize(dtype)
    return values


def _quantize_stack(
    name: str,
    weights: Tensor,
    block: Block,
    pow2: bool,
    device: torch.device,
    rounding: Rounding | None,
) -> QTensor:
    stack_block = weight_block_of(weights, block)
    stack = empty_quantized(weights.shape, stack_block, E4M3FN.dtype, weights.device)
    for expert, weight in enumerate(weights):
        codes = quantize_in_pieces(name, weight, block, pow2, device, rounding)
        stack.data[expert], stack.scale[expert] = codes.data, codes.scale
    return stack


def _pieces(matrix: QTensor) -> Iterator[tuple[slice, QTensor]]:
    """Views that split no block, but for one that spans all rows."""
    extent = block_extents(matrix.block, matrix.shape)[0]
    block_rows = extent or 1
    count = max(1, PIECE_ELEMENTS // max(1, matrix.shape[1] * block_rows))
    for index, start in enumerate(range(0, matrix.shape[0], count * block_rows)):
        rows = slice(start, start + count * block_rows)
        scale = matrix.scale[index * count : (index + 1) * count] if extent else matrix.scale
        yield rows, QTensor(matrix.data[rows], scale, matrix.block)
