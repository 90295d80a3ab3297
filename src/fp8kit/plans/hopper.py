"""Plans for the two Hopper kernels: the candidate with the lowest estimated time wins."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fp8kit.blocks import Extent, ceil_div
from fp8kit.devices import Architecture
from fp8kit.plans.plan import Plan, Product, Scaling, Tile

STEP = 128  # of K, between two additions to the float32 total
SLAB = 64  # rows of one matrix instruction


class Candidate(NamedTuple):
    kernel: str
    tile: Tile
    step_us: float  # what one step costs an SM


def _skinny(rows: int, stages: int, step_us: float) -> Candidate:
    return Candidate("skinny", Tile(rows, SLAB, STEP, 4, stages), step_us)


def _persistent(rows: int, cols: int, stages: int, step_us: float) -> Candidate:
    return Candidate("persistent", Tile(rows, cols, STEP, 4 * rows // SLAB, stages), step_us)


# The costs here are a least-squares fit of `_estimate_us` to timings on an H100 SXM. Tiles up to
# 64x64 leave half an SM's shared memory free, so that the next kernel can start beside them.
CANDIDATES: dict[Scaling, tuple[Candidate, ...]] = {
    "epilogue": (
        _skinny(16, 8, 0.183),
        _skinny(32, 8, 0.197),
        _skinny(64, 6, 0.203),
        _persistent(64, 64, 6, 0.165),
        _persistent(128, 64, 8, 0.181),
        _persistent(192, 64, 6, 0.250),
        _persistent(128, 128, 6, 0.325),
        _persistent(192, 128, 4, 0.509),
    ),
    "step": (
        _skinny(16, 8, 0.227),
        _skinny(32, 8, 0.274),
        _persistent(64, 64, 6, 0.200),
        _persistent(128, 64, 8, 0.267),
        _persistent(192, 64, 6, 0.387),
        _persistent(128, 128, 5, 0.395),
        _persistent(192, 128, 4, 0.561),
    ),
}
# Where each column has a scale of its own at each step. These costs are from one large shape.
WITH_COLUMN_SCALES = (
    _persistent(64, 64, 6, 0.21),
    _persistent(128, 128, 5, 0.53),
    _persistent(192, 128, 4, 0.76),
)
_FEW_GROUPS = _persistent(64, 64, 12, 0.2)  # with fewer stages it cannot keep the memory busy
_START_US = {"skinny": 1.53, "persistent": 2.14}
_MEMORY_BYTES_PER_US, _L2_BYTES_PER_US = 2.75e6, 12.4e6
_OUTPUTS_PER_US = 18.5e3  # that one SM scales and stores
_SUM_START_US, _PART_BYTES_PER_US = 1.02, 2.14e6

_MOST_SPLITS, _FEWEST_STEPS_IN_A_SPLIT = 8, 8
MOST_SKINNY_ROWS = 320


def hopper_obstacle(product: Product) -> str | None:
    """Why neither Hopper kernel takes operands that the FP8 units could, or None if one does."""
    if product.k == 0:
        return "K is 0"
    if not (product.a.aligned and product.b.aligned):
        return "K is not contiguous, or K or a row's address is no multiple of 16"
    if product.a.preshuffled or product.b.preshuffled:
        return "the codes are preshuffled"
    if max(product.m, product.n, product.k) >= 2**31 - 2**16:
        return "a dimension is too long for 32-bit tile coordinates"
    if any(depth % STEP for depth in product.block_depths):
        return f"scales change along K at no multiple of {STEP}"
    return None


def plan_hopper(product: Product, architecture: Architecture) -> Plan:
    candidate, splits = min(
        _options(product, architecture.processors),
        key=lambda option: _estimate_us(product, architecture.processors, *option),
    )
    return _plan(product, candidate, splits)


def hopper_plans(product: Product, architecture: Architecture) -> list[Plan]:
    """Every plan worth weighing for a product of this size."""
    options = dict.fromkeys(_options(product, architecture.processors))
    return [_plan(product, *option) for option in options]


def hopper_designs(product: Product) -> list[Plan]:
    """A plan for each tile that can take operands of this kind, whatever their size."""
    return [_plan(product, candidate, 1) for candidate in _candidates(product)]


def grouped_designs(product: Product) -> list[Plan]:
    """From the smallest tile to the largest."""
    *_, square, tall = _candidates(product)
    # With unaligned rows of results, three consumers would spill.
    chosen = [_FEW_GROUPS, square] + [tall] * (product.n % 16 == 0)
    return [_plan(product, candidate, 1) for candidate in chosen]


def scales_each_column(block_rows: Extent) -> bool:
    """Whether the blocks of `b` can end inside a tile."""
    return (block_rows or STEP) % STEP != 0


def _candidates(product: Product) -> tuple[Candidate, ...]:
    if product.block_depths and scales_each_column(product.b.block_rows):
        return WITH_COLUMN_SCALES
    return CANDIDATES[_scaling(product)]


def _scaling(product: Product) -> Scaling:
    return "step" if product.block_depths else "epilogue"


def _plan(product: Product, candidate: Candidate, splits: int) -> Plan:
    reason = "aligned OCP operands on sm90's FP8 units"
    return Plan("hopper", True, reason, candidate.kernel, candidate.tile, splits, _scaling(product))


def _options(product: Product, processors: int) -> Iterator[tuple[Candidate, int]]:
    skinny_rows = 16 if product.m <= 16 else 32 if product.m <= 32 else 64
    most_splits = min(_MOST_SPLITS, ceil_div(product.k, STEP) // _FEWEST_STEPS_IN_A_SPLIT)
    for candidate in _candidates(product):
        # K is split only to fill SMs that would be idle. Each takes two skinny programs.
        program_counts = [0, 2 * processors // 3, processors]
        if candidate.kernel == "skinny":
            if candidate.tile.m != skinny_rows or product.m > MOST_SKINNY_ROWS:
                continue
            program_counts.append(2 * processors)
        tiles = max(1, _tile_count(product, candidate.tile))
        for programs in program_counts:
            yield candidate, max(1, min(programs // tiles, most_splits))


def _tile_count(product: Product, tile: Tile) -> int:
    return ceil_div(product.m, tile.m) * ceil_div(product.n, tile.n)


def _estimate_us(product: Product, processors: int, candidate: Candidate, splits: int) -> float:
    m, n, k, tile = product.m, product.n, product.k, candidate.tile
    waves = ceil_div(_tile_count(product, tile) * splits, processors)
    multiplying = waves * ceil_div(ceil_div(k, STEP), splits) * candidate.step_us
    fetching = _tile_count(product, tile) * (tile.m + tile.n) * k / _L2_BYTES_PER_US
    reading = (m + n) * k / _MEMORY_BYTES_PER_US
    # The three overlap, but not perfectly: a little more than the largest.
    main_loop: float = (multiplying**4 + fetching**4 + reading**4) ** (1 / 4)
    storing = waves * tile.m * tile.n / _OUTPUTS_PER_US
    summing = _SUM_START_US + 4 * splits * m * n / _PART_BYTES_PER_US if splits > 1 else 0
    return _START_US[candidate.kernel] + main_loop + storing + summing
