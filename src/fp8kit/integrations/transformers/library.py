"""What conversion has to know about transformers, diffusers and accelerate."""

from __future__ import annotations

import sys
from functools import cache, wraps
from typing import Any

from torch.nn import Module, Parameter

from fp8kit.formats import FP8_DTYPES
from fp8kit.nn.frozen.module import FrozenModule
from fp8kit.nn.frozen.state import keys_of
from fp8kit.nn.layer_state import SaveOnlyAdapters, refuse_save_pretrained, saves_only_adapters

QUANT_METHOD = "fp8kit"
DTYPE_MARKER = "dtype_marker"
DEQUANTIZED_KEY = "fp8kit_dequantized"
_HIDDEN_KEY = f"_{DEQUANTIZED_KEY}"  # diffusers takes any other key for an argument
_SAVING_CLASSES = {
    "transformers.modeling_utils": "PreTrainedModel",
    "diffusers.models.modeling_utils": "ModelMixin",
}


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
    for module, name in _SAVING_CLASSES.items():
        if module in sys.modules:
            _guard_class(getattr(sys.modules[module], name))
    each: Any
    for each in _library_models(model):
        first = next((part for part in each.modules() if isinstance(part, FrozenModule)), None)
        if first is None:
            _unguard(each)
            continue
        # The object's own guard travels with it, into a process that has converted nothing.
        if not _is_pretrained(each):
            each.save_pretrained = refuse_save_pretrained
        elif not _was_loaded(each):  # if it was, its quantiser refuses
            each.save_pretrained = SaveOnlyAdapters(each)
        if each.dtype in FP8_DTYPES:
            # `dtype` is that of the first float parameter, and a module's own come first.
            scale = first.get_buffer(keys_of(first.weight_names[0]).scale)
            marker = scale.new_empty(0, dtype=first.compute_dtype)
            each.register_parameter(DTYPE_MARKER, Parameter(marker, requires_grad=False))
            each.register_load_state_dict_pre_hook(_supply_marker)


@cache
def _guard_class(base: Any) -> None:
    """Only a part of a model may have been converted, and a part does not know its whole."""
    save = base.save_pretrained

    @wraps(save)
    def save_pretrained(model: Any, *args: Any, **kwargs: Any) -> Any:
        is_frozen = any(isinstance(each, FrozenModule) for each in model.modules())
        if is_frozen and not (_is_pretrained(model) and saves_only_adapters(model)):
            refuse_save_pretrained()
        return save(model, *args, **kwargs)

    base.save_pretrained = save_pretrained


def record_dequantized(model: Module) -> None:
    """Its weights lie next to FP8 codes. The config says so, for a model that is saved too."""
    for each in _library_models(model):
        if _is_pretrained(each):
            setattr(each.config, DEQUANTIZED_KEY, True)
        else:
            each.register_to_config(**{_HIDDEN_KEY: True})


def was_dequantized(model: Module) -> bool:
    """A part of a model, such as its layers, may hold the config too."""
    configs = (getattr(each, "config", None) for each in model.modules())
    return any(
        getattr(config, key, False) is True
        for config in configs
        for key in (DEQUANTIZED_KEY, _HIDDEN_KEY)
    )


def forget_dequantized(model: Module) -> None:
    """Only from a whole model, since a part shares its config with the rest."""
    if _is_pretrained(model):
        for each in _pretrained_models(model):
            vars(each.config).pop(DEQUANTIZED_KEY, None)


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


def _supply_marker(model: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """It holds nothing, so a state dict may lack it."""
    if (marker := model._parameters.get(DTYPE_MARKER)) is not None:
        device = "cpu" if marker.is_meta else marker.device
        state.setdefault(prefix + DTYPE_MARKER, marker.new_empty(0, device=device))


def _unguard(model: Any) -> None:
    guard = vars(model).get("save_pretrained")
    if guard is refuse_save_pretrained or isinstance(guard, SaveOnlyAdapters):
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


def _is_diffusers_model(module: Module) -> bool:
    return any(
        kind.__name__ == "ModelMixin" and kind.__module__.startswith("diffusers.")
        for kind in type(module).__mro__
    )


def _library_models(model: Module) -> list[Any]:
    return [each for each in model.modules() if _is_pretrained(each) or _is_diffusers_model(each)]


def _pretrained_models(model: Module) -> list[Any]:
    return [module for module in model.modules() if _is_pretrained(module)]
