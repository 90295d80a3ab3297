"""Llama 4's experts on disk: stacks in float checkpoints, and a layer for each in FP8 ones.

transformers has no steps between the two. It gives the model the class that fits the checkpoint.

FP8 experts are written with a layer for each, as Meta's are, and `fp8kit_stacked_experts` in
`quantization_config` has fp8kit stack them again. Float experts are cut up in the same way under
compressed-tensors and beside FP8 ones. `--to bf16` writes stacks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from transformers.core_model_loading import Concatenate, MergeModulelist, Transpose, WeightConverter
from transformers.quantizers.base import MODULES_TO_PATCH_FOR_QUANTIZATION

from fp8kit.checkpoints import Checkpoint
from fp8kit.integrations.transformers.experts.llama4 import is_llama4_stack

# In `quantization_config`: the layers were cut from stacks, and are loaded into stacks again.
STACKED_KEY = "fp8kit_stacked_experts"
PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


def llama4_stacks(model: Module) -> dict[str, Any]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: module for name, module in modules if is_llama4_stack(module)}


def stack_keys(model: Module) -> list[str]:
    return [f"{prefix}.{name}" for prefix in llama4_stacks(model) for name in PARTS]


def layer_names(prefix: str, experts: Any) -> list[str]:
    parts = [part for parts in PARTS.values() for part in parts]
    return [f"{prefix}.{expert}.{part}" for expert in range(experts.num_experts) for part in parts]


def writes_layers(convention: str | None, has_fp8_stacks: bool) -> bool:
    """Whether float experts are cut up too. Loaders take one form for a whole model."""
    return has_fp8_stacks or convention == "compressed-tensors"


def weights_of(key: str, stack: Tensor) -> dict[str, Tensor]:
    """Views of the matrices in `stack`, which is [E, N, K], by their keys as layers' weights."""
    prefix, _, name = key.rpartition(".")
    return {
        f"{prefix}.{expert}.{part}.weight": matrix
        for expert, matrices in enumerate(stack)
        for part, matrix in zip(PARTS[name], matrices.chunk(len(PARTS[name])), strict=True)
    }


def stacking_steps(model: Module) -> list[Any]:
    """What transformers' table would need, to load the layers into this model."""
    if not llama4_stacks(model):
        return []
    return [
        WeightConverter(
            source_patterns=[f".feed_forward.experts.*.{part}.weight" for part in parts],
            target_patterns=f".feed_forward.experts.{name}",
            operations=[MergeModulelist(0), *[Concatenate(1)] * (len(parts) - 1), Transpose(1, 2)],
        )
        for name, parts in PARTS.items()
    ]


class ExpertsForm:
    """For `fp8kit quantize`: the stored experts that leave it as floats, but in the other form.

    `routes` lead from the source into `model`, and `quantized` names its weights in or for FP8.
    """

    def __init__(
        self, model: Module, routes: Iterable[Any], convention: str | None, quantized: Iterable[str]
    ) -> None:
        keys, in_fp8 = set(stack_keys(model)), set(quantized if convention else ())
        own = [route for route in routes if route.first_target in keys]
        floats = [route for route in own if in_fp8.isdisjoint(route.sources)]
        self._splits = writes_layers(convention, len(floats) < len(own))
        self.changed = {
            name: route
            for route in floats
            if (route.converter is None) == self._splits
            for name in route.sources
        }

    def weights(self, name: str, read: Callable[[str], Tensor]) -> dict[str, Tensor]:
        """What to write for one of `changed`. A stack is written for the first of its layers."""
        route = self.changed[name]
        if self._splits:
            return weights_of(name, read(name).mT)
        if name != next(iter(route.sources)):
            return {}
        prefix, stack = name.rsplit(".", 3)[0], route.first_target.rpartition(".")[2]
        return {f"{prefix}.{stack}": route.convert(read)[route.first_target]}


def unstack_experts(model: Any, checkpoint: Checkpoint) -> bool:
    """Give the model a module for each expert, if that is what the FP8 checkpoint was saved from.

    Adapters and state dicts that were made for such a checkpoint name those modules.
    """
    was_stacked = (checkpoint.config.get("quantization_config") or {}).get(STACKED_KEY) is True
    if was_stacked or not any(".experts.0." in module for module in checkpoint.layers):
        return False
    stacks = llama4_stacks(model)
    for name in stacks:
        separate = MODULES_TO_PATCH_FOR_QUANTIZATION["Llama4TextExperts"]["module_name"]
        with torch.device("meta"):
            model.set_submodule(name, separate(model.config.get_text_config()))
    return bool(stacks)
