"""A program for fixed shapes, captured once as a device graph and then replayed."""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Mapping

import torch
from torch import Tensor

from fp8kit.onnx.runtime.assembly import Entry
from fp8kit.onnx.runtime.program import Program, Slot

_POOLED_STREAMS = 32  # PyTorch hands out this many in turn
_CAPTURING = threading.Lock()
_GRAPHS: weakref.WeakSet[DeviceGraph] = weakref.WeakSet()


class DeviceGraph:
    """Call it with the program's device current, and never at once with a `sibling`.

    Siblings share their memory, so a result lasts only until one of them is next replayed.
    """

    def __init__(
        self,
        program: Program,
        entries: Mapping[Slot, Entry],
        feeds: Mapping[str, Tensor],
        sibling: DeviceGraph | None,
    ) -> None:
        self.program = program  # the graph holds the addresses of its constants
        self.names = {slot: entry.name for slot, entry in entries.items() if slot in program.reads}
        self.buffers = {}
        with torch.inference_mode(False):  # or they could not be written outside that mode
            for slot, name in self.names.items():
                feed, place = feeds[name], entries[slot].place
                dtype = place.dtype_for(feed.dtype)
                self.buffers[slot] = torch.empty(feed.shape, dtype=dtype, device=place.device)
        self._fill(feeds)
        # Kernels are compiled for strides, and the libraries make their handles for each thread.
        program.run(dict(self.buffers))

        self.graph = torch.cuda.CUDAGraph()
        with _CAPTURING:
            self.stream: torch.cuda.Stream = sibling.stream if sibling else _unshared_stream()
            self.results = self._capture(sibling)
            _GRAPHS.add(self)

    @property
    def held(self) -> list[Tensor]:
        return [*self.buffers.values(), *self.program.held]

    def run(self, feeds: Mapping[str, Tensor]) -> list[Tensor]:
        self._fill(feeds)
        self.graph.replay()
        return self.results

    def _fill(self, feeds: Mapping[str, Tensor]) -> None:
        for slot, buffer in self.buffers.items():
            buffer.copy_(feeds[self.names[slot]].to(buffer.device))  # which narrows it too

    def _capture(self, sibling: DeviceGraph | None) -> list[Tensor]:
        collecting = gc.isenabled()
        gc.disable()  # to destroy another graph would spoil the capture
        # PyTorch resets its random state on the capturing stream, in memory from the current one.
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                pool = sibling.graph.pool() if sibling else None
                self.graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    return self.program.run(dict(self.buffers))
                finally:
                    self.graph.capture_end()
        finally:
            torch.cuda.current_stream().wait_stream(self.stream)
            if collecting:
                gc.enable()


def _unshared_stream() -> torch.cuda.Stream:
    """Graphs captured on one stream share cuBLAS's workspace, which may go with either of them.

    Streams of high priority are a pool of their own, which callers seldom capture on.
    """
    taken = {graph.stream for graph in _GRAPHS}
    for _ in range(_POOLED_STREAMS):
        if (stream := torch.cuda.Stream(priority=-1)) not in taken:
            break
    return stream
