"""The `torchao` convention: its Float8Tensors and MXTensors, taken apart for safetensors.

On MI300 it writes FNUZ weights, which are exact on such a card. Elsewhere a value below 1/15,000 of
its block's largest may lose its last bit.
"""

from __future__ import annotations

import re
from typing import Any

from fp8kit.blocks import MX_BLOCK, Block
from fp8kit.checkpoints.conventions.microscaling import mx_layer
from fp8kit.checkpoints.conventions.settings import Settings, marked_regex
from fp8kit.checkpoints.scheme import Element, LayerScheme, Scheme
from fp8kit.recipes import Recipe

_WEIGHT_ONLY, _DYNAMIC = "Float8WeightOnlyConfig", "Float8DynamicActivationFloat8WeightConfig"
_MICROSCALED = "MXDynamicActivationMXWeightConfig"
_KINDS = [_WEIGHT_ONLY, _DYNAMIC, _MICROSCALED]
_ELEMENTS: dict[str, Element] = {
    "float8_e4m3fn": "e4m3",
    "float8_e4m3fnuz": "e4m3",  # its default on MI300
    "float8_e5m2": "e5m2",
    "float8_e5m2fnuz": "e5m2",
}
_MX_ELEMENTS: dict[str, Element] = {**_ELEMENTS, "float4_e2m1fn_x2": "e2m1"}
_BY_NAME = ("FqnToConfig", "ModuleFqnToConfig")
_PART = re.compile(r"(.*\.)_(\w+)_(qdata|scale)")


def read(settings: Settings) -> Scheme:
    config = settings.section("quant_type").section("default")
    if config.choice("_type", [*_KINDS, *_BY_NAME]) not in _BY_NAME:
        only = _layer(config)
        return Scheme("torchao", lambda module: only, usual_name, swizzles_scales=True)
    fields = config.section("_data")
    table = fields.section("fqn_to_config" if "fqn_to_config" in fields else "module_fqn_to_config")
    named = {name: _layer(table.section(name)) if name in table else None for name in table.names()}
    patterns = [
        (Settings({"names": [name]}, table.path).matcher("names", as_regex=_whole_regex), each)
        for name, each in named.items()
        if marked_regex(name) is not None
    ]

    def layer(module: str) -> LayerScheme | None:
        """An entry names a weight or its module, and a name comes before a regex."""
        names = f"{module}.weight", module
        found = [named[name] for name in names if name in named]
        found += [each for matches, each in patterns if any(map(matches, names))]
        return found[0] if found else named.get("_default")

    return Scheme("torchao", layer, usual_name, swizzles_scales=True)


def _whole_regex(entry: str) -> str:
    return f"(?:{marked_regex(entry)})$"


def usual_name(stored: str) -> str:
    """`up._weight_qdata` holds the codes of `up.weight`."""
    if (match := _PART.fullmatch(stored)) is None:
        return stored
    return match[1] + match[2] + ("" if match[3] == "qdata" else "_scale")


def _layer(config: Settings) -> LayerScheme:
    kind, fields = config.choice("_type", _KINDS), config.section("_data")
    known = _MX_ELEMENTS if kind == _MICROSCALED else _ELEMENTS
    element, of_inputs = (
        known[fields.section(key).choice("_data", known, "float8_e4m3fn")]
        for key in ("weight_dtype", "activation_dtype")
    )
    if kind != _WEIGHT_ONLY and of_inputs != element:
        fields.refuse("activation_dtype", "fp8kit gives a layer's input the format of its weight")
    if kind == _MICROSCALED:
        fields.choice("block_size", [MX_BLOCK[1]], MX_BLOCK[1])
        return mx_layer(element, True)
    fields.section("packing_format").choice("_data", ["PLAIN"], "PLAIN")
    given: Any = fields.get("granularity", {"_type": "PerRow" if kind == _WEIGHT_ONLY else None})
    pair = given if isinstance(given, list) else [given, given]
    if len(pair) != 2:
        fields.refuse("granularity", "it must be one, or the input's and the weight's")
    inputs, weight = (_block(Settings(each, f"{fields.path}.granularity")) for each in pair)
    if kind == _WEIGHT_ONLY:
        return LayerScheme(Recipe(weight, None), element=element)
    try:
        recipe = Recipe(weight, inputs, amax_limit=fields.get("activation_value_ub"))
    except (TypeError, ValueError):
        fields.refuse("activation_value_ub", "it must be a positive number")
    return LayerScheme(recipe, element=element)


def _block(granularity: Settings) -> Block:
    kind = granularity.choice("_type", ["PerTensor", "PerRow", "PerGroup", "PerBlock"], "PerTensor")
    fields = granularity.section("_data")
    if kind == "PerBlock":
        return fields.block("block_size")
    if kind == "PerGroup":
        return fields.group("group_size")
    return "row" if kind == "PerRow" else "tensor"
