"""The `torchao` convention: its Float8Tensors, taken apart for safetensors."""

from __future__ import annotations

import re
from typing import Any

from fp8kit.blocks import Block
from fp8kit.checkpoints.conventions.settings import Settings, marked_regex
from fp8kit.checkpoints.scheme import LayerScheme, Scheme
from fp8kit.recipes import Recipe

_WEIGHT_ONLY, _DYNAMIC = "Float8WeightOnlyConfig", "Float8DynamicActivationFloat8WeightConfig"
_BY_NAME = ("FqnToConfig", "ModuleFqnToConfig")
_PART = re.compile(r"(.*\.)_(\w+)_(qdata|scale)")


def read(settings: Settings) -> Scheme:
    config = settings.section("quant_type").section("default")
    if config.choice("_type", [_WEIGHT_ONLY, _DYNAMIC, *_BY_NAME]) not in _BY_NAME:
        only = _layer(config)
        return Scheme("torchao", lambda module: only, _usual_name)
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

    return Scheme("torchao", layer, _usual_name)


def _whole_regex(entry: str) -> str:
    return f"(?:{marked_regex(entry)})$"


def _usual_name(stored: str) -> str:
    """`up._weight_qdata` holds the codes of `up.weight`."""
    if (match := _PART.fullmatch(stored)) is None:
        return stored
    return match[1] + match[2] + ("" if match[3] == "qdata" else "_scale")


def _layer(config: Settings) -> LayerScheme:
    kind, fields = config.choice("_type", [_WEIGHT_ONLY, _DYNAMIC]), config.section("_data")
    for key in ("weight_dtype", "activation_dtype"):
        fields.section(key).choice("_data", ["float8_e4m3fn"], "float8_e4m3fn")
    fields.section("packing_format").choice("_data", ["PLAIN"], "PLAIN")
    given: Any = fields.get("granularity", {"_type": "PerRow" if kind == _WEIGHT_ONLY else None})
    pair = given if isinstance(given, list) else [given, given]
    if len(pair) != 2:
        fields.refuse("granularity", "it must be one, or the input's and the weight's")
    inputs, weight = (_block(Settings(each, f"{fields.path}.granularity")) for each in pair)
    if kind == _WEIGHT_ONLY:
        return LayerScheme(Recipe(weight, None))
    try:
        return LayerScheme(Recipe(weight, inputs, amax_limit=fields.get("activation_value_ub")))
    except (TypeError, ValueError):
        fields.refuse("activation_value_ub", "it must be a positive number")


def _block(granularity: Settings) -> Block:
    kind = granularity.choice("_type", ["PerTensor", "PerRow", "PerGroup", "PerBlock"], "PerTensor")
    fields = granularity.section("_data")
    if kind == "PerBlock":
        return fields.block("block_size")
    if kind == "PerGroup":
        return fields.group("group_size")
    return "row" if kind == "PerRow" else "tensor"
