"""FP8 attention as one of transformers' attention implementations.

It stands in front of the model's own, whose masks it reads, and which serves what it cannot.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fp8kit.integrations.model_guards import models_in
from fp8kit.models.attention import fp8_attention, is_converted, leave_call

_NAMES = {"sdpa": "fp8kit_sdpa", "eager": "fp8kit_eager"}
_MODEL_CLASS = "transformers.PreTrainedModel"
# Models pass these on to every layer, and attention has no use for them.
_UNUSED_TENSORS = ("position_ids", "cache_position", "encoder_hidden_states", "num_items_in_batch")


def attention_layers(model: Module) -> Iterator[tuple[Module, str | None]]:
    parts = (part for each in models_in(model, _MODEL_CLASS) for part in each.modules())
    for layer in dict.fromkeys(parts):
        if _is_attention(layer) and not any(map(_is_attention, layer.children())):
            yield layer, _why_not(layer)


def route_attention(model: Module, layers: list[Any]) -> None:
    _register()
    for layer in layers:
        name = layer.config._attn_implementation
        layer.config._attn_implementation_internal = _NAMES.get(name, name)
        vars(layer)["fp8_registration"] = _Registration()


def _is_attention(module: Module) -> bool:
    return "Attention" in type(module).__name__ and not type(module).__name__.endswith(
        ("Norm", "Output")
    )


def _why_not(layer: Any) -> str | None:
    names = vars(sys.modules[type(layer).__module__])
    if (
        not hasattr(layer, "config")
        or "ALL_ATTENTION_FUNCTIONS" not in names
        or not hasattr(layer, "is_causal")
    ):
        return "it does not use transformers' attention interface"
    name = layer.config._attn_implementation
    if name not in (*_NAMES, *_NAMES.values()):
        return f"its attn_implementation is {name!r}; set it to 'sdpa' or 'eager' first"
    if "eager" in name and "eager_attention_forward" not in names:
        return "its module has no eager_attention_forward"
    return None


@functools.cache
def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    for own, name in _NAMES.items():
        AttentionInterface.register(name, functools.partial(_attend, own))
        AttentionMaskInterface.register(
            name, functools.partial(_mask, AttentionMaskInterface()[own])
        )


class _Registration:
    """Unpickling a layer makes its implementation known to that process."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _registered, ()


def _registered() -> _Registration:
    _register()
    return _Registration()


def _mask(own: Any, *args: Any, **kwargs: Any) -> Any:
    mask = own(*args, **kwargs)
    if mask is not None and not torch.compiler.is_compiling():
        mask.fp8_patterns = {}
    return mask


def _attend(
    own: str,
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if is_converted(module):
        given = [name for name, each in kwargs.items() if isinstance(each, Tensor)]
        if others := [name for name in given if name not in (*_UNUSED_TENSORS, "s_aux")]:
            leave_call(module, f"it was given {others[0]}")
        elif args or kwargs.get(
            "output_attentions", getattr(module.config, "output_attentions", False)
        ):
            leave_call(
                module, "its weights were asked for" if not args else "its options had no names"
            )
        elif (
            result := _in_fp8(own, module, query, key, value, attention_mask, kwargs)
        ) is not None:
            return result.transpose(1, 2).contiguous(), None
    if own == "eager":
        function = sys.modules[type(module).__module__].eager_attention_forward
    else:
        function = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS[own]
    return function(module, query, key, value, attention_mask, *args, **kwargs)


def _in_fp8(
    own: str, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, given: dict[str, Any]
) -> Tensor | None:
    is_causal = module.is_causal if given.get("is_causal") is None else given["is_causal"]
    options = {
        "scale": given.get("scaling"),
        "softcap": given.get("softcap"),
        "sinks": given.get("s_aux"),
    }
    is_causal = own == "sdpa" and mask is None and bool(is_causal)  # eager has only its mask
    return fp8_attention(module, q, k, v, mask, is_causal, given.get("dropout", 0.0), **options)
