"""A GPU's memory and streams, by the quickest calls that PyTorch has."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from typing import Any

import torch

_C: Any = torch._C
_NO_SWITCH = contextlib.nullcontext()


class _Thread(threading.local):
    has_context = False  # a new thread has a current GPU, but the driver has no context for it


_this_thread = _Thread()


class Card:
    def __init__(self, device: torch.device) -> None:
        self.device, self._index = device, device.index
        # What Inductor's own code uses: a third of the time of `torch.empty` and `as_strided`.
        self.allocate = _C._dynamo.guards._empty_strided_cuda
        self.reinterpret = _C._dynamo.guards._reinterpret_tensor
        self.reserve = _C._cuda_cudaCachingAllocator_raw_alloc
        self.release = _C._cuda_cudaCachingAllocator_raw_delete
        self._hooks = sys.modules["triton"].knobs.runtime

    def stream(self, is_current: bool = False) -> int | None:
        """The current one, if this is the thread's GPU and no profiler watches launches."""
        before, after = self._hooks.launch_enter_hook, self._hooks.launch_exit_hook
        # Each is a chain of functions, unless a program has put one function or None in its place.
        if getattr(before, "calls", before) or getattr(after, "calls", after):
            return None
        is_current = is_current or (
            _C._cuda_getDevice() == self._index and _this_thread.has_context
        )
        return _C._cuda_getCurrentRawStream(self._index) if is_current else None

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()


_card = functools.cache(Card)


def card_of(device: torch.device) -> Card | None:
    """None where nothing is replayed. Triton is left for a backend to import and to check."""
    knobs = getattr(sys.modules.get("triton"), "knobs", None)
    compiles = device.type == "cuda" and knobs is not None and not knobs.runtime.interpret
    return _card(device) if compiles else None


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Triton launches on the current GPU, wherever the tensors are."""
    if device.type != "cuda":
        return _NO_SWITCH
    if device.index != torch.cuda.current_device():
        return torch.cuda.device(device)
    if not _this_thread.has_context:
        torch.cuda.set_device(device)
        _this_thread.has_context = True
    return _NO_SWITCH
