"""The time of one call.

On a GPU each entrant is captured in a graph over copies of its inputs that together exceed L2.
The graphs are replayed in turn, so that all see the same clocks, and the median is taken.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from fp8kit.blocks import ceil_div

Call = Callable[[], Any]

ROUNDS = 9
_ROTATED_BYTES = 160 << 20
_FEWEST_COPIES, _MOST_COPIES = 2, 24


def input_copies(input_bytes: int, device: torch.device) -> int:
    if device.type != "cuda":
        return 1
    return max(_FEWEST_COPIES, min(_MOST_COPIES, ceil_div(_ROTATED_BYTES, input_bytes)))


def describe_method(device: torch.device) -> str:
    if device.type == "cuda":
        return f"device time from graph replays over rotating inputs, median of {ROUNDS} rounds"
    return f"wall time on the CPU, median of {ROUNDS} calls; it says nothing about any GPU"


def race(
    entrants: Mapping[str, Sequence[Call]], device: torch.device, graphs: bool = True
) -> dict[str, tuple[float, Any]]:
    """For each entrant, microseconds a call, and what its last call gave while it was timed.

    Without `graphs` it is wall time, which counts the host's work too.
    """
    torch.cuda.empty_cache()  # each earlier graph had a memory pool of its own
    timers = {
        name: _GraphTimer(calls) if graphs and device.type == "cuda" else _WallTimer(calls, device)
        for name, calls in entrants.items()
    }
    return _medians(timers)


def race_queued(
    entrants: Mapping[str, Sequence[Call]], device: torch.device
) -> dict[str, tuple[float, Any]]:
    """As `race`, for calls that replay graphs of their own, and so cannot be captured."""
    timer = _EventTimer if device.type == "cuda" else _WallTimer
    return _medians({name: timer(calls, device) for name, calls in entrants.items()})


def _medians(timers: Mapping[str, _GraphTimer | _WallTimer]) -> dict[str, tuple[float, Any]]:
    rounds = [{name: each.measure() for name, each in timers.items()} for _ in range(ROUNDS)]
    return {
        name: (statistics.median(times[name] for times in rounds), each.result)
        for name, each in timers.items()
    }


def _device_microseconds(work: Call, lead_in: Call) -> float:
    """`lead_in` keeps the device busy while `work` is queued."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    lead_in()
    start.record()
    work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) * 1e3


class _GraphTimer:
    def __init__(self, calls: Sequence[Call]) -> None:
        self.count = len(calls)
        self.graph = torch.cuda.CUDAGraph()
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            calls[0]()  # compiles, and makes the libraries' workspaces, outside the capture
            self.graph.capture_begin()
            try:
                for call in calls[:-1]:
                    call()
                self.result = calls[-1]()
            finally:
                self.graph.capture_end()
        torch.cuda.current_stream().wait_stream(side)

    def measure(self) -> float:
        return _device_microseconds(self.graph.replay, self.graph.replay) / self.count


class _WallTimer:
    def __init__(self, calls: Sequence[Call], device: torch.device) -> None:
        self.calls, self.device = calls, device
        self.result = calls[-1]()

    def measure(self) -> float:
        start = self._clock()
        self._call_all()
        return (self._clock() - start) * 1e6 / len(self.calls)

    def _call_all(self) -> None:
        for call in self.calls:
            self.result = call()

    def _clock(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()


class _EventTimer(_WallTimer):
    def measure(self) -> float:
        return _device_microseconds(self._call_all, self.calls[0]) / len(self.calls)
