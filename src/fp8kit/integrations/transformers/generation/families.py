"""The decoders that fp8kit can run itself, and how each differs from Llama's."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple


class Family(NamedTuple):
    windows: Literal["none", "all", "by type"] = "none"  # which layers have `sliding_window`
    # "sandwich" also norms what attention and the MLP give; "parallel" runs them on one input.
    layout: Literal["serial", "sandwich", "parallel"] = "serial"
    adds_one: bool = False  # to the weights of its norms
    caps_scores: bool = False
    angles: Literal["repeated", "once", "by type"] = "repeated"  # the last is repeated too
    fixed_angles: bool = True  # or the rotary module always waits for the device


FAMILIES = {
    "LlamaModel": Family(),
    "MistralModel": Family("all"),
    "MixtralModel": Family("all"),
    "Qwen2Model": Family("by type"),
    "Qwen2MoeModel": Family("by type"),
    "Qwen3Model": Family("by type"),
    "Qwen3MoeModel": Family("all"),
    "GemmaModel": Family(adds_one=True),
    "Gemma2Model": Family("by type", "sandwich", adds_one=True, caps_scores=True),
    "Gemma3TextModel": Family("by type", "sandwich", adds_one=True, angles="by type"),
    "PhiModel": Family(layout="parallel"),
    "Phi3Model": Family("all"),
    "PhimoeModel": Family("all", fixed_angles=False),
    "GptOssModel": Family("by type", angles="once"),
}


def window_of(family: Family, config: Any, layer: int) -> int | None:
    by_type = family.windows == "by type" and config.layer_types[layer] == "sliding_attention"
    window: int | None = config.sliding_window if by_type or family.windows == "all" else None
    return window
