"""A quantised model beside its original."""

from __future__ import annotations

import copy

from torch.nn import Parameter

from fp8kit.models.convert import quantize_model
from fp8kit.models.layer_selection import Model
from fp8kit.recipes import Recipe


def quantized_twin(model: Model, recipe: Recipe | str) -> Model:
    """`model` is left as it is, and shares with the result the weights that stay in floats."""
    aliases = {id(each): Parameter(each.data, each.requires_grad) for each in model.parameters()}
    return quantize_model(copy.deepcopy(model, aliases), recipe=recipe)
