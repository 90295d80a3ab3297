"""One safetensors file, read and written a tensor at a time.

The library reads. It writes only a whole file at once, so that a shard would have to fit in memory.
"""

from __future__ import annotations

import json
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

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
_MOST_OPEN_FILES = 8


class StoredTensor(NamedTuple):
    file: Path
    dtype: torch.dtype
    shape: tuple[int, ...]
    read: Callable[[], Tensor]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class ShardReader:
    """Opening parses a whole header, so the files last read stay open while a tensor is listed."""

    def __init__(self) -> None:
        self._open = lru_cache(_MOST_OPEN_FILES)(_open)

    def list_tensors(self, path: Path) -> dict[str, StoredTensor]:
        """From the header alone."""
        tensors = {}
        with _naming_damage(path), _open(path) as file:
            for name in file.offset_keys():
                entry = file.get_slice(name)
                if (code := entry.get_dtype()) not in _DTYPES:
                    raise ValueError(f"Unsupported scheme: {name} in {path} is of type {code}.")
                read = partial(self._read, path, name)
                tensors[name] = StoredTensor(path, _DTYPES[code], tuple(entry.get_shape()), read)
        return tensors

    def _read(self, path: Path, name: str) -> Tensor:
        with _naming_damage(path), torch.device("cpu"):  # an empty tensor takes the default device
            tensor: Tensor = self._open(path).get_tensor(name)
        return tensor


def metadata_of(path: Path) -> dict[str, str]:
    with _naming_damage(path), _open(path) as file:
        return file.metadata() or {}


def _open(path: Path) -> Any:
    from safetensors import safe_open

    with path.open("rb"):  # the library calls every file that it cannot open missing
        return safe_open(path, "pt", backend="pread")


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    from safetensors import SafetensorError

    try:
        yield
    except SafetensorError as error:
        raise ValueError(f"{path} is truncated, damaged or a Git LFS pointer: {error}.") from None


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
        flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
        self._spools[width].write(flat.view(torch.uint8).numpy().data)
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
