"""The `fp8` convention of vLLM, transformers and DeepSeek: per tensor, or in blocks."""

from __future__ import annotations

from typing import Any

from fp8kit.checkpoints.conventions.settings import Settings
from fp8kit.checkpoints.scheme import Contents, LayerScheme, Scheme
from fp8kit.recipes import Recipe, recipe_for
from fp8kit.tensor import QTensor


def read(settings: Settings) -> Scheme:
    settings.choice("fmt", ["e4m3"], "e4m3")
    settings.choice("expert_dtype", ["fp8"], "fp8")
    settings.choice("store_dtype", ["fp8"], "fp8")
    static = settings.choice("activation_scheme", ["dynamic", "static"], "dynamic") == "static"
    pow2 = settings.choice("scale_fmt", ["float", "ue8m0"], "float") == "ue8m0"
    block = settings.block("weight_block_size") if "weight_block_size" in settings else "tensor"
    names = ("weight_scale", "weight_scale_inv")
    layer = LayerScheme(
        Recipe(block, "tensor" if static else recipe_for(block).input_block, pow2),
        static,
        names if block == "tensor" else names[::-1],
        ("input_scale", "activation_scale"),
    )
    ignored = settings.loose_matcher("ignored_layers", "modules_to_not_convert")
    return Scheme("fp8", lambda module: None if ignored(module) else layer)


def stored_as(recipe: Recipe, static_input: bool) -> LayerScheme:
    """The config says only that inputs are dynamic. Their block follows the weight's."""
    block = recipe.weight_block
    if recipe.input_block is None or not (block == "tensor" or isinstance(block, tuple)):
        raise ValueError(
            "The fp8 convention holds only weights scaled per tensor or in blocks, with quantised "
            f"inputs; got {recipe}. Use compressed-tensors, or the blockwise recipe."
        )
    input_block = "tensor" if static_input else recipe_for(block).input_block
    name = "weight_scale" if block == "tensor" else "weight_scale_inv"
    return LayerScheme(Recipe(block, input_block, recipe.pow2), static_input, (name,))


def misreading(weight: QTensor) -> str | None:
    """Why plain transformers would not get this weight's values."""
    if weight.ndim == 3:
        return "its experts are stored in stacks, whose scales it drops without an FP8 GPU"
    if not isinstance(weight.block, tuple):
        return "per-tensor scales get vLLM's names, and it looks for others"
    if any(size > own and size % own for size, own in zip(weight.shape, weight.block, strict=True)):
        return (
            f"a weight of {tuple(weight.shape)} ends in part of a block, and without an FP8 GPU it "
            "takes all blocks to be of one size"
        )
    return None


def describe(contents: Contents) -> dict[str, Any]:
    (layer, modules), *others = contents.layers.items()
    if others:
        raise ValueError(
            f"The fp8 convention has one recipe for all layers, but {modules[0]} and "
            f"{others[0][1][0]} differ. Use compressed-tensors."
        )
    block = layer.recipe.weight_block
    return {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "static" if layer.static_input else "dynamic",
        "weight_block_size": None if block == "tensor" else list(block),
        **({"scale_fmt": "ue8m0"} if layer.recipe.pow2 else {}),
        "ignored_layers": contents.ignored,  # vLLM's name for it
        "modules_to_not_convert": contents.ignored,  # and transformers'
    }
