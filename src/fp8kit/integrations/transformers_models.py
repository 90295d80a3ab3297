"""What conversion has to know about transformers and accelerate, without importing either."""

from __future__ import annotations

import warnings
from typing import Any

from torch.nn import Module, Parameter

from fp8kit.formats import FP8_DTYPES
from fp8kit.nn.frozen_module import FrozenModule
from fp8kit.nn.frozen_state import keys_of
from fp8kit.nn.layer_state import refuse_save_pretrained

QUANT_METHOD = "fp8kit"
DTYPE_MARKER = "dtype_marker"


def is_conv1d(module: Module) -> bool:
    """GPT-2's linear layer, which stores its weight as [K, N]."""
    return any(_name_in_transformers(kind) == "Conv1D" for kind in type(module).__mro__)


def warn_of_stored_conv1d() -> None:
    warnings.warn("Only fp8kit loads this checkpoint: no convention covers Conv1D.", stacklevel=3)


def has_plain_forward(kind: type) -> bool:
    """Layers with a `forward` of their own that is known to be a plain product."""
    return _name_in_transformers(kind) in ("Conv1D", "FalconLinear")


def is_mixer(module: Module) -> bool:
    """Mamba's block, or one of its kin."""
    return any(_name_in_transformers(kind).endswith("Mixer") for kind in type(module).__mro__)


def output_heads(model: Module) -> list[Module]:
    heads = [each.get_output_embeddings() for each in _pretrained_models(model)]
    return [head for head in heads if head is not None]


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
    """Keep `dtype` and `save_pretrained` from giving wrong results on a converted model.

    A model with no FP8 layer left becomes an ordinary one again.
    """
    for each in _pretrained_models(model):
        first = next((part for part in each.modules() if isinstance(part, FrozenModule)), None)
        if first is None:
            _unguard(each)
            continue
        if not _was_loaded(each):  # if it was, its quantiser refuses
            each.save_pretrained = refuse_save_pretrained  # before it writes any file
        if each.dtype in FP8_DTYPES:
            # `dtype` is that of the first float parameter, and a module's own come first.
            scale = first.get_buffer(keys_of(first.weight_names[0]).scale)
            marker = scale.new_empty(0, dtype=first.compute_dtype)
            each.register_parameter(DTYPE_MARKER, Parameter(marker, requires_grad=False))


def untie(model: Module, key: str) -> None:
    """Keep transformers from tying a weight, such as an FP8 head's, to the float embedding."""
    for prefix, each in model.named_modules():
        if _is_pretrained(each) and key.startswith(start := prefix and f"{prefix}."):
            for table in ("all_tied_weights_keys", "_tied_weights_keys"):
                ties = dict(getattr(each, table) or {})  # a copy, since it may be the class's
                if ties.pop(key.removeprefix(start), None):
                    setattr(each, table, ties)


def _was_loaded(model: Any) -> bool:
    return getattr(model, "quantization_method", None) == QUANT_METHOD


def _unguard(model: Any) -> None:
    if vars(model).get("save_pretrained") is refuse_save_pretrained:
        del model.save_pretrained
    model._parameters.pop(DTYPE_MARKER, None)
    if _was_loaded(model):
        for each in _pretrained_models(model):
            vars(each.config).pop("_is_quantized", None)
        model.hf_quantizer.remove_quantization_config(model)


def _name_in_transformers(kind: type) -> str:
    return kind.__name__ if kind.__module__.startswith("transformers.") else ""


def _is_pretrained(module: Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def _pretrained_models(model: Module) -> list[Any]:
    return [module for module in model.modules() if _is_pretrained(module)]
