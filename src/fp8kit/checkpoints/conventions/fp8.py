"""The `fp8` convention of vLLM, transformers and DeepSeek: per tensor, or in blocks.

A tensor's one scale is named `weight_scale`, `weight_scale_inv`, `scale` or `qscale_weight`. With
`weight_block_size` the scales are a grid, in floats or `ue8m0` bytes, and experts are in MXFP4 if
`expert_dtype` (DeepSeek-V4) or `store_dtype` says so.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fp8kit.blocks import Block, ceil_div
from fp8kit.checkpoints.conventions import input_rules
from fp8kit.checkpoints.conventions.microscaling import is_routed_expert, mx_layer
from fp8kit.checkpoints.conventions.settings import Settings
from fp8kit.checkpoints.scheme import Contents, LayerScheme, Scheme
from fp8kit.recipes import Recipe, recipe_for
from fp8kit.tensor import QTensor

_ALL_LAYERS = "all"
EXPERT_DTYPE = "expert_dtype"  # DeepSeek-V4 has it beside its `quantization_config`


def read(settings: Settings) -> Scheme:
    settings.choice("fmt", ["e4m3", "float8_e4m3fn"], "e4m3")
    settings.require_empty("moe_quant_algo")
    experts_dtypes = {
        settings.choice(EXPERT_DTYPE, ["fp8", "fp4"], "fp8"),
        settings.choice("store_dtype", ["fp8", "mxfp4"], "fp8"),
    }
    static = settings.choice("activation_scheme", ["dynamic", "static"], "dynamic") == "static"
    pow2 = settings.choice("scale_fmt", ["float", "ue8m0"], "float") == "ue8m0"
    block = settings.block("weight_block_size") if "weight_block_size" in settings else "tensor"
    names = ("weight_scale", "weight_scale_inv")
    layer = LayerScheme(
        _implied_recipe(block, static, pow2),
        static,
        (*(names if block == "tensor" else names[::-1]), "scale", "qscale_weight"),
        ("input_scale", "activation_scale", "qscale_act"),
    )
    layer = input_rules.read(settings, _ALL_LAYERS, layer)
    ignored = settings.loose_matcher("ignored_layers", "modules_to_not_convert")
    experts = layer
    if experts_dtypes != {"fp8"}:
        experts = replace(layer, recipe=mx_layer("e2m1", True, static).recipe, element="e2m1")

    def layer_of(module: str) -> LayerScheme | None:
        return None if ignored(module) else experts if is_routed_expert(module) else layer

    return Scheme("fp8", layer_of)


def _implied_recipe(block: Block, static_input: bool, pow2: bool) -> Recipe:
    """The config says only that inputs are dynamic. Their block follows the weight's."""
    return Recipe(block, "tensor" if static_input else recipe_for(block).input_block, pow2)


def stored_as(recipe: Recipe, static_input: bool) -> LayerScheme:
    block = recipe.weight_block
    if recipe.microscaling:
        raise ValueError("The fp8 convention does not hold MXFP8. Use compressed-tensors.")
    if recipe.input_block is None or not (block == "tensor" or isinstance(block, tuple)):
        raise ValueError(
            "The fp8 convention holds only weights scaled per tensor or in blocks, with quantised "
            f"inputs; got {recipe}. Use compressed-tensors, or the blockwise recipe."
        )
    input_block = "tensor" if static_input else recipe.input_block
    name = "weight_scale" if block == "tensor" else "weight_scale_inv"
    return LayerScheme(replace(recipe, input_block=input_block), static_input, (name,))


def misreading(module: str, weight: QTensor) -> str | None:
    """Why plain transformers would not get this matrix's values."""
    if not isinstance(weight.block, tuple):
        return "per-tensor scales have vLLM's names in the fp8 convention, and it looks for others"
    for size, extent in zip(weight.shape, weight.block, strict=True):
        # Without an FP8 GPU it takes all blocks to be of one size, and raises if they cannot be.
        if size > extent and size % extent and not size % ceil_div(size, extent):
            return f"it would take the {size} of {module} for blocks of one size"
    return None


def is_joined_within_a_block(module: str, weight: QTensor) -> bool:
    """On a GPU, transformers joins an expert's gate and up as if each were of whole blocks."""
    rows = weight.block[0] if isinstance(weight.block, tuple) else 1
    return ".experts." in module and weight.shape[0] % rows != 0


def describe(contents: Contents) -> dict[str, Any]:
    (layer, modules), *others = contents.layers.items()
    if others:
        raise ValueError(
            f"The fp8 convention has one recipe for all layers, but {modules[0]} and "
            f"{others[0][1][0]} differ. Use compressed-tensors."
        )
    block = layer.recipe.weight_block
    implied = replace(layer, recipe=_implied_recipe(block, layer.static_input, layer.recipe.pow2))
    unsaid = input_rules.describe(layer, implied)
    # Without the anchor, transformers would also leave every layer whose name ends with an alias.
    aliases = [f"^{name}" for name in contents.other_names()[None]]
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "static" if layer.static_input else "dynamic",
        "weight_block_size": None if block == "tensor" else list(block),
        **({"scale_fmt": "ue8m0"} if layer.recipe.pow2 else {}),
        "ignored_layers": contents.ignored,  # vLLM's name for it
        "modules_to_not_convert": [*contents.ignored, *aliases],  # and transformers'
        **({"dequantize": True} if contents.dequantize_on_load else {}),
        **({input_rules.KEY: {_ALL_LAYERS: unsaid}} if unsaid else {}),
    }
