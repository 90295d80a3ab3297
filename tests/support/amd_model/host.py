"""Builds the model and each kernel with clang, and runs launches on them."""

import ctypes
import os
import struct
import subprocess
from pathlib import Path

import torch

from tests.support.amd_model.translate import translate

CLANG = os.environ.get("CLANG", "clang-22")  # no older than the LLVM that wrote the IR
_SCRATCH_ARGUMENTS = 2  # Triton appends them to every kernel


class _Launch(ctypes.Structure):
    _fields_ = [
        ("entry", ctypes.c_void_p),
        ("arguments", ctypes.c_char_p),
        *[(name, ctypes.c_int32) for name in ("programs", "waves", "lanes", "shared_bytes")],
        *[(name, ctypes.c_int32) for name in ("fnuz", "flushes_subnormals", "tensor_count")],
        ("tensors", ctypes.c_char_p),
    ]


class Card:
    """What it knows of a card is its own, so that a mistake in fp8kit's table shows."""

    def __init__(self, name, folder):
        self.name, self.folder, self.kernels, self.launches = name, Path(folder), {}, 0
        sources = sorted(Path(__file__).parent.glob("*.c"))
        self.model = self._build("model", "-O3", "-U_FORTIFY_SOURCE", *sources, "-lm")
        self.model.run_launch.restype = ctypes.c_char_p

    def run(self, launch):
        kernel, (programs,), arguments = launch
        if kernel.hash not in self.kernels:
            source = self.folder / f"{kernel.hash}.ll"
            source.write_text(translate(kernel.asm["llir"]))
            self.kernels[kernel.hash] = self._build(kernel.hash, "-O0", "-w", source)
        passed = list(_flatten(tuple(kernel.src.signature.values()), arguments))
        storages = [each.untyped_storage() for each in passed if isinstance(each, torch.Tensor)]
        description = _Launch(
            ctypes.cast(self.kernels[kernel.hash].entry, ctypes.c_void_p),
            b"".join(map(_slot, passed + [0] * _SCRATCH_ARGUMENTS)),
            programs,
            kernel.metadata.num_warps,
            64 if self.name.startswith("gfx9") else 32,
            kernel.metadata.shared,
            self.name == "gfx942",
            self.name == "gfx90a",
            len(storages),
            b"".join(
                _slot(each.data_ptr()) + _slot(each.data_ptr() + len(each)) for each in storages
            ),
        )
        self.launches += 1
        if message := self.model.run_launch(ctypes.byref(description)):
            raise RuntimeError(f"{kernel.name}: {message.decode()}")

    def _build(self, name, *arguments):
        library = self.folder / f"{name}.so"
        command = [CLANG, "-shared", "-fPIC", "-march=native", *arguments, "-o", library]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr)
        return ctypes.CDLL(library, os.RTLD_GLOBAL if name == "model" else os.RTLD_LOCAL)


def _flatten(types, values):
    """The arguments that reach the kernel. Those given by keyword are all constants."""
    for triton_type, value in zip(types, values, strict=False):
        if isinstance(triton_type, tuple):
            yield from _flatten(triton_type, value)
        elif triton_type != "constexpr":
            yield value


def _slot(value):
    if isinstance(value, float):
        return struct.pack("f4x", value)
    return struct.pack("q", value.data_ptr() if isinstance(value, torch.Tensor) else value)
