"""What conversion has to know about transformers and accelerate, without importing either."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import Module, Parameter

from fp8kit.nn import Linear
from fp8kit.nn.layer_state import refuse_save_pretrained


def is_conv1d(module: Module) -> bool:
    """GPT-2's linear layer, which stores its weight as [K, N]."""
    return any(_name_in_transformers(kind) == "Conv1D" for kind in type(module).__mro__)


def has_plain_forward(kind: type) -> bool:
    """Layers with a `forward` of their own that is known to be a plain product."""
    return _name_in_transformers(kind) in ("Conv1D", "FalconLinear")


def is_mixer(module: Module) -> bool:
    """Mamba's block, or one of its kin."""
    return any(_name_in_transformers(kind).endswith("Mixer") for kind in type(module).__mro__)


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


def rebind_device_hook(layer: Any) -> None:
    """That wrapper holds on to the `forward` of the class that the layer had at the time."""
    if hasattr(layer, "_hf_hook"):
        layer._old_forward = type(layer).forward.__get__(layer)


def guard_converted(model: Module) -> None:
    """Keep `dtype` and `save_pretrained` from giving wrong results on a converted model."""
    for each in _pretrained_models(model):
        layers = [module for module in each.modules() if isinstance(module, Linear)]
        if not layers:
            continue
        each.save_pretrained = refuse_save_pretrained  # before it writes any file
        if each.dtype == layers[0].weight_data.dtype:
            # `dtype` is that of the first float parameter, and a module's own come first.
            marker = layers[0].weight_scale.new_empty(0, dtype=layers[0].compute_dtype)
            each.register_parameter("dtype_marker", Parameter(marker, requires_grad=False))


def _name_in_transformers(kind: type) -> str:
    return kind.__name__ if kind.__module__.startswith("transformers.") else ""


def _pretrained_models(model: torch.nn.Module) -> list[Any]:
    return [
        module
        for module in model.modules()
        if any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)
    ]
