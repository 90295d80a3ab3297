"""A frozen weight's recipe in a state dict.

It is JSON in a row of bytes, under the key that the float weight had. No weight has that shape, so
the float model's loaders refuse it. Without it they would find a key missing, which many allow, and
run on the weights that they had.
"""

from __future__ import annotations

import json
from dataclasses import asdict
from typing import NamedTuple, TypeGuard

import torch
from torch import Tensor

from fp8kit.blocks import Block, checked_block
from fp8kit.recipes import Recipe

_LENGTH = 256  # always the same, for loaders that read into a state dict in place


class Record(NamedTuple):
    recipe: Recipe
    scale_block: Block  # in a stack of experts, it may be finer than the recipe's
    has_input_scale: bool

    def to_tensor(self) -> Tensor:
        text = json.dumps(self._asdict() | {"recipe": asdict(self.recipe)}, default=float)
        return torch.tensor(list(text.ljust(_LENGTH).encode()), dtype=torch.uint8, device="cpu")

    @staticmethod
    def from_tensor(key: str, tensor: Tensor) -> Record:
        try:
            record = Record(**json.loads(bytes(tensor.tolist())))
            recipe = Recipe(**record.recipe)  # type: ignore[arg-type]
            return Record(recipe, checked_block(record.scale_block), record.has_input_scale)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"{key} must hold an FP8 layer's recipe, but it is damaged or from a later "
                f"fp8kit: {error}"
            ) from error


def is_record(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dtype == torch.uint8 and value.ndim == 1
