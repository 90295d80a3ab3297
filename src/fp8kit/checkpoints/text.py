"""Text and JSON files as people save them."""

from __future__ import annotations

import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

SIZE_LIMIT = 16 * 2**20


def check_size(path: Path, limit: int = SIZE_LIMIT) -> None:
    if path.exists() and not path.is_file():
        raise ValueError(f"{path} must be a regular file.")
    if (size := path.stat().st_size) > limit:
        raise ValueError(f"{path} must be at most {limit:,} bytes; it has {size:,}.")


@contextmanager
def open_text(path: Path, **options: Any) -> Iterator[IO[str]]:
    """In the encodings that `json.loads` takes: UTF-8, UTF-16 or UTF-32, with or without a BOM."""
    with path.open("rb") as file:
        try:
            yield io.TextIOWrapper(file, json.detect_encoding(file.peek()), **options)
        except UnicodeError as error:
            raise ValueError(f"{path} must be UTF-8 or UTF-16 text: {error}.") from None


def read_json(path: Path, limit: int = SIZE_LIMIT) -> dict[str, Any]:
    check_size(path, limit)
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object; got {content!r:.80}.")
    return content


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
