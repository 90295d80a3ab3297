"""The `modelopt` convention of NVIDIA's Model Optimizer."""

from __future__ import annotations

from fp8kit.checkpoints.conventions.settings import Settings, glob_regex
from fp8kit.checkpoints.scheme import LayerScheme, Scheme
from fp8kit.recipes import Recipe

_ALGORITHMS = {
    "FP8": LayerScheme(Recipe("tensor", "tensor"), static_input=True),
    "FP8_PER_CHANNEL_PER_TOKEN": LayerScheme(Recipe("row", "row")),
    "FP8_PB_WO": LayerScheme(Recipe((128, 128), None)),
}


def read(settings: Settings) -> Scheme:
    if "quantization" in settings:  # the form of hf_quant_config.json
        settings = settings.section("quantization")
    layer = _ALGORITHMS[settings.choice("quant_algo", _ALGORITHMS)]
    ignored = settings.matcher("ignore", "exclude_modules", as_regex=glob_regex)
    return Scheme("modelopt", lambda module: None if ignored(module) else layer)
