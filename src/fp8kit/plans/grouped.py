"""Plans for grouped products. Group sizes stay on the device, so only their mean is known."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

from fp8kit.blocks import ceil_div
from fp8kit.devices import Architecture
from fp8kit.plans import hopper
from fp8kit.plans.gemm import PlanContext, plan_reference, suits_hopper
from fp8kit.plans.plan import Plan, Problem
from fp8kit.plans.portable import portable_designs
from fp8kit.plans.portable_cost import estimate_us
from fp8kit.plans.selection import select_backend
from fp8kit.plans.tuning import Subject

BLOCK = 128  # rows to which groups are padded where they are summed over
_ALIGNMENT = 16


class GroupedProblem(NamedTuple):
    """`problem` has the sizes of all groups together along `axis`, and of one along the others."""

    problem: Problem
    groups: int
    axis: Literal["m", "k"]
    stacked: bool = True  # the groups' matrices are rows of one, which 32 bits can count


def padded_rows(rows: int, groups: int | None) -> int:
    """The length of a transposed matrix's rows, which is enough whatever the offsets are.

    Each group takes the fewest whole blocks that hold it, and at least one. Zeros fill them up.
    """
    if groups is None:
        return ceil_div(rows, _ALIGNMENT) * _ALIGNMENT
    return (rows // BLOCK + groups) * BLOCK


def most_tiles(rows: int, groups: int, tile: int) -> int:
    """Of `tile` rows, whatever the offsets are."""
    return min(rows, rows // tile + groups)


@functools.lru_cache(maxsize=8192)
def plan_grouped(grouped: GroupedProblem, context: PlanContext) -> Plan:
    usual = untuned_grouped(grouped, context)
    if usual.tile is None or grouped.axis == "k":
        return usual
    subject = Subject("grouped_gemm", *grouped[:2])
    return context.tuning.choose(subject, usual, grouped_candidates(grouped, context))


@functools.lru_cache(maxsize=8192)
def untuned_grouped(grouped: GroupedProblem, context: PlanContext) -> Plan:
    architecture, preference = context[:2]
    if select_backend(architecture, preference) == "reference":
        return plan_reference(preference)
    if preference.backend == "vendor":
        raise ValueError(
            "backend 'vendor' cannot serve a grouped product: torch._scaled_mm would need the "
            "group sizes on the host."
        )
    plans = grouped_plans(grouped, context)
    if plans[0].backend == "hopper":
        return _choose_on_hopper(grouped, architecture, plans)
    return min(plans, key=lambda plan: _cost(grouped, architecture, plan))


def grouped_candidates(grouped: GroupedProblem, context: PlanContext) -> Iterator[Plan]:
    """What tuning chooses among: on Hopper the portable tiles too."""
    yield from (plans := grouped_plans(grouped, context))
    if plans[0].backend == "hopper":
        yield from grouped_plans(grouped._replace(stacked=False), context)


def grouped_plans(grouped: GroupedProblem, context: PlanContext) -> list[Plan]:
    """A plan for each tile that operands of this kind can get, whatever their size."""
    architecture, preference = context[:2]
    problem = grouped.problem
    if grouped.stacked and suits_hopper(problem, context):
        designs = hopper.grouped_designs(problem, grouped.axis == "m")
        return [replace(plan, kernel="grouped") for plan in designs]
    designs = portable_designs(problem, architecture, preference.fp8_units)
    # Along K the output is a weight, and so never as short as the tiles for a few tokens.
    least_rows = 64 if grouped.axis == "k" else 0
    return [
        replace(plan, kernel="grouped")
        for plan in designs
        if not plan.copied and plan.tile is not None and plan.tile.m >= least_rows
    ] or [replace(designs[0], kernel="grouped")]


def _choose_on_hopper(
    grouped: GroupedProblem, architecture: Architecture, plans: list[Plan]
) -> Plan:
    """A short group waits for its weights, which a second tile would read again. So a tile holds a
    group with room to spare, or is as large as fills the SMs."""
    problem, groups = grouped.problem, max(1, grouped.groups)
    if grouped.axis == "m":
        groups = max(1, min(groups, problem.m))
    rows = problem.m // groups if grouped.axis == "m" else problem.m
    needed = rows * 4 // 3 if grouped.axis == "m" else rows
    for smaller, larger in itertools.pairwise(plans):
        assert smaller.tile is not None
        assert larger.tile is not None
        tiles = groups * ceil_div(rows, larger.tile.m) * ceil_div(problem.n, larger.tile.n)
        is_largest = larger.tile.m * larger.tile.n > BLOCK * BLOCK
        if tiles < architecture.processors * (1.5 if is_largest else 1):
            return smaller
        if smaller is not plans[0] and needed <= smaller.tile.m:
            return smaller
        if is_largest and grouped.axis == "m" and problem.k <= 2 * BLOCK:  # mostly storing
            return smaller
    return plans[-1]


def _cost(grouped: GroupedProblem, architecture: Architecture, plan: Plan) -> float:
    """The time of a dense product with as many tiles and steps."""
    assert plan.tile is not None
    problem, groups = grouped.problem, max(1, grouped.groups)
    if grouped.axis == "k":
        rows = ceil_div(problem.m, plan.tile.m) * plan.tile.m * groups
        problem = problem._replace(m=rows, k=problem.k // groups)
    else:
        # On average a group leaves half a tile unused, and a small one more.
        used = min(groups, problem.m)
        rows = max(used * plan.tile.m, problem.m + used * plan.tile.m // 2)
        problem = problem._replace(m=rows)
    return estimate_us(problem, architecture, plan)
