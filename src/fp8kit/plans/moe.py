"""Plans for a layer of experts: whether to sort its rows, and what its products take in."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

from fp8kit.activations import Activation
from fp8kit.blocks import Block, ceil_div, next_power_of_two
from fp8kit.devices import Architecture
from fp8kit.plans.gemm import PlanContext
from fp8kit.plans.gemv import GemvTile, plan_gemv
from fp8kit.plans.grouped import GroupedProblem, grouped_candidates, untuned_grouped
from fp8kit.plans.hopper import scales_each_column
from fp8kit.plans.hopper_tiles import GATED, SLAB
from fp8kit.plans.plan import Plan, Problem
from fp8kit.plans.quantize import QuantizeTile
from fp8kit.plans.tiles import TILE_SETS, needs_more_registers
from fp8kit.plans.tuning import Subject

SORTED = Plan("portable", False, "each expert is read once for all its rows", "sort")
UNSORTED = Plan("portable", False, "few slots share an expert", "gemv")
ROUTINGS = SORTED, UNSORTED
GATED_BLOCK = (1, GATED.n // 2)  # the activations that one gated tile holds of a row

_MOST_UNSORTED_SLOTS, _MOST_TUNED_SLOTS = 32, 128
_MOST_GATHERS = 6  # of a row
_USUAL_ELEMENTS, _MOST_ELEMENTS = 2048, 16384  # of a tile of activations
_WARPS, _THREADS = 4, 128


@functools.lru_cache(maxsize=8192)
def plan_few_tokens(
    problems: tuple[GroupedProblem, GroupedProblem],
    blocks: tuple[Block | None, ...],
    tokens: int,
    context: PlanContext,
) -> tuple[GemvTile, GemvTile] | None:
    """GEMVs, if slots so seldom share an expert that sorting costs more than reading one twice."""
    (first, experts, *_), (second, *_) = problems
    if tokens > 1 and first.m > _MOST_TUNED_SLOTS:
        return None
    if "tensor" in blocks or untuned_grouped(problems[0], context).tile is None:
        return None
    activating = plan_gemv(context.architecture, first, blocks[0], 1)
    combining = plan_gemv(context.architecture, second, blocks[1], first.m // tokens)
    if not (activating and combining):
        return None
    are_few = tokens == 1 or first.m <= min(experts // 2, _MOST_UNSORTED_SLOTS)
    usual, subject = UNSORTED if are_few else SORTED, Subject("routing", first, experts)
    routing = context.tuning.choose(subject, usual, ROUTINGS)
    return (activating, combining) if routing.kernel == UNSORTED.kernel else None


@functools.lru_cache(maxsize=8192)
def plan_gate_up(
    grouped: GroupedProblem, may_gate: bool, block: Block | None, context: PlanContext
) -> Plan:
    """With `may_gate` its gates are followed by its ups, and a "gated" kernel can activate them.

    That spares writing and reading the product, which counts only when experts get many rows.
    """
    plan, problem = untuned_grouped(grouped, context), grouped.problem
    if plan.tile is None:
        return plan
    gated = gated_design(grouped, block, context, plan) if may_gate else None
    if gated is not None and gated.tile is not None:
        least_rows = gated.tile.m
        if plan.backend == "hopper":  # whose plain tiles waste less at a group's end
            spares_a_copy = plan.tile.m > SLAB and _gains_by_gathering(gated, problem)
            least_rows = 0 if spares_a_copy else 2 * gated.tile.m
        tiles = problem.m // gated.tile.m * ceil_div(problem.n, gated.tile.n)
        if problem.m >= grouped.groups * least_rows and tiles >= context.architecture.processors:
            plan = gated
    return context.tuning.choose(
        Subject("gate_up", *grouped[:2]),
        replace(plan, gathers=_gains_by_gathering(plan, problem)),
        gate_up_candidates(grouped, may_gate, block, context),
    )


def gate_up_candidates(
    grouped: GroupedProblem, may_gate: bool, block: Block | None, context: PlanContext
) -> Iterator[Plan]:
    plain = list(grouped_candidates(grouped, context))
    gated = gated_design(grouped, block, context, plain[0]) if may_gate else None
    for plan in [*plain, gated] if gated else plain:
        gathers = can_gather(plan, grouped.problem)
        yield replace(plan, gathers=gathers)
        if gathers and plan.backend == "hopper":  # where a copy lets TMA load the rows
            yield plan


def can_gather(plan: Plan, problem: Problem) -> bool:
    """Hopper's feeder has too few registers beside three consumers or two wide ones, and at each
    step it copies one scale of the weights, not one for each column."""
    if plan.backend != "hopper" or plan.tile is None:
        return plan.backend == "portable"
    if plan.scale_stage == "step" and scales_each_column(problem.b.block_rows):
        return False
    return plan.kernel == "gated" or max(plan.tile[:2]) <= 2 * SLAB


def _gains_by_gathering(plan: Plan, problem: Problem) -> bool:
    """On Hopper it is slower than TMA, and each column of tiles pays for it again. A copy is paid
    for once. Short tiles wait for their weights anyway."""
    if plan.backend != "hopper" or plan.tile is None or not can_gather(plan, problem):
        return can_gather(plan, problem)
    return plan.tile.m == SLAB or problem.n <= _MOST_GATHERS * plan.tile.n


def gated_design(
    grouped: GroupedProblem, block: Block | None, context: PlanContext, plain: Plan
) -> Plan | None:
    """Half of its tile's columns are gates, and half are their ups. `block` is the result's."""
    problem, tile = grouped.problem, TILE_SETS[context.architecture.family].gated
    if plain.backend == "hopper":  # which has no shared memory for floats beside step scales
        has_room = block == GATED_BLOCK or not problem.block_depths
        tile = GATED if has_room and problem.out_dtype.itemsize == 2 else None
    is_native = plain.tile is not None and plain.fp8_units == context.architecture.fp8_units
    if tile is None or not is_native or not (problem.a.aligned and problem.b.aligned):
        return None
    half, inner, height = tile.n // 2, problem.n // 2, problem.b.block_rows or 1
    shares_a_scale = height % half == 0 and inner % half == 0
    if problem.b.preshuffled or inner % 16 or any(depth % tile.k for depth in problem.block_depths):
        return None
    if not shares_a_scale and (problem.block_depths or height != 1):
        return None
    if context.architecture.family == "cdna4" and needs_more_registers():
        tile = tile._replace(stages=1)
    return replace(plain, kernel="gated", tile=tile)


@functools.lru_cache(maxsize=1024)
def plan_activation(cols: int, block: Block | None) -> QuantizeTile | None:
    """A tile's row is one `block`, or any stretch without one. None if no tile holds the block."""
    width = next_power_of_two(cols)
    if block is None:
        width = min(width, _USUAL_ELEMENTS // 2)
    elif isinstance(block, tuple) and block[1] < cols:
        width = block[1]
    if width > _MOST_ELEMENTS or width.bit_count() != 1:
        return None
    rows = min(64, max(1, _USUAL_ELEMENTS // width))
    return QuantizeTile(rows, width, min(16, max(_WARPS, width // 512)), block is not None)


def plan_measuring_gradients(architecture: Architecture, activation: Activation) -> QuantizeTile:
    """One warp, so that the maxima of its rows and its columns need no barrier."""
    heavy = ("gelu", "gelu_tanh") if needs_more_registers() else ("gelu",)
    is_light = (
        architecture.measured and activation.function not in heavy and not activation.interleaved
    )
    has_registers = is_light or TILE_SETS[architecture.family].lanes == 64
    return QuantizeTile(16, 64 if has_registers else 32, 1, False, stages=1 + architecture.measured)


@functools.lru_cache(maxsize=256)
def plan_mixing(
    architecture: Architecture, top_k: int, element_bytes: int, is_crowded: bool
) -> QuantizeTile:
    """Some slots of one token. A thread has all of them, so their sum needs no other thread."""
    choices = min(next_power_of_two(top_k), 2 if is_crowded else 8)
    return QuantizeTile(
        choices,
        _THREADS * 16 // element_bytes,
        _THREADS // TILE_SETS[architecture.family].lanes,
        False,
    )
