"""Plans for the two Hopper kernels: the candidate with the lowest estimated time wins."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from fp8kit.blocks import Extent, ceil_div
from fp8kit.devices import Architecture
from fp8kit.plans.hopper_tiles import (
    CANDIDATES,
    FOR_FEW_GROUPS,
    FOR_SHORT_GROUPS,
    SLAB,
    STEP,
    TOO_LONG_FOR_TMA,
    WITH_COLUMN_SCALES,
    Candidate,
    estimate_us,
    tile_count,
)
from fp8kit.plans.plan import Plan, Problem, ScaleStage

MOST_SKINNY_ROWS, _MOST_TUNED_SKINNY_ROWS = 128, 320
_MOST_SPLITS, _FEWEST_STEPS_IN_A_SPLIT = 8, 8
_MOST_VARIANTS = 9  # for one layer, which also compiles a GEMV, a quantiser and a sum
# At which a layer's variants are weighed. At the last none is split, so one for any M remains.
_USUAL_ROWS = (16, 24, *sorted({64 * round(2 ** (i / 4)) for i in range(33)}), 65536)


class _Variant(NamedTuple):
    """What is compiled: the kernel that writes parts is not the one that writes the result."""

    split: bool
    candidate: Candidate


def why_not_hopper(problem: Problem) -> str | None:
    """Why neither Hopper kernel takes operands that the FP8 units could, or None if one does."""
    if problem.k == 0:
        return "K is 0"
    if not (problem.a.aligned and problem.b.aligned):
        return "K is not contiguous, or K or a row's address is no multiple of 16"
    if problem.a.preshuffled or problem.b.preshuffled:
        return "the codes are preshuffled"
    if max(problem.m, problem.n, problem.k) >= TOO_LONG_FOR_TMA:
        return "a dimension is too long for 32-bit tile coordinates"
    if any(depth % STEP for depth in problem.block_depths):
        return f"scales change along K at no multiple of {STEP}"
    return None


def plan_hopper(problem: Problem, architecture: Architecture) -> Plan:
    processors = architecture.processors
    allowed = _shortlist(problem._replace(m=0), processors)
    candidate, splits = min(
        (each for each in _options(problem, processors) if _variant(*each) in allowed),
        key=lambda option: estimate_us(problem, processors, *option),
    )
    return _plan(problem, candidate, splits)


@functools.lru_cache(maxsize=1024)
def plan_joined(problem: Problem, architecture: Architecture) -> Plan | None:
    """For weights side by side, which only the skinny kernel takes. Up to one slab of rows, no
    other kernel gains as much as a further launch costs."""
    processors = architecture.processors
    options = [each for each in _options(problem, processors) if each[0].kernel == "skinny"]
    if problem.m > SLAB or not options:
        return None
    return _plan(problem, *min(options, key=lambda each: estimate_us(problem, processors, *each)))


def hopper_plans(problem: Problem, architecture: Architecture) -> list[Plan]:
    """Every plan worth weighing for a product of this size."""
    options = dict.fromkeys(_options(problem, architecture.processors, for_tuning=True))
    return [_plan(problem, *option) for option in options]


def hopper_designs(problem: Problem) -> list[Plan]:
    """A plan for each tile that can take operands of this kind, whatever their size."""
    return [_plan(problem, candidate, 1) for candidate in _candidates(problem)]


def grouped_designs(problem: Problem, along_m: bool) -> list[Plan]:
    """From the smallest tile to the largest."""
    by_size = {each.tile[:2]: each for each in _candidates(problem)}
    chosen = [FOR_FEW_GROUPS, *[FOR_SHORT_GROUPS] * along_m, by_size[128, 128]]
    if problem.n % 16 == 0:  # with unaligned rows of results, a larger tile would spill
        chosen.append(by_size[192, 128])
        fits = -problem.n % 192 <= problem.n // 25  # it wastes few columns
        if along_m and fits and (128, 192) in by_size:
            chosen.append(by_size[128, 192])
    return [_plan(problem, candidate, 1) for candidate in chosen]


def scales_each_column(block_rows: Extent) -> bool:
    """Whether the blocks of `b` can end inside a tile."""
    return (block_rows or STEP) % STEP != 0


def _candidates(problem: Problem) -> tuple[Candidate, ...]:
    if problem.block_depths and scales_each_column(problem.b.block_rows):
        return WITH_COLUMN_SCALES
    return CANDIDATES[_scale_stage(problem)]


def _scale_stage(problem: Problem) -> ScaleStage:
    return "step" if problem.block_depths else "epilogue"


def _plan(problem: Problem, candidate: Candidate, splits: int) -> Plan:
    reason = "aligned OCP operands on sm90's FP8 units"
    return Plan(
        "hopper", True, reason, candidate.kernel, candidate.tile, splits, _scale_stage(problem)
    )


def _options(
    problem: Problem, processors: int, for_tuning: bool = False
) -> Iterator[tuple[Candidate, int]]:
    skinny_rows = 16 if problem.m <= 16 else 32 if problem.m <= 32 else 64
    most_skinny_rows = _MOST_TUNED_SKINNY_ROWS if for_tuning else MOST_SKINNY_ROWS
    most_splits = min(_MOST_SPLITS, ceil_div(problem.k, STEP) // _FEWEST_STEPS_IN_A_SPLIT)
    for candidate in _candidates(problem):
        # K is split only to fill SMs that would be idle. Each takes two skinny programs.
        program_counts = [0, 2 * processors // 3, processors]
        if candidate.kernel == "skinny":
            if candidate.tile.m != skinny_rows or problem.m > most_skinny_rows:
                continue
            program_counts.append(2 * processors)
            if not for_tuning:  # two thirds are seldom faster, though the estimate may say so
                del program_counts[1]
        tiles = max(1, tile_count(problem, candidate.tile))
        for programs in program_counts:
            splits = max(1, min(programs // tiles, most_splits))
            if candidate.paired in (None, tiles * splits > processors):
                yield candidate, splits


def _variant(candidate: Candidate, splits: int) -> _Variant:
    return _Variant(splits > 1, candidate)


@functools.lru_cache(maxsize=1024)
def _shortlist(layer: Problem, processors: int) -> frozenset[_Variant]:
    """The variants that a layer may use, so that a changing M does not keep compiling kernels."""
    rankings = [_ranking(layer._replace(m=m), processors) for m in _USUAL_ROWS]
    # Of those that would not be missed, split and then small ones go first.
    variants = [_Variant(split, each) for split in (True, False) for each in _candidates(layer)]
    while len(variants) > _MOST_VARIANTS:
        losses = dict.fromkeys(variants, 0.0)
        for ranking in rankings:
            (best, time), *others = ranking.items()
            # Squared, since one large loss is felt more than several small ones.
            losses[best] += (others[0][1] / time - 1) ** 2 if others else math.inf
        spared = min(variants, key=losses.__getitem__)
        variants.remove(spared)
        for ranking in rankings:
            ranking.pop(spared, None)
    return frozenset(variants)


def _ranking(problem: Problem, processors: int) -> dict[_Variant, float]:
    """The best time of each variant that can run the product, from the fastest."""
    options = dict.fromkeys(_options(problem, processors))
    times = sorted((estimate_us(problem, processors, *each), each) for each in options)
    ranking: dict[_Variant, float] = {}
    for time, option in times:
        ranking.setdefault(_variant(*option), time)
    return ranking
