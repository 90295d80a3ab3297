"""Chooses how a run is done: node by node, with fixed values kept, or as a device graph."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from typing import TypeVar

import torch
from torch import Tensor

from fp8kit.onnx.runtime.assembly import Assembly
from fp8kit.onnx.runtime.precision import plain_arithmetic
from fp8kit.onnx.runtime.program import Program
from fp8kit.onnx.runtime.replay import DeviceGraph
from fp8kit.plans.selection import current_preference

KEPT_SHAPES = 8

Kept = TypeVar("Kept", Program, DeviceGraph)


class Executor:
    """For one run at a time. Results may be feeds, constants or memory that the next run uses."""

    def __init__(self, assembly: Assembly, device: torch.device, replay: bool) -> None:
        self.assembly, self.device = assembly, device
        self.replay = replay and device.type == "cuda"
        self.replayed = False
        # Apart, so that shapes which come only once do not push graphs out.
        self._programs: OrderedDict[Hashable, Program] = OrderedDict()
        self._graphs: OrderedDict[Hashable, DeviceGraph] = OrderedDict()
        self._in_callers_graphs: dict[Hashable, Program] = {}

    def run(self, feeds: Mapping[str, Tensor]) -> list[Tensor]:
        kind, self.replayed = _kind_of(feeds), False
        if kind not in self._graphs:
            with plain_arithmetic(self.device):
                if not (self.replay and kind in self._programs):
                    return self._run_nodes(feeds, kind)
                sibling = next(iter(self._graphs.values()), None)
                graph = DeviceGraph(self._programs[kind], self.assembly.entries, feeds, sibling)
            del self._programs[kind]
            _keep(self._graphs, kind, graph)
        self._graphs.move_to_end(kind)
        self.replayed = True
        return self._graphs[kind].run(feeds)

    def run_in_capture(self, feeds: Mapping[str, Tensor]) -> list[Tensor]:
        """Launches the kernels themselves, since a graph cannot be replayed into another."""
        refusal = "the session cannot run while a graph is captured"
        if self.assembly.why_no_replay:
            raise ValueError(f"{refusal}: {self.assembly.why_no_replay}.")
        for name, feed in feeds.items():
            if feed.device != self.device:
                raise ValueError(f"{refusal}: input {name!r} is not on {self.device}.")
        kind, self.replayed = _kind_of(feeds), False
        program = self._in_callers_graphs.get(kind) or self._programs.get(kind)
        if not (program or kind in self._graphs):
            raise ValueError(
                f"{refusal}, until it has run once outside with feeds of these shapes."
            )
        # Kept for good, since the caller's graph will hold the addresses of its constants.
        program = self._in_callers_graphs[kind] = program or self._graphs[kind].program
        with plain_arithmetic(self.device):
            return program.run(self.assembly.bind(feeds, program))

    def _run_nodes(self, feeds: Mapping[str, Tensor], kind: Hashable) -> list[Tensor]:
        program = self._programs.get(kind, self.assembly.program)
        values = self.assembly.bind(feeds, program)
        if self.assembly.why_no_replay:
            return program.run(values)
        if kind in self._programs:
            self._programs.move_to_end(kind)
            return program.run(values)
        special, results = program.specialise(values)
        _keep(self._programs, kind, special)
        return results


def _kind_of(feeds: Mapping[str, Tensor]) -> Hashable:
    return current_preference(), *((feed.shape, feed.dtype) for feed in feeds.values())


def _keep(kept: OrderedDict[Hashable, Kept], kind: Hashable, value: Kept) -> None:
    kept[kind] = value
    if len(kept) > KEPT_SHAPES:
        # They may be from another stream, and the current one is behind all runs that used them.
        for tensor in kept.popitem(last=False)[1].held:
            if tensor.is_cuda:
                tensor.record_stream(torch.cuda.current_stream())
