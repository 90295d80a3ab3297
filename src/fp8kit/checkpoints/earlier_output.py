"""What a folder holds before a checkpoint is written to it, and how much of that may go."""

from __future__ import annotations

import filecmp
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from fp8kit.checkpoints.file_names import ADAPTER_CONFIG, CONFIG, PIPELINE_INDEX, is_weights_file
from fp8kit.checkpoints.packing import WidenedTensor
from fp8kit.checkpoints.reader import Checkpoint
from fp8kit.checkpoints.shard import metadata_of
from fp8kit.checkpoints.text import read_json

# In the last shard's metadata, which another program's save does not carry over as it would a key
# of the config. It has the SHA-256 of each side file, and names those that are mere copies.
MANIFEST = "fp8kit_side_files"
# In a folder of several models, this file has the SHA-256 of each that was written.
RECORD = ".fp8kit-files.json"


class EarlierOutput:
    """`outdated` has the paths that go or may be replaced. A writer can add to them, or spare some.

    `model` is the folder's checkpoint, if it opens. `unchanged` has the side files that fp8kit
    wrote with it and nobody has edited since, with their digests. `copied` names those that
    came from a source, which has them too.
    """

    def __init__(self, folder: Path, overwrite: bool) -> None:
        self.folder, self.overwrite = folder, overwrite
        self._standard_files = {
            path.name
            for path in folder.glob("*")
            if path.is_file()
            and (path.name in (CONFIG, PIPELINE_INDEX) or is_weights_file(path.name))
        }
        self.holds_model = bool(self._standard_files)
        self.model: Checkpoint | None = None
        with suppress(ValueError, OSError):
            self.model = Checkpoint(folder)
        files = {each.file for each in self.model.tensors.values()} if self.model else set()
        self._shards = {path.relative_to(folder).as_posix() for path in files}
        manifest = next(_manifests(files), None)
        self.is_ours = manifest is not None
        digests, copied = manifest or ({}, set())
        self.unchanged = unchanged_files(folder, digests)
        self.copied = self.unchanged.keys() & copied
        self.outdated = self._standard_files | self._shards
        self._record: dict[str, Any] = {}
        self._recorded: dict[str, str] = {}
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = read_json(folder / RECORD)
            self._recorded, self._record = unchanged_files(folder, dict(record["sha256"])), record
        # Such as sentence-transformers' modules, which would be loaded around any other model.
        self.unchanged |= {
            name: digest for name, digest in self._recorded.items() if name not in self.outdated
        }
        self.outdated |= {RECORD, *self.unchanged}

    def check_model(self, writes_fp8: bool) -> None:
        """FP8 may replace only FP8, and wider weights only those that fp8kit wrote."""
        if (self.folder / ADAPTER_CONFIG).exists():
            raise ValueError(
                f"{self.folder} holds an adapter, which transformers would add to the new weights, "
                "even if it is merged into them. Name another folder."
            )
        if self.overwrite or not self.holds_model:
            return
        if self.model is None:
            self.refuse(f"a {min(self._standard_files)} that is not of an FP8 model")
        if writes_fp8 and not self.model.layers:
            self.refuse("a model that is not quantised")
        if any(isinstance(each, WidenedTensor) for each in self.model.tensors.values()):
            self.refuse("a model in MXFP4")  # it opens as FP8, but could not be made again
        if not writes_fp8 and not self.is_ours:
            self.refuse("a model that fp8kit has no record of writing")
        for name in sorted(self._standard_files - self._shards):
            if not name.endswith(".json"):
                self.refuse(f"other weights beside its model, in {name}")

    def check_side_files(self, new: Path) -> None:
        """A new file must not take the place of a user's."""
        for path in [] if self.overwrite else new.rglob("*"):
            name = path.relative_to(new).as_posix()
            old = self.folder / name
            if name in self.outdated or not (old.exists() or old.is_symlink()):
                continue
            if path.is_dir() and old.is_dir() and not old.is_symlink():
                continue
            if not (path.is_file() and old.is_file() and filecmp.cmp(path, old, shallow=False)):
                self.refuse(f"a {name} that differs from the model's")

    def manifest_for(self, new: Path, side_files: list[Path], copied: set[str]) -> str:
        """The new side files, and the earlier ones that stay."""
        digests = {name: each for name, each in self.unchanged.items() if name not in self.outdated}
        copied = copied | (self.copied - self.outdated)
        digests |= {path.relative_to(new).as_posix(): digest_of(path) for path in side_files}
        return json.dumps({"sha256": digests, "copied": sorted(copied)}, sort_keys=True)

    def keep_others(self, new: Path) -> None:
        """All that the folder holds joins `new`, but for paths that are there or are outdated."""

        def is_replaced(path: Path) -> bool:
            name = path.relative_to(self.folder)
            if path.is_symlink() or not path.is_dir():
                return name.as_posix() in self.outdated or (new / name).exists()
            inside = list(path.iterdir())
            return (new / name).is_file() or (bool(inside) and all(map(is_replaced, inside)))

        def not_kept(parent: str, names: list[str]) -> list[str]:
            return [name for name in names if is_replaced(Path(parent, name))]

        self.model = None  # it closes its files, which NFS and Windows cannot remove while open
        if self.folder.exists():
            shutil.copytree(self.folder, new, True, not_kept, _link_or_copy, dirs_exist_ok=True)

    def refuse(self, what: str, remedy: str = "Name another folder") -> NoReturn:
        raise ValueError(
            f"{self.folder} holds {what}, which would be lost. {remedy}, or replace it with "
            "--overwrite or overwrite=True."
        )


def _manifests(shards: set[Path]) -> Iterator[tuple[dict[str, str], set[str]]]:
    for shard in shards:
        with suppress(KeyError, ValueError, TypeError):
            manifest = json.loads(metadata_of(shard)[MANIFEST])
            yield dict(manifest["sha256"]), set(manifest["copied"])


def unchanged_files(folder: Path, digests: dict[str, str]) -> dict[str, str]:
    return {
        name: digest
        for name, digest in digests.items()
        if _is_below(folder, name) and digest_of(folder / name) == digest
    }


def _is_below(folder: Path, name: str) -> bool:
    path = folder / name
    return path.is_file() and path.resolve().is_relative_to(folder.resolve())


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # not every file system has links
        shutil.copy2(source, target)


def digest_of(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.hexdigest()
