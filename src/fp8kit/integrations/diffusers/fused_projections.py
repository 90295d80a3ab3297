"""`fuse_qkv_projections` joins the values of frozen weights, in floats. This joins their codes."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.nn import Module

from fp8kit.blocks import Block, block_extents
from fp8kit.integrations.model_guards import first_frozen
from fp8kit.integrations.patching import Patch, wrap
from fp8kit.models import report
from fp8kit.models.layer_swap import replace_layer
from fp8kit.nn import Linear
from fp8kit.tensor import QTensor

FUSED = {
    "to_qkv": ("to_q", "to_k", "to_v"),
    "to_kv": ("to_k", "to_v"),
    "to_added_qkv": ("add_q_proj", "add_k_proj", "add_v_proj"),
    "to_added_kv": ("add_k_proj", "add_v_proj"),
}


def keep_fused_in_fp8(model: Module) -> None:
    for layer in model.modules():
        if hasattr(type(layer), "fuse_projections") and first_frozen(layer):
            vars(layer)["fp8_fusing"] = Patch(wrap, type(layer), "fuse_projections", _fuse)


def _fuse(fuse: Callable[..., Any], layer: Module, /, *args: Any, **kwargs: Any) -> Any:
    before = set(layer.children())
    result = fuse(layer, *args, **kwargs)
    for name, fused in list(layer.named_children()):
        if name not in FUSED or fused in before or isinstance(fused, Linear):
            continue
        wrapped = [getattr(layer, each) for each in FUSED[name]]
        parts = [
            getattr(each, "base_layer", each) for each in wrapped
        ]  # diffusers takes no adapter
        if not any(isinstance(each, Linear) for each in parts):
            continue
        if joined := _joined(parts):
            joined.register_parameter("bias", dict(fused.named_parameters()).get("bias"))
            replace_layer(layer, [name], fused, joined)
        else:
            report.note_left(fused, reason := "its parts are not all in FP8, with one recipe")
            warnings.warn(f"{name} is a float layer: {reason}.", stacklevel=3)
    return result


def _joined(parts: Sequence[Any]) -> Linear | None:
    """Each row keeps its codes and scale, in smaller blocks if need be."""
    if not all(isinstance(each, Linear) for each in parts):
        return None
    if len({(each.recipe, each.qweight.dtype, each.input_scale is None) for each in parts}) > 1:
        return None
    first, weights = parts[0], [each.qweight for each in parts]
    rows, width = block_extents(first.qweight.block, first.qweight.shape)
    height = math.gcd(rows or 0, *(each.shape[0] for each in weights)) if width else 1
    block: Block = (height, width) if width else "row"
    scales = [
        torch.atleast_2d(each.scale.float())
        .repeat_interleave((rows or each.shape[0]) // height, 0)
        .narrow(0, 0, each.shape[0] // height)
        for each in weights
    ]
    codes = torch.cat([each.data.detach().view(torch.uint8) for each in weights])
    # They get one input, and only the largest of their scales is sure to hold it.
    given = [each.input_scale for each in parts if each.input_scale is not None]
    return Linear(
        QTensor(codes.view(first.qweight.dtype), torch.cat(scales), block),
        recipe=replace(first.recipe, weight_block=block),
        input_scale=torch.stack(given).amax() if given else None,
        compute_dtype=first.compute_dtype,
    )
