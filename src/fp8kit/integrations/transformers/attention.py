"""FP8 attention behind transformers' attention interface.

It stands in front of the model's own function, whose masks it reads, and which serves what it
cannot. The implementation keeps its name, since models choose their masks by that.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fp8kit.checks import release_of
from fp8kit.integrations.model_guards import TRANSFORMERS_CLASS, models_in
from fp8kit.integrations.patching import Patch, wrap
from fp8kit.models.attention import fp8_attention, is_converted, leave_call

_OLDEST_RELEASE = (5, 17)
_IMPLEMENTATIONS = ("sdpa", "eager")
_ARGUMENTS = ("module", "query", "key", "value", "attention_mask")
# Models pass these on to every layer, and attention has no use for them.
_UNUSED_TENSORS = ("position_ids", "cache_position", "encoder_hidden_states", "num_items_in_batch")


def attention_layers(model: Module) -> Iterator[tuple[Module, str | None]]:
    parts = (part for each in models_in(model, TRANSFORMERS_CLASS) for part in each.modules())
    for layer in dict.fromkeys(parts):
        if _is_attention(layer) and not any(map(_is_attention, layer.children())):
            yield layer, _why_not(layer)


def route_attention(layers: list[Module]) -> None:
    for layer in layers:
        vars(layer)["fp8_routing"] = Patch(_register)


def why_too_old() -> str | None:
    version = sys.modules["transformers"].__version__
    is_old = release_of(version) < _OLDEST_RELEASE
    return f"it needs transformers 5.17 or later, and found {version}" if is_old else None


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
    return why_too_old() or _why_not_implementation(layer.config._attn_implementation)


def _why_not_implementation(name: str) -> str | None:
    if name in _IMPLEMENTATIONS:
        return None
    return f"its attn_implementation is {name!r}; set it to 'sdpa' or 'eager' first"


@functools.cache
def _register() -> None:
    from transformers import AttentionInterface, AttentionMaskInterface

    wrap(AttentionInterface, "get_interface", _interface)
    for name in _IMPLEMENTATIONS:
        own = AttentionMaskInterface()[name]
        AttentionMaskInterface.register(name, functools.partial(_mask, own))


def _mask(own: Any, *args: Any, **kwargs: Any) -> Any:
    mask = own(*args, **kwargs)
    if mask is not None and not torch.compiler.is_compiling():
        mask.fp8_patterns = {}
    return mask


def _interface(find: Any, table: Any, attn_implementation: str, default: Any) -> Any:
    own = find(table, attn_implementation, default)
    return functools.partial(_attend, attn_implementation, own)


def _attend(name: str, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    module = args[0] if args else kwargs.get("module")
    if module is not None and is_converted(module):
        given = dict(zip(_ARGUMENTS, args, strict=False)) | kwargs
        if len(args) > len(_ARGUMENTS) or any(each not in given for each in _ARGUMENTS):
            leave_call(module, "its arguments were not the usual ones")
        elif reason := _why_not_implementation(name) or _why_not_call(own, module, given):
            leave_call(module, reason)
        elif (result := _in_fp8(name, given)) is not None:
            return result.transpose(1, 2).contiguous(), None
    return own(*args, **kwargs)


def _why_not_call(own: Callable[..., Any], module: Any, given: dict[str, Any]) -> str | None:
    if not getattr(own, "__module__", "").startswith("transformers"):
        return "its attention function had been replaced"
    known = *_ARGUMENTS, *_UNUSED_TENSORS, "s_aux"
    for name, value in given.items():
        if isinstance(value, Tensor) and name not in known:
            return f"it was given {name}"
    asked = given.get("output_attentions", getattr(module.config, "output_attentions", False))
    return "its weights were asked for" if asked or _collects_weights() else None


def _collects_weights() -> bool:
    """Some models do not pass the option on."""
    if torch.compiler.is_compiling():
        return False
    collected = sys.modules["transformers.utils.output_capturing"]._active_collector.get()
    return any("attentions" in name for name in collected or ())


def _in_fp8(name: str, given: dict[str, Any]) -> Tensor | None:
    module, q, k, v, mask = (given[each] for each in _ARGUMENTS)
    is_causal = module.is_causal if given.get("is_causal") is None else given["is_causal"]
    options = {
        "scale": given.get("scaling"),
        "softcap": given.get("softcap"),
        "sinks": given.get("s_aux"),
    }
    is_causal = name == "sdpa" and mask is None and bool(is_causal)  # eager has only its mask
    return fp8_attention(module, q, k, v, mask, is_causal, given.get("dropout", 0.0), **options)
