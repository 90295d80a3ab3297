"""Tiles for GEMV, the product of a single row that is quantised on the way."""

from __future__ import annotations

import functools
from typing import NamedTuple

from fp8kit.blocks import Block, next_power_of_two
from fp8kit.devices import Architecture
from fp8kit.plans.gemm import PlanContext
from fp8kit.plans.plan import Problem
from fp8kit.plans.tiles import TILE_SETS
from fp8kit.scales import Scaling

RUN = 16  # elements of K that a thread takes in a step
_ROWS, _THREADS, _MOST_SEGMENTS = 8, 128, 8
_PROGRAMS_AT_ONCE = 4  # on a processor
_LONG_ROW = 8192  # whose maximum 64 threads take too long to find
_LONGEST = 2**30  # of N and K, so that 32 bits can step past them


class GemvTile(NamedTuple):
    """A program's threads are in equal segments, each of which has its own input and weight."""

    rows: int  # of the weight
    segments: int
    threads: int  # in a segment
    warps: int
    loads_ahead: bool = False  # by a step, for which it needs more registers


@functools.lru_cache(maxsize=1024)
def plan_gemv(
    architecture: Architecture,
    problem: Problem,
    block: Block | None,
    inputs: int,
    is_crowded: bool = False,
) -> GemvTile | None:
    """For `inputs` rows in `block`s whose products are added up. None if no tile takes them."""
    b, segments = problem.b, min(next_power_of_two(inputs), _MOST_SEGMENTS)
    # Fewer threads have fewer sums to add up, which counts if they take few steps or are busy.
    is_narrow = segments == 1 and (is_crowded or problem.k <= _THREADS * RUN)
    threads = _THREADS // (2 if is_narrow else segments)
    depth = block[1] if isinstance(block, tuple) else RUN
    if (b.block_cols or RUN) % RUN or depth % RUN or threads * RUN % depth:
        return None
    if not b.aligned or not all(0 < size < _LONGEST for size in (problem.n, problem.k)):
        return None
    warps = segments * threads // TILE_SETS[architecture.family].lanes
    return GemvTile(_ROWS, segments, threads, warps)


@functools.lru_cache(maxsize=1024)
def plan_dense_gemv(
    problem: Problem,
    scaling: Scaling | None,
    is_static: bool,
    context: PlanContext,
) -> GemvTile | None:
    """Only where it has been timed against the quantiser and the product that it replaces."""
    architecture, preference = context[:2]
    block = None if scaling is None else scaling.block
    if not architecture.measured or preference.backend not in (None, "hopper"):
        return None
    if block == "column" or (is_static and isinstance(block, tuple)):
        return None
    is_crowded = problem.n > _ROWS * _PROGRAMS_AT_ONCE * architecture.processors
    in_blocks = isinstance(block, tuple)
    waits_for_row = scaling is not None and not (in_blocks or is_static) and problem.k >= _LONG_ROW
    tile = plan_gemv(architecture, problem, block, 1, is_crowded and not waits_for_row)
    # Blocks make more work for each step, which other programs hide better than early loads do.
    return tile and tile._replace(loads_ahead=not (in_blocks and is_crowded))
