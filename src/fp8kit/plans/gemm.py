"""The plan for a product: a pure function of its operands and its context."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fp8kit.blocks import ceil_div
from fp8kit.devices import Architecture
from fp8kit.plans.hopper import hopper_designs, hopper_plans, plan_hopper, why_not_hopper
from fp8kit.plans.plan import Plan, Problem
from fp8kit.plans.portable import (
    MOST_COPIED_BYTES,
    MOST_ROWS_WITHOUT_COPIES,
    dense_designs,
    plan_portable,
    portable_plans,
    why_not_fp8_operands,
    why_not_fp8_units,
)
from fp8kit.plans.selection import Preference, select_backend
from fp8kit.plans.tiles import TILE_SETS
from fp8kit.plans.tuning import NO_TUNING, Subject, Tuning
from fp8kit.plans.vendor import VendorTrial, plan_vendor, vendor_fault, why_not_vendor_operands

# With less M * N * K and a shorter K, the launches of copies take longer than they save.
_LEAST_WORK_FOR_COPIES, _LEAST_K_FOR_COPIES = 2**28, 384


class PlanContext(NamedTuple):
    """All that a plan depends on, besides the product."""

    architecture: Architecture
    preference: Preference = Preference()
    trial: VendorTrial | None = None
    tuning: Tuning = NO_TUNING


@functools.lru_cache(maxsize=2048)
def plan_gemm(problem: Problem, context: PlanContext) -> Plan:
    architecture, preference, trial, tuning = context
    if select_backend(architecture, preference) == "reference":
        return plan_reference(preference)
    if tuned := tuning.pick(Subject("gemm", problem), candidate_plans(problem, context)):
        return tuned
    if not prefers_vendor(architecture, preference):
        return _own_plan(problem, context)

    why_not = _why_not_vendor(problem, context)
    if why_not is None:
        assert trial is not None
        return plan_vendor(trial)
    if preference.backend == "vendor":
        raise ValueError(f"backend 'vendor' cannot serve this product: {why_not}.")
    plan = _own_plan(problem, context)
    if why_not in plan.reason:
        return plan
    return replace(plan, reason=f"{plan.reason}; the vendor's library is not used ({why_not})")


def plan_reference(preference: Preference) -> Plan:
    cause = "it was asked for" if preference.backend else "there is no GPU in this call"
    return Plan("reference", False, f"plain PyTorch runs because {cause}", "matmul")


@functools.lru_cache(maxsize=64)
def may_use_vendor(architecture: Architecture, preference: Preference, tuning: Tuning) -> bool:
    """Whether plans can depend on the library's trial, which is otherwise never run."""
    tuned_to_it = preference.backend is None and tuning.uses_vendor()
    wanted = tuned_to_it or prefers_vendor(architecture, preference)
    return wanted and architecture.fp8_units and preference.fp8_units


def prefers_vendor(architecture: Architecture, preference: Preference) -> bool:
    """Where fp8kit's kernels have never been timed, the vendor's are the better guess."""
    return preference.backend == "vendor" or not (preference.backend or architecture.measured)


def candidate_plans(problem: Problem, context: PlanContext) -> Iterator[Plan]:
    """Every plan that may run this product. Tuning chooses among these alone."""
    _, preference, trial, _ = context
    if preference.backend != "vendor":
        yield from _own_candidates(problem, context)
        if copied := _worth_aligning(problem, context):
            plans = _own_candidates(_aligned(problem), context)
            yield from (_on_copies(plan, copied) for plan in plans)
    allowed = preference.backend in (None, "vendor")
    if allowed and trial is not None and _why_not_vendor(problem, context) is None:
        yield plan_vendor(trial)


def _own_candidates(problem: Problem, context: PlanContext) -> Iterator[Plan]:
    if suits_hopper(problem, context):
        yield from hopper_plans(problem, context.architecture)
    yield from portable_plans(problem, context.architecture, context.preference.fp8_units)


def shipped_plans(problem: Problem, context: PlanContext) -> list[Plan]:
    """A plan for each of fp8kit's kernels and tiles that operands of this kind can get."""
    plans = dense_designs(problem, context.architecture, context.preference.fp8_units)
    if copied := _unaligned_operands(problem, context):
        plans.append(_on_copies(shipped_plans(_aligned(problem), context)[0], copied))
    return hopper_designs(problem) + plans if suits_hopper(problem, context) else plans


def _own_plan(problem: Problem, context: PlanContext) -> Plan:
    """For M rounded up by less than a tile, so that the slow cost models see few values."""
    if copied := _worth_aligning(problem, context):
        return _on_copies(_own_plan(_aligned(problem), context), copied)
    step = 1 if problem.m <= 64 else 16 if problem.m <= 512 else 64
    plan = _cheapest(Problem(ceil_div(problem.m, step) * step, *problem[1:]), context)
    return plan if plan.unsplit_rows < problem.m else _cheapest(problem, context)


@functools.lru_cache(maxsize=4096)
def _cheapest(problem: Problem, context: PlanContext) -> Plan:
    architecture, preference = context[:2]
    if suits_hopper(problem, context):
        return plan_hopper(problem, architecture)
    plan = plan_portable(problem, architecture, preference.fp8_units)
    if plan.fp8_units and select_backend(architecture, preference) == "hopper":
        reason = f"no Hopper kernel fits ({why_not_hopper(problem)}); {plan.reason}"
        return replace(plan, reason=reason)
    return plan


def _unaligned_operands(problem: Problem, context: PlanContext) -> str:
    """Those that the FP8 units would get a byte at a time. Decoding plans make their own copies."""
    unaligned = "a" * (not problem.a.aligned) + "b" * (not problem.b.aligned)
    architecture, preference = context[:2]
    if not unaligned or why_not_fp8_units(problem, architecture, preference.fp8_units):
        return ""
    step = TILE_SETS[architecture.family].shallow.k
    return "" if any(depth % step for depth in problem.block_depths) else unaligned


def _worth_aligning(problem: Problem, context: PlanContext) -> str:
    (m, n, k), copied = problem[:3], _unaligned_operands(problem, context)
    if not copied or (m * n * k < _LEAST_WORK_FOR_COPIES and k < _LEAST_K_FOR_COPIES):
        return ""
    rows, uses = {"a": m, "b": n}, {"a": n, "b": m}
    is_reread = all(uses[name] > MOST_ROWS_WITHOUT_COPIES for name in copied)
    fits = sum(rows[name] for name in copied) * _aligned(problem).k <= MOST_COPIED_BYTES
    return copied if is_reread and fits else ""


def _aligned(problem: Problem) -> Problem:
    a, b = (
        side if side.aligned else side._replace(aligned=True, preshuffled=False)
        for side in (problem.a, problem.b)
    )
    return problem._replace(k=ceil_div(problem.k, 16) * 16, a=a, b=b)


def _on_copies(plan: Plan, copied: str) -> Plan:
    note = f"{' and '.join(copied)} must first be copied into aligned rows"
    return replace(plan, copied=copied, reason=f"{plan.reason}; {note}")


def suits_hopper(problem: Problem, context: PlanContext) -> bool:
    architecture, preference = context[:2]
    return (
        select_backend(architecture, preference) == "hopper"
        and why_not_fp8_units(problem, architecture, preference.fp8_units) is None
        and why_not_hopper(problem) is None
    )


def _why_not_vendor(problem: Problem, context: PlanContext) -> str | None:
    architecture, preference, trial, _ = context
    return (
        why_not_fp8_operands(problem, architecture, preference.fp8_units)
        or why_not_vendor_operands(problem)
        or vendor_fault(problem, trial)
    )
