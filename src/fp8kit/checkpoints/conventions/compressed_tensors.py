"""The `compressed-tensors` convention of llm-compressor and vLLM."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fp8kit.blocks import Block
from fp8kit.checkpoints.conventions import input_rules
from fp8kit.checkpoints.conventions.settings import Settings, marked_regex
from fp8kit.checkpoints.scheme import Contents, LayerScheme, Scheme
from fp8kit.recipes import RECIPES, Recipe

_FORMATS = ["float-quantized", "naive-quantized", "mixed-precision", "dense"]
# A group may be a list of targets under one of these names.
_PRESETS = {
    "FP8": LayerScheme(RECIPES["tensorwise"], static_input=True),
    "FP8_DYNAMIC": LayerScheme(RECIPES["rowwise"]),
    "FP8_BLOCK": LayerScheme(RECIPES["blockwise"]),
}


def read(settings: Settings) -> Scheme:
    settings.require_empty("moe_sparsity_config")
    _check_transforms(settings.section("transform_config"))
    settings.section("sparsity_config").choice("format", ["dense"], "dense")
    groups = settings.section("config_groups")
    if not groups.names() and "kv_cache_scheme" not in settings:
        settings.refuse("config_groups", "it must describe the layers")
    by_target: dict[str, LayerScheme | None] = {}
    for name in groups.names():
        targets, layer_scheme = _group(groups, name)
        layer_scheme = layer_scheme and input_rules.read(settings, name, layer_scheme)
        by_target.update(dict.fromkeys(targets, layer_scheme))
    settings.choice("format", _FORMATS, "float-quantized")
    ignored = settings.matcher("ignore", as_regex=marked_regex)
    patterns = [
        (
            Settings({"targets": [target]}, groups.path).matcher("targets", as_regex=marked_regex),
            each,
        )
        for target, each in sorted(by_target.items())
        if marked_regex(target) is not None
    ]

    def layer(module: str) -> LayerScheme | None:
        """A name comes before a regex, and that before the class."""
        if ignored(module):
            return None
        if module in by_target:
            return by_target[module]
        return next(
            (each for matches, each in patterns if matches(module)), by_target.get("Linear")
        )

    return Scheme("compressed-tensors", layer)


def _check_transforms(transforms: Settings) -> None:
    """A rotation of the weights is in them already. One of activations would have to run."""
    transforms.require_empty(*(key for key in transforms.names() if key != "config_groups"))
    groups = transforms.section("config_groups")
    for group in map(groups.section, groups.names()):
        uses = group.get("apply")
        if not (isinstance(uses, list) and uses):
            group.refuse("apply", "it must list where the transform is used")
        for use in uses:
            Settings(use, f"{group.path}.apply").choice(
                "location", ["weight_input", "weight_output"]
            )


def _group(groups: Settings, name: str) -> tuple[list[str], LayerScheme | None]:
    if isinstance(groups.get(name), list):
        if name.upper() not in _PRESETS:
            groups.refuse(name, f"of the presets, fp8kit reads {', '.join(_PRESETS)}")
        return groups.strings(name), _PRESETS[name.upper()]
    group = groups.section(name)
    targets = group.strings("targets")
    if "weights" not in group:  # it is about attention, whose scales are kept with the KV cache's
        return targets, None
    weights = group.section("weights")
    weight_block = _block(weights, ["tensor", "channel", "group", "block"])
    weights.choice("dynamic", [False], False)
    group.choice("format", _FORMATS, "float-quantized")
    group.require_empty("output_activations")
    if "input_activations" not in group:
        return targets, LayerScheme(Recipe(weight_block, None))
    inputs = group.section("input_activations")
    dynamic = inputs.choice("dynamic", [False, True], False)
    input_block = _block(inputs, ["tensor", "token", "group"] if dynamic else ["tensor"])
    return targets, LayerScheme(Recipe(weight_block, input_block), static_input=not dynamic)


def _block(settings: Settings, strategies: list[str]) -> Block:
    kind, bits = settings.get("type", "int"), settings.get("num_bits", 8)
    if (str(kind).lower(), bits) != ("float", 8):
        raise ValueError(
            f"Unsupported scheme: {settings.path} is {kind}{bits!r} by its type and num_bits; "
            "fp8kit reads float8."
        )
    settings.choice("symmetric", [True], True)
    implied = {None: "tensor", -1: "channel"}
    size = settings.get("group_size")
    strategy = settings.choice(
        "strategy", strategies, implied[size] if size in (None, -1) else "group"
    )
    if strategy == "block":
        return settings.block("block_structure")
    if strategy == "group":
        return settings.group("group_size")
    return "tensor" if strategy == "tensor" else "row"


def stored_as(recipe: Recipe, static_input: bool) -> LayerScheme:
    weight_block = "row" if recipe.weight_block == "outer" else recipe.weight_block
    input_block = "tensor" if static_input else recipe.input_block
    spans_tokens = isinstance(input_block, tuple) and input_block[0] != 1
    if weight_block == "column" or input_block in ("column", "outer") or spans_tokens:
        raise ValueError(f"compressed-tensors has no strategy for the blocks of {recipe}.")
    return LayerScheme(
        replace(recipe, weight_block=weight_block, input_block=input_block), static_input
    )


def describe(contents: Contents) -> dict[str, Any]:
    """The commonest scheme takes the class, and the others name their layers."""
    groups, rules, other_names = {}, {}, contents.other_names()
    ranked = sorted(contents.layers.items(), key=lambda pair: -len(pair[1]))
    for rank, (layer, modules) in enumerate(ranked):
        block = layer.recipe.input_block
        implied = replace(layer, recipe=Recipe(layer.recipe.weight_block, block))
        if unsaid := input_rules.describe(layer, implied):
            rules[f"group_{rank}"] = unsaid
        groups[f"group_{rank}"] = {
            "targets": [*modules, *other_names[layer]] if rank else ["Linear"],
            "weights": _arguments(layer.recipe.weight_block, "channel", False),
            "input_activations": block and _arguments(block, "token", not layer.static_input),
            "output_activations": None,
            "format": "float-quantized",
        }
    per_head = any(count > 1 for count in contents.kv_scales.values())
    kv_cache = _arguments("row" if per_head else "tensor", "attn_head", False)
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [*contents.ignored, *other_names[None]],
        "kv_cache_scheme": kv_cache if contents.kv_scales else None,
        **({"dequantize": True} if contents.dequantize_on_load else {}),
        **({input_rules.KEY: rules} if rules else {}),
    }


def _arguments(block: Block, row_strategy: str, dynamic: bool) -> dict[str, Any]:
    arguments = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": dynamic}
    if not isinstance(block, tuple):
        return {**arguments, "strategy": "tensor" if block == "tensor" else row_strategy}
    if block[0] == 1:
        return {**arguments, "strategy": "group", "group_size": block[1]}
    return {**arguments, "strategy": "block", "block_structure": list(block)}
