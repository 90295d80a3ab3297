"""Plans for the convolution. Only Hopper's tiles have been timed."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from fp8kit.blocks import ceil_div
from fp8kit.devices import Architecture
from fp8kit.formats import FORMATS, dtype_name
from fp8kit.plans.gemm import plan_reference
from fp8kit.plans.plan import Plan, Problem
from fp8kit.plans.portable import decoded_dtype, units_reason, why_not_fp8_units
from fp8kit.plans.selection import Preference, select_backend
from fp8kit.plans.tiles import TILE_SETS

_MOST_DIRECT_PRODUCTS = 16  # inputs times outputs of a group, which would fill little of a tile
_STEP_ALLOWANCE = 32  # elements of K


class Convolution(NamedTuple):
    problem: Problem  # of one group: the result's pixels, its channels, and taps by input channels
    groups: int
    taps: int


@functools.lru_cache(maxsize=4096)
def plan_convolution(
    convolution: Convolution, architecture: Architecture, preference: Preference
) -> Plan:
    if select_backend(architecture, preference) == "reference":
        return plan_reference(preference)
    if preference.backend == "vendor":
        raise ValueError("backend 'vendor' cannot serve a convolution: PyTorch has none for FP8.")
    plans = convolution_plans(convolution, architecture, preference.fp8_units)
    return min(plans, key=lambda plan: _cost(convolution, architecture, plan))


def convolution_plans(
    convolution: Convolution, architecture: Architecture, allow_fp8_units: bool
) -> list[Plan]:
    """A plan for each tile that can take operands of this kind, whatever their size."""
    problem, groups, taps = convolution
    tiles = TILE_SETS[architecture.family]
    if groups > 1 and problem.n * problem.k <= _MOST_DIRECT_PRODUCTS * taps:
        reason = "the groups are too narrow for the matrix units"
        return [Plan("portable", False, reason, "direct", tiles.direct)]
    if problem.a.dtype == torch.float32:
        reason = "scales change along the sum, so operands are dequantised, which is much slower"
        return [
            Plan(
                "portable", False, reason, "convolution", tiles.float32, 1, "element", torch.float32
            )
        ]

    why_not = why_not_fp8_units(
        problem._replace(n=problem.n * groups), architecture, allow_fp8_units
    )
    dtype = None if why_not is None else decoded_dtype(problem, architecture)
    reason = units_reason(architecture, why_not, dtype, "once, in copies")
    choices = tiles.convolving
    if dtype is not None:
        choices = tuple(tile._replace(k=tile.k // 2) for tile in choices)
        if problem.b.dtype not in FORMATS:
            reason = f"both operands are {dtype_name(dtype)}"
    if not (problem.a.aligned and problem.b.aligned):
        choices = (tiles.gathering,)
        reason += "; channels in no multiple of 16 are read one at a time, which is slower"
    elif problem.n % 16:  # each result then needs an address of its own
        choices = (min(choices, key=lambda tile: tile.m * tile.n),)
    return [
        Plan("portable", dtype is None, reason, "convolution", tile, operand_dtype=dtype)
        for tile in choices
    ]


def _cost(convolution: Convolution, architecture: Architecture, plan: Plan) -> float:
    """What the busiest processor loads, with an allowance for each step."""
    assert plan.tile is not None
    (m, n, k), tile = convolution.problem[:3], plan.tile
    tiles = ceil_div(m, tile.m) * ceil_div(n, tile.n) * convolution.groups
    steps = max(2, ceil_div(k, tile.k))  # a single one overlaps no load with a product
    depth = steps * (tile.k + _STEP_ALLOWANCE)
    return ceil_div(tiles, architecture.processors) * (tile.m + tile.n) * depth
