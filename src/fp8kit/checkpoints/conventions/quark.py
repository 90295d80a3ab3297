"""The `quark` convention of AMD's Quark."""

from __future__ import annotations

from fnmatch import fnmatchcase

from fp8kit.blocks import Block
from fp8kit.checkpoints.conventions.settings import Settings, marked_regex
from fp8kit.checkpoints.scheme import LayerScheme, Scheme
from fp8kit.recipes import Recipe


def read(settings: Settings) -> Scheme:
    settings.section("export").choice("weight_format", ["real_quantized"], "real_quantized")
    excluded = settings.matcher("exclude", as_regex=marked_regex)
    named = settings.section("layer_quant_config")
    by_name = {glob: _layer(named.section(glob)) for glob in named.names()}
    typed = settings.section("layer_type_quant_config")
    if "Linear" in typed:
        default = _layer(typed.section("Linear"))
    elif "global_quant_config" in settings:
        default = _layer(settings.section("global_quant_config"))
    else:
        settings.refuse("global_quant_config", "it must describe the layers")

    def layer(module: str) -> LayerScheme | None:
        if excluded(module):
            return None
        return next((each for glob, each in by_name.items() if fnmatchcase(module, glob)), default)

    return Scheme("quark", layer)


def _layer(settings: Settings) -> LayerScheme | None:
    settings.require_empty("bias")
    if "weight" not in settings:
        settings.require_empty("input_tensors")
        return None
    weight = settings.section("weight")
    weight_block = _block(weight)
    weight.choice("is_dynamic", [False], False)
    weight.choice("ch_axis", [0, -2] if weight_block == "row" else [0, 1, -1, -2], 0)
    if "input_tensors" not in settings:
        return LayerScheme(Recipe(weight_block, None))
    inputs = settings.section("input_tensors")
    input_block = _block(inputs)
    dynamic = inputs.choice(
        "is_dynamic", [False, True] if input_block == "tensor" else [True], False
    )
    return LayerScheme(Recipe(weight_block, input_block), static_input=not dynamic)


def _block(settings: Settings) -> Block:
    settings.choice("dtype", ["fp8_e4m3"])
    kind = settings.choice("qscheme", ["per_tensor", "per_channel", "per_group", "per_block"])
    if kind == "per_block":
        return settings.block("block_size")
    if kind == "per_group":
        return settings.group("group_size")
    return "tensor" if kind == "per_tensor" else "row"
