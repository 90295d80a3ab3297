"""Making another loader refuse a checkpoint that it would misread.

Loaders pass over scales that they do not expect, so the config has to stop them. It holds a reason
under `transformers_weights`, or a `quant_method` that begins with `fp8kit-`, and writing either
gives a warning.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# transformers takes this key for the name of its file of weights. It raises on any other text,
# and quotes it.
WEIGHTS_KEY = "transformers_weights"
# Before `quant_method`, it makes a method that no server knows.
OWN_METHOD_PREFIX = "fp8kit-"
# Loaders of a single file read no config, so a tensor has to stop them. diffusers takes the first
# for a nested state dict. ComfyUI takes the second for the whole model, which it does not know.
STOPS_DIFFUSERS, STOPS_COMFYUI = STOPPING_TENSORS = "state_dict", "model.not_for_comfyui"


def stopping_tensor() -> Tensor:
    return torch.zeros(1, dtype=torch.uint8, device="cpu")


@dataclass
class Refusals:
    """The first cause for which transformers, or every loader but fp8kit's, must refuse."""

    by_transformers: str | None = None
    by_all: str | None = None

    def stop_transformers(self, cause: str | None) -> None:
        self.by_transformers = self.by_transformers or cause

    def stop_all(self, cause: str) -> None:
        self.by_all = self.by_all or cause

    def message(self) -> str | None:
        if self.by_all:
            return f"Only fp8kit loads this checkpoint, with fp8kit.from_pretrained: {self.by_all}."
        if self.by_transformers:
            return (
                "Plain transformers does not load this checkpoint, but fp8kit.from_pretrained "
                f"does: {self.by_transformers}."
            )
        return None

    def write_into(self, config: dict[str, Any]) -> None:
        if message := self.message():
            config[WEIGHTS_KEY] = message
        if self.by_all:
            settings = config["quantization_config"]
            settings["quant_method"] = OWN_METHOD_PREFIX + settings["quant_method"]
