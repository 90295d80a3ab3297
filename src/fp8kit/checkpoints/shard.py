"""One safetensors file, read and written a tensor at a time.

The library checks a file. It would read by mapping all of it, and write from memory.
"""

from __future__ import annotations

import json
import math
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

from fp8kit.checkpoints.text import HEADER_LIMIT

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}
_LENGTH_BYTES = 8


class StoredTensor(NamedTuple):
    file: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[], Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def list_safetensors(path: Path) -> dict[str, StoredTensor]:
    """The file's tensors, from its header alone."""
    from safetensors import SafetensorError, safe_open

    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        if length > HEADER_LIMIT:
            raise ValueError(
                f"{path} is not a safetensors file with a header of at most {HEADER_LIMIT:,} "
                f"bytes; it claims {length:,}. Is it a Git LFS pointer?"
            )
        try:
            with safe_open(path, "numpy"):
                header = json.loads(file.read(length))
        except SafetensorError as error:
            raise ValueError(f"{path} is truncated or damaged: {error}.") from None
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        if entry["dtype"] not in _DTYPES:
            raise ValueError(f"Unsupported scheme: {name} in {path} is of type {entry['dtype']}.")
        dtype, shape = _DTYPES[entry["dtype"]], tuple(entry["shape"])
        start = _LENGTH_BYTES + length + entry["data_offsets"][0]
        tensors[name] = StoredTensor(path, dtype, shape, partial(_read, path, start, dtype, shape))
    return tensors


def metadata_of(path: Path) -> dict[str, str]:
    from safetensors import safe_open

    with safe_open(path, "numpy") as file:
        return file.metadata() or {}


def _read(path: Path, start: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    with path.open("rb") as file:
        file.seek(start)
        if file.readinto(_bytes_of(tensor)) != tensor.nbytes:
            raise ValueError(f"{path} was truncated while it was being read.")
    return tensor


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy()


class ShardWriter:
    """The header comes first but is known last, so tensors wait in unnamed files in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.nbytes = 0
        self._folder = folder
        self._spools: dict[int, IO[bytes]] = {}  # by width: with the widest first, all are aligned
        self._entries: dict[str, tuple[torch.dtype, tuple[int, ...], int]] = {}

    def add(self, name: str, tensor: Tensor) -> None:
        if tensor.dtype not in _DTYPE_NAMES:
            raise TypeError(f"{name} is of type {tensor.dtype}, which safetensors cannot store.")
        width = tensor.dtype.itemsize
        if width not in self._spools:
            self._spools[width] = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
        self._spools[width].write(_bytes_of(tensor.detach().cpu().contiguous()))
        self._entries[name] = tensor.dtype, tuple(tensor.shape), tensor.nbytes
        self.nbytes += tensor.nbytes

    def save(self, path: Path, **metadata: str) -> None:
        header: dict[str, Any] = {"__metadata__": {"format": "pt", **metadata}}
        end = 0
        for name in sorted(self._entries, key=lambda name: -self._entries[name][0].itemsize):
            dtype, shape, nbytes = self._entries[name]
            offsets = [end, end + nbytes]
            header[name] = {"dtype": _DTYPE_NAMES[dtype], "shape": shape, "data_offsets": offsets}
            end += nbytes
        encoded = json.dumps(header, separators=(",", ":")).encode()
        encoded += b" " * (-len(encoded) % _LENGTH_BYTES)
        with path.open("wb") as file:
            file.write(len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded)
            for width in sorted(self._spools, reverse=True):
                self._spools[width].seek(0)
                shutil.copyfileobj(self._spools[width], file, 2**24)

    def close(self) -> None:
        for spool in self._spools.values():
            with suppress(OSError):  # it flushes, which fails again on a full disk
                spool.close()
