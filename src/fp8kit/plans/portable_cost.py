"""The estimated time of a portable plan.

The constants are a least-squares fit to timings of every plan on an H100 SXM. On other cards they
only rank the plans, by that card's tiles and number of processors.
"""

from __future__ import annotations

from typing import NamedTuple

from fp8kit.blocks import ceil_div
from fp8kit.devices import Architecture
from fp8kit.plans import tma_tiles
from fp8kit.plans.plan import Plan, Problem, Tile


class _Costs(NamedTuple):
    """In microseconds. Costs of work are for a million elements or bytes on one processor."""

    launch: float = 1.34
    tile_start: float = 0.944  # which a persistent program hides
    step: float = 0.0812
    step_latency: float = 0.384  # shared by the stages that are in flight
    multiply_fp8: float = 0.0542
    multiply_16_bit: float = 0.139
    fetch: float = 3.12
    decode_left: float = 15.3
    decode_right: float = 29.8  # which goes through shared memory again
    store: float = 116
    # These three are bound by memory, while every processor does the same.
    read: float = 48.2
    copy: float = 92.5
    add_parts: float = 215


_COSTS = _Costs()
_MOST_RESIDENT = 4  # programs on one processor


def estimate_us(problem: Problem, architecture: Architecture, plan: Plan) -> float:
    m, n, k, processors = problem.m, problem.n, problem.k, architecture.processors
    copied = (m * ("a" in plan.copied) + n * ("b" in plan.copied)) * k
    total = len(plan.copied) * _COSTS.launch + _COSTS.copy * copied / processors / 1e6
    if plan.unsplit_rows:
        total += _launch_us(problem._replace(m=plan.unsplit_rows), architecture, plan, 1)
        m -= plan.unsplit_rows
    if plan.splits > 1:
        total += _COSTS.launch + _COSTS.add_parts * plan.splits * m * n / processors / 1e6
    return total + _launch_us(problem._replace(m=m), architecture, plan, plan.splits)


def _launch_us(problem: Problem, architecture: Architecture, plan: Plan, splits: int) -> float:
    assert plan.tile is not None
    if plan.tile.by_tma:
        return tma_tiles.launch_us(problem, architecture, plan, splits)
    m, n, k, tile = problem.m, problem.n, problem.k, plan.tile
    (a_bytes, b_bytes), step_bytes = plan.element_bytes(problem), plan.step_bytes(problem)
    programs = ceil_div(ceil_div(m, tile.m) * ceil_div(n, tile.n) * splits, architecture.processors)
    rounds = ceil_div(programs, _resident(architecture, tile, step_bytes))
    steps = ceil_div(ceil_div(k, tile.k), splits)

    multiply = _COSTS.multiply_fp8 if plan.fp8_units else _COSTS.multiply_16_bit
    step = (multiply * tile.m * tile.n + _converting(problem, plan)) * tile.k
    step += _COSTS.fetch * step_bytes * (1 if _has_wide_loads(problem, plan) else 16)
    start = 0 if tile.persistent and splits == 1 else _COSTS.tile_start
    working = programs * (steps * step + _COSTS.store * tile.m * tile.n) / 1e6
    latency = _COSTS.step_latency / max(1, tile.stages - 1)
    waiting = rounds * (start + steps * (_COSTS.step + latency))
    reading = _COSTS.read * (m * a_bytes + n * b_bytes) * k / architecture.processors / 1e6
    # These overlap, but not perfectly: a little more than the larger.
    overlapped: float = ((working + waiting) ** 4 + reading**4) ** (1 / 4)
    return _COSTS.launch + overlapped


def _converting(problem: Problem, plan: Plan) -> float:
    """The cost of one element of K in each row that the product's kernel decodes or reorders."""
    assert plan.tile is not None
    if plan.fp8_units:
        return 0
    tile, (a_bytes, b_bytes) = plan.tile, plan.element_bytes(problem)
    a_rows = tile.m * ("a" not in plan.copied and (a_bytes == 1 or tile.interleaved))
    b_rows = tile.n * (b_bytes == 1)
    left, right = (b_rows, a_rows) if tile.swapped else (a_rows, b_rows)
    return _COSTS.decode_left * left + _COSTS.decode_right * right


def _resident(architecture: Architecture, tile: Tile, step_bytes: int) -> int:
    by_memory = architecture.shared_kib * 1024 // (tile.stages * step_bytes)
    by_registers = 1 if tile.warps >= 8 else _MOST_RESIDENT
    return max(1, min(by_memory, by_registers))


def _has_wide_loads(problem: Problem, plan: Plan) -> bool:
    return bool(plan.copied) or (problem.a.aligned and problem.b.aligned)
