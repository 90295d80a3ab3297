"""Which of a model's other files travel with its weights, and why the rest stay behind."""

from __future__ import annotations

import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from fp8kit.checkpoints.file_names import (
    ADAPTER_CONFIG,
    CONFIG,
    INDEX_SUFFIX,
    MODELOPT_CONFIG,
    SAFETENSORS,
    SETTINGS_FILES,
    is_weights_file,
    processor_files,
    tokenizer_files,
)
from fp8kit.checkpoints.hub import download_more, hub_files, root_of
from fp8kit.checkpoints.reader import Checkpoint
from fp8kit.checkpoints.text import read_json, read_text

_TENSOR_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.npy", "*.npz")
_VARIANTS = ("model.*.safetensors", "pytorch_model*.bin", "model.*.index*.json")  # such as fp16
_OTHER_FORM = "the weights in another form"
_LEFT_BY_NAME = {
    "hidden": (".*", "__pycache__"),
    "the source's model card": ("README*",),
    "an adapter": (ADAPTER_CONFIG, "adapter_model.*"),
    "a record of training": (
        *("checkpoint-*", "global_step*", "runs", "wandb", "optimizer.*", "scheduler.pt"),
        *("scaler.pt", "rng_state*.pth", "training_args.bin"),
    ),
    _OTHER_FORM: (
        *("original", "onnx", "openvino", "coreml", "metal", "consolidated*"),
        *("*.onnx", "*.gguf", "*.h5", "*.msgpack", "*.ot", "*.tflite"),
    ),
}


@dataclass
class SideFiles:
    """Paths below `folder`. `left` gives the reason for each file, or folder, that stays behind."""

    folder: Path
    carried: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)

    def copy_to(self, target: Path, but: Iterable[str] = ()) -> None:
        for name in sorted(set(self.carried).difference(but)):
            copy_side_file(self.folder / name, target / name)


def find_side_files(folder: Path, output: Path, weights: Iterable[Path] = ()) -> SideFiles:
    """Of the files on disk. `output` may lie among them, and `weights` are being converted."""
    found, converted, output = SideFiles(folder), set(weights), output.expanduser().resolve()
    root, prepares_inputs = root_of(folder), tokenizer_files(folder) | processor_files(folder)
    for name in _names_below(folder):
        path = folder / name
        if path in converted or name in (CONFIG, MODELOPT_CONFIG, SAFETENSORS + INDEX_SUFFIX):
            continue
        if path.resolve().is_relative_to(output) and output.is_relative_to(root):
            continue
        place, reason = _why_left(folder, name)
        if not reason and not path.is_file():
            reason = "not a regular file"
        if not reason and name not in prepares_inputs and not path.resolve().is_relative_to(root):
            reason = "a link that leads out of the folder"
        if reason:
            found.left[place] = reason
        else:
            found.carried.append(name)
    return found


def fetch_side_files(source: Checkpoint, output: Path) -> SideFiles:
    """A model on the Hub has only its weights and settings here, until this downloads the rest."""
    folder, names = source.folder, hub_files(source.folder)
    for is_settings in (True, False):  # a subfolder's config may tell that its weights are a copy
        wanted = (name for name in names if _matches(name, SETTINGS_FILES) == is_settings)
        download_more(folder, [name for name in wanted if not _why_left(folder, name)[1]])
    weights = {tensor.file for tensor in source.tensors.values()}
    found = find_side_files(folder, output, weights)
    absent = (name for name in names if not (folder / name).exists())
    found.left.update(_why_left(folder, name) for name in absent)
    return found


def copy_side_file(source: Path, target: Path) -> None:
    """Text arrives as plain UTF-8, because its readers take neither a BOM nor UTF-16."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.suffix in (".json", ".jinja", ".txt") and not _is_plain_utf8(source):
        target.write_bytes(read_text(source).encode())
    else:
        shutil.copyfile(source, target)


def _names_below(folder: Path) -> Iterator[str]:
    """A folder that stays behind, or is a link, is named and not entered."""
    for parent, folders, files in os.walk(folder):
        prefix = Path(parent).relative_to(folder)
        entered = [
            name
            for name in sorted(folders)
            if not (Path(parent, name).is_symlink() or _why_part_left(folder, prefix / name))
        ]
        yield from ((prefix / name).as_posix() for name in sorted({*files, *folders} - {*entered}))
        folders[:] = entered


def _why_left(folder: Path, name: str) -> tuple[str, str]:
    """The file or the first folder above it that stays behind, with the reason, if there is one."""
    path = PurePosixPath(name)
    for part in (*reversed(path.parents[:-1]), path):
        if reason := _why_part_left(folder, Path(part)):
            return str(part), reason
    if is_weights_file(name) or _matches(name, _VARIANTS):
        return name, _OTHER_FORM
    is_known = _matches(path.name, (*SETTINGS_FILES, *_TENSOR_FILES))
    return name, "" if is_known else "not a kind of file that models load"


def _why_part_left(folder: Path, part: Path) -> str:
    for reason, patterns in _LEFT_BY_NAME.items():
        if _matches(part.name, patterns) and part.suffix != ".py":
            return reason
    kind = _model_type(folder / part)
    return "another model of this type" if kind and kind == _model_type(folder) else ""


def _model_type(folder: Path) -> object:
    with suppress(OSError, ValueError):  # not every config.json is a model's
        return read_json(folder / CONFIG).get("model_type")
    return None


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _is_plain_utf8(path: Path) -> bool:
    """If so, its bytes are kept: a carriage return in a vocabulary may be a token."""
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4)) == "utf-8"
