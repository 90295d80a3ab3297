"""Writes a model whole or not at all, with external data where one file cannot hold it."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Iterable
from pathlib import Path

from google.protobuf.message import EncodeError
from onnx import ModelProto, TensorProto

from fp8kit.formats import FORMATS
from fp8kit.onnx.files.loading import (
    LARGEST_FILE,
    copy_of,
    external_files,
    load_model,
    tensors_of,
    without_external_data,
)
from fp8kit.onnx.quantizer.report import has_report
from fp8kit.onnx.tensors import onnx_type, to_array, to_tensor
from fp8kit.staging import staged

_SMALLEST_EXTERNAL = 1024  # elements; shape inference reads smaller ones, from the model itself
_ALIGNMENT = 4096  # so that a runtime can map the data into memory


def save_model(
    model: ModelProto,
    path: str | os.PathLike[str],
    *,
    external_data: bool = False,
    sources: Iterable[str | os.PathLike[str]] = (),
    overwrite: bool = False,
) -> list[Path]:
    """Write `model`, and return the files. An earlier one at `path` lasts until this is whole.

    Above 2 GiB, or with `external_data`, the weights go to a second file beside it.
    Without `overwrite`, it replaces only what `quantize` made, or one FP8 model with another.
    The files in `sources` are never replaced or removed.

    The second file is PATH.data, or PATH.1.data if that name is taken. The replaced model's data of
    such a name is then removed, unless a file beside it with ".onnx" in its name needs it too.
    """
    if not isinstance(model, ModelProto):
        raise TypeError(f"model must be an onnx.ModelProto; got {type(model).__name__}.")
    load_model(model)  # data that is still in another file would be left behind
    path, kept = Path(path).expanduser(), [Path(each) for each in sources]
    check_destination(path, kept, overwrite=overwrite, writes_fp8=_holds_fp8(model))
    with staged(path) as draft:
        outdated = [each for each in _own_data_files(path) if not _is_among(each, kept)]
        written, content = [path], None if external_data else _serialised(model)
        if content is None:
            written.append(_free_data_file(path))
            content = _serialised(_with_data_moved(model, draft.with_name(written[1].name)))
        if content is None:
            raise ValueError(f"{path} cannot be written: even without weights it is above 2 GiB.")
        draft.write_bytes(content)
    for each in outdated:
        each.unlink(missing_ok=True)
    return written


def check_destination(
    path: Path, sources: Iterable[Path], *, overwrite: bool, writes_fp8: bool = True
) -> None:
    """For a caller that would rather be refused before its work than after it."""
    if path.exists() and not path.is_file():
        raise ValueError(f"The output must be a file, such as model.fp8.onnx; {path} is not one.")
    if _is_among(path, sources):
        raise ValueError(f"The output, {path}, would replace a file that is read. Name another.")
    folder = next(each for each in path.absolute().parents if each.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(f"{path} cannot be written: {folder} is not a folder open to writing.")
    if not overwrite and (loss := _loss_in_replacing(path, writes_fp8)):
        raise ValueError(
            f"{path} is {loss}, which would be lost. Name another file, or replace it with "
            "--overwrite or overwrite=True."
        )


def _loss_in_replacing(path: Path, writes_fp8: bool) -> str | None:
    if not path.exists() or not path.stat().st_size:
        return None
    try:
        earlier = without_external_data(path)
    except ValueError:
        earlier = ModelProto()
    if not earlier.HasField("graph"):
        return "a file that holds no ONNX model"
    if not _holds_fp8(earlier):
        return None if has_report(earlier) else "a model that is not in FP8"
    return None if writes_fp8 or has_report(earlier) else "an FP8 model that fp8kit did not make"


def _holds_fp8(model: ModelProto) -> bool:
    types = {tensor.data_type for tensor in tensors_of(model)}
    attributes = (each for node in model.graph.node for each in node.attribute)
    types.update(each.i for each in attributes if each.name == "output_dtype")
    return not types.isdisjoint(map(onnx_type, FORMATS))


def _is_among(path: Path, files: Iterable[Path]) -> bool:
    return path.exists() and any(each.exists() and path.samefile(each) for each in files)


def _serialised(model: ModelProto) -> bytes | None:
    try:
        content = model.SerializeToString()
    except (EncodeError, ValueError):  # which of them depends on protobuf's version
        return None
    return content if len(content) <= LARGEST_FILE else None


def _with_data_moved(model: ModelProto, data_file: Path) -> ModelProto:
    copy = copy_of(model)
    with data_file.open("wb") as file:
        for tensor in tensors_of(copy):
            if math.prod(tensor.dims) < _SMALLEST_EXTERNAL:
                continue
            content = tensor.raw_data or to_array(to_tensor(tensor)).tobytes()
            offset = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
            file.write(content)
            for field, _ in tensor.ListFields():
                if field.name.endswith("_data"):
                    tensor.ClearField(field.name)
            tensor.data_location = TensorProto.EXTERNAL
            entries = {"location": data_file.name, "offset": offset, "length": len(content)}
            for key, value in entries.items():
                tensor.external_data.add(key=key, value=str(value))
    return copy


def _free_data_file(path: Path) -> Path:
    numbers = itertools.chain([""], (f".{number}" for number in itertools.count(1)))
    files = (path.with_name(f"{path.name}{number}.data") for number in numbers)
    return next(each for each in files if not os.path.lexists(each))


def _own_data_files(path: Path) -> list[Path]:
    """Those of the model now at `path` that are named after it, unless a copy of it needs them."""
    pattern = re.compile(re.escape(path.name) + r"(\.[0-9]+)?\.data")
    own = {each for each in path.parent.iterdir() if pattern.fullmatch(each.name)}
    # Through a link, the model itself is not replaced.
    if not own or path.is_symlink():
        return []
    own.intersection_update(_data_files(path))
    for other in path.parent.iterdir():
        if own and other != path and ".onnx" in other.name.lower() and other.suffix != ".data":
            own.difference_update(_data_files(other))
    return list(own)


def _data_files(path: Path) -> list[Path]:
    try:
        return external_files(path) if path.is_file() else []
    except (ValueError, PermissionError):  # it is no model, or a broken one
        return []
