"""MX layers in any convention, and the two that have no others: `mxfp8` and `mxfp4`.

`mxfp8` names its scales `weight_scale_inv`, and `mxfp4` stores experts as `_blocks` and `_scales`.
In any convention, an MX layer gets:

- a 16-bit product, if its inputs are not quantised, as in gpt-oss and Kimi-K3;
- MXFP8 inputs, whose scales round up, if they are dynamic in FP8 or FP4;
- float32 weight scales and no regrouping, if it has a static input scale;
- blocks of 32x1, which are exact and slow, if its runs lie across the sum, as in ModelOpt's experts
  of gpt-oss and Llama 4.
"""

from __future__ import annotations

import re
from dataclasses import replace

from fp8kit.blocks import MX_BLOCK
from fp8kit.checkpoints.conventions.settings import Settings
from fp8kit.checkpoints.scheme import Element, LayerScheme, Scheme
from fp8kit.recipes import RECIPES, Recipe

_SCALE_NAMES = ("weight_scale_inv", "weight_scale", "scale")
_STACK_PART = re.compile(r"(.*_proj)_(blocks|scales)")


def mx_layer(element: Element, has_inputs: bool, static_input: bool = False) -> LayerScheme:
    """Dynamic inputs become MXFP8, which is as fine as any scheme that goes with these weights."""
    if static_input:  # the scaled instructions have no place for such a scale
        return LayerScheme(Recipe(MX_BLOCK, "tensor"), static_input, element=element)
    recipe = replace(RECIPES["mxfp8"], input_block=MX_BLOCK if has_inputs else None)
    return LayerScheme(recipe, element=element)


def is_routed_expert(module: str) -> bool:
    return "experts" in module.split(".")


def read_mxfp8(settings: Settings) -> Scheme:
    """MiniMax's: the keys and names of `fp8`."""
    settings.require_empty("moe_quant_algo")
    settings.choice("activation_scheme", ["dynamic"], "dynamic")
    if "weight_block_size" in settings and settings.block("weight_block_size") != MX_BLOCK:
        settings.refuse("weight_block_size", f"MXFP8 has blocks of {list(MX_BLOCK)}")
    layer = replace(mx_layer("e4m3", True), weight_scale_names=_SCALE_NAMES)
    ignored = settings.loose_matcher("ignored_layers", "modules_to_not_convert")
    return Scheme("mxfp8", lambda module: None if ignored(module) else layer)


def read_mxfp4(settings: Settings) -> Scheme:
    """gpt-oss's: only the experts' weights."""
    experts = mx_layer("e2m1", False)
    ignored = settings.loose_matcher("modules_to_not_convert")

    def layer(module: str) -> LayerScheme | None:
        return experts if is_routed_expert(module) and not ignored(module) else None

    return Scheme("mxfp4", layer, _usual_name)


def _usual_name(stored: str) -> str:
    """`down_proj_blocks` holds the codes of `down_proj`."""
    if (match := _STACK_PART.fullmatch(stored)) is None:
        return stored
    return match[1] + ("" if match[2] == "blocks" else "_scale")
