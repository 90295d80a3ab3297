"""What conversion has to know about transformers and accelerate, without importing either."""

from __future__ import annotations

from typing import Any, NoReturn

import torch
from torch.nn import Module, Parameter

from fp8kit.nn import Linear


def is_conv1d(module: Module) -> bool:
    """GPT-2's linear layer, which stores its weight as [K, N]."""
    kind = type(module)
    return kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")


def output_heads(model: Module) -> list[Module]:
    heads = [each.get_output_embeddings() for each in _pretrained_models(model)]
    return [head for head in heads if head is not None]


def is_offloaded(layer: Module) -> bool:
    return hasattr(layer, "_hf_hook") and bool(layer.weight.is_meta)


def carry_device_hook(old: Module, new: Module) -> None:
    """accelerate moves a layer's inputs between devices by wrapping its `forward`."""
    if hasattr(old, "_hf_hook"):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, old._hf_hook)


def guard_converted(model: Module) -> None:
    """Keep `dtype` and `save_pretrained` from giving wrong results on a converted model."""
    for each in _pretrained_models(model):
        layers = [module for module in each.modules() if isinstance(module, Linear)]
        if not layers:
            continue
        each.save_pretrained = _refuse_to_save
        if each.dtype == layers[0].weight_data.dtype:
            # `dtype` is that of the first float parameter, and a module's own come first.
            marker = layers[0].weight_scale.new_empty(0, dtype=layers[0].compute_dtype)
            each.register_parameter("dtype_marker", Parameter(marker, requires_grad=False))


def _refuse_to_save(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "transformers would load this model's FP8 layers back as random weights. Save "
        "model.state_dict(), and load that into a model converted in the same way."
    )


def _pretrained_models(model: torch.nn.Module) -> list[Any]:
    return [
        module
        for module in model.modules()
        if any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)
    ]
