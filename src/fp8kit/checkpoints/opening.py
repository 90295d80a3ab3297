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

    Every scale is a multiplier, also one named `weight_scale_inv`, and may be stored in any float
    type. A float weight without scales is read as it is, even if the config does not list it. JSON
    and text may be UTF-8, UTF-16 or UTF-32, with a BOM, CRLF or blank lines. Each of these is a
    ValueError that names the layer, file or setting:

    - a scale that is missing, unused, of the wrong shape, or not a positive, finite, normal number.
      A block of zeros may have a scale of zero, and an MX scale may be any byte but 255, which is
      NaN;
    - any other scheme, such as integers, NVFP4, FP6, zero points, sparsity, rotations that are not
      folded into the weights, or E4M3 and E5M2 in one layer;
    - a shard that is missing or truncated, or lacks what the index puts in it;
    - an index that leads outside its folder, by a path or a link. In the Hub's cache, links to its
      models and blobs are fine;
    - a config above 16 MiB, and an index or a header above 100 MB, before it is read;
    - a pickle, without `allow_pickle`. Even then only tensors are loaded from it.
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
