"""Plans for grouped products. Group sizes stay on the device, so only their mean is known."""

from __future__ import annotations

import functools
from dataclasses import replace
from typing import Literal, NamedTuple

from fp8kit.blocks import ceil_div
from fp8kit.devices import Architecture
from fp8kit.plans import hopper
from fp8kit.plans.gemm import Situation, plan_reference, suits_hopper
from fp8kit.plans.plan import Plan, Product
from fp8kit.plans.portable import portable_designs
from fp8kit.plans.portable_cost import estimate_us
from fp8kit.plans.selection import select_backend

RUN = 128  # rows to which groups are padded where they are summed over
_ALIGNMENT = 16


class GroupedProduct(NamedTuple):
    """`product` has the sizes of all groups together along `axis`, and of one along the others."""

    product: Product
    groups: int
    axis: Literal["m", "k"]
    stacked: bool = True  # the groups' matrices are rows of one, which 32 bits can count


def padded_rows(rows: int, groups: int | None) -> int:
    """The length of a transposed matrix's rows, which is enough whatever the offsets are.

    Each group takes the fewest whole runs that hold it, and at least one. Zeros fill them up.
    """
    if groups is None:
        return ceil_div(rows, _ALIGNMENT) * _ALIGNMENT
    return (rows // RUN + groups) * RUN


@functools.lru_cache(maxsize=8192)
def plan_grouped(grouped: GroupedProduct, situation: Situation) -> Plan:
    architecture, preference = situation[:2]
    if select_backend(architecture, preference) == "reference":
        return plan_reference(preference)
    if preference.backend == "vendor":
        raise ValueError(
            "backend 'vendor' cannot serve a grouped product: torch._scaled_mm would need the "
            "group sizes on the host."
        )
    plans = grouped_plans(grouped, situation)
    if plans[0].backend == "hopper":
        return _choose_on_hopper(grouped, architecture, plans)
    return min(plans, key=lambda plan: _cost(grouped, architecture, plan))


def grouped_plans(grouped: GroupedProduct, situation: Situation) -> list[Plan]:
    """A plan for each tile that operands of this kind can get, whatever their size."""
    architecture, preference = situation[:2]
    product = grouped.product
    if grouped.stacked and suits_hopper(product, situation):
        designs = hopper.grouped_designs(product, grouped.axis == "m")
        return [replace(plan, kernel="grouped") for plan in designs]
    designs = portable_designs(product, architecture, preference.fp8_units)
    # Along K the output is a weight, and so never as short as the tiles for a few tokens.
    least_rows = 64 if grouped.axis == "k" else 0
    return [
        replace(plan, kernel="grouped")
        for plan in designs
        if not plan.copied and plan.tile is not None and plan.tile.m >= least_rows
    ] or [replace(designs[0], kernel="grouped")]


def _choose_on_hopper(
    grouped: GroupedProduct, architecture: Architecture, plans: list[Plan]
) -> Plan:
    """Rows past a group's end cost almost nothing there, so a tile is as large as fills the SMs."""
    product, groups = grouped.product, max(1, grouped.groups)
    if grouped.axis == "m":
        groups = max(1, min(groups, product.m))
    rows = product.m // groups if grouped.axis == "m" else product.m
    tiles = groups * ceil_div(rows, RUN) * ceil_div(product.n, RUN)
    if tiles < architecture.processors:
        return plans[0]
    return plans[1] if rows <= RUN or tiles < 2 * architecture.processors else plans[-1]


def _cost(grouped: GroupedProduct, architecture: Architecture, plan: Plan) -> float:
    """The time of a dense product with as many tiles and steps."""
    assert plan.tile is not None
    product, groups = grouped.product, max(1, grouped.groups)
    if grouped.axis == "k":
        rows = ceil_div(product.m, plan.tile.m) * plan.tile.m * groups
        product = product._replace(m=rows, k=product.k // groups)
    else:
        # On average a group leaves half a tile unused, and a small one more.
        used = min(groups, product.m)
        rows = max(used * plan.tile.m, product.m + used * plan.tile.m // 2)
        product = product._replace(m=rows)
    return estimate_us(product, architecture, plan)
