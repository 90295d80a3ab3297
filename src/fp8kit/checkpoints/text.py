"""Text and JSON files as people save them."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

CONFIG_LIMIT = 16 * 2**20
# An index, like a header, has a line for each tensor. The safetensors format has the same limit.
HEADER_LIMIT = 100_000_000


def read_text(path: Path, limit: int | None = None) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a BOM. Every line ending becomes a line feed."""
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} must be a regular file.")
    if limit is not None and (size := path.stat().st_size) > limit:
        raise ValueError(f"{path} must be at most {limit:,} bytes; it has {size:,}.")
    content = path.read_bytes()
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} must be UTF-8 or UTF-16 text: {error}.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path, limit: int = CONFIG_LIMIT) -> dict[str, Any]:
    text = read_text(path, limit)
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object; got {content!r:.80}.")
    return content


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
