"""The checkpoint's matrices that make up one of vLLM's weights, and their scales.

vLLM fuses matrices, stacks experts and cuts the result among ranks. A scale follows all of that
without loss once it is repeated for each row: vLLM can then place it just as it placed the weight.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fp8kit.blocks import Block, ceil_div, scale_shape, spread
from fp8kit.checkpoints.scales import checked_scale_values, decoded_scale, stored_block
from fp8kit.checkpoints.scheme import with_weight_block
from fp8kit.formats import FORMATS, dtype_name
from fp8kit.integrations.vllm.layer_plans import LayerPlan
from fp8kit.recipes import Recipe

# Every layer takes every convention's names, so that an unused scale gets a clear error.
SCALE_NAMES = {
    "weight_scale": "weight_scale",
    "weight_scale_inv": "weight_scale",
    "input_scale": "input_scale",
    "activation_scale": "input_scale",
    "weight_zero_point": "zero_point",
    "input_zero_point": "zero_point",
}


@dataclass(frozen=True)
class Share:
    """What one rank holds of a weight."""

    shape: tuple[int, ...]
    whole_width: int  # K before it is cut
    cut_heights: Sequence[int]  # of each run of rows after which another part or rank begins
    padding: int = 0  # last rows that belong to no part

    def recipe_for(self, stored: Recipe) -> Recipe:
        """The same values, in blocks that no cut crosses."""
        if not isinstance(stored.weight_block, tuple):
            return replace(stored, weight_block="row")
        (height, width), inputs = stored.weight_block, stored.input_block
        if any(rows % height for rows in self.cut_heights):
            height = 1
        if self.shape[-1] != self.whole_width:
            width = math.gcd(width, self.shape[-1])
            inputs = (1, width) if isinstance(inputs, tuple) else inputs
        return replace(with_weight_block(stored, (height, width)), input_block=inputs)


@dataclass
class Part:
    """Its tensors arrive in any order. The weight is placed at once, and the scales wait."""

    name: str
    shape: tuple[int, ...] = ()
    dtype: torch.dtype | None = None
    weight_scale: Tensor | None = None
    input_scale: Tensor | None = None
    _stored_names: dict[str, str] = field(default_factory=dict)

    def receive_scale(self, stored_name: str, scale: Tensor) -> None:
        kind = SCALE_NAMES[stored_name]
        if kind == "zero_point":
            if scale.float().any():
                raise ValueError(f"{self.name} has a zero point that is not 0; FP8 is symmetric.")
        elif (first := self._stored_names.setdefault(kind, stored_name)) != stored_name:
            names = " or ".join(sorted([first, stored_name]))
            raise ValueError(f"{self.name} must have {names}; it has both.")
        else:
            setattr(self, kind, scale.clone())  # some loaders reuse their buffers

    def check_complete(self, plan: LayerPlan) -> None:
        if self.dtype is None:
            raise ValueError(f"{self.name} has a scale but no weight.")
        is_fp8 = self.dtype in FORMATS
        for what, scale, is_needed in (
            ("weight scale", self.weight_scale, is_fp8),
            ("input scale", self.input_scale, is_fp8 and plan.static_input),
        ):
            if is_needed and scale is None:
                raise ValueError(f"{self.name} has an FP8 weight but no {what}.")
            if scale is not None and not is_needed:
                cause = "the config has none" if is_fp8 else f"it is {dtype_name(self.dtype)}"
                raise ValueError(f"The {what} of {self.name} would go unused: {cause}.")

    def weight_scale_by_row(self, block: Block, width: int, rows_may_move: bool = False) -> Tensor:
        """[N, 1], or with a column for every `width` of K."""
        assert self.weight_scale is not None
        if (
            rows_may_move
            and isinstance(block, tuple)
            and self.weight_scale.shape[:1] == self.shape[:1]
        ):
            block = (1, block[1])
        name = f"The weight scale of {self.name}"
        stored_block(name, self.weight_scale.shape, block, self.shape)
        scale = decoded_scale(name, self.weight_scale).reshape(scale_shape(block, self.shape))
        if not isinstance(block, tuple):
            return scale.expand(self.shape[0], 1)
        shape = (self.shape[0], ceil_div(self.shape[1], width))
        return spread(scale, (block[0], block[1] // width), shape)

    def input_scale_by_row(self) -> Tensor:
        assert self.input_scale is not None
        name, shape = f"The input scale of {self.name}", tuple(self.input_scale.shape)
        if math.prod(shape) != 1:
            raise ValueError(f"{name} must be one number; got shape {shape}.")
        return checked_scale_values(name, self.input_scale).reshape(()).expand(self.shape[0], 1)

    def ones_by_row(self) -> Tensor:
        return torch.ones(self.shape[0], 1)
