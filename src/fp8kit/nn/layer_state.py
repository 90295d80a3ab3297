"""Checks on a frozen layer's entries in a state dict, which others would misread silently."""

from __future__ import annotations

import inspect
import traceback
from typing import Any, NoReturn

import torch

from fp8kit.checks import FLOAT_DTYPES, check_tensor
from fp8kit.encoding import is_usable_scale
from fp8kit.formats import FORMATS, FP8_DTYPES
from fp8kit.recipes import Recipe
from fp8kit.tensor import QTensor

_NAMES = ("weight_data", "weight_scale", "input_scale")


def adapt_state(
    state: dict[str, Any], prefix: str, current: QTensor, recipe: Recipe, has_input_scale: bool
) -> None:
    """Convert one layer's entries to the format of `current`, or raise before anything is loaded.

    It raises with `strict=False` too, because half of a quantised weight is a wrong weight.
    """
    data_key, scale_key, input_key = (prefix + name for name in _NAMES)
    if prefix + "weight" in state:
        raise ValueError(
            f"{prefix}weight cannot be loaded into an FP8 layer, which needs {data_key} and "
            f"{scale_key}. Load float weights before converting the model."
        )
    found = [key for key in (data_key, scale_key, input_key) if key in state]
    if not found:
        return
    needed = (data_key, scale_key, input_key) if has_input_scale else (data_key, scale_key)
    missing = [key for key in needed if key not in state]
    if missing:
        raise ValueError(f"The state dict has {' and '.join(found)} but no {' or '.join(missing)}.")
    if input_key in state and recipe.input_block is None:
        raise ValueError(f"{input_key} would go unused: this layer does not quantise its input.")

    data = state[data_key]
    check_tensor(data_key, data, FP8_DTYPES)
    _check_shape(data_key, data, current.shape)
    loaded = QTensor(data, _scale(state, scale_key, current.scale.shape), current.block)
    loaded = loaded.to_format(current.dtype)
    if input_key in state:
        # Inputs take the layer's format, so their scale follows the top of its range.
        ratio = FORMATS[data.dtype].top / FORMATS[current.dtype].top
        state[input_key] = _scale(state, input_key, torch.Size()) * ratio
    state[data_key], state[scale_key] = loaded.data, loaded.scale


def is_inside_save_pretrained() -> bool:
    """A layer cannot see the model that holds it, and transformers has no hook for this."""
    return any(
        frame.f_code.co_name == "save_pretrained"
        and frame.f_globals.get("__name__") == "transformers.modeling_utils"
        for frame, _ in traceback.walk_stack(inspect.currentframe())
    )


def refuse_save_pretrained(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(
        "transformers would load this model's FP8 layers back as random weights. Save "
        "model.state_dict(), and load that into a model converted in the same way."
    )


def _scale(state: dict[str, Any], key: str, shape: torch.Size) -> torch.Tensor:
    check_tensor(key, state[key], FLOAT_DTYPES)
    scale: torch.Tensor = state[key].float()
    if scale.numel() == 1:
        scale = scale.reshape(()).expand(shape).contiguous()
    _check_shape(key, scale, shape)
    if not scale.is_meta and not is_usable_scale(scale).all():
        raise ValueError(f"{key} must hold positive, finite, normal numbers; some are not.")
    return scale


def _check_shape(key: str, tensor: torch.Tensor, shape: torch.Size) -> None:
    if tensor.shape != shape:
        raise ValueError(
            f"{key} must have shape {tuple(shape)} in this layer; got {tuple(tensor.shape)}. "
            "Was it saved from another model, or with another recipe?"
        )
