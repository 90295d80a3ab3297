"""The plan for a product: a pure function of its operands and its situation."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from fp8kit.devices import Architecture
from fp8kit.plans.hopper import hopper_designs, hopper_obstacle, hopper_plans, plan_hopper
from fp8kit.plans.plan import Plan, Product
from fp8kit.plans.portable import (
    fp8_units_obstacle,
    operand_obstacle,
    plan_portable,
    portable_designs,
    portable_plans,
)
from fp8kit.plans.selection import Preference, select_backend
from fp8kit.plans.tuning import NO_TUNING, Tuning
from fp8kit.plans.vendor import VendorTrial, plan_vendor, vendor_fault, vendor_obstacle


class Situation(NamedTuple):
    """All that a plan depends on, besides the product."""

    architecture: Architecture
    preference: Preference = Preference()
    trial: VendorTrial | None = None
    tuning: Tuning = NO_TUNING


@functools.lru_cache(maxsize=8192)
def plan_gemm(product: Product, situation: Situation) -> Plan:
    architecture, preference, trial, tuning = situation
    if select_backend(architecture, preference) == "reference":
        return plan_reference(preference)
    if tuned := tuning.pick(product, candidate_plans(product, situation)):
        return replace(tuned, reason=f"fp8kit tune found it fastest; {tuned.reason}")
    if not prefers_vendor(architecture, preference):
        return _own_plan(product, situation)

    objection = _objection_to_vendor(product, situation)
    if objection is None:
        assert trial is not None
        return plan_vendor(trial)
    if preference.backend == "vendor":
        raise ValueError(f"backend 'vendor' cannot serve this product: {objection}.")
    plan = _own_plan(product, situation)
    if objection in plan.reason:
        return plan
    return replace(plan, reason=f"{plan.reason}; the vendor's library is not used ({objection})")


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


def candidate_plans(product: Product, situation: Situation) -> Iterator[Plan]:
    """Every plan that may run this product. Tuning chooses among these alone."""
    architecture, preference, trial, _ = situation
    if preference.backend != "vendor":
        if suits_hopper(product, situation):
            yield from hopper_plans(product, architecture)
        yield from portable_plans(product, architecture, preference.fp8_units)
    allowed = preference.backend in (None, "vendor")
    if allowed and trial is not None and _objection_to_vendor(product, situation) is None:
        yield plan_vendor(trial)


def shipped_plans(product: Product, situation: Situation) -> list[Plan]:
    """A plan for each of fp8kit's kernels and tiles that operands of this kind can get."""
    plans = portable_designs(product, situation.architecture, situation.preference.fp8_units)
    return hopper_designs(product) + plans if suits_hopper(product, situation) else plans


def _own_plan(product: Product, situation: Situation) -> Plan:
    architecture, preference = situation[:2]
    if suits_hopper(product, situation):
        return plan_hopper(product, architecture)
    plan = plan_portable(product, architecture, preference.fp8_units)
    if plan.fp8_units and select_backend(architecture, preference) == "hopper":
        reason = f"no Hopper kernel fits ({hopper_obstacle(product)}); {plan.reason}"
        return replace(plan, reason=reason)
    return plan


def suits_hopper(product: Product, situation: Situation) -> bool:
    architecture, preference = situation[:2]
    return (
        select_backend(architecture, preference) == "hopper"
        and fp8_units_obstacle(product, architecture, preference.fp8_units) is None
        and hopper_obstacle(product) is None
    )


def _objection_to_vendor(product: Product, situation: Situation) -> str | None:
    architecture, preference, trial, _ = situation
    return (
        operand_obstacle(product, architecture, preference.fp8_units)
        or vendor_obstacle(product)
        or vendor_fault(product, trial)
    )
