"""Tensors that are stored in a kernel's own layout, shown as plain FP8 codes and scales.

Every FP4 value is an E4M3 value, so an MXFP4 weight is an MXFP8 weight with the same scales.

It then takes 33 bytes for each 32 weights in place of 17, and `conversion_report` names it.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from fp8kit.blocks import MX_BLOCK, ceil_div, scale_shape
from fp8kit.checkpoints.scheme import Scheme
from fp8kit.checkpoints.shard import StoredTensor
from fp8kit.formats import E4M3FN, FP8_DTYPES

PACKED_DTYPES = (torch.uint8, torch.int8)  # two E2M1 codes, with the first in the low bits
BYTES_OF_A_BLOCK = MX_BLOCK[1] // 2
_E2M1_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_BYTES_AT_ONCE = 2**20
_WEIGHT = re.compile(r"(\.weight|_proj)$")


class WidenedTensor(StoredTensor):
    """It has the type and shape of what is read, and the size of what is stored."""

    @property
    def nbytes(self) -> int:
        return super().nbytes // 2


def widened(packed: Tensor) -> Tensor:
    """E4M3 codes of the same values, twice as many along the last axis."""
    magnitudes = torch.tensor(_E2M1_MAGNITUDES, dtype=torch.float32, device="cpu")
    codes = torch.cat([magnitudes, -magnitudes]).to(E4M3FN.dtype).view(torch.uint8)
    pairs = torch.stack([codes.repeat(16), codes.repeat_interleave(16)], 1)
    table = pairs.view(torch.int16).flatten().to(packed.device)
    result = table.new_empty(packed.shape)
    sources = packed.view(torch.uint8).flatten().split(_BYTES_AT_ONCE)
    for source, target in zip(sources, result.view(-1).split(_BYTES_AT_ONCE), strict=True):
        torch.index_select(table, 0, source.int(), out=target)
    return result.view(E4M3FN.dtype)


def is_swizzled(stored: Sequence[int], weight: Sequence[int]) -> bool:
    """Whether MX scales of this shape lie in cuBLAS's tiles. Plain ones never have that shape."""
    *leading, rows, runs = scale_shape(MX_BLOCK, weight)
    if leading and rows % 128:  # torchao's tiles would reach from one expert into the next
        return False
    return tuple(stored) == (*leading, 32 * ceil_div(rows, 128), 16 * ceil_div(runs, 4))


def unswizzled(scale: Tensor, weight: Sequence[int]) -> Tensor:
    """A tile holds 128 rows by 4 runs, with the rows 0, 32, 64 and 96 first. Edges are padded."""
    *leading, rows, runs = scale_shape(MX_BLOCK, weight)
    down, across = ceil_div(rows, 128), ceil_div(runs, 4)
    tiles = scale.reshape(-1, down, across, 32, 4, 4).permute(0, 1, 4, 3, 2, 5)
    return tiles.reshape(*leading, 128 * down, 4 * across)[..., :rows, :runs].contiguous()


def unpacked(tensors: Mapping[str, StoredTensor], scheme: Scheme) -> dict[str, StoredTensor]:
    """`tensors` have their usual names. Nothing is read, and a bad scale is left to its check."""
    result = dict(tensors)
    for name, stored in tensors.items():
        is_packed = stored.dtype in PACKED_DTYPES and bool(_WEIGHT.search(name))
        if not (is_packed or (scheme.swizzles_scales and stored.dtype in FP8_DTYPES)):
            continue
        layer = scheme.layer(name.removesuffix(".weight"))
        if layer is None or len(stored.shape) < 2 or is_packed != (layer.element == "e2m1"):
            continue
        scales = [each for each in layer.weight_scales_of(name) if each in tensors][:1]
        if is_packed and len(stored.shape) == 4:
            result |= _from_blocks(name, scales, tensors)
        elif is_packed:
            shape = (*stored.shape[:-1], 2 * stored.shape[-1])
            result[name] = _as_widened(_shown_as(stored, shape, widened))
        for scale in scales if scheme.swizzles_scales else ():
            if is_swizzled(tensors[scale].shape, shape := result[name].shape):
                plain = partial(unswizzled, weight=shape)
                result[scale] = _shown_as(tensors[scale], scale_shape(MX_BLOCK, shape), plain)
    return result


def check_blocks(name: str, shape: Sequence[int]) -> None:
    """gpt-oss has an axis for the bytes of a block."""
    if len(shape) != 4 or shape[-1] != BYTES_OF_A_BLOCK:
        raise ValueError(
            f"The blocks of {name} must have shape (E, N, K / {MX_BLOCK[1]}, {BYTES_OF_A_BLOCK}); "
            f"got {tuple(shape)}."
        )


def _from_blocks(
    name: str, scales: list[str], tensors: Mapping[str, StoredTensor]
) -> dict[str, StoredTensor]:
    """As [E, K, N], which is how its float weights lie."""
    check_blocks(name, tensors[name].shape)
    experts, rows, runs, _ = tensors[name].shape
    shape = (experts, runs * MX_BLOCK[1], rows)
    codes = _shown_as(tensors[name], shape, lambda blocks: widened(blocks.flatten(2)).mT)
    result = {name: _as_widened(codes)}
    for scale in scales:
        if tensors[scale].shape != (experts, rows, runs):
            raise ValueError(
                f"The scales of {name} must have shape {(experts, rows, runs)}, one for each of "
                f"its blocks; got {tensors[scale].shape}."
            )
        result[scale] = _shown_as(tensors[scale], (experts, runs, rows), lambda each: each.mT)
    return result


def _shown_as(
    stored: StoredTensor, shape: tuple[int, ...], convert: Callable[[Tensor], Tensor]
) -> StoredTensor:
    return stored._replace(shape=shape, read=lambda: convert(stored.read()))


def _as_widened(stored: StoredTensor) -> StoredTensor:
    return WidenedTensor(*stored._replace(dtype=E4M3FN.dtype))
