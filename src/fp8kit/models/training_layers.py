"""Making a linear layer train in FP8 by changing its class, so that all it holds stays put."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, TransformerEncoder, TransformerEncoderLayer

from fp8kit.integrations.transformers import library
from fp8kit.nn import TrainingLinear
from fp8kit.nn.functional import project
from fp8kit.recipes import Recipe, TrainingRules


class TrainingConv1D(Module):
    """The FP8 `forward` of GPT-2's Conv1D, whose weight stays [K, N]."""

    weight: Tensor
    bias: Tensor
    recipe: Recipe
    fp8_dtype: torch.dtype | None
    rules: TrainingRules

    def forward(self, x: Tensor) -> Tensor:
        return project(
            x,
            self.weight.mT,
            None,
            self.bias,
            recipe=self.recipe,
            dtype=self.fp8_dtype,
            rules=self.rules,
        )

    def __repr__(self) -> str:
        in_features, out_features = self.weight.shape
        return f"TrainingConv1D(nf={out_features}, nx={in_features}, recipe={self.recipe})"


def train_in_fp8(
    layer: Any,
    recipe: Recipe,
    dtype: torch.dtype | None,
    rules: TrainingRules,
    linear_class: type[TrainingLinear] = TrainingLinear,
) -> None:
    fp8_class: type = TrainingConv1D if library.is_conv1d(layer) else linear_class
    # A class that an earlier conversion gave it names the one that it had before.
    float_class = vars(type(layer)).get("float_class", type(layer))
    layer.__class__ = combined_class(fp8_class, float_class, "Training")
    layer.recipe, layer.fp8_dtype, layer.rules = recipe, dtype, rules
    library.rebind_device_hook(layer)


def close_fast_paths(model: Module, layers: Iterable[Module]) -> None:
    """In evaluation, PyTorch's encoder hands its layers' weights to a fused kernel of its own."""
    converted = set(layers)
    for module in model.modules():
        is_encoder = isinstance(module, (TransformerEncoder, TransformerEncoderLayer))
        if not is_encoder or converted.isdisjoint(module.modules()):
            continue
        if isinstance(module, TransformerEncoder):
            module.use_nested_tensor = False
        elif isinstance(module, TransformerEncoderLayer):
            module.activation_relu_or_gelu = 0  # only that path reads it


@cache
def combined_class(fp8_class: type, float_class: type, prefix: str) -> type:
    """A class that is both, so that a subclass's own methods and FSDP's survive."""
    if issubclass(fp8_class, float_class):
        return fp8_class
    if issubclass(float_class, fp8_class):
        return float_class

    def reduce(self: Module, _protocol: int) -> tuple[Any, ...]:
        # Pickle cannot import it.
        return _blank, (fp8_class, float_class, prefix), self.__getstate__()

    members = {"float_class": float_class, "__reduce_ex__": reduce, "__module__": __name__}
    return type(f"{prefix}{float_class.__name__}", (fp8_class, float_class), members)


def _blank(fp8_class: type, float_class: type, prefix: str = "Training") -> object:
    return object.__new__(combined_class(fp8_class, float_class, prefix))
