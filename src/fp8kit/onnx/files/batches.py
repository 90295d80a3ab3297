"""A model's inputs, from a .npz file."""

from __future__ import annotations

import os
import re
import zipfile
import zlib
from collections import defaultdict
from typing import Any

import numpy as np
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray
from onnx import ModelProto

from fp8kit.onnx.files.loading import ModelSource, load_model

BATCH_SIZE = 8
_ONLY_NUMBERS = "must hold only arrays of numbers, and a pickle is never loaded"

Batch = dict[str, NDArray[Any]]
_Shape = list[int | str]  # "" is a size that the model neither fixes nor names


def read_batches(
    path: str | os.PathLike[str], model: ModelSource, batch_size: int = BATCH_SIZE
) -> list[Batch]:
    """The file has an array for each input, under its name, with samples along the first axis.

    They are cut into batches of the size that the model fixes, or else of `batch_size`. For
    batches of your own, give every array one more axis in front, or number the names: "0/image".

    If the inputs share no first axis, the file is one batch. Numbered batches may differ in shape.
    Pickles are refused.
    """
    if batch_size < 1:
        raise ValueError(f"The batch size must be 1 or more; got {batch_size}.")
    model = load_model(model)
    arrays, shapes = _read_arrays(path), _input_shapes(model)
    defaults = {tensor.name for tensor in model.graph.initializer}
    numbered = _numbered(arrays) if not arrays.keys() & shapes.keys() else {}
    for number, batch in (numbered or {None: arrays}).items():
        missing = [name for name in shapes if name not in batch and name not in defaults]
        unknown = [name for name in batch if name not in shapes]
        if missing or unknown:
            where = path if number is None else f"Batch {number} of {path}"
            fault = f"lacks the input {missing[0]!r}" if missing else f"has {unknown[0]!r}"
            needed = [name for name in shapes if name not in defaults]
            raise ValueError(f"{where} {fault}. The model takes {needed}; got {list(batch)}.")
    return list(numbered.values()) or _cut(arrays, shapes, batch_size, path)


def batched_inputs(model: ModelProto) -> list[str]:
    """The inputs but for scalars, if they share a first axis of any size. Otherwise none."""
    defaults = {tensor.name for tensor in model.graph.initializer}
    shapes = {name: shape for name, shape in _input_shapes(model).items() if name not in defaults}
    known = {name: shape for name, shape in shapes.items() if shape is not None}
    steps = _steps(known, BATCH_SIZE) if len(known) == len(shapes) else {}
    return [name for name in steps if isinstance(known[name][0], str)]


def _read_arrays(path: str | os.PathLike[str]) -> Batch:
    with open(path, "rb") as file:
        try:
            with NpzFile(file, allow_pickle=False) as archive:
                arrays = dict(archive)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise ValueError(
                f"{path} must be a .npz file, as numpy.savez writes, and is damaged or of another "
                f"kind: {error}. A pickle is never loaded."
            ) from None
        except (ValueError, MemoryError) as error:
            raise ValueError(f"{path} {_ONLY_NUMBERS}: {error}.") from None
    for name, array in arrays.items():
        if not isinstance(array, np.ndarray):  # as in the zip file that torch.save writes
            raise ValueError(f"{path} {_ONLY_NUMBERS}; got {name!r}.")
        arrays[name] = array.astype(array.dtype.newbyteorder("="), copy=False)
    if not any(array.size for array in arrays.values()):
        raise ValueError(f"{path} must hold at least one sample; it is empty.")
    return arrays


def _input_shapes(model: ModelProto) -> dict[str, _Shape | None]:
    types = {port.name: port.type.tensor_type for port in model.graph.input}
    return {
        name: [dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in kind.shape.dim]
        if kind.HasField("shape")
        else None
        for name, kind in types.items()
    }


def _numbered(arrays: Batch) -> dict[int | None, Batch]:
    """Empty, unless every name has a batch's number."""
    batches: dict[int, Batch] = defaultdict(dict)
    for key, array in arrays.items():
        if not (match := re.fullmatch(r"([0-9]+)/(.+)", key)):
            return {}
        batches[int(match[1])][match[2]] = array
    return {number: batches[number] for number in sorted(batches)}


def _cut(
    arrays: Batch, shapes: dict[str, _Shape | None], batch_size: int, path: object
) -> list[Batch]:
    known = {name: shape for name in arrays if (shape := shapes[name]) is not None}
    if len(known) < len(arrays):
        return [arrays]
    if all(arrays[name].ndim == len(shape) + 1 for name, shape in known.items()):
        counts = {name: len(array) for name, array in arrays.items()}
        _check_equal(counts, "batches", path)
        return [
            {name: array[index, ...] for name, array in arrays.items()}
            for index in range(max(counts.values()))
        ]
    if any(arrays[name].ndim != len(shape) for name, shape in known.items()):
        return [arrays]  # running it names the wrong shape
    steps = _steps(known, batch_size)
    _check_equal({name: len(arrays[name]) for name in steps}, "samples", path)
    if not steps:
        return [arrays]
    first, step = next(iter(steps.items()))
    rows = len(arrays[first])
    if isinstance(known[first][0], int) and rows % step:
        raise ValueError(
            f"{first!r} in {path} must hold a multiple of {step} samples, which is the model's "
            f"batch size; got {rows}."
        )
    return [
        {name: each[row : row + step] if name in steps else each for name, each in arrays.items()}
        for row in range(0, max(rows, 1), step)
    ]


def _steps(shapes: dict[str, _Shape], batch_size: int) -> dict[str, int]:
    """The rows in a batch, for each input but scalars. Empty if they share no first axis."""
    firsts = {name: shape[0] for name, shape in shapes.items() if shape}
    others = {dim for shape in shapes.values() for dim in shape[1:] if isinstance(dim, str) and dim}
    if len(set(firsts.values())) != 1 or others.intersection(firsts.values()):
        return {}
    return {name: dim if isinstance(dim, int) else batch_size for name, dim in firsts.items()}


def _check_equal(counts: dict[str, int], what: str, path: object) -> None:
    if len(set(counts.values())) > 1:
        raise ValueError(f"The arrays in {path} must hold equally many {what}; got {counts}.")
