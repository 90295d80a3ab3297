"""Why a model, as it is now, cannot get the fused decoder or a device graph."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import Any

import torch
from torch.nn import Module
from torch.nn.modules import module as module_hooks

from fp8kit.checks import OUTPUT_DTYPES
from fp8kit.integrations.transformers.generation.decoder import is_rms_norm
from fp8kit.models.layer_kinds import holds_experts
from fp8kit.nn.frozen.module import FrozenModule
from fp8kit.plans.attention import MOST_HEAD_SIZE
from fp8kit.plans.selection import current_preference
from fp8kit.recipes import Recipe

_PLAIN_ATTENTION = ("sdpa", "eager", "flex_attention")
_OWN_CODE = ("transformers", "torch", "kernels", "fp8kit")
_SETTINGS = (bool, int, float, str, Recipe, torch.dtype)


def why_not_fused(decoder: Any) -> str | None:
    """The fused decoder reads the modules' weights, and does not call most of them."""
    config, layers = decoder.config, decoder.layers
    if not _has_own_parts(decoder):
        return "one of its layers was replaced"
    name = str(config._attn_implementation)
    if name not in _PLAIN_ATTENTION and "flash" not in name:
        return f"its attn_implementation is {name!r}"
    sees_ahead = getattr(config, "use_bidirectional_attention", False)
    if sees_ahead or not getattr(config, "is_causal", True):
        return "its attention is not causal"
    if getattr(config, "qk_layernorm", False) or layers[0].self_attn.head_dim > MOST_HEAD_SIZE:
        return "its heads have a LayerNorm, or more than 256 elements"
    device = decoder.device
    if decoder.embed_tokens.weight.dtype not in OUTPUT_DTYPES or torch.is_autocast_enabled(
        device.type
    ):
        return "it computes in float64, or under autocast"
    if not all(getattr(each.self_attn, "fp8_attention", True) for each in layers):
        return "one of its attention layers was left in 16 bits"
    places, kinds = set(), set()
    for name, module in decoder.named_modules():
        if module.training:
            return "it is in training mode"
        if name and ("forward" in vars(module) or _has_hooks(module)):
            return f"{name} has a hook, or a forward of its own"
        places |= {
            (each.device, type(each)) for each in module._parameters.values() if each is not None
        }
        kinds.add(type(module))
    if patched := [each.__name__ for each in kinds if _is_patched(each)]:
        return f"the forward of {min(patched)} was replaced"
    if module_hooks._global_forward_hooks or module_hooks._global_forward_pre_hooks:
        return "a hook watches all modules"
    if places != {(device, torch.nn.Parameter)} or device.type not in ("cpu", "cuda"):
        return "its weights are not plain tensors on one GPU or on the CPU"
    return None


def why_no_graph(decoder: Any) -> str | None:
    if decoder.device.type != "cuda":
        return "it is not on a GPU"
    for name, module in decoder.named_modules():
        if holds_experts(module):
            return f"{name} holds float experts, which may wait for the device"
        is_known = type(module).__module__.startswith(("torch.nn.", "transformers."))
        if not (is_known or isinstance(module, FrozenModule)):
            return f"{name} is a {type(module).__name__}, which may change between steps"
    return None


def fingerprint(decoder: Module) -> Hashable:
    """All that a graph has taken from the model, so that a change makes a new one."""
    found: list[Any] = [current_preference()]
    for module in decoder.modules():
        found += type(module), *(each for each in vars(module).values() if type(each) in _SETTINGS)
        for tensor in itertools.chain(module._parameters.values(), module._buffers.values()):
            if tensor is not None:
                found += tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
    return tuple(found)


def _has_own_parts(decoder: Any) -> bool:
    attentions = [getattr(each, "self_attn", None) for each in decoder.layers]
    norms = [getattr(each, name, None) for each in attentions for name in ("q_norm", "k_norm")]
    return (
        {type(each).__module__ for each in (*decoder.layers, *attentions)}
        == {type(decoder).__module__}
        and all(each is None or is_rms_norm(each) for each in norms)
        and hasattr(decoder.embed_tokens, "weight")
    )


def _is_patched(kind: type[Module]) -> bool:
    """Whether a class of transformers has another's code, which the fused decoder would skip."""
    function: Any = kind.forward if kind.__module__.startswith("transformers.") else None
    while function is not None:
        if getattr(function, "__globals__", {}).get("__name__", "").split(".")[0] not in _OWN_CODE:
            return True
        function = getattr(function, "__wrapped__", None)
    return False


def _has_hooks(module: Module) -> bool:
    """transformers leaves its own in place once hidden states have been asked for."""
    hooks = *module._forward_hooks.values(), *module._forward_pre_hooks.values()
    return any(not getattr(each, "__module__", "").startswith("transformers.") for each in hooks)
