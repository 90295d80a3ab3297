"""Checks on a frozen weight's entries in a state dict, which others would misread silently."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8kit.checks import FLOAT_DTYPES, check_tensor
from fp8kit.encoding import is_usable_scale
from fp8kit.formats import FP8_DTYPES, input_scale_ratio
from fp8kit.recipes import Recipe
from fp8kit.tensor import QTensor


class Keys(NamedTuple):
    """The names under which one frozen weight is registered and stored."""

    data: str
    scale: str
    input_scale: str


def keys_of(name: str, prefix: str = "") -> Keys:
    input_scale = "input_scale" if name == "weight" else f"{name}_input_scale"
    return Keys(f"{prefix}{name}_data", f"{prefix}{name}_scale", prefix + input_scale)


def adapt_state(
    state: dict[str, Any], keys: Keys, current: QTensor, recipe: Recipe, has_input_scale: bool
) -> None:
    """Convert one weight's entries to the format of `current`, or raise before any is loaded.

    It raises with `strict=False` too, because half of a quantised weight is a wrong weight.
    """
    found = [key for key in keys if key in state]
    if not found:
        return
    missing = [key for key in (keys if has_input_scale else keys[:2]) if key not in state]
    if missing:
        raise ValueError(f"The state dict has {' and '.join(found)} but no {' or '.join(missing)}.")
    if keys.input_scale in state and recipe.input_block is None:
        raise ValueError(
            f"{keys.input_scale} would go unused: this layer does not quantise its input."
        )

    data = state[keys.data]
    check_tensor(keys.data, data, FP8_DTYPES)
    check_stored_shape(keys.data, data, current.shape)
    loaded = QTensor(data, _scale(state, keys.scale, current.scale.shape), current.block)
    loaded = loaded.to_format(current.dtype)
    if keys.input_scale in state:
        ratio = input_scale_ratio(data.dtype, current.dtype)
        state[keys.input_scale] = _scale(state, keys.input_scale, current.shape[:-2]) * ratio
    state[keys.data], state[keys.scale] = loaded.data, loaded.scale


def check_stored_shape(key: str, tensor: Tensor, shape: torch.Size) -> None:
    if tensor.shape != shape:
        raise ValueError(
            f"{key} must have shape {tuple(shape)} in this layer; got {tuple(tensor.shape)}. "
            "Was it saved from another model, or with another recipe?"
        )


def _scale(state: dict[str, Any], key: str, shape: torch.Size) -> Tensor:
    check_tensor(key, state[key], FLOAT_DTYPES)
    scale: Tensor = state[key].float()
    if scale.numel() == 1:
        scale = scale.reshape(()).expand(shape).contiguous()
    check_stored_shape(key, scale, shape)
    if not scale.is_meta and not is_usable_scale(scale).all():
        raise ValueError(f"{key} must hold positive, finite, normal numbers; some are not.")
    return scale
