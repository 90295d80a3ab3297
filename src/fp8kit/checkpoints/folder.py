"""The files of a checkpoint, in a folder or on the Hub."""

from __future__ import annotations

import os
import pickle
import re
import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from torch import Tensor

from fp8kit.checkpoints.file_names import (
    CONFIG,
    INDEX_SUFFIX,
    SETTINGS_FILES,
    is_weights_file,
    weights_names,
    with_variant,
)
from fp8kit.checkpoints.hub import is_inside
from fp8kit.checkpoints.shard import ShardReader, StoredTensor
from fp8kit.checkpoints.text import read_json

INDEX_LIMIT = 100_000_000  # that of a safetensors header, which also has a line for each tensor


def find_folder(
    name_or_path: str | os.PathLike[str],
    subfolder: str = "",
    allow_pickle: bool = False,
    *,
    variant: str | None = None,
    **hub: Any,
) -> Path:
    """The folder itself, or that of a Hub model in the cache, with one set of weights fetched."""
    path = Path(name_or_path).expanduser()
    if path.is_dir():
        return path / subfolder
    if path.exists():
        raise ValueError(f"{path} is a file; give the folder that holds config.json.")
    name = str(name_or_path)
    if isinstance(name_or_path, os.PathLike) or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
        raise ValueError(f"The folder {name} does not exist.")

    from huggingface_hub import snapshot_download

    def fetch(*patterns: str) -> Path:
        wanted = [Path(subfolder, pattern).as_posix() for pattern in patterns]
        deeper = Path(subfolder, "*", "*").as_posix()
        try:
            found = snapshot_download(name, allow_patterns=wanted, ignore_patterns=deeper, **hub)
        except OSError as error:
            raise ValueError(
                f"{name} is not a folder, and the Hub did not give it: {error}"
            ) from error
        return Path(found, subfolder)

    folder = fetch(*SETTINGS_FILES)
    if not (folder / CONFIG).exists():  # a pipeline, or its tokenizer
        return folder
    for single, index in _forms(read_json(folder / CONFIG), variant):
        if allow_pickle or single.endswith(".safetensors"):
            is_sharded = (folder / index).exists()
            files = set(_read_index(folder / index).values()) if is_sharded else {single}
            fetch(*files)
            if all((folder / file).exists() for file in files):
                break
    return folder


def list_tensors(
    folder: Path, config: Mapping[str, Any], allow_pickle: bool = False, variant: str | None = None
) -> dict[str, StoredTensor]:
    """Every tensor, once each shard is known to be there, whole and as the index describes it."""
    forms = _forms(config, variant)
    for single, index in forms:
        if not ((folder / single).is_file() or (folder / index).exists()):
            continue
        is_pickle = not single.endswith(".safetensors")
        if is_pickle and not allow_pickle:
            raise ValueError(
                f"{folder} has its weights only as a pickle, {single}, which could run code. "
                "If you trust it, pass --allow-pickle or allow_pickle=True."
            )
        if (folder / single).is_file():  # transformers prefers it too
            return list_file(folder / single)
        return _list_shards(
            folder / index, _list_pickle if is_pickle else ShardReader().list_tensors
        )
    others = sorted(
        path.name for path in folder.glob("*.safetensors") if is_weights_file(path.name)
    )
    hint = f" For {others[0]}, name its variant with --variant or variant=." if others else ""
    raise ValueError(
        f"{folder} must hold {' or '.join(forms[0])}; it has neither. "
        f"A pickle is read only with --allow-pickle or allow_pickle=True.{hint}"
    )


def list_file(path: Path) -> dict[str, StoredTensor]:
    """Of safetensors, or else of a pickle."""
    return ShardReader().list_tensors(path) if path.suffix == ".safetensors" else _list_pickle(path)


def _forms(config: Mapping[str, Any], variant: str | None) -> list[tuple[str, str]]:
    """A lone file's name and an index's, best first. In a pipeline, not all have each variant."""
    return [
        (with_variant(name, each), with_variant(name + INDEX_SUFFIX, each))
        for name in weights_names(config)
        for each in dict.fromkeys([variant, None])
    ]


def _list_shards(
    index: Path, list_shard: Callable[[Path], dict[str, StoredTensor]]
) -> dict[str, StoredTensor]:
    places = _read_index(index)
    tensors: dict[str, StoredTensor] = {}
    for file, example in sorted({file: name for name, file in places.items()}.items()):
        try:
            found = list_shard(_shard_path(index, file))
        except ValueError as error:
            raise ValueError(f"{error} It should hold {example}, for one.") from None
        if twice := found.keys() & tensors.keys():
            raise ValueError(f"{min(twice)} is in both {tensors[min(twice)].file} and {file}.")
        tensors.update(found)
    for name, file in places.items():
        if name not in tensors:
            raise ValueError(f"{index} puts {name} in {file}, which does not hold it.")
    return tensors


def _read_index(index: Path) -> dict[str, str]:
    places = read_json(index, INDEX_LIMIT).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise ValueError(
            f"{index} must have a weight_map from tensors to files; got {places!r:.80}."
        )
    for name, file in places.items():
        if not isinstance(file, str) or not file or "\0" in file:
            raise ValueError(f"{index} must give a file's name for {name}; got {file!r:.80}.")
    for file in set(places.values()):
        path = PureWindowsPath(file)  # it knows both kinds of separator, and drives
        if path.anchor or ".." in path.parts:
            raise ValueError(f"{index} points outside its folder, to {file}.")
    return places


def _shard_path(index: Path, file: str) -> Path:
    path = index.parent / file
    if not path.is_file():
        raise ValueError(f"The shard {path} is missing.")
    if not is_inside(path, index.parent):
        raise ValueError(f"{index} points outside its folder: {file} links to {path.resolve()}.")
    return path


def _list_pickle(path: Path) -> dict[str, StoredTensor]:
    try:
        state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise ValueError(f"{path} is damaged, or holds more than tensors: {error}") from None
    if not isinstance(state, dict) or not all(isinstance(each, Tensor) for each in state.values()):
        raise ValueError(f"{path} must hold a state dict of tensors.")
    return {
        name: StoredTensor(path, tensor.dtype, tuple(tensor.shape), tensor.detach().clone)
        for name, tensor in state.items()
    }
