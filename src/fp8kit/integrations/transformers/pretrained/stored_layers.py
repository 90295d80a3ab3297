"""A model's FP8 weights, cut into the layers that its architecture's checkpoints have."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8kit.checkpoints import QuantizedLayer
from fp8kit.integrations.accelerate import in_memory
from fp8kit.integrations.transformers.experts.llama4 import is_llama4_stack
from fp8kit.integrations.transformers.experts.stacks import layout_of
from fp8kit.integrations.transformers.pretrained.llama4_layers import weights_of
from fp8kit.integrations.transformers.pretrained.routes import (
    as_slice,
    as_stored,
    numbered_rows,
    row_numbers,
)
from fp8kit.nn.frozen.module import FrozenModule
from fp8kit.nn.frozen.state import keys_of


class FrozenWeight(NamedTuple):
    module: FrozenModule
    name: str

    @property
    def shape(self) -> torch.Size:
        return self.module.get_parameter(keys_of(self.name).data).shape

    @property
    def parts(self) -> int:
        """How many matrices of a checkpoint lie in each of its own."""
        return layout_of(self.module, self.name, self.module.recipe_of(self.name)).parts


def frozen_weights(model: Any) -> dict[str, FrozenWeight]:
    """By the key that each had as a float weight."""
    return {
        f"{prefix}.{name}": FrozenWeight(module, name)
        for prefix, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, FrozenModule)
        for name in module.weight_names
    }


def stored_layers(model: Any) -> Iterator[tuple[str, str, QuantizedLayer]]:
    """Each with its name on disk, and its module's in the model.

    A weight that checkpoints store fused with others, or as a stack, keeps the model's name.
    """
    weights = frozen_weights(model)
    probes = numbered_rows({key: weight.shape for key, weight in weights.items()})
    pieces = dict(probes)
    for key, weight in weights.items():
        if is_llama4_stack(weight.module):
            pieces |= weights_of(key, pieces.pop(key))
    names = _names_by_rows(as_stored(model, pieces))
    for key, weight in weights.items():
        matrices = probes[key][..., 0].reshape(-1, weight.shape[-2] // weight.parts)
        found = [names.get((first, matrices.shape[1])) for first in matrices[:, 0].tolist()]
        owner = key.rpartition(".")[0]
        with in_memory(weight.module):
            if None in found:
                yield key.removesuffix(".weight"), owner, _whole(weight)
                continue
            for index, name in enumerate(found):
                yield str(name).removesuffix(".weight"), owner, _matrix(weight, index)


def _names_by_rows(stored: dict[str, Tensor]) -> dict[tuple[int, int], str]:
    """The stored matrices that are a run of the model's rows, by its start and length."""
    names = {}
    for name, probe in stored.items():
        rows = row_numbers(probe)
        if rows is not None and (run := as_slice(rows)):
            names[run.start, run.stop - run.start] = name
    return names


def _matrix(weight: FrozenWeight, index: int) -> QuantizedLayer:
    if len(weight.shape) == 2:
        return _whole(weight)
    module, name = weight
    recipe, input_scale = module.recipe_of(name), module.input_scale_of(name)
    expert, part = divmod(index, weight.parts)
    matrix = layout_of(module, name, recipe).read(module.qweight_of(name), expert, part)
    return QuantizedLayer(matrix, recipe, None if input_scale is None else input_scale[expert])


def _whole(weight: FrozenWeight) -> QuantizedLayer:
    module, name = weight
    qweight = module.qweight_of(name)
    qweight = qweight.mT if module.was_transposed else qweight
    return QuantizedLayer(qweight, module.recipe_of(name), module.input_scale_of(name))
