"""A quantised model beside its original."""

from __future__ import annotations

import copy

from torch.nn import Parameter

from fp8kit.models.convert import quantize_model
from fp8kit.models.layer_selection import Model
from fp8kit.recipes import Recipe


def twin(model: Model) -> Model:
    """A copy that can be converted, and that shares the memory of its parameters with `model`."""
    aliases = {id(each): Parameter(each.data, each.requires_grad) for each in model.parameters()}
    return copy.deepcopy(model, aliases)


def quantized_twin(model: Model, recipe: Recipe | str) -> Model:
    return quantize_model(twin(model), recipe=recipe)
