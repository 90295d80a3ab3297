"""Checkpoints whose tensors must change before a vLLM model sees them."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from fp8kit.checkpoints.conventions import torchao
from fp8kit.checkpoints.packing import check_blocks, is_swizzled, unswizzled
from fp8kit.formats import E8M0, FP8_DTYPES
from fp8kit.integrations.patching import wrap

Stream = Iterable[tuple[str, Tensor]]

_GPT_OSS_STACK = re.compile(r"(.*\.experts)\.(gate_up_proj|down_proj)_(blocks|scales|bias)")
_STEMS = {"gate_up_proj": "w13_", "down_proj": "w2_"}
_KINDS = {"blocks": "weight", "scales": "weight_scale", "bias": "bias"}


def one_expert_at_a_time(weights: Stream) -> Iterator[tuple[str, Tensor]]:
    """vLLM's gpt-oss cuts a whole stack for its own kernels, but hands on one expert as it is."""
    for name, tensor in weights:
        if (match := _GPT_OSS_STACK.fullmatch(name)) is None:
            yield name, tensor
            continue
        experts, projection, kind = match.groups()
        if kind == "blocks":
            check_blocks(f"{experts}.{projection}", tensor.shape)
            tensor = tensor.flatten(2)
        for expert, part in enumerate(tensor):
            yield f"{experts}.{expert}.{_STEMS[projection]}{_KINDS[kind]}", part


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
