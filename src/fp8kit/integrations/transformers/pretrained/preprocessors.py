"""A folder's tokenizer or processor, as transformers loads it."""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

from fp8kit.checkpoints.file_names import SETTINGS_FILES
from fp8kit.checkpoints.side_files import copy_side_file


def load_preprocessor(auto_class: Any, folder: Path, name: str, trusted: bool = False) -> Any:
    """From clean copies, because transformers reads only plain UTF-8. Errors call it `name`."""
    with tempfile.TemporaryDirectory() as copies:
        for path in {path for pattern in SETTINGS_FILES for path in folder.glob(pattern)}:
            if path.is_file() and not path.name.startswith("."):
                copy_side_file(path, Path(copies, path.name))
        try:
            return auto_class.from_pretrained(copies, trust_remote_code=trusted)
        except Exception as error:  # each tokenizer library has its own
            cause = str(error).strip().partition("\n")[0].replace(copies, name)
            raise ValueError(
                f"{auto_class.__name__} cannot load from {name}: {cause:.200}"
            ) from error
