"""The time of one call.

On a GPU each entrant is captured in a graph over copies of its inputs that together exceed L2.
The graphs are replayed in turn, so that all see the same clocks, and the median is taken.
"""

from __future__ import annotations

import contextlib
import gc
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8kit.blocks import ceil_div

Call = Callable[[], Any]
Setting = Callable[[], contextlib.AbstractContextManager[object]]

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
    entrants: Mapping[str, Sequence[Call]], device: torch.device
) -> dict[str, tuple[float, Any]]:
    """For each entrant, microseconds a call, and what its last call gave while it was timed."""
    timers = {
        name: _GraphTimer(calls) if device.type == "cuda" else _WallTimer(calls, device)
        for name, calls in entrants.items()
    }
    return _medians(timers)


def race_queued(
    entrants: Mapping[str, Sequence[Call]], device: torch.device
) -> dict[str, tuple[float, Any]]:
    """As `race`, for calls that replay graphs of their own, and so cannot be captured."""
    timer = _EventTimer if device.type == "cuda" else _WallTimer
    return _medians({name: timer(calls, device) for name, calls in entrants.items()})


class Timed(NamedTuple):
    rounds: list[float]  # microseconds a call, in each
    result: Any  # of the last call

    @property
    def microseconds(self) -> float:
        return statistics.median(self.rounds)


def race_eager(
    entrants: Mapping[str, Sequence[Call]],
    device: torch.device,
    rounds: int,
    settings: Mapping[str, Setting] | None = None,
) -> dict[str, Timed]:
    """Wall time, which counts the host's work too. A setting is entered outside the clock."""
    contexts = dict.fromkeys(entrants, contextlib.nullcontext) | dict(settings or {})
    timers = {}
    for name, calls in entrants.items():
        with contexts[name]():
            timers[name] = _WallTimer(calls, device)
    gc.collect()
    times: dict[str, list[float]] = {name: [] for name in entrants}
    order = list(entrants)
    for _ in range(rounds):
        for name in order:
            with contexts[name]():
                times[name].append(timers[name].measure())
        order.reverse()  # so that a drift of the host's speed favours nobody
    return {name: Timed(times[name], timers[name].result) for name in entrants}


def both_passes(
    forward: Callable[[], Tensor], leaves: Sequence[Tensor], grad: Tensor
) -> tuple[Any, ...]:
    """The result and each leaf's gradient, made as in a training loop."""
    for leaf in leaves:
        leaf.grad = None
    result = forward()
    result.backward(grad)
    return result.detach(), *(leaf.grad for leaf in leaves)


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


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
        torch.cuda.empty_cache()  # each earlier graph and side stream had a memory pool of its own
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
        wait_for(self.device)
        return time.perf_counter()


class _EventTimer(_WallTimer):
    def measure(self) -> float:
        return _device_microseconds(self._call_all, self.calls[0]) / len(self.calls)
