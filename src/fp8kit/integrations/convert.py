"""quantize_model: a model's linear layers become FP8 layers."""

from __future__ import annotations

import warnings
from typing import Any, TypeVar

import torch
from torch.nn import Module

from fp8kit.checks import OUTPUT_DTYPES, check_tensor
from fp8kit.formats import format_of
from fp8kit.integrations import transformers_models
from fp8kit.integrations.layer_selection import Skip, is_distributed, select_layers, skip_rule
from fp8kit.nn import Linear
from fp8kit.recipes import Recipe, checked_recipe

Model = TypeVar("Model", bound=Module)


def quantize_model(
    model: Model,
    *,
    recipe: Recipe | str = "rowwise",
    dtype: torch.dtype | None = None,
    skip: Skip = None,
    convert_head: bool = False,
) -> Model:
    """Replace each `torch.nn.Linear` and GPT-2 `Conv1D` with an FP8 layer, in place.

    The output head is left alone unless `convert_head` is set, and so are experts' routers, other
    layers whose weight is tied, sharded or computed, and layers with a `forward` or state of their
    own. `skip` leaves more: it holds names or patterns such as "layers.0" and "*_proj", or is a
    function of (name, module).
    """
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}.")
    recipe = checked_recipe(recipe)
    if dtype is not None:
        format_of(dtype)
    layers = select_layers(model, skip_rule(skip, model), convert_head)
    layers = {layer: names for layer, names in layers.items() if not is_distributed(layer.weight)}
    if not layers and not any(isinstance(module, Linear) for module in model.modules()):
        warnings.warn("quantize_model found no layer to convert.", stacklevel=2)
    for layer, names in layers.items():  # all checks first, so that a refusal changes nothing
        check_tensor(f"{names[0] or 'model'}.weight", layer.weight, OUTPUT_DTYPES)
        if transformers_models.is_offloaded(layer):
            raise ValueError(
                f"model must hold its weights, but {names[0]}.weight is offloaded. "
                "Convert the model before dispatching it."
            )

    while layers:  # popped, so that each float weight is freed as soon as it is converted
        layer, names = layers.popitem()
        converted = _convert(layer, recipe, dtype)
        for name in names:
            _replace(model, name, converted)
    transformers_models.guard_converted(model)
    return model


def _convert(layer: Any, recipe: Recipe, dtype: torch.dtype | None) -> Linear:
    weight = layer.weight.data  # without any mark for the FP8 all-gather
    weight = weight.T if transformers_models.is_conv1d(layer) else weight
    converted = Linear.from_weight(weight, recipe=recipe, dtype=dtype).train(layer.training)
    converted.bias = layer.bias  # the same parameter, so that its ties hold
    for name, hooks in vars(layer).items():
        if name.startswith(("_forward_", "_backward_", "_is_full_backward_")):
            setattr(converted, name, hooks)
    transformers_models.carry_device_hook(layer, converted)
    return converted


def _replace(model: Module, name: str, converted: Linear) -> None:
    if name:
        model.set_submodule(name, converted)
    else:  # the model is itself one layer
        model.__class__, model.__dict__ = Linear, converted.__dict__
