"""Which of a pipeline's models, and which of a denoiser's layers, stay in floats."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from torch.nn import Linear, Module, ModuleList

from fp8kit.integrations.diffusers.attention import attention_layers
from fp8kit.models.libraries import (
    DENOISER,
    OUTPUT,
    TEXT_ENCODER,
    Component,
    is_instance,
    is_subclass,
)

MODEL_CLASS, PIPELINE_CLASS = "diffusers.ModelMixin", "diffusers.DiffusionPipeline"
EMBEDDER, IN_FLOAT32 = "an embedder", "the model keeps it in float32"
# Of a model's own children. Some embedders have attention or a stack of layers inside.
_EMBEDDER_NAME = re.compile(r"embed|emb$|proj|guidance")
_OUTPUT_NAME = re.compile(r"(^|_)(out|final|head|controlnet_\w*blocks)($|_)")


def components(pipeline: Any) -> dict[str, Component]:
    parts = pipeline.components if is_instance(pipeline, PIPELINE_CLASS) else {}
    return {
        name: Component(part, kind_of(name, type(getattr(part, "_orig_mod", part))))
        for name, part in parts.items()
        if isinstance(part, Module)
    }


def kind_of(name: str, model_class: type) -> str:
    """Of a pipeline's component. Each folder of diffusers' models holds one kind."""
    if name.startswith("text_encoder"):
        return TEXT_ENCODER
    folders = {part for base in model_class.__mro__ for part in base.__module__.split(".")[:-1]}
    is_named_so = re.search("transformer|unet|controlnet", name)
    is_denoiser = is_named_so or not folders.isdisjoint(("transformers", "unets", "controlnets"))
    return DENOISER if is_subclass(model_class, MODEL_CLASS) and is_denoiser else "other"


def kept_layers(model: Module) -> Iterator[tuple[Module, str]]:
    """They are a small part of the weights, and an error in one reaches every block or pixel."""
    for root in _whole_models(model):
        children = dict(root.named_children())
        blocks = {name for name, child in children.items() if _holds_blocks(name, child)}
        embedders = {
            part
            for each in root.modules()
            if type(each).__module__ == "diffusers.models.embeddings"
            for part in each.modules()
        }
        for path, module in root.named_modules():
            if not isinstance(module, Linear):
                continue
            top = path.partition(".")[0]
            if is_kept_in_float32(root, path):
                yield module, IN_FLOAT32
            elif blocks and top not in blocks:
                yield module, OUTPUT if _OUTPUT_NAME.search(top) else EMBEDDER
            elif module in embedders:
                yield module, EMBEDDER


def is_kept_in_float32(model: Any, name: str) -> bool:
    """By a dotted name in the model, as diffusers' loader decides it."""
    kept = model._keep_in_fp32_modules or ()
    return not set(name.split(".")).isdisjoint([kept] if isinstance(kept, str) else kept)


def _whole_models(module: Module) -> Iterator[Module]:
    """A UNet's transformers are models too, but to it they are blocks."""
    children = list(module.children())
    is_list_of_models = hasattr(module, "nets") and len(children) == 1  # several ControlNets
    if is_instance(module, MODEL_CLASS) and not is_list_of_models:
        yield module
    else:
        for child in children:
            yield from _whole_models(child)


def _holds_blocks(name: str, child: Module) -> bool:
    if _EMBEDDER_NAME.search(name):
        return False
    lists = [each for each in child.modules() if isinstance(each, ModuleList)]
    blocks = [block for each in lists for block in each if not hasattr(block, "base_layer")]
    has_stack = any(isinstance(part, Linear) for each in blocks for part in _parts_below(each))
    return has_stack or any(attention_layers(child))


def _parts_below(module: Module) -> list[Module]:
    return list(module.modules())[1:]
