"""A model's folder in the cache of the Hugging Face Hub, which may hold only some of its files."""

from __future__ import annotations

import glob
import os
from contextlib import suppress
from pathlib import Path
from typing import Any


def is_inside(path: Path, folder: Path) -> bool:
    """After following links. A snapshot's files link to blobs: a repository's, or the cache's."""
    real, roots = Path(os.path.realpath(path)), [folder.resolve()]
    for repository in (each.parent for each in roots[0].parents if each.name == "snapshots"):
        cache = repository.parent
        roots += [repository / "blobs", cache / "blobs"]
        roots += [each for each in real.parents if each.parent == cache and _is_model(each)]
    return any(map(real.is_relative_to, roots))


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
        if path.parent.name == "snapshots" and _is_model(path.parent.parent):
            return path
    return None


def _is_model(repository: Path) -> bool:
    return repository.name.startswith("models--")


def _address(folder: Path) -> dict[str, Any]:
    snapshot = folder.resolve()
    name = snapshot.parents[1].name.removeprefix("models--").replace("--", "/")
    return {"repo_id": name, "revision": snapshot.name, "cache_dir": snapshot.parents[2]}
