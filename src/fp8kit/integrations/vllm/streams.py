"""Checkpoints whose tensors must change before a vLLM model sees them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fp8kit.checkpoints import checked_weight
from fp8kit.checkpoints.conventions import torchao
from fp8kit.checkpoints.packing import PACKED_DTYPES, is_swizzled, unswizzled, widened
from fp8kit.formats import E8M0, FP8_DTYPES
from fp8kit.integrations.patching import wrap
from fp8kit.integrations.vllm.layer_plans import LayerPlans
from fp8kit.integrations.vllm.parts import SCALE_NAMES, Part

Stream = Iterable[tuple[str, Tensor]]

_OF_WIDE_LAYER = re.compile(
    r"((?:.*\.)?(?:indexer\.wk|indexer\.weights_proj|shared_expert_gate))"
    rf"\.(weight|weight_packed|{'|'.join(SCALE_NAMES)})"
)


def with_wide_layers_decoded(plans: LayerPlans, weights: Stream) -> Iterator[tuple[str, Tensor]]:
    """vLLM runs these few in 16 bits, whatever the method and however they are stored."""
    parts: dict[str, Part] = {}
    waiting: dict[str, Tensor] = {}
    for name, tensor in weights:
        if (match := _OF_WIDE_LAYER.fullmatch(name)) is None:
            yield name, tensor
            continue
        module, kind = match.groups()
        if kind == "weight" and tensor.dtype.itemsize > 1:
            yield name, tensor
            continue
        plan, part = plans.for_linear(module, {}), parts.setdefault(module, Part(module))
        if plan is None or plan.quantizes_on_load:
            raise ValueError(f"{module} is stored in FP8, but the model's config leaves it out.")
        if kind in SCALE_NAMES:
            part.receive_scale(kind, tensor)
        else:
            is_packed = plan.element == "e2m1" and tensor.dtype in PACKED_DTYPES
            waiting[module] = widened(tensor) if is_packed else tensor.clone()
            part.dtype = waiting[module].dtype
        if module in waiting and part.weight_scale is not None:
            label, block = f"The weight scale of {module}", plan.recipe.weight_block
            weight = checked_weight(label, waiting.pop(module), part.weight_scale, block)
            yield f"{module}.weight", weight.dequantize(torch.float32)
    for part in parts.values():
        if part.dtype is None or part.name in waiting:
            lack = "a scale but no FP8 weight" if part.dtype is None else "no weight scale"
            raise ValueError(f"{part.name} has {lack}.")


def with_usual_names(weights: Stream) -> Iterator[tuple[str, Tensor]]:
    """From torchao's. MX scales wait for their weight, since only its shape tells their padding."""
    shapes: dict[str, tuple[int, ...]] = {}
    waiting: dict[str, Tensor] = {}
    for stored, tensor in weights:
        name = torchao.usual_name(stored)
        weight = name.removesuffix("_scale")
        if name != stored and tensor.dtype == E8M0:
            waiting[weight] = tensor
        else:
            if name != stored and name == weight:
                values_in_a_byte = 1 if tensor.dtype in FP8_DTYPES else 2
                shapes[name] = (*tensor.shape[:-1], tensor.shape[-1] * values_in_a_byte)
            yield name, tensor
        if weight in waiting and weight in shapes:
            scale, shape = waiting.pop(weight), shapes[weight]
            yield (
                f"{weight}_scale",
                (unswizzled(scale, shape) if is_swizzled(scale.shape, shape) else scale),
            )
    for weight, scale in waiting.items():  # its layer will miss the weight
        yield f"{weight}_scale", scale


def rename_torchaos_tensors() -> None:
    """Some models reorder a weight's rows by its name, before any hook of a method is asked."""
    from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

    wrap(DefaultModelLoader, "get_all_weights", _all_weights)


def _all_weights(original: Callable[..., Stream], loader: Any, config: Any, model: Any) -> Stream:
    weights = original(loader, config, model)
    plans = (
        getattr(getattr(each, "quant_config", None), "plans", None) for each in model.modules()
    )
    is_torchaos = any(getattr(each, "convention", None) == "torchao" for each in plans)
    return with_usual_names(weights) if is_torchaos else weights
