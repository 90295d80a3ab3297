"""The `compressed-tensors` convention of llm-compressor and vLLM."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from fp8kit.blocks import MX_BLOCK, Block
from fp8kit.checkpoints.conventions import input_rules
from fp8kit.checkpoints.conventions.microscaling import mx_layer
from fp8kit.checkpoints.conventions.settings import Settings, marked_regex
from fp8kit.checkpoints.scheme import Contents, Element, LayerScheme, Scheme
from fp8kit.recipes import RECIPES, Recipe

_PLAIN, _MIXED, _MXFP8 = "float-quantized", "mixed-precision", "mxfp8-quantized"
_MX_FORMATS = [_MXFP8, "mxfp4-pack-quantized"]
_FORMATS = [_PLAIN, "naive-quantized", _MIXED, "dense", *_MX_FORMATS]
_E8M0 = "torch.uint8"  # as a `scale_dtype`
# A group may be a list of targets under one of these names.
_PRESETS = {
    "FP8": LayerScheme(RECIPES["tensorwise"], static_input=True),
    "FP8_DYNAMIC": LayerScheme(RECIPES["rowwise"]),
    "FP8_BLOCK": LayerScheme(RECIPES["blockwise"]),
    "MXFP8": mx_layer("e4m3", True),
    "MXFP8A16": mx_layer("e4m3", False),
    "MXFP4": mx_layer("e2m1", True),
    "MXFP4A16": mx_layer("e2m1", False),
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
        targets, layer_scheme = _group(groups, name, settings.get("format"))
        layer_scheme = layer_scheme and input_rules.read(settings, name, layer_scheme)
        by_target.update(dict.fromkeys(targets, layer_scheme))
    settings.choice("format", _FORMATS, _PLAIN)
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

    is_packed = any(each and each.element == "e2m1" for each in by_target.values())
    return Scheme("compressed-tensors", layer, _usual_name if is_packed else str)


def _usual_name(stored: str) -> str:
    return stored.removesuffix("_packed") if stored.endswith(".weight_packed") else stored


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


def _group(
    groups: Settings, name: str, format_of_all: object
) -> tuple[list[str], LayerScheme | None]:
    if isinstance(groups.get(name), list):
        if name.upper() not in _PRESETS:
            groups.refuse(name, f"of the presets, fp8kit reads {', '.join(_PRESETS)}")
        return groups.strings(name), _PRESETS[name.upper()]
    group = groups.section(name)
    targets = group.strings("targets")
    if "weights" not in group:  # it is about attention, whose scales are kept with the KV cache's
        return targets, None
    weights = group.section("weights")
    stored_format = group.get("format", format_of_all)
    says_mx = stored_format in _MX_FORMATS or weights.get("scale_dtype") == _E8M0
    is_mx = says_mx and weights.get("group_size") == MX_BLOCK[1]
    element = _element(weights, is_mx)
    weight_block = _block(weights, ["group"] if is_mx else ["tensor", "channel", "group", "block"])
    if stored_format in _MX_FORMATS and not is_mx:
        weights.refuse("group_size", f"{stored_format} has groups of {MX_BLOCK[1]}")
    weights.choice("dynamic", [False], False)
    group.choice("format", _FORMATS, _PLAIN)
    group.require_empty("output_activations")
    if "input_activations" not in group:
        plain = LayerScheme(Recipe(weight_block, None))
        return targets, mx_layer(element, False) if is_mx else plain
    inputs = group.section("input_activations")
    _element(inputs, is_mx)
    dynamic = inputs.choice("dynamic", [False, True], False)
    input_block = _block(inputs, ["tensor", "token", "group"] if dynamic else ["tensor"])
    if is_mx:
        return targets, mx_layer(element, True, static_input=not dynamic)
    return targets, LayerScheme(Recipe(weight_block, input_block), static_input=not dynamic)


def _element(settings: Settings, is_mx: bool) -> Element:
    kind, bits = settings.get("type", "int"), settings.get("num_bits", 8)
    if str(kind).lower() != "float" or bits not in ((8, 4) if is_mx else (8,)):
        raise ValueError(
            f"Unsupported scheme: {settings.path} is {kind}{bits!r} by its type and num_bits; "
            "fp8kit reads float8, and float4 as MXFP4 but not as NVFP4."
        )
    return "e4m3" if bits == 8 else "e2m1"


def _block(settings: Settings, strategies: list[str]) -> Block:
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
        block, is_mx = layer.recipe.input_block, layer.recipe.microscaling
        implied = (
            layer if is_mx else replace(layer, recipe=Recipe(layer.recipe.weight_block, block))
        )
        scales = {"scale_dtype": _E8M0} if is_mx else {}
        if unsaid := input_rules.describe(layer, implied):
            rules[f"group_{rank}"] = unsaid
        groups[f"group_{rank}"] = {
            "targets": [*modules, *other_names[layer]] if rank else ["Linear"],
            "weights": _arguments(layer.recipe.weight_block, "channel", False) | scales,
            "input_activations": block
            and _arguments(block, "token", not layer.static_input) | scales,
            "output_activations": None,
            "format": _MXFP8 if is_mx else _PLAIN,
        }
    formats = {str(group["format"]) for group in groups.values()}
    per_head = any(count > 1 for count in contents.kv_scales.values())
    kv_cache = _arguments("row" if per_head else "tensor", "attn_head", False)
    return {
        "quant_method": "compressed-tensors",
        "format": formats.pop() if len(formats) == 1 else _MIXED,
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
