"""The `quark` convention of AMD's Quark."""

from __future__ import annotations

from fnmatch import fnmatchcase

from fp8kit.blocks import MX_BLOCK, Block
from fp8kit.checkpoints.conventions.microscaling import mx_layer
from fp8kit.checkpoints.conventions.settings import Settings, marked_regex
from fp8kit.checkpoints.scheme import Element, LayerScheme, Scheme, kind_when_read
from fp8kit.recipes import Recipe

_ELEMENTS: dict[str, Element] = {"fp8_e4m3": "e4m3", "fp8_e5m2": "e5m2", "fp4": "e2m1"}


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
    element, weight_block = _element(weight), _block(weight)
    is_mx = _is_mx(weight)
    weight.choice("is_dynamic", [False], False)
    weight.choice("ch_axis", [0, -2] if weight_block == "row" else [0, 1, -1, -2], 0)
    if "input_tensors" not in settings:
        plain = LayerScheme(Recipe(weight_block, None), element=element)
        return mx_layer(element, False) if is_mx else plain
    inputs = settings.section("input_tensors")
    given = _element(inputs)
    if kind_when_read(given) != kind_when_read(element) or (given == "e2m1" and not is_mx):
        inputs.refuse("dtype", "fp8kit gives a layer's input the format of its weight")
    input_block = _block(inputs)
    dynamic = inputs.choice(
        "is_dynamic", [False, True] if input_block == "tensor" else [True], False
    )
    if is_mx:
        return mx_layer(element, True, static_input=not dynamic)
    recipe = Recipe(weight_block, input_block, pow2=_has_e8m0_scales(inputs))
    return LayerScheme(recipe, static_input=not dynamic, element=element)


def _element(settings: Settings) -> Element:
    element = _ELEMENTS[settings.choice("dtype", _ELEMENTS)]
    if element == "e2m1" and not _is_mx(settings):
        settings.refuse("dtype", "fp8kit reads it only as MXFP4, with an e8m0 scale for each 32")
    return element


def _is_mx(settings: Settings) -> bool:
    return _has_e8m0_scales(settings) and _block(settings) == MX_BLOCK


def _has_e8m0_scales(settings: Settings) -> bool:
    scale_format = settings.choice("scale_format", ["float32", "e8m0"], "float32")
    return scale_format == "e8m0" or settings.get("scale_type") == "float8_e8m0fnu"


def _block(settings: Settings) -> Block:
    kind = settings.choice("qscheme", ["per_tensor", "per_channel", "per_group", "per_block"])
    if kind == "per_block":
        return settings.block("block_size")
    if kind == "per_group":
        return settings.group("group_size")
    return "tensor" if kind == "per_tensor" else "row"
