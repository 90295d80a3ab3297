"""The tiles of the two Hopper kernels, and an estimate of the time that a product takes on each.

The constants are a least-squares fit of `estimate_us` to timings on an H100 SXM, of the standard
shapes and of 900 random ones.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from fp8kit.blocks import ceil_div
from fp8kit.plans.plan import Problem, ScaleStage, Tile

STEP = 128  # of K, between two additions to the float32 total
SLAB = 64  # rows of one matrix instruction
TOO_LONG_FOR_TMA = 2**31 - 2**16  # its coordinates have 32 bits
# From this M * N * K on, about 35 microseconds, a product waits for the kernel before it to end.
# Starting early saves one microsecond, but after a quantiser it costs up to a quarter more time,
# probably since programs that share operands are then no longer dealt to neighbouring SMs.
LONG_PRODUCT = 24 * 10**9


class Candidate(NamedTuple):
    kernel: str
    tile: Tile
    step_us: float = math.nan  # what one step costs an SM, unless the tile is chosen by rule
    paired: bool | None = None  # whether it serves more programs than SMs, or fewer; None for both


def _skinny(rows: int, stages: int, step_us: float, paired: bool | None = None) -> Candidate:
    return Candidate("skinny", Tile(rows, SLAB, STEP, 4, stages), step_us, paired)


def _persistent(rows: int, cols: int, stages: int, step_us: float = math.nan) -> Candidate:
    return Candidate("persistent", Tile(rows, cols, STEP, 4 * rows // SLAB, stages), step_us)


# Programs that start while a quantiser runs are dealt unevenly: some SMs get two, and others none.
# So tiles of 32 rows and more take over half an SM's shared memory, unless they must run in pairs.
# Widths that are no power of two fill a last wave that would otherwise be half empty.
# With a single row of tiles, as block scales often have, more than 8 stages are up to 10% slower.
CANDIDATES: dict[ScaleStage, tuple[Candidate, ...]] = {
    "epilogue": (
        _skinny(16, 8, 0.144),
        _skinny(32, 8, 0.204, paired=True),
        _skinny(32, 11, 0.166, paired=False),
        _skinny(64, 6, 0.257, paired=True),
        _skinny(64, 8, 0.216, paired=False),
        _persistent(64, 64, 12, 0.131),
        _persistent(64, 80, 11, 0.163),
        _persistent(64, 96, 10, 0.171),
        _persistent(64, 128, 8, 0.183),
        _persistent(128, 64, 8, 0.197),
        _persistent(128, 80, 7, 0.282),
        _persistent(128, 96, 6, 0.313),
        _persistent(192, 64, 6, 0.290),
        _persistent(128, 128, 6, 0.325),
        _persistent(128, 160, 5, 0.440),
        _persistent(128, 192, 4, 0.492),
        _persistent(192, 128, 4, 0.477),
    ),
    "step": (
        _skinny(16, 8, 0.179),
        _skinny(32, 8, 0.433, paired=True),
        _skinny(32, 11, 0.279, paired=False),
        _persistent(64, 64, 8, 0.155),
        _persistent(64, 96, 7, 0.223),
        _persistent(64, 128, 8, 0.188),
        _persistent(128, 64, 8, 0.244),
        _persistent(192, 64, 6, 0.330),
        _persistent(128, 128, 5, 0.369),
        _persistent(128, 160, 5, 0.450),
        _persistent(128, 192, 4, 0.508),
        _persistent(192, 128, 4, 0.500),
    ),
}
# Where each column has a scale of its own at each step. These costs are from one large shape.
WITH_COLUMN_SCALES = (
    _persistent(64, 64, 8, 0.21),
    _persistent(128, 128, 5, 0.53),
    _persistent(192, 128, 4, 0.76),
)
FOR_FEW_GROUPS = _persistent(64, 64, 12)  # with fewer stages it cannot keep the memory busy
FOR_SHORT_GROUPS = _persistent(64, 128, 8)
GATED = _persistent(128, 256, 4).tile

_START_US = {"skinny": 1.76, "persistent": 2.60}
_MEMORY_BYTES_PER_US, _L2_BYTES_PER_US = 2.65e6, 17.7e6
_OUTPUTS_PER_US = 20.0e3  # that one SM scales and stores
_SKINNY_PAIR = 1.27  # the time of two skinny programs that share an SM, over that of one
# Tiles of one slab need more from L2 than it can give, unless neighbours ask for the same bytes at
# the same time. Over several waves they drift apart, and lose this share for each element of K.
_DRIFT = 1e-5
_SUM_START_US = 0.50
_PART_BYTES_PER_US = {"skinny": 1.46e6, "persistent": 1.08e6}


def tile_count(problem: Problem, tile: Tile) -> int:
    return ceil_div(problem.m, tile.m) * ceil_div(problem.n, tile.n)


def estimate_us(problem: Problem, processors: int, candidate: Candidate, splits: int) -> float:
    (m, n, k), (kernel, tile, step_us, _) = problem[:3], candidate
    tiles = tile_count(problem, tile)
    waves = ceil_div(tiles * splits, processors)
    turns = ceil_div(waves, 2) * _SKINNY_PAIR if kernel == "skinny" and waves > 1 else waves
    multiplying = turns * ceil_div(ceil_div(k, STEP), splits) * step_us
    if kernel == "persistent" and tile.m == SLAB < m and waves > 1:
        multiplying *= 1 + k * _DRIFT
    fetching = tiles * (tile.m + tile.n) * k / _L2_BYTES_PER_US
    reading = (m + n) * k / _MEMORY_BYTES_PER_US
    # The three overlap, but not perfectly: a little more than the largest.
    main_loop: float = (multiplying**4 + fetching**4 + reading**4) ** (1 / 4)
    storing = waves * tile.m * tile.n / _OUTPUTS_PER_US
    summing = _SUM_START_US + 4 * splits * m * n / _PART_BYTES_PER_US[kernel] if splits > 1 else 0
    return _START_US[kernel] + main_loop + storing + summing
