"""One FP8 weight of a model, put together from a checkpoint's layers without changing a value."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.blocks import Block, block_extents, ceil_div, scale_shape
from fp8kit.checkpoints import Checkpoint, QuantizedLayer, checked_scale_values
from fp8kit.checkpoints.packing import WidenedTensor
from fp8kit.checkpoints.scales import stored_block, with_checked_scale
from fp8kit.checkpoints.scheme import with_weight_block
from fp8kit.checkpoints.shard import StoredTensor
from fp8kit.encoding import wide_scale
from fp8kit.formats import E4M3FN, FORMATS, dtype_name, find_format, input_scale_ratio
from fp8kit.integrations.transformers.pretrained.routes import as_slice
from fp8kit.recipes import Recipe
from fp8kit.tensor import QTensor, empty_quantized

_CODES_AT_ONCE = 2**20


class Source(NamedTuple):
    """A checkpoint's layer, as [..., N, K] also if it is stored transposed."""

    checkpoint: Checkpoint
    module: str
    transposed: bool = False

    @property
    def codes(self) -> StoredTensor:
        return self.checkpoint.tensors[self.checkpoint.layers[self.module].weight]

    def outline(self) -> QTensor:
        """Its shape and block, on the meta device."""
        layer, tensors = self.checkpoint.layers[self.module], self.checkpoint.tensors
        shape, scale = self.codes.shape, layer.weight_scale
        block = stored_block(scale, tensors[scale].shape, layer.scheme.recipe.weight_block, shape)
        weight = empty_quantized(shape, block, E4M3FN.dtype, "meta")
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

    @property
    def is_widened(self) -> bool:
        return isinstance(self.sources[0].codes, WidenedTensor)

    def dtype_like(self, card: torch.dtype) -> torch.dtype:
        """Its own kind of FP8, in the encoding of `card`."""
        return find_format(FORMATS[self.sources[0].codes.dtype].kind, FORMATS[card].fnuz).dtype

    def recipe(self, parts: int = 1) -> Recipe:
        """With the coarsest block that fits each matrix, if each of ours holds `parts` of them."""
        first = self.sources[0]
        recipe = first.checkpoint.layers[first.module].scheme.recipe
        height, width = _extents(first.outline())
        count = len(self.sources)  # so that no two sources share a number
        every = [_scale_rows(each.outline()) * count + i for i, each in enumerate(self.sources)]
        owners = torch.cat(every)[self.rows].view(-1, self.rows.shape[-1] // parts)
        changes = (owners[:, 1:] != owners[:, :-1]).any(0).nonzero().flatten() + 1
        if width is None:
            return with_weight_block(recipe, "row" if height or len(changes) else "tensor")
        height = math.gcd(height or owners.shape[1], *changes.tolist())
        return with_weight_block(recipe, (height, width))

    def read(self, block: Block, dtype: torch.dtype) -> tuple[QTensor, Tensor | None]:
        """The weight in `block`, which must fit its recipe, and the input scale of each matrix."""
        shape, (numbers, places) = self.shape, self.rows.flatten().sort()
        needed = scale_shape(block, shape)
        is_copied = len(self.sources) > 1 or as_slice(self.rows.flatten()) is None
        # All are made first: small tensors kept among the sources' would fragment the heap.
        codes = torch.empty(len(numbers) * is_copied, shape[-1], dtype=torch.uint8, device="cpu")
        scales = codes.new_empty(len(numbers), needed[-1] if needed else 1, dtype=torch.float32)
        input_scales, start = scales.new_empty(len(numbers)), 0
        for source in self.sources:
            weight, _, input_scale = source.read(dtype)
            count = weight.shape[:-1].numel()
            own = slice(*torch.searchsorted(numbers, numbers.new_tensor([start, start + count])))
            taken, filled = _index(numbers[own] - start), _index(places[own])
            stored = weight.data.view(torch.uint8).reshape(count, -1)[taken]
            if is_copied:
                codes[filled] = stored
            else:
                codes = stored.contiguous() if len(stored) == count else stored.clone()
            grid = wide_scale(weight.scale).reshape(-1, scales.shape[1])
            scales[filled] = grid[_scale_rows(weight)[taken]]
            if input_scale is not None:
                per_row = input_scale[..., None].expand(weight.shape[:-1])
                input_scales[filled] = per_row.flatten()[taken]
            start += count

        height = block_extents(block, shape)[-2] or shape[-2]
        scale = scales.view(*shape[:-1], -1)[..., ::height, :].reshape(needed).clone()
        # Joined matrices get one input, and only the largest of their scales is sure to hold it.
        input_scale = input_scales.view(shape[:-1]).amax(-1) if self.has_input_scale else None
        return QTensor(codes.reshape(shape).view(dtype), scale.contiguous(), block), input_scale


def _extents(weight: QTensor) -> tuple[int | None, ...]:
    return block_extents(weight.block, weight.shape)[-2:]


def _scale_rows(weight: QTensor) -> Tensor:
    """For each row of codes, which row of scales it has."""
    count, length = weight.shape[:-2].numel(), weight.shape[-2]
    height = _extents(weight)[0] or length
    stride = 0 if weight.block == "tensor" else ceil_div(length, height)
    within = torch.arange(length, device="cpu") // height
    return (stride * torch.arange(count, device="cpu")[:, None] + within).flatten()


def _index(rows: Tensor) -> Tensor | slice:
    """A slice copies faster, and needs no temporary."""
    return as_slice(rows) or rows


def _recoded(module: str, layer: QuantizedLayer, dtype: torch.dtype) -> QuantizedLayer:
    """`to_format` in place, by a table: its own temporaries are many times the weight's size."""
    weight = layer.weight
    every_code = torch.arange(256, dtype=torch.uint8, device="cpu").view(weight.dtype)
    table = QTensor(
        every_code, torch.ones((), dtype=torch.float32, device="cpu"), "tensor"
    ).to_format(dtype)
    codes = weight.data.view(torch.uint8).contiguous()
    for chunk in codes.view(-1).split(_CODES_AT_ONCE):
        chunk.copy_(table.data.view(torch.uint8).index_select(0, chunk.int()))

    name, input_scale = f"A scale of {module}, in {dtype_name(dtype)},", layer.input_scale
    if input_scale is not None:
        input_scale = checked_scale_values(
            name, input_scale * input_scale_ratio(weight.dtype, dtype)
        )
    recoded = QTensor(codes.view(dtype), wide_scale(weight.scale) * table.scale, weight.block)
    return QuantizedLayer(
        with_checked_scale(name, recoded, weight.scale.dtype), layer.recipe, input_scale
    )
