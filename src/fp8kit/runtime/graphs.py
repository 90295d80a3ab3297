"""Work that is captured once as a device graph, and then replayed."""

from __future__ import annotations

import gc
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

_POOLED_STREAMS = 32  # PyTorch hands out this many in turn
_CAPTURING = threading.Lock()
_GRAPHS: weakref.WeakSet[Graph] = weakref.WeakSet()


class Graph:
    """Of `work`, which has run before, on the current device. It shares a `sibling`'s memory."""

    def __init__(self, work: Callable[[], Any], sibling: Graph | None = None) -> None:
        self.graph = torch.cuda.CUDAGraph()
        with _CAPTURING:
            self.stream: torch.cuda.Stream = sibling.stream if sibling else _unshared_stream()
            self.result = self._capture(work, sibling)
            _GRAPHS.add(self)

    def replay(self) -> Any:
        """What the work gave, which the next replay overwrites."""
        self.graph.replay()
        return self.result

    def _capture(self, work: Callable[[], Any], sibling: Graph | None) -> Any:
        collecting = gc.isenabled()
        gc.disable()  # to destroy another graph would spoil the capture
        # PyTorch resets its random state on the capturing stream, in memory from the current one.
        self.stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self.stream):
                pool = sibling.graph.pool() if sibling else None
                self.graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    return work()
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
