"""The `modelopt` convention of NVIDIA's Model Optimizer.

ModelOpt misplaces the scales of `FP8_PB_WO` on the experts of gpt-oss and Llama 4, and so clips
some weights as it exports them. These are read as the values that ModelOpt reads back.
"""

from __future__ import annotations

from fp8kit.blocks import MX_BLOCK, checked_block
from fp8kit.checkpoints.conventions.microscaling import mx_layer
from fp8kit.checkpoints.conventions.settings import Settings, glob_regex
from fp8kit.checkpoints.scheme import LayerScheme, Scheme
from fp8kit.recipes import Recipe

_ALGORITHMS = {
    "FP8": LayerScheme(Recipe("tensor", "tensor"), static_input=True),
    "FP8_PER_CHANNEL_PER_TOKEN": LayerScheme(Recipe("row", "row")),
    "MXFP8": mx_layer("e4m3", True),
    "MXFP4": mx_layer("e2m1", True),
    "W4A16_MXFP4": mx_layer("e2m1", False),
    "W4A8_MXFP4_FP8": mx_layer("e2m1", True, static_input=True),
}
_BLOCKS, _MIXED = "FP8_PB_WO", "MIXED_PRECISION"


def read(settings: Settings) -> Scheme:
    if "quantization" in settings:  # the form of hf_quant_config.json
        settings = settings.section("quantization")
    is_mixed = settings.choice("quant_algo", [*_ALGORITHMS, _BLOCKS, _MIXED]) == _MIXED
    table = settings.section("quantized_layers")
    named = {name: _layer(table.section(name)) for name in table.names() if is_mixed}
    if is_mixed and not named:
        settings.refuse("quantized_layers", "it must describe the layers")
    default = None if is_mixed else _layer(settings)
    ignored = settings.matcher("ignore", "exclude_modules", as_regex=glob_regex)

    def layer(module: str) -> LayerScheme | None:
        """One entry stands for all of a module's experts."""
        name = module
        while name and name not in named:
            name = name.rpartition(".")[0]
        return None if ignored(module) else named.get(name, default)

    return Scheme("modelopt", layer)


def _layer(settings: Settings) -> LayerScheme:
    algorithm = settings.choice("quant_algo", [*_ALGORITHMS, _BLOCKS])
    if "MX" in algorithm:
        settings.choice("group_size", [MX_BLOCK[1]], MX_BLOCK[1])
    if algorithm != _BLOCKS:
        return _ALGORITHMS[algorithm]
    size = settings.get("group_size", 128)
    block = checked_block((size, size), f"a square of {settings.path}.group_size")
    return LayerScheme(Recipe(block, None))
