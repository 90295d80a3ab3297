"""Tuning a dense product, whose candidates include the vendor's library."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.backends.arguments import problem_of
from fp8kit.backends.vendor import Refusal, vendor_trial
from fp8kit.bench.harness.gemm_race import TOLERANCE, normal_inputs, product_error
from fp8kit.bench.harness.shapes import Shape
from fp8kit.bench.harness.timing import input_copies, race
from fp8kit.bench.tune.contest import Contest, hold_contest
from fp8kit.devices import architecture_of
from fp8kit.nn import Linear
from fp8kit.nn.inputs import quantize_input
from fp8kit.ops.gemm.dense import launch_gemm
from fp8kit.ops.gemm.operands import as_operand
from fp8kit.plans.gemm import PlanContext, candidate_plans, plan_gemm
from fp8kit.plans.plan import Plan
from fp8kit.plans.selection import current_preference
from fp8kit.plans.tuning import Subject
from fp8kit.recipes import Recipe
from fp8kit.tensor import QTensor


class Layer(NamedTuple):
    """What a product's plan depends on, besides its shape."""

    recipe: Recipe
    dtype: torch.dtype
    input_dtype: torch.dtype
    preshuffled: bool


def tune_gemm(shape: Shape, layer: Layer, device: torch.device) -> Iterator[Contest]:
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
    race_plans = functools.partial(_race_plans, copies=copies, device=device)
    yield hold_contest(Subject("gemm", problem), default, plans, race_plans)


def _race_plans(
    plans: Sequence[Plan], copies: Sequence[tuple[QTensor | Tensor, QTensor]], device: torch.device
) -> dict[Plan, float]:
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
