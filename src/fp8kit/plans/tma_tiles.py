"""The portable product's 16-bit tiles that load by TMA on Hopper, and the time that they take.

A program that decodes must wait for its products in each step. So most tiles leave room for a
second program, which multiplies meanwhile. The constants are a least-squares fit to timings on an
H100 SXM, of the standard shapes and of 200 random ones.
"""

from __future__ import annotations

from typing import NamedTuple

from fp8kit.blocks import ceil_div
from fp8kit.devices import Architecture
from fp8kit.plans.hopper_tiles import tile_count
from fp8kit.plans.plan import Plan, Problem, ScaleStage, Tile


class TileCost(NamedTuple):
    """In microseconds, for one program."""

    ends: float  # filling its pipeline, and storing its sums
    step_alone: float
    step_shared: float  # beside others on its SM

    def step(self, programs: int) -> float:
        return self.step_alone if programs == 1 else programs * self.step_shared


def _decoding(m: int, n: int, k: int, warps: int, stages: int) -> Tile:
    return Tile(m, n, k, warps, stages, swapped=True, by_tma=True)


# The last of each is only for 16-bit activations: with FNUZ operands it spills.
DECODING: dict[ScaleStage, dict[Tile, TileCost]] = {
    "epilogue": {
        _decoding(16, 64, 256, 4, 4): TileCost(0.55, 0.569, 0.364),
        _decoding(32, 64, 256, 4, 4): TileCost(0.71, 0.594, 0.389),
        _decoding(64, 64, 128, 4, 3): TileCost(0.19, 0.549, 0.297),
        _decoding(64, 64, 256, 4, 4): TileCost(1.16, 0.709, 0.709),
        _decoding(64, 128, 128, 4, 3): TileCost(0.61, 0.776, 0.504),
        _decoding(128, 64, 128, 4, 3): TileCost(0.63, 0.670, 0.377),
        _decoding(128, 64, 256, 4, 3): TileCost(1.99, 0.972, 0.972),
        _decoding(128, 128, 64, 4, 4): TileCost(1.24, 0.633, 0.387),
        _decoding(256, 64, 64, 4, 3): TileCost(0.70, 0.632, 0.347),
    },
    "step": {
        _decoding(16, 64, 128, 4, 6): TileCost(0.47, 0.447, 0.232),
        _decoding(32, 64, 128, 4, 4): TileCost(0.47, 0.414, 0.271),
        _decoding(64, 64, 128, 4, 3): TileCost(0.15, 0.555, 0.327),
        _decoding(128, 64, 128, 4, 3): TileCost(0.39, 0.715, 0.449),
        _decoding(128, 128, 128, 8, 4): TileCost(1.89, 1.139, 1.139),
    },
}
# No codes are left: all were decoded into copies.
SIXTEEN_BIT: dict[ScaleStage, dict[Tile, TileCost]] = {
    "epilogue": {
        Tile(128, 128, 64, 8, 5, by_tma=True): TileCost(2.20, 0.302, 0.302),
        Tile(128, 256, 64, 8, 4, persistent=True, by_tma=True): TileCost(1.67, 0.593, 0.593),
    },
    "step": {Tile(128, 128, 64, 8, 5, by_tma=True): TileCost(1.51, 0.504, 0.504)},
}

_START_US = 1.67
_UNHIDDEN_US = 2.63  # of a tile's ends, which a persistent program hides unless K is split
_MEMORY_BYTES_PER_US, _L2_BYTES_PER_US = 2.53e6, 13.6e6
_INPUT_CODES_PER_US = 40.9e3  # that one SM decodes on their way to shared memory
_FILLED_PER_US = 9.59e3  # elements past the last row, which TMA is slow to fill with zeros


def launch_us(problem: Problem, architecture: Architecture, plan: Plan, splits: int) -> float:
    assert plan.tile is not None
    (m, n, k), tile, (a_bytes, b_bytes) = problem[:3], plan.tile, plan.element_bytes(problem)
    costs = (DECODING if b_bytes == 1 else SIXTEEN_BIT)[plan.scale_stage][tile]
    total = tile_count(problem, tile) * splits
    programs = ceil_div(total, architecture.processors)
    steps = ceil_div(ceil_div(k, tile.k), splits)
    # Codes leave their buffer for registers, so they need one stage less.
    shared_bytes = tile.stages * plan.step_bytes(problem) - (b_bytes == 1) * tile.n * tile.k
    resident = max(1, architecture.shared_kib * 1024 // shared_bytes)
    if splits == 1 and 1 < programs < resident:  # an early start deals them out unevenly
        programs = resident
    rounds, rest = divmod(programs, resident)

    step_us = rounds * costs.step(resident) + costs.step(rest)
    step_us += programs * (a_bytes == 1) * tile.m * tile.k / _INPUT_CODES_PER_US
    step_us = max(step_us, programs * (tile.m - m) * tile.k / _FILLED_PER_US)
    fetching = total * steps * plan.step_bytes(problem) / _L2_BYTES_PER_US
    reading = (m * a_bytes + n * b_bytes) * k / _MEMORY_BYTES_PER_US
    # The three overlap, but not perfectly: a little more than the largest.
    main_loop: float = ((steps * step_us) ** 4 + fetching**4 + reading**4) ** (1 / 4)
    ends = costs.ends + (_UNHIDDEN_US if tile.persistent and splits > 1 else 0)
    return _START_US + main_loop + programs * ends
