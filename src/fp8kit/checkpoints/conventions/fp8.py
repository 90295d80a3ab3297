"""The `fp8` convention of vLLM, transformers and DeepSeek: per tensor, or in blocks."""

from __future__ import annotations

from fp8kit.checkpoints.conventions.settings import Settings, transformers_regex
from fp8kit.checkpoints.scheme import LayerScheme, Scheme
from fp8kit.recipes import Recipe, recipe_for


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
    ignored = settings.matcher(
        "ignored_layers", "modules_to_not_convert", as_regex=transformers_regex
    )
    return Scheme("fp8", lambda module: None if ignored(module) else layer)
