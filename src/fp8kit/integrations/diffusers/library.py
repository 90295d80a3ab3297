"""diffusers' record. Its linear layers are PyTorch's own, but saving and `dtype` need care."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.nn import Module

from fp8kit.integrations.diffusers import lora
from fp8kit.integrations.diffusers.attention import attention_layers, route_attention
from fp8kit.integrations.diffusers.fused_projections import keep_fused_in_fp8
from fp8kit.integrations.diffusers.layers import MODEL_CLASS, components, kept_layers
from fp8kit.integrations.diffusers.offloading import check_not_in_groups
from fp8kit.integrations.model_guards import (
    check_not_frozen,
    first_frozen,
    is_marked,
    keep_dtype,
    models_in,
    save_unless_frozen,
)
from fp8kit.integrations.patching import wrap
from fp8kit.models.libraries import Library

IMPORTED_WITH = "diffusers.models.modeling_utils.ModelMixin"
IS_LOADED = "fp8_from_checkpoint"
DEQUANTIZED_KEY = "_fp8kit_dequantized"  # diffusers takes a key without "_" for an argument


def patch() -> None:
    from diffusers.models.modeling_utils import ModelMixin

    wrap(ModelMixin, "save_pretrained", save_unless_frozen)


def _patch_pipelines() -> None:
    from diffusers.pipelines.pipeline_utils import DiffusionPipeline

    wrap(DiffusionPipeline, "save_pretrained", _save_pipeline)


def _save_pipeline(save: Callable[..., Any], pipeline: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It would write its other models over the folder's before it came to an FP8 one."""
    for component in components(pipeline).values():
        check_not_frozen(component.model)
    return save(pipeline, *args, **kwargs)


# For parts of diffusers that are imported apart from its models.
PATCHES = lora.PATCHES | {"diffusers.pipelines.pipeline_utils.DiffusionPipeline": _patch_pipelines}


def _guard(model: Module) -> None:
    keep_fused_in_fp8(model)
    for each in models_in(model, MODEL_CLASS):
        keep_dtype(each)
        if first_frozen(each) is not None:  # its class may have a `save_pretrained` of its own
            wrap(type(each), "save_pretrained", save_unless_frozen)


def _mark_dequantized(model: Module) -> None:
    for each in models_in(model, MODEL_CLASS):
        if hasattr(each, "register_to_config"):  # a list of ControlNets has no config
            each.register_to_config(**{DEQUANTIZED_KEY: True})


LIBRARY = Library(
    kept_layers=kept_layers,
    components=components,
    check_replaceable=check_not_in_groups,
    attention_layers=attention_layers,
    route_attention=route_attention,
    is_from_fp8_checkpoint=lambda module: IS_LOADED in vars(module),
    guard=_guard,
    mark_dequantized=_mark_dequantized,
    was_dequantized=partial(is_marked, DEQUANTIZED_KEY),
)
