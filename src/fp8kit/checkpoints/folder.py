"""The files of a checkpoint, in a folder or on the Hub."""

from __future__ import annotations

import os
import pickle
import re
import zipfile
from collections.abc import Callable
from pathlib import Path, PureWindowsPath
from typing import Any

import torch
from torch import Tensor

from fp8kit.checkpoints.file_names import (
    INDEX_SUFFIX,
    PICKLE,
    SAFETENSORS,
    SETTINGS_FILES,
)
from fp8kit.checkpoints.hub import is_inside
from fp8kit.checkpoints.shard import ShardReader, StoredTensor
from fp8kit.checkpoints.text import read_json

_INDEX_LIMIT = 100_000_000  # that of a safetensors header, which also has a line for each tensor


def find_folder(
    name_or_path: str | os.PathLike[str],
    subfolder: str = "",
    allow_pickle: bool = False,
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
    for weights in (SAFETENSORS, PICKLE) if allow_pickle else (SAFETENSORS,):
        index = folder / (weights + INDEX_SUFFIX)
        files = set(_read_index(index).values()) if index.exists() else {weights}
        fetch(*files)
        if all((folder / file).exists() for file in files):
            break
    return folder


def list_tensors(folder: Path, allow_pickle: bool = False) -> dict[str, StoredTensor]:
    """Every tensor, once each shard is known to be there, whole and as the index describes it."""
    for weights, list_file in ((SAFETENSORS, ShardReader().list_tensors), (PICKLE, _list_pickle)):
        single, index = folder / weights, folder / (weights + INDEX_SUFFIX)
        if not (single.is_file() or index.exists()):
            continue
        if weights == PICKLE and not allow_pickle:
            raise ValueError(
                f"{folder} has its weights only as a pickle, {PICKLE}, which could run code. "
                "If you trust it, pass --allow-pickle or allow_pickle=True."
            )
        if single.is_file():  # transformers prefers it too
            return list_file(single)
        return _list_shards(index, list_file)
    raise ValueError(
        f"{folder} must hold {SAFETENSORS} or {SAFETENSORS}{INDEX_SUFFIX}; it has neither. "
        "A pickle is read only with --allow-pickle or allow_pickle=True."
    )


def _list_shards(
    index: Path, list_file: Callable[[Path], dict[str, StoredTensor]]
) -> dict[str, StoredTensor]:
    places = _read_index(index)
    tensors: dict[str, StoredTensor] = {}
    for file, example in sorted({file: name for name, file in places.items()}.items()):
        try:
            found = list_file(_shard_path(index, file))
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
    places = read_json(index, _INDEX_LIMIT).get("weight_map")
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
