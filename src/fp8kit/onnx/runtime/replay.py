"""A program for fixed shapes, captured once as a device graph and then replayed."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import Tensor

from fp8kit.onnx.runtime.assembly import Entry
from fp8kit.onnx.runtime.program import Program, Slot
from fp8kit.runtime.graphs import Graph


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

        shared = sibling.graph if sibling else None
        self.graph: Graph = Graph(lambda: program.run(dict(self.buffers)), shared)

    @property
    def held(self) -> list[Tensor]:
        return [*self.buffers.values(), *self.program.held]

    def run(self, feeds: Mapping[str, Tensor]) -> list[Tensor]:
        self._fill(feeds)
        results: list[Tensor] = self.graph.replay()
        return results

    def _fill(self, feeds: Mapping[str, Tensor]) -> None:
        for slot, buffer in self.buffers.items():
            buffer.copy_(feeds[self.names[slot]].to(buffer.device))  # which narrows it too
