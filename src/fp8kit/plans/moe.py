"""Plans for a layer of experts: whether to sort its rows, and what its products take in.

None of these rules has been timed.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from fp8kit.blocks import Block, ceil_div, next_power_of_two
from fp8kit.devices import Architecture
from fp8kit.plans.gemm import PlanContext
from fp8kit.plans.grouped import GroupedProblem, grouped_plans, plan_grouped
from fp8kit.plans.plan import Plan
from fp8kit.plans.quantize import QuantizeTile
from fp8kit.plans.tiles import TILE_SETS

_EXPERTS_FOR_A_SLOT = 4
_SHORT_K, _STAGES_FOR_SHORT_K = 1024, 4
_USUAL_ELEMENTS, _MOST_ELEMENTS = 2048, 16384  # of a tile of activations
_WARPS, _THREADS = 4, 128


def are_few(tokens: int, top_k: int, experts: int) -> bool:
    """Whether slots so seldom share an expert that sorting costs more than reading one twice."""
    return tokens == 1 or tokens * top_k * _EXPERTS_FOR_A_SLOT <= experts


@functools.lru_cache(maxsize=1024)
def plan_unsorted(grouped: GroupedProblem, context: PlanContext) -> Plan:
    """Each row is a tile of its own, so the shortest serves."""
    plan_grouped(grouped, context)  # which refuses what no kernel of ours may run
    plan = grouped_plans(grouped._replace(stacked=False), context)[0]
    assert plan.tile is not None
    if grouped.problem.k > _SHORT_K:
        return plan
    # Stages that a short loop cannot fill would keep other programs off the processor.
    return replace(plan, tile=plan.tile._replace(stages=min(plan.tile.stages, _STAGES_FOR_SHORT_K)))


@functools.lru_cache(maxsize=8192)
def plan_gated(grouped: GroupedProblem, context: PlanContext) -> Plan:
    """For gates followed by ups. If its kernel is "gated", that applies the activation too.

    This spares writing and reading the product, which counts only when experts get many rows.
    """
    plan, (m, n, *_) = plan_grouped(grouped, context), grouped.problem
    gated = gated_design(grouped, context, plan)
    if gated is None or gated.tile is None or m < grouped.groups * gated.tile.m:
        return plan
    tiles = m // gated.tile.m * ceil_div(n, gated.tile.n)
    return gated if tiles >= context.architecture.processors else plan


def gated_design(grouped: GroupedProblem, context: PlanContext, plain: Plan) -> Plan | None:
    """Half of its tile's columns are gates, and half are their ups."""
    problem, tile = grouped.problem, TILE_SETS[context.architecture.family].gated
    is_native = plain.backend == "portable" and plain.fp8_units == context.architecture.fp8_units
    if tile is None or not is_native or not (problem.a.aligned and problem.b.aligned):
        return None
    half, inner, height = tile.n // 2, problem.n // 2, problem.b.block_rows or 1
    shares_a_scale = height % half == 0 and inner % half == 0
    if problem.b.preshuffled or inner % 16 or any(depth % tile.k for depth in problem.block_depths):
        return None
    if not shares_a_scale and (problem.block_depths or height != 1):
        return None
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
