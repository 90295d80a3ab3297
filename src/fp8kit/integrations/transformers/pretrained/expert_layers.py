"""Experts that a producer has stored as linear layers, under names that transformers lacks.

Each expert has a `gate_proj` and an `up_proj`, or a `gate_up_proj`, and a `down_proj`.
"""

from __future__ import annotations

import re
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter

from fp8kit.integrations.transformers.experts.stacks import is_transposed, weight_names
from fp8kit.models.libraries import experts_interface

_LAYER = re.compile(r"(.+)\.\d+\.(gate_proj|up_proj|gate_up_proj|down_proj)\.(weight|bias)")


class JoinExperts(ConversionOps):
    """From each expert's matrices or biases to the stack, as its module lays that out."""

    def __init__(self, target: str, interleaves: bool, transposes: bool) -> None:
        self.target, self.interleaves, self.transposes = target, interleaves, transposes

    def convert(self, input_dict: Any, source_patterns: list[str], **_: Any) -> dict[str, Tensor]:
        parts = [
            torch.stack(input_dict.pop(each)) for each in source_patterns if each in input_dict
        ]
        stack = torch.stack(parts, 2 if self.interleaves else 1).flatten(1, 2)
        return {self.target: stack.mT if self.transposes else stack}


def joining(model: Any, key: str) -> tuple[str, str, Any] | None:
    """The stack that a renamed tensor is part of, its pattern, and the converter that makes it."""
    if (match := _LAYER.fullmatch(key)) is None:
        return None
    prefix, layer, kind = match.groups()
    try:
        experts = model.get_submodule(prefix)
    except AttributeError:
        return None
    if not experts_interface(experts):
        return None
    name = weight_names(experts)[layer == "down_proj"]
    layers = ("gate_proj", "up_proj") if layer != name and name == "gate_up_proj" else (name,)
    if layer not in layers:
        return None
    target = f"{prefix}.{name}" + "_bias" * (kind == "bias")
    interleaves = not getattr(experts, "is_concatenated", True)
    step = JoinExperts(target, interleaves, kind == "weight" and is_transposed(experts))
    return target, layer, WeightConverter(list(layers), target, operations=[step])


def is_joined(route: Any) -> bool:
    return any(type(each) is JoinExperts for each in getattr(route.converter, "operations", ()))
