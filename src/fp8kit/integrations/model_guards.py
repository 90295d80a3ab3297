"""Keeping `save_pretrained` and `dtype` of transformers' and diffusers' models from going wrong."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.nn import Module, Parameter

from fp8kit.formats import FP8_DTYPES
from fp8kit.models.libraries import is_instance
from fp8kit.nn.frozen.module import FrozenModule
from fp8kit.nn.frozen.state import keys_of

TRANSFORMERS_CLASS = "transformers.PreTrainedModel"
DTYPE_MARKER = "dtype_marker"
_HAS_HOOK = "fp8_supplies_marker"


def models_in(model: Module, base_class: str) -> list[Any]:
    return [each for each in model.modules() if is_instance(each, base_class)]


def first_frozen(model: Module) -> FrozenModule | None:
    return next((each for each in model.modules() if isinstance(each, FrozenModule)), None)


def is_marked(key: str, model: Module) -> bool:
    """Whether its config sets `key`. A part of a model, such as its layers, may hold that too."""
    configs = (getattr(each, "config", None) for each in model.modules())
    return any(getattr(config, key, False) is True for config in configs)


def save_unless_frozen(
    save: Callable[..., Any], model: Module, /, *args: Any, **kwargs: Any
) -> Any:
    """Put on the class, since a part that is converted does not know its whole."""
    check_not_frozen(model)
    return save(model, *args, **kwargs)


def check_not_frozen(model: Module) -> None:
    if first_frozen(model) is not None:
        raise RuntimeError(
            "This model has FP8 layers, which its own from_pretrained could not load back. Call "
            "fp8kit.save_pretrained(model, folder), on its whole pipeline if it has one, or save "
            "model.state_dict(). To save float weights, call fp8kit.dequantize_model(model) first."
        )


def keep_dtype(model: Any) -> None:
    """`dtype` is that of the first float parameter, and a module's own come first."""
    first = first_frozen(model)
    if first is None:
        if hasattr(model, DTYPE_MARKER):
            delattr(model, DTYPE_MARKER)
        return
    if _HAS_HOOK not in vars(model):  # now, since loading may freeze the first layer
        vars(model)[_HAS_HOOK] = True
        model.register_load_state_dict_pre_hook(_supply_marker)
    if model.dtype in FP8_DTYPES:
        scale = first.get_buffer(keys_of(first.weight_names[0]).scale)
        marker = scale.new_empty(0, dtype=first.compute_dtype)
        model.register_parameter(DTYPE_MARKER, Parameter(marker, requires_grad=False))


def _supply_marker(model: Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """It holds nothing, so a state dict may lack it."""
    if (marker := getattr(model, DTYPE_MARKER, None)) is not None:
        device = "cpu" if marker.is_meta else marker.device
        state.setdefault(prefix + DTYPE_MARKER, marker.new_empty(0, device=device))
