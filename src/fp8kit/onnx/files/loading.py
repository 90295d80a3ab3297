"""Reads an ONNX file and its external data, and refuses one that is cut short or reaches out.

External data must lie in the model's folder, and not be reached by "..", an absolute path or a
link. A model in the Hugging Face cache may link to that cache's models and blobs.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path, PureWindowsPath

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from fp8kit.checkpoints.hub import is_inside
from fp8kit.onnx.tensors import torch_dtype

ModelSource = str | os.PathLike[str] | bytes | ModelProto

STANDARD_DOMAINS = ("", "ai.onnx")
LARGEST_FILE = 2**31 - 1  # protobuf's limit
MOST_NESTING = 16  # of subgraphs and function calls; protobuf itself stops near 33 subgraphs


def load_model(source: ModelSource) -> ModelProto:
    """The model with all its data in memory. A ModelProto is returned as it is, not copied."""
    path = None
    if isinstance(source, ModelProto):
        model, label = source, "the model"
    elif isinstance(source, (bytes, bytearray, memoryview)):
        model = _parse(bytes(source), label := "the model")
    elif isinstance(source, (str, os.PathLike)):
        path = Path(source)
        if path.exists() and not path.is_file():
            raise ValueError(f"{path} is not a file; give the path of the .onnx file itself.")
        model = _parse(path.read_bytes(), label := str(path))
    else:
        raise TypeError(
            f"model must be a path, bytes or an onnx.ModelProto; got {type(source).__name__}."
        )

    # protobuf accepts a file that ends between two fields. The opsets are stored after the graph.
    if not model.HasField("graph") or not model.opset_import:
        lacking = "opset" if model.HasField("graph") else "graph"
        raise ValueError(f"{label} is truncated or is not an ONNX model: it has no {lacking}.")
    external = [each for each in tensors_of(model) if each.data_location == TensorProto.EXTERNAL]
    for tensor in external:
        if path is None:
            raise ValueError(
                f"tensor {tensor.name!r} has its data in another file, and a model in memory has "
                "no folder to find it in. Give the model's path."
            )
        _read_external(tensor, path)
    return model


def copy_of(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def without_external_data(path: Path) -> ModelProto:
    """What the file itself holds. It is not checked."""
    if path.stat().st_size > LARGEST_FILE:
        raise ValueError(f"{path} is not an ONNX model, which has less than 2 GiB in its own file.")
    return _parse(path.read_bytes(), str(path))


def external_files(path: str | os.PathLike[str]) -> list[Path]:
    """The files that hold the external data of the model at `path`."""
    tensors = tensors_of(without_external_data(Path(path)))
    external = [each for each in tensors if each.data_location == TensorProto.EXTERNAL]
    return list(dict.fromkeys(_data_file(tensor, Path(path)) for tensor in external))


def check_nesting(depth: int) -> None:
    if depth > MOST_NESTING:
        raise ValueError(
            f"the model's subgraphs and function calls nest more than {MOST_NESTING} deep, which "
            "is the limit."
        )


def _parse(data: bytes, label: str) -> ModelProto:
    if data.startswith(b"version https://git-lfs"):
        raise ValueError(f"{label} is a Git LFS pointer; fetch the model with `git lfs pull`.")
    model = ModelProto()
    try:
        model.ParseFromString(data)
    except DecodeError as error:
        if "depth" in str(error).lower():
            check_nesting(MOST_NESTING + 1)
        raise ValueError(
            f"{label} is truncated or is not an ONNX model: its {len(data)} bytes cannot be parsed."
        ) from error
    return model


def tensors_of(model: ModelProto) -> Iterator[TensorProto]:
    yield from _graph_tensors(model.graph, 0)
    for function in model.functions:
        yield from _node_tensors(function.node, 0)


def _graph_tensors(graph: GraphProto, depth: int) -> Iterator[TensorProto]:
    check_nesting(depth)
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _node_tensors(graph.node, depth)


def _node_tensors(nodes: Iterable[NodeProto], depth: int) -> Iterator[TensorProto]:
    for node in nodes:
        for attribute in node.attribute:
            if attribute.HasField("t"):
                yield attribute.t
            if attribute.HasField("g"):
                yield from _graph_tensors(attribute.g, depth + 1)
            yield from attribute.tensors


def _read_external(tensor: TensorProto, model_path: Path) -> None:
    file = _data_file(tensor, model_path)
    try:
        needed = math.prod(tensor.dims) * torch_dtype(tensor.data_type).itemsize
    except ValueError as error:
        raise ValueError(f"tensor {tensor.name!r} cannot be read: {error}") from None
    offset, length = _count(tensor, "offset", 0), _count(tensor, "length", needed)
    if length != needed or needed < 0:
        raise ValueError(
            f"tensor {tensor.name!r} of shape {tuple(tensor.dims)} needs {needed} bytes of "
            f"external data; its length is {length}."
        )
    if offset + length > (size := file.stat().st_size):
        raise ValueError(
            f"{file} is truncated or the offset is wrong: tensor {tensor.name!r} needs bytes "
            f"{offset} to {offset + length}, and the file has {size}."
        )
    with file.open("rb") as stream:
        stream.seek(offset)
        tensor.raw_data = stream.read(length)
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def _entry(tensor: TensorProto, key: str) -> str | None:
    return {entry.key: entry.value for entry in tensor.external_data}.get(key)


def _count(tensor: TensorProto, key: str, default: int) -> int:
    if (text := _entry(tensor, key)) is None:
        return default
    if not (text.isascii() and text.isdigit()):
        raise ValueError(
            f"the {key} of tensor {tensor.name!r}'s external data must be a count of bytes; "
            f"got {text!r}."
        )
    return int(text)


def _data_file(tensor: TensorProto, model_path: Path) -> Path:
    location, folder = _entry(tensor, "location") or "", model_path.parent
    subject = f"the external data of tensor {tensor.name!r}, {location!r},"
    written = PureWindowsPath(location)  # which knows both separators, and drives
    outside = bool(written.anchor) or ".." in written.parts or "\0" in location
    if outside or not is_inside(folder / location, folder):
        raise ValueError(f"{subject} lies outside the model's folder, {folder.absolute()}.")
    if not (folder / location).is_file():
        raise ValueError(f"{subject} is missing: {folder / location} is not a file.")
    return folder / location
