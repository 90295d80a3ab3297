"""A model's folder in the cache of the Hugging Face Hub, which may hold only some of its files."""

from __future__ import annotations

import glob
from contextlib import suppress
from pathlib import Path
from typing import Any


def root_of(folder: Path) -> Path:
    """What the folder's links may lead into: in the cache, every file is a link to a blob."""
    snapshot = _snapshot_of(folder)
    return folder.resolve() if snapshot is None else snapshot.parents[2]


def hub_files(folder: Path) -> list[str]:
    """What the Hub listed when it last gave this model. An ordinary folder has no such list."""
    if _snapshot_of(folder) != folder.resolve():
        return []
    from huggingface_hub import get_cached_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        return [file.path for file in get_cached_repo_tree(**_address(folder))]
    except CachedRepoTreeNotFoundError:  # a cache that was filled one file at a time
        return []


def download_more(folder: Path, names: list[str]) -> None:
    """What cannot be had, as without a network, stays absent for the caller to find."""
    listed = set(hub_files(folder))
    if absent := [name for name in names if name in listed and not (folder / name).exists()]:
        from huggingface_hub import snapshot_download

        with suppress(OSError):
            snapshot_download(**_address(folder), allow_patterns=list(map(glob.escape, absent)))


def _snapshot_of(folder: Path) -> Path | None:
    for path in (folder.resolve(), *folder.resolve().parents):
        if path.parent.name == "snapshots" and path.parent.parent.name.startswith("models--"):
            return path
    return None


def _address(folder: Path) -> dict[str, Any]:
    snapshot = folder.resolve()
    name = snapshot.parents[1].name.removeprefix("models--").replace("--", "/")
    return {"repo_id": name, "revision": snapshot.name, "cache_dir": snapshot.parents[2]}
