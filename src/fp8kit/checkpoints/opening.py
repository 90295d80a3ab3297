"""From a path or a name to an open checkpoint."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from fp8kit.checkpoints.comfyui.reading import SingleFile
from fp8kit.checkpoints.folder import find_folder
from fp8kit.checkpoints.reader import Checkpoint


def open_checkpoint(
    name_or_path: str | os.PathLike[str],
    *,
    subfolder: str = "",
    allow_pickle: bool = False,
    variant: str | None = None,
    **hub_options: Any,
) -> Checkpoint:
    """A folder, a single safetensors file, or a model on the Hub.

    Weights of a `variant`, such as "fp16", are preferred. `hub_options`, such as `revision`, go to
    the download.
    """
    found = locate(
        name_or_path, subfolder=subfolder, allow_pickle=allow_pickle, variant=variant, **hub_options
    )
    return open_path(found, allow_pickle, variant)


def locate(name_or_path: str | os.PathLike[str], **options: Any) -> Path:
    """The single file, or the folder. `options` are those of `find_folder`."""
    path = Path(name_or_path).expanduser()
    if path.is_file():
        return path
    if path.suffix == ".safetensors" and not path.exists():
        raise ValueError(f"The file {path} does not exist.")
    return find_folder(name_or_path, **options)


def open_path(path: Path, allow_pickle: bool = False, variant: str | None = None) -> Checkpoint:
    return SingleFile(path) if path.is_file() else Checkpoint(path, allow_pickle, variant)
