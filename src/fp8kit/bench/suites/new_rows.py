"""A frozen layer at row counts that it has not seen, as when it serves prompts of any length.

On a GPU the time is the mean over 6000 counts in shuffled order, without the waits for the device.
Over 6000 more on an H100, Python's traced memory grew by 3.9 MB, of which 0.4 MB in the second
half.
"""

from __future__ import annotations

import gc
import math
import random
import statistics
import time
import tracemalloc
from collections.abc import Sequence

import torch
from torch import Tensor

import fp8kit
from fp8kit.bench.harness.gemm_race import TOLERANCE, normal_inputs, with_row_scales
from fp8kit.bench.harness.results import Measurement
from fp8kit.bench.harness.shapes import Shape
from fp8kit.bench.harness.timing import Call, Timed, wait_for
from fp8kit.check.cases.case import worst_of
from fp8kit.check.oracles import oracle

_COUNTS = {"cuda": 6000, "cpu": 20}
_BURST = 50  # calls between waits: far fewer launches than the driver queues without blocking
_STARTS = 61  # so that what an earlier call left in memory is no right answer


def row_counts(timed: int) -> tuple[list[int], list[int], list[int]]:
    """Distinct counts: for the warm-up, largest first, and shuffled for time and for memory."""
    largest, warm_up, count = 2 * timed + timed // 10 + 16, set(), 1
    while count < largest:  # plans change with the count, and kernels with whether 16 divides it
        warm_up |= {count, count // 16 * 16 or 1}
        count += min(1 + count // 4, 127)
    rest = [each for each in range(1, largest) if each not in warm_up]
    random.Random(0).shuffle(rest)
    return [largest, *sorted(warm_up, reverse=True)], rest[:timed], rest[timed : 2 * timed]


def measure(shape: Shape, device: torch.device, peer: Call | None) -> tuple[Measurement, Timed]:
    """The layer's mean time on the host, and the peer's times between its bursts of calls."""
    warm_up, timed, further = row_counts(_COUNTS[device.type])
    x, weight = normal_inputs((warm_up[0] + _STARTS, *shape[1:]), device, 0)
    layer = fp8kit.nn.Linear.from_weight(weight).requires_grad_(False)
    expected = oracle.product(*with_row_scales(x, weight))
    for count in warm_up:
        layer(x[:count])

    spans = [slice(i % _STARTS, i % _STARTS + count) for i, count in enumerate(timed)]
    seconds, errors, peer_rounds, peer_result = [], [], [], None
    for first in range(0, len(spans), _BURST):
        times, error = _burst(layer, x, spans[first : first + _BURST], expected)
        seconds += times
        errors.append(error)
        if peer is not None:
            wait_for(device)
            start = time.perf_counter()
            for _ in times:
                peer_result = peer()
            peer_rounds.append((time.perf_counter() - start) * 1e6 / len(times))

    error = worst_of(errors)
    note = (
        f"{len(seconds)} counts, median {statistics.median(seconds) * 1e6:.1f}, "
        f"slowest {max(seconds) * 1e6:.0f} at {timed[seconds.index(max(seconds))]} rows"
    )
    mean, grown = statistics.mean(seconds) * 1e6, _growth(layer, x, further)
    ours = Measurement(mean, error, error <= TOLERANCE, note, grown_bytes=grown)
    return ours, Timed(peer_rounds, peer_result)


def _burst(
    layer: torch.nn.Module, x: Tensor, spans: Sequence[slice], expected: Tensor
) -> tuple[list[float], float]:
    """Each call's seconds, and the worst error in each result's last row or in the last result."""
    inputs, seconds, last_rows = [x[span] for span in spans], [], []
    wait_for(x.device)
    for rows in inputs:
        start = time.perf_counter()
        result = layer(rows)
        seconds.append(time.perf_counter() - start)
        if result.shape != (len(rows), expected.shape[1]):
            return seconds, math.inf
        last_rows.append(result[-1].clone())
    wanted = expected[[span.stop - 1 for span in spans]]
    row_error = (torch.stack(last_rows) - wanted).norm(dim=1).max() / wanted.norm(dim=1).max()
    return seconds, worst_of([float(row_error), oracle.relative_error(result, expected[spans[-1]])])


def _growth(layer: torch.nn.Module, x: Tensor, counts: Sequence[int]) -> tuple[int, int]:
    """The bytes that Python keeps after each half of `counts`.

    A full cache seems to grow in the first, since tracing does not see older entries go.
    """
    half, sizes = len(counts) // 2, []
    tracemalloc.start()
    try:
        for part in ((), counts[:half], counts[half:]):
            for count in part:
                layer(x[:count])
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    return sizes[1] - sizes[0], sizes[2] - sizes[1]
