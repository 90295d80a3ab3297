"""convert_attention: a model's attention layers call `attention` wherever that can serve them."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fp8kit.models.attention_masks import Pattern, pattern_of
from fp8kit.models.layer_selection import ModelOrPipeline, Skip, select_modules, skip_rule
from fp8kit.models.libraries import DENOISER, LIBRARIES
from fp8kit.models.pipelines import as_module, outside_of
from fp8kit.models.report import note_feature
from fp8kit.ops.attention.prompt import attention
from fp8kit.plans.attention import MOST_HEAD_SIZE

FEATURE = "FP8 attention"
# Below the first, quantising takes longer than FP8 saves. Above the second, sums outgrow registers.
_FEWEST_TOKENS, _WIDEST_FAST_HEAD = 1024, 128


def convert_attention(
    model: ModelOrPipeline, *, skip: Skip = None, always: bool = False
) -> ModelOrPipeline:
    """Make a transformers or diffusers model use `attention`, in place, but for what `skip` names.

    `skip` is that of `quantize_model`. Of a pipeline, only the denoisers are converted. A layer
    reads its mask, which waits for the device, and serves any that is a range of keys, causal or
    not, with or without a window. These run as before, and `conversion_report(model).features`
    gives the reason:

    - any other mask or a bias, and any mask under `torch.compile` or in a device graph;
    - a call with gradients, dropout, a request for the weights, or heads of more than 256;
    - a transformers model whose `attn_implementation` is neither "sdpa" nor "eager", or that does
      not use the library's attention interface;
    - a diffusers processor or backend that does not end in PyTorch's attention;
    - unless `always` is set, a call that a GPU runs faster in 16 bits: one with under 1024 queries
      or keys, or with heads of more than 128 and no mask or cap.

    A single query always keeps 16 bits, since quantising its keys would take longer than the rest.
    """
    if not route_layers(as_module(model), skip, always):
        warnings.warn(
            "convert_attention found no layer to convert; conversion_report says why.", stacklevel=2
        )
    return model


def route_layers(model: Module, skip: Skip, always: bool = False) -> int:
    """It gives the number of layers that it converted."""
    is_skipped, count = skip_rule(skip, model), 0
    outside = outside_of(model, DENOISER)  # a prompt is too short to gain
    for library in LIBRARIES:
        reasons = dict(library.attention_layers(model))
        reasons |= dict.fromkeys(outside.intersection(reasons), "not in a denoiser")
        possible = {layer for layer, reason in reasons.items() if reason is None}
        chosen = select_modules(model, possible.__contains__, is_skipped)
        library.route_attention(list(chosen))
        for layer, reason in reasons.items():
            vars(layer)["fp8_attention"] = layer in chosen
            vars(layer)["fp8_attention_always"] = bool(always)
            note_feature(layer, FEATURE, None if layer in chosen else reason or "named by skip")
        count += len(chosen)
    return count


def is_converted(layer: Module) -> bool:
    return bool(getattr(layer, "fp8_attention", False))


def leave_call(layer: Any, reason: str) -> None:
    layer.fp8_features[FEATURE] = f"in a call, {reason}"  # in a form that Dynamo can replay


def fp8_attention(
    layer: Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    dropout: float,
    **options: Any,
) -> Tensor | None:
    """With the arguments of PyTorch's attention. None if the layer's own must serve the call."""
    if q.ndim == 4 and q.shape[2] == 1:  # quantising the keys would take longer than the rest
        return None
    reason = _why_not(q, k, v, dropout, options.get("sinks"))
    if not reason and q.is_cuda and not layer.fp8_attention_always:
        is_plain = mask is None and options.get("softcap") is None
        reason = _why_slower(q.shape[2], k.shape[2], max(q.shape[3], v.shape[3]), is_plain)
    found = reason or _pattern(mask, is_causal, q, k)
    if isinstance(found, str):
        leave_call(layer, found)
        return None
    return attention(q, k[:, :, : found.keys], v[:, :, : found.keys], **found.options, **options)


def _why_not(q: Tensor, k: Tensor, v: Tensor, dropout: float, sinks: Tensor | None) -> str | None:
    if torch.is_grad_enabled() and any(
        each is not None and each.requires_grad for each in (q, k, v, sinks)
    ):
        return "gradients were on"
    if dropout:
        return "dropout was on"
    if (
        not q.ndim == k.ndim == v.ndim == 4
        or q.shape[0] != k.shape[0]
        or k.shape[:3] != v.shape[:3]
    ):
        return "its operands were not [B, H, S, D]"
    if max(q.shape[3], v.shape[3]) > MOST_HEAD_SIZE:
        return f"its heads had more than {MOST_HEAD_SIZE} elements"
    return None


def _why_slower(queries: int, keys: int, head_size: int, is_plain: bool) -> str | None:
    """A mask or a cap keeps the layer's own attention off its fastest kernel."""
    if queries < _FEWEST_TOKENS or keys < _FEWEST_TOKENS:
        return f"it had under {_FEWEST_TOKENS} queries or keys, for which 16 bits are faster"
    if head_size > _WIDEST_FAST_HEAD and is_plain:
        return f"its heads had over {_WIDEST_FAST_HEAD} elements, for which 16 bits are faster"
    return None


def _pattern(mask: Tensor | None, is_causal: bool, q: Tensor, k: Tensor) -> Pattern | str:
    queries, keys = q.shape[2], k.shape[2]
    if is_causal and (mask is not None or queries > keys):
        return "its mask is more than a causal window over a range of keys"
    if mask is None:  # PyTorch's causal queries are the first positions
        return Pattern(queries, {"causal": True}) if is_causal else Pattern(keys, {})
    if torch.compiler.is_compiling() or (q.is_cuda and torch.cuda.is_current_stream_capturing()):
        return "its mask could not be read inside a graph"
    # The library's mask function gives a mask this table if all layers get the same values.
    known = getattr(mask, "fp8_patterns", {})
    if (sizes := (q.shape[0], queries, keys)) not in known:
        known[sizes] = pattern_of(mask, *sizes)
    pattern: Pattern | str = known[sizes]
    return pattern
