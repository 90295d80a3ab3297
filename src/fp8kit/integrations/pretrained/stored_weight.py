"""One FP8 weight of a model, put together from a checkpoint's layers without changing a value."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.blocks import Block, block_extents, ceil_div, scale_shape
from fp8kit.checkpoints import Checkpoint, QuantizedLayer, checked_scale_values
from fp8kit.checkpoints.scales import stored_block
from fp8kit.formats import E4M3FN
from fp8kit.recipes import Recipe
from fp8kit.tensor import QTensor

_CODES_AT_ONCE = 2**20


class Source(NamedTuple):
    """A checkpoint's layer, as [..., N, K] also if it is stored transposed."""

    checkpoint: Checkpoint
    module: str
    transposed: bool = False

    def outline(self) -> QTensor:
        """Its shape and block, on the meta device."""
        layer, tensors = self.checkpoint.layers[self.module], self.checkpoint.tensors
        shape, scale = tensors[layer.weight].shape, layer.weight_scale
        block = stored_block(scale, tensors[scale].shape, layer.scheme.recipe.weight_block, shape)
        weight = meta_weight(shape, block, E4M3FN.dtype)
        return weight.mT if self.transposed else weight

    def read(self, dtype: torch.dtype) -> QuantizedLayer:
        weight, recipe, input_scale = self.checkpoint.read_layer(self.module)
        layer = QuantizedLayer(weight.mT if self.transposed else weight, recipe, input_scale)
        return layer if dtype == weight.dtype else _recoded(self.module, layer, dtype)


@dataclass(frozen=True)
class StoredWeight:
    """`rows` gives each row's number among those of `sources`, which share a scheme."""

    sources: Sequence[Source]
    rows: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.rows.shape, self.sources[0].outline().shape[-1])

    @property
    def has_input_scale(self) -> bool:
        first = self.sources[0]
        return first.checkpoint.layers[first.module].input_scale is not None

    def recipe(self, parts: int = 1) -> Recipe:
        """With the coarsest block that fits each matrix, if each of ours holds `parts` of them."""
        first = self.sources[0]
        recipe = first.checkpoint.layers[first.module].scheme.recipe
        height, width = _extents(first.outline())
        owners = self._scale_rows().view(-1, self.rows.shape[-1] // parts)
        changes = (owners[:, 1:] != owners[:, :-1]).any(0).nonzero().flatten() + 1
        if width is None and height != 1:
            return replace(recipe, weight_block="row" if len(changes) else "tensor")
        if width is None:
            return replace(recipe, weight_block="row")
        height = math.gcd(height or owners.shape[1], *changes.tolist())
        return replace(recipe, weight_block=(height, width))

    def read(self, block: Block, dtype: torch.dtype) -> tuple[QTensor, Tensor | None]:
        """The weight in `block`, which must fit its recipe, and the input scale of each matrix."""
        numbers, places = self.rows.flatten().sort()
        codes, scales, input_scales, start = None, [], [], 0
        for source in self.sources:
            weight, _, input_scale = source.read(dtype)
            count = weight.shape[:-1].numel()
            source_codes = weight.data.view(torch.uint8).reshape(count, -1)
            wanted = slice(*torch.searchsorted(numbers, numbers.new_tensor([start, start + count])))
            if len(self.sources) == 1 and _is_in_order(self.rows, count):
                codes = source_codes.contiguous()
            else:
                if codes is None:
                    codes = source_codes.new_empty(len(numbers), weight.shape[-1])
                codes[places[wanted]] = source_codes[numbers[wanted] - start]
            scales.append(weight.scale.reshape(-1, torch.atleast_1d(weight.scale).shape[-1]))
            if input_scale is not None:
                input_scales.append(input_scale[..., None].expand(weight.shape[:-1]).flatten())
            start += count
        assert codes is not None

        height = block_extents(block, self.shape)[-2] or self.shape[-2]
        scale = torch.cat(scales)[self._scale_rows()[..., ::height]]
        scale = scale.reshape(scale_shape(block, self.shape))
        # Joined matrices get one input, and only the largest of their scales is sure to hold it.
        input_scale = torch.cat(input_scales)[self.rows].amax(-1) if input_scales else None
        return QTensor(codes.view(self.shape).view(dtype), scale, block), input_scale

    def _scale_rows(self) -> Tensor:
        """For each row, the number of its scales' row among those of the sources."""
        owners, start = [], 0
        for source in self.sources:
            weight = source.outline()
            count, length = weight.shape[:-2].numel(), weight.shape[-2]
            height = _extents(weight)[0] or length
            stride = 0 if weight.block == "tensor" else ceil_div(length, height)
            within = torch.arange(length, device="cpu") // height
            matrices = torch.arange(count, device="cpu")[:, None]
            owners.append((start + stride * matrices + within).flatten())
            start += max(count * stride, 1)
        return torch.cat(owners)[self.rows]


def meta_weight(shape: Sequence[int], block: Block, dtype: torch.dtype) -> QTensor:
    scale = torch.empty(scale_shape(block, shape), dtype=torch.float32, device="meta")
    return QTensor(torch.empty(tuple(shape), dtype=dtype, device="meta"), scale, block)


def _extents(weight: QTensor) -> tuple[int | None, ...]:
    return block_extents(weight.block, weight.shape)[-2:]


def _is_in_order(rows: Tensor, count: int) -> bool:
    return torch.equal(rows.flatten(), torch.arange(count, dtype=rows.dtype, device=rows.device))


def _recoded(module: str, layer: QuantizedLayer, dtype: torch.dtype) -> QuantizedLayer:
    """`to_format` in place, by a table: its own temporaries are many times the weight's size."""
    weight = layer.weight
    every_code = torch.arange(256, dtype=torch.uint8, device="cpu").view(weight.dtype)
    table = QTensor(every_code, weight.scale.new_ones(()), "tensor").to_format(dtype)
    codes = weight.data.view(torch.uint8).contiguous()
    for chunk in codes.view(-1).split(_CODES_AT_ONCE):
        chunk.copy_(table.data.view(torch.uint8).index_select(0, chunk.int()))

    def rescaled(scale: Tensor) -> Tensor:
        return checked_scale_values(f"A scale of {module}, in FNUZ,", scale * table.scale)

    weight = QTensor(codes.view(dtype), rescaled(weight.scale), weight.block)
    input_scale = None if layer.input_scale is None else rescaled(layer.input_scale)
    return QuantizedLayer(weight, layer.recipe, input_scale)
