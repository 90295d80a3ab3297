"""Which of a model's other files travel with its weights, and why the rest stay behind."""

from __future__ import annotations

import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from fp8kit.checkpoints import file_names
from fp8kit.checkpoints.file_names import CONFIG, SETTINGS_FILES
from fp8kit.checkpoints.hub import download_more, hub_files, is_inside
from fp8kit.checkpoints.reader import Checkpoint
from fp8kit.checkpoints.shard import ShardReader
from fp8kit.checkpoints.text import open_text, read_json

_TENSOR_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth", "*.npy", "*.npz")
# A subfolder with one of these is a part of the model, and not data that lies beside it.
_MARKS_OF_A_PART = ("*config.json", "*.safetensors", "*.jinja", "__init__.py")
_WRITTEN_ANEW = (
    CONFIG,
    file_names.MODELOPT_CONFIG,
    file_names.SAFETENSORS + ".index.json",
    "diffusion_pytorch_model.safetensors.index.json",
)
_OTHER_FORM = "the weights in another form"
_LEFT_BY_NAME = {
    "hidden": (".*", "__pycache__"),
    "the source's model card": ("README*",),
    "an adapter": (file_names.ADAPTER_CONFIG, "adapter_model.*"),
    "a record of training": (
        *("checkpoint-*", "global_step*", "trainer_state.json", "*_results.json"),
        *("optimizer.*", "scheduler.pt", "scaler.pt", "rng_state*.pth", "training_args.bin"),
    ),
    _OTHER_FORM: (
        *("original", "onnx", "openvino", "coreml", "metal", "model.pt", "model.pth"),
        *("*.onnx", "*.gguf", "*.h5", "*.msgpack", "*.ot", "*.tflite"),
    ),
}


class SideFiles:
    """Paths below `folder`: those `carried`, and the files and folders `left`, with the reason.

    Without `source`, the checkpoint that is being converted, only settings that are on disk
    travel. With it, extra weights do too, and a model on the Hub has them downloaded.
    """

    def __init__(self, folder: Path, output: Path, source: Checkpoint | None = None) -> None:
        self.folder, self._output, self._source = folder, output.expanduser().resolve(), source
        self._kinds = SETTINGS_FILES + _TENSOR_FILES * (source is not None)
        self._converted = {each.file for each in source.tensors.values()} if source else set()
        self._listed: dict[Path, set[Path]] = {}
        for path in map(folder.joinpath, hub_files(folder) if source else []):
            for part in (path, *path.parents):
                self._listed.setdefault(part.parent, set()).add(part)
        self.left: dict[str, str] = {}
        self._wanted: list[str] = []
        self._sort(folder)
        download_more(folder, self._wanted)
        self.left |= self._unfit_files()
        self.carried = [name for name in self._wanted if name not in self.left]

    def copy_to(self, target: Path, but: Collection[str] = ()) -> set[str]:
        names = set(self.carried).difference(but)
        for name in names:
            copy_side_file(self.folder / name, target / name)
        return names

    def _sort(self, parent: Path) -> None:
        for path in self._children(parent):
            name = path.relative_to(self.folder).as_posix()
            if path in self._converted or name in _WRITTEN_ANEW or path.resolve() == self._output:
                continue
            is_folder = path.is_dir() or path in self._listed
            reason = _reason_in_name(name)
            if is_folder:
                reason = reason or self._why_folder_stays(path)
            elif not _matches(path.name, self._kinds):
                reason = reason or "not a kind of file that models load"
            if reason:
                self.left[name] = reason
            elif is_folder:
                self._sort(path)
            else:
                self._wanted.append(name)

    def _children(self, parent: Path) -> list[Path]:
        return sorted({*parent.glob("*"), *self._listed.get(parent, ())})

    def _why_folder_stays(self, path: Path) -> str:
        if path.is_symlink():
            return "a link to a folder"
        if not any(_matches(each.name, _MARKS_OF_A_PART) for each in self._children(path)):
            return "no part of the model"
        if path / CONFIG in self._listed.get(path, ()):
            download_more(self.folder, [(path / CONFIG).relative_to(self.folder).as_posix()])
        kind = _model_type(path)
        return "another model of this type" if kind and kind == _model_type(self.folder) else ""

    def _unfit_files(self) -> dict[str, str]:
        folder, reasons = self.folder, {}
        # A link in a model from a stranger may lead to any file of the user's.
        is_all_links = not is_inside(folder / CONFIG, folder)
        may_be_links = file_names.standard_side_files(folder)
        for name in self._wanted:
            path = folder / name
            if not path.is_file():
                reasons[name] = "not a file that can be read or downloaded"
            elif not (is_all_links or name in may_be_links or is_inside(path, folder)):
                reasons[name] = "a link that leads out of the folder"
            elif self._repeats_weights(path):
                reasons[name] = _OTHER_FORM
        return reasons

    def _repeats_weights(self, path: Path) -> bool:
        with suppress(ValueError):  # a file that is damaged is the user's to judge
            if self._source and path.suffix == ".safetensors":
                return ShardReader().list_tensors(path).keys() <= self._source.tensors.keys()
        return False


def copy_side_file(source: Path, target: Path) -> None:
    """Text arrives as plain UTF-8, because its readers take neither a BOM nor UTF-16."""
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.suffix not in (".json", ".jinja", ".txt"):
        shutil.copyfile(source, target)
        return
    # Plain UTF-8 keeps every byte: a carriage return in a vocabulary may be a token.
    exact: dict[str, Any] = {"newline": "", "errors": "surrogateescape"}
    with open_text(source, **exact) as text, target.open("w", encoding="utf-8", **exact) as copy:
        shutil.copyfileobj(text, copy)


def _reason_in_name(name: str) -> str:
    if file_names.is_weights_file(name):
        return _OTHER_FORM
    last = name.rpartition("/")[2]
    reasons = (reason for reason, patterns in _LEFT_BY_NAME.items() if _matches(last, patterns))
    return "" if fnmatchcase(last, "[!.]*.py") else next(reasons, "")


def _model_type(folder: Path) -> object:
    with suppress(OSError, ValueError):  # not every config.json is a model's
        return read_json(folder / CONFIG).get("model_type")
    return None


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
