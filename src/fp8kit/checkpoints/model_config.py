"""Where a model's config keeps its quantisation settings."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fp8kit.checkpoints.file_names import MODELOPT_CONFIG
from fp8kit.checkpoints.refusals import WEIGHTS_KEY
from fp8kit.checkpoints.text import read_json

_CONFIG_KEYS = ("quantization_config", "compression_config")


def quantization_of(folder: Path, config: dict[str, Any]) -> Any:
    text_config = config.get("text_config")
    for section in (config, text_config if isinstance(text_config, dict) else {}):
        for key in _CONFIG_KEYS:
            if section.get(key) is not None:
                return section[key]
    return read_json(folder / MODELOPT_CONFIG) if (folder / MODELOPT_CONFIG).exists() else None


def without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: without_quantization(value)
        if key == "text_config" and isinstance(value, dict)
        else value
        for key, value in config.items()
        if key not in (*_CONFIG_KEYS, WEIGHTS_KEY)
    }
