"""A Linear whose weight is trained in high precision and multiplied in FP8."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.nn.functional import project
from fp8kit.recipes import OWN_RULES, RECIPES, Recipe, TrainingRules
from fp8kit.tensor import QTensor


class TrainingLinear(torch.nn.Linear):
    """A `torch.nn.Linear`, with the same parameters and state, whose three products are FP8."""

    recipe: Recipe = RECIPES["rowwise"]
    fp8_dtype: torch.dtype | None = None  # None is the format of the device that it runs on
    rules: TrainingRules = OWN_RULES

    def forward(self, input: Tensor | QTensor) -> Tensor:
        return project(
            input,
            self.weight,
            None,
            self.bias,
            recipe=self.recipe,
            dtype=self.fp8_dtype,
            rules=self.rules,
        )

    def extra_repr(self) -> str:
        return (
            f"{super().extra_repr()}, "
            f"weight_block={self.recipe.weight_block!r}, input_block={self.recipe.input_block!r}"
        )
