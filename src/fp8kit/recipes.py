"""Recipes: how a layer's weight and input are scaled."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from fp8kit.blocks import MX_BLOCK, Block, checked_block
from fp8kit.checks import checked_number
from fp8kit.formats import E8M0, FORMATS, LARGEST_SCALE, SMALLEST_SCALE, find_format
from fp8kit.scales import Scaling


def check_positive_float32(name: str, value: object) -> None:
    if not SMALLEST_SCALE <= checked_number(name, value) <= LARGEST_SCALE:
        raise ValueError(f"{name} must be a positive, finite, normal float32; got {value!r}.")


@dataclass(frozen=True)
class Recipe:
    """The blocks of a layer's weight and input.

    `input_block=None` leaves the input as it is. `pow2` rounds every scale up to a power of two.
    `amax_limit` caps the magnitude that sets an input's scale, so that outliers saturate.

    `microscaling` makes it MXFP8, whose blocks are (1, 32) and whose scales are E8M0. A frozen
    layer that was regrouped for its card has row scales instead, and is still saved as MXFP8.
    """

    weight_block: Block = "row"
    input_block: Block | None = "row"
    pow2: bool = False
    amax_limit: float | None = None
    microscaling: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "weight_block", checked_block(self.weight_block, "weight_block"))
        if self.input_block is not None:
            object.__setattr__(self, "input_block", checked_block(self.input_block, "input_block"))
        if self.amax_limit is not None:
            check_positive_float32("amax_limit", self.amax_limit)
        is_mx = self.weight_block in (MX_BLOCK, "row") and self.pow2 and self.amax_limit is None
        if self.microscaling and not (is_mx and self.input_block in (self.weight_block, None)):
            raise ValueError(
                f"microscaling needs pow2=True, no amax_limit, and blocks of {MX_BLOCK}; "
                f"got {self}."
            )

    @property
    def is_regrouped(self) -> bool:
        return self.microscaling and self.weight_block != MX_BLOCK

    @property
    def scale_dtype(self) -> torch.dtype:
        return E8M0 if self.microscaling and not self.is_regrouped else torch.float32


@dataclass(frozen=True)
class TrainingRules:
    """From a recipe to each operand's scaling, by fp8kit's own numerics or by an adapter's."""

    gradient_kind: str = "e4m3"
    full_range: bool = False  # amax goes to the format's largest value, which in FNUZ is above top
    amax_floor: float | None = None
    # The weight is quantised anew for the input's gradient, which otherwise gets the same codes.
    backward_weight_block: Block | None = None
    wide_weight_gradient: bool = False  # it is not computed in FP8

    def weight(self, recipe: Recipe, dtype: torch.dtype) -> Scaling:
        return self._scaling(dtype, recipe.weight_block, recipe, None)

    def input(self, recipe: Recipe, dtype: torch.dtype) -> Scaling:
        return self._scaling(dtype, recipe.input_block or "row", recipe, recipe.amax_limit)

    def gradient(self, recipe: Recipe, dtype: torch.dtype) -> Scaling:
        dtype = find_format(self.gradient_kind, FORMATS[dtype].fnuz).dtype
        return self._scaling(dtype, recipe.input_block or "row", recipe, None)

    def backward_block(self, recipe: Recipe) -> Block | None:
        """That in which a trained weight is quantised anew for the input's gradient, if it is."""
        return MX_BLOCK[::-1] if recipe.scale_dtype == E8M0 else self.backward_weight_block

    def _scaling(self, dtype: torch.dtype, block: Block, recipe: Recipe, limit: Any) -> Scaling:
        top = FORMATS[dtype].max_value if self.full_range else None
        bounds = limit, self.amax_floor, top
        return Scaling(dtype, block, bool(recipe.pow2), *bounds, scale_dtype=recipe.scale_dtype)


OWN_RULES = TrainingRules()

RECIPES = {
    "rowwise": Recipe("row", "row"),
    "tensorwise": Recipe("tensor", "tensor"),
    "blockwise": Recipe((128, 128), (1, 128)),
    "mxfp8": Recipe(MX_BLOCK, MX_BLOCK, pow2=True, microscaling=True),
    "weight_only": Recipe("row", None),
}


def checked_recipe(recipe: Recipe | str) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, str) and recipe in RECIPES:
        return RECIPES[recipe]
    raise ValueError(f"recipe must be a Recipe or one of {', '.join(RECIPES)}; got {recipe!r}.")


def recipe_for(weight_block: Block, scale_dtype: torch.dtype = torch.float32) -> Recipe:
    """The recipe that goes with a weight's block when none is given."""
    if scale_dtype == E8M0 and weight_block == MX_BLOCK:
        return RECIPES["mxfp8"]
    if isinstance(weight_block, tuple):
        return Recipe(weight_block, (1, weight_block[1]))
    if weight_block == "row":
        return RECIPES["rowwise"]
    return Recipe(weight_block, "tensor" if weight_block == "tensor" else "row")
