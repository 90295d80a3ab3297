"""`fp8kit tune`: time every candidate plan for a product."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.backends.arguments import problem_of
from fp8kit.backends.vendor import Refusal, vendor_trial
from fp8kit.bench.harness.gemm_race import TOLERANCE, normal_inputs, product_error
from fp8kit.bench.harness.shapes import Shape
from fp8kit.bench.harness.timing import input_copies, race
from fp8kit.devices import architecture_of
from fp8kit.nn import Linear
from fp8kit.nn.inputs import quantize_input
from fp8kit.ops.gemm.dense import launch_gemm
from fp8kit.ops.gemm.operands import as_operand
from fp8kit.plans.gemm import PlanContext, candidate_plans, plan_gemm
from fp8kit.plans.plan import Plan, Problem
from fp8kit.plans.selection import current_preference
from fp8kit.recipes import Recipe
from fp8kit.tensor import QTensor

_PLANS_IN_A_RACE = 8  # each has a graph, which keeps its outputs and copies


class Layer(NamedTuple):
    """What a product's plan depends on, besides its shape."""

    recipe: Recipe
    dtype: torch.dtype
    input_dtype: torch.dtype
    preshuffled: bool


class Contest(NamedTuple):
    problem: Problem
    default: Plan
    winner: Plan | None  # None if every plan was wrong
    microseconds: dict[Plan, float]  # of the plans that were right
    wrong: list[Plan]


def time_plans(shape: Shape, layer: Layer, device: torch.device) -> Contest:
    m, n, k = shape
    copies = [
        _operands(shape, layer, device, seed) for seed in range(input_copies((m + n) * k, device))
    ]
    a, b = copies[-1]
    problem = problem_of(as_operand(a), as_operand(b), None, torch.bfloat16)
    architecture = architecture_of(device)
    trial = vendor_trial(device) if architecture.fp8_units else None
    context = PlanContext(architecture, current_preference(), trial)
    for plan in candidate_plans(problem, context):
        if plan.backend == "vendor":
            try:
                _multiply(plan, a, b)
            except Refusal:
                context = context._replace(trial=vendor_trial(device))
    default, plans = plan_gemm(problem, context), list(candidate_plans(problem, context))

    times: dict[Plan, float] = {}
    for first in range(0, len(plans), _PLANS_IN_A_RACE):
        times |= _race_plans(plans[first : first + _PLANS_IN_A_RACE], copies, device)

    # Clocks drift between races, so the best meet each other and the default in a last one.
    right = sorted((plan for plan in times if times[plan] < math.inf), key=times.__getitem__)
    usual = [plan for plan in right if plan.summary == default.summary]
    final = _race_plans(right[: _PLANS_IN_A_RACE - 1] + usual, copies, device)
    times |= final
    wrong = [plan for plan, time in times.items() if time == math.inf]
    microseconds = {plan: time for plan, time in times.items() if plan not in wrong}
    winner = min(final.keys() - wrong, key=final.__getitem__, default=None)
    return Contest(problem, default, winner, microseconds, wrong)


def _race_plans(
    plans: Sequence[Plan], copies: Sequence[tuple[QTensor | Tensor, QTensor]], device: torch.device
) -> dict[Plan, float]:
    """Each plan's microseconds, which are infinite if its result was wrong."""
    by_name = {plan.summary: plan for plan in plans}
    calls = {
        name: [functools.partial(_multiply, plan, *each) for each in copies]
        for name, plan in by_name.items()
    }
    return {
        by_name[name]: time if product_error(result, *copies[-1]) <= TOLERANCE else math.inf
        for name, (time, result) in race(calls, device).items()
    }


def _operands(
    shape: Shape, layer: Layer, device: torch.device, seed: int
) -> tuple[QTensor | Tensor, QTensor]:
    x, weight = normal_inputs(shape, device, seed)
    frozen = Linear.from_weight(weight, recipe=layer.recipe, dtype=layer.dtype)
    a, b = quantize_input(x.to(layer.input_dtype), frozen.recipe, layer.dtype, None), frozen.qweight
    return a, b.preshuffle() if layer.preshuffled else b


def _multiply(plan: Plan, a: QTensor | Tensor, b: QTensor) -> Tensor:
    out = b.data.new_empty((a.shape[0], b.shape[0]), dtype=torch.bfloat16)
    launch_gemm(plan, as_operand(a), as_operand(b), None, out)
    return out
