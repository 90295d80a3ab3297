"""The portable product's 16-bit tiles that load by TMA on Hopper, and the time that they take.

A program that decodes must wait for its products in each step. So most tiles leave room for a
second program, which multiplies meanwhile. The constants are a least-squares fit to timings on an
H100 SXM, of the standard shapes and of as many random ones.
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
        _decoding(16, 64, 256, 4, 4): TileCost(0.48, 0.537, 0.357),
        _decoding(32, 64, 256, 4, 4): TileCost(0.58, 0.542, 0.390),
        _decoding(64, 64, 128, 4, 3): TileCost(0.07, 0.503, 0.319),
        _decoding(128, 64, 128, 4, 3): TileCost(0.62, 0.694, 0.462),
        _decoding(128, 128, 64, 4, 4): TileCost(1.25, 0.662, 0.386),
        _decoding(256, 64, 64, 4, 3): TileCost(0.46, 0.674, 0.432),
    },
    "step": {
        _decoding(16, 64, 128, 4, 6): TileCost(0.75, 0.376, 0.208),
        _decoding(32, 64, 128, 4, 4): TileCost(0.45, 0.392, 0.236),
        _decoding(64, 64, 128, 4, 3): TileCost(0.13, 0.536, 0.361),
        _decoding(128, 64, 128, 4, 3): TileCost(0.46, 0.723, 0.503),
        _decoding(128, 128, 128, 8, 4): TileCost(2.48, 1.044, 1.044),
    },
}
# No codes are left: all were decoded into copies.
SIXTEEN_BIT: dict[ScaleStage, dict[Tile, TileCost]] = {
    "epilogue": {
        Tile(128, 128, 64, 8, 5, by_tma=True): TileCost(1.77, 0.333, 0.333),
        Tile(128, 256, 64, 8, 4, persistent=True, by_tma=True): TileCost(1.29, 0.597, 0.597),
    },
    "step": {Tile(128, 128, 64, 8, 5, by_tma=True): TileCost(2.47, 0.449, 0.449)},
}

_START_US = 2.41
_UNHIDDEN_US = 2.24  # of a tile's ends, which a persistent program hides unless K is split
_MEMORY_BYTES_PER_US, _L2_BYTES_PER_US = 2.94e6, 12.3e6
_INPUT_CODES_PER_US = 53.9e3  # that one SM decodes on their way to shared memory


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
    rounds, rest = divmod(programs, resident)

    step_us = rounds * costs.step(resident) + costs.step(rest)
    step_us += programs * (a_bytes == 1) * tile.m * tile.k / _INPUT_CODES_PER_US
    fetching = total * steps * plan.step_bytes(problem) / _L2_BYTES_PER_US
    reading = (m * a_bytes + n * b_bytes) * k / _MEMORY_BYTES_PER_US
    # The three overlap, but not perfectly: a little more than the largest.
    main_loop: float = ((steps * step_us) ** 4 + fetching**4 + reading**4) ** (1 / 4)
    ends = costs.ends + (_UNHIDDEN_US if tile.persistent and splits > 1 else 0)
    return _START_US + main_loop + programs * ends
