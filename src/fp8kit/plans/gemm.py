"""The plan for a product: a pure function of the device, the operands and the preference."""

from __future__ import annotations

import functools
from dataclasses import replace

from fp8kit.devices import Architecture
from fp8kit.plans.hopper import hopper_obstacle, plan_hopper
from fp8kit.plans.plan import Plan, Product
from fp8kit.plans.portable import fp8_units_obstacle, plan_portable
from fp8kit.plans.selection import Preference, select_backend


@functools.lru_cache(maxsize=8192)
def plan_gemm(product: Product, architecture: Architecture, preference: Preference) -> Plan:
    backend = select_backend(architecture, preference)
    if backend == "reference":
        cause = "it was asked for" if preference.backend else "there is no GPU in this call"
        return Plan("reference", False, f"plain PyTorch runs because {cause}", "matmul")

    plan = plan_portable(product, architecture, preference.fp8_units)
    if backend == "portable" or fp8_units_obstacle(product, architecture, preference.fp8_units):
        return plan
    obstacle = hopper_obstacle(product)
    if obstacle is None:
        return plan_hopper(product, architecture)
    return replace(plan, reason=f"no Hopper kernel fits ({obstacle}); {plan.reason}")
