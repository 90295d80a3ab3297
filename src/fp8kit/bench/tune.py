"""`fp8kit tune`: time every candidate plan for a product."""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.backends.vendor_trial import vendor_trial
from fp8kit.bench.products import TOLERANCE, normal_inputs, product_error
from fp8kit.bench.shapes import Shape
from fp8kit.bench.timing import input_copies, race
from fp8kit.devices import architecture_of
from fp8kit.nn.inputs import quantize_input
from fp8kit.ops.gemm import run_plan
from fp8kit.ops.operands import as_operand, describe
from fp8kit.ops.quantize import quantize
from fp8kit.plans.gemm import Situation, candidate_plans, plan_gemm
from fp8kit.plans.plan import Plan, Product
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
    product: Product
    default: Plan
    microseconds: dict[Plan, float]  # of the plans that were right
    wrong: list[Plan]

    @property
    def winner(self) -> Plan:
        return min(self.microseconds, key=self.microseconds.__getitem__)


def time_plans(shape: Shape, layer: Layer, device: torch.device) -> Contest:
    m, n, k = shape
    copies = [
        _operands(shape, layer, device, seed) for seed in range(input_copies((m + n) * k, device))
    ]
    a, b = copies[-1]
    product = describe(as_operand(a), as_operand(b), None, torch.bfloat16)
    architecture = architecture_of(device)
    trial = vendor_trial(device) if architecture.fp8_units else None
    situation = Situation(architecture, current_preference(), trial)
    default, plans = plan_gemm(product, situation), list(candidate_plans(product, situation))

    microseconds, wrong = {}, []
    for first in range(0, len(plans), _PLANS_IN_A_RACE):
        heat = {plan.summary: plan for plan in plans[first : first + _PLANS_IN_A_RACE]}
        calls = {
            name: [functools.partial(_multiply, plan, *each) for each in copies]
            for name, plan in heat.items()
        }
        for name, (time, result) in race(calls, device).items():
            if product_error(result, a, b) <= TOLERANCE:
                microseconds[heat[name]] = time
            else:
                wrong.append(heat[name])
        torch.cuda.empty_cache()
    return Contest(product, default, microseconds, wrong)


def _operands(
    shape: Shape, layer: Layer, device: torch.device, seed: int
) -> tuple[QTensor | Tensor, QTensor]:
    x, weight = normal_inputs(shape, device, seed)
    a = quantize_input(x.to(layer.input_dtype), layer.recipe, layer.dtype, None)
    b = quantize(weight, layer.dtype, block=layer.recipe.weight_block)
    return a, b.preshuffle() if layer.preshuffled else b


def _multiply(plan: Plan, a: QTensor | Tensor, b: QTensor) -> Tensor:
    out = b.data.new_empty((a.shape[0], b.shape[0]), dtype=torch.bfloat16)
    run_plan(plan, as_operand(a), as_operand(b), None, out)
    return out
