"""Recipes: how a layer's weight and input are scaled."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from fp8kit.blocks import Block, checked_block
from fp8kit.checks import checked_number
from fp8kit.formats import LARGEST_SCALE, SMALLEST_SCALE


def check_positive_float32(name: str, value: object) -> None:
    if not SMALLEST_SCALE <= checked_number(name, value) <= LARGEST_SCALE:
        raise ValueError(f"{name} must be a positive, finite, normal float32; got {value!r}.")


@dataclass(frozen=True)
class Recipe:
    """The blocks of a layer's weight and input.

    `input_block=None` leaves the input as it is. `pow2` rounds every scale up to a power of two.
    `amax_limit` caps the magnitude that sets an input's scale, so that outliers saturate.
    """

    weight_block: Block = "row"
    input_block: Block | None = "row"
    pow2: bool = False
    amax_limit: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "weight_block", checked_block(self.weight_block, "weight_block"))
        if self.input_block is not None:
            object.__setattr__(self, "input_block", checked_block(self.input_block, "input_block"))
        if self.amax_limit is not None:
            check_positive_float32("amax_limit", self.amax_limit)


class ScaleLimits(NamedTuple):
    """How a block's largest magnitude becomes its scale."""

    pow2: bool = False
    amax_limit: float | None = None
    amax_floor: float | None = None
    full_range: bool = False  # it is put at the format's largest value, which in FNUZ is above top


@dataclass(frozen=True)
class TrainingRules:
    """Where an adapter's numerics depart from fp8kit's own."""

    gradient_kind: str = "e4m3"
    full_range: bool = False
    amax_floor: float | None = None
    # The weight is quantised anew for the input's gradient, which otherwise gets the same codes.
    backward_weight_block: Block | None = None
    wide_weight_gradient: bool = False  # it is not computed in FP8

    def limits(self, pow2: bool, amax_limit: float | None = None) -> ScaleLimits:
        return ScaleLimits(pow2, amax_limit, self.amax_floor, self.full_range)


OWN_RULES = TrainingRules()

RECIPES = {
    "rowwise": Recipe("row", "row"),
    "tensorwise": Recipe("tensor", "tensor"),
    "blockwise": Recipe((128, 128), (1, 128)),
    "weight_only": Recipe("row", None),
}


def checked_recipe(recipe: Recipe | str) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    if isinstance(recipe, str) and recipe in RECIPES:
        return RECIPES[recipe]
    raise ValueError(f"recipe must be a Recipe or one of {', '.join(RECIPES)}; got {recipe!r}.")


def recipe_for(weight_block: Block) -> Recipe:
    """The recipe that goes with a weight's block when none is given."""
    if isinstance(weight_block, tuple):
        return Recipe(weight_block, (1, weight_block[1]))
    if weight_block == "row":
        return RECIPES["rowwise"]
    return Recipe(weight_block, "tensor" if weight_block == "tensor" else "row")
