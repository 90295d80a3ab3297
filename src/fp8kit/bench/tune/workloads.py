"""The calls that are tuned as a whole, with the benchmarks' inputs and checks."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8kit.bench.harness.gemm_race import TOLERANCE
from fp8kit.bench.harness.samples import normal_values
from fp8kit.bench.harness.shapes import Shape
from fp8kit.bench.harness.timing import Call, input_copies
from fp8kit.bench.suites import attention
from fp8kit.bench.suites.grouped import grouped_error
from fp8kit.bench.suites.moe_inputs import (
    FP8_BOUND,
    Sizes,
    exact_results,
    random_batches,
    random_weights,
    worst_error,
)
from fp8kit.bench.tune.calls import Workload
from fp8kit.bench.tune.dense import Layer
from fp8kit.check.cases.attention import ATTENTION_BOUND
from fp8kit.formats import FORMATS
from fp8kit.nn.frozen.regrouping import fit_to_card
from fp8kit.nn.inputs import quantize_input, quantize_weight
from fp8kit.nn.moe.layer import fused_moe
from fp8kit.ops.gemm.grouped import m_grouped_gemm
from fp8kit.recipes import OWN_RULES, Recipe
from fp8kit.tensor import QTensor


def grouped_workload(shape: Shape, layer: Layer, device: torch.device) -> Workload:
    groups, m, n, k = shape
    drawn = torch.randint(groups, (m,), generator=torch.Generator().manual_seed(0))
    offsets = torch.bincount(drawn, minlength=groups).cumsum(0).to(device, torch.int32)
    copies = []
    for copy in range(input_copies((m + min(groups, m) * n) * k, device)):
        x = normal_values((m, k), device, 2 * copy).to(layer.input_dtype)
        weight, recipe = _frozen(normal_values((groups, n, k), device, 2 * copy + 1), layer)
        copies.append((quantize_input(x, recipe, layer.dtype, None), weight))
    last = copies[-1][0], weight.unshuffle()
    return Workload(
        [
            functools.partial(m_grouped_gemm, *each, offsets, None, torch.bfloat16)
            for each in copies
        ],
        lambda result: grouped_error(result, *last, offsets) <= TOLERANCE,
    )


def experts_workload(shape: Shape, layer: Layer, device: torch.device) -> Workload:
    tokens, sizes = shape[0], Sizes(*shape[1:])
    floats = random_weights(sizes, device)
    batches = random_batches(sizes, tokens, False, device)
    expected = exact_results(batches[-1], floats)
    (gate_up, recipe), (down, _) = (_frozen(each, layer) for each in floats)
    bound = FP8_BOUND * (2 if FORMATS[layer.dtype].kind == "e5m2" else 1)  # with a digit fewer
    layer_call = functools.partial(fused_moe, recipe=recipe)
    return Workload(
        [
            functools.partial(layer_call, x.to(layer.input_dtype), gate_up, down, ids, shares)
            for x, ids, shares in batches
        ],
        lambda result: worst_error([result], expected) <= bound,
    )


def attention_workload(case: str, shapes: Sequence[Shape], device: torch.device) -> Workload:
    """`shapes` share a plan, so the one that takes the least time over all of them wins."""
    inputs = [attention.random_inputs(case, shape, device) for shape in shapes]
    calls = [[attention.our_call(case, *copy) for copy in each] for each in inputs]
    errors = [attention.error_measure(case, *each[-1]) for each in inputs]
    return Workload(
        [
            functools.partial(_call_each, [each[-back % len(each)] for each in calls])
            for back in range(max(map(len, calls)), 0, -1)
        ],
        lambda results: all(
            error(result) <= ATTENTION_BOUND for error, result in zip(errors, results, strict=True)
        ),
    )


def _call_each(calls: Sequence[Call]) -> list[Tensor]:
    return [call() for call in calls]


def _frozen(weight: Tensor, layer: Layer) -> tuple[QTensor, Recipe]:
    """As a model's experts hold them on this card."""
    codes = quantize_weight(weight, OWN_RULES.weight(layer.recipe, layer.dtype))
    codes, recipe = fit_to_card(codes, layer.recipe, weight.device) or (codes, layer.recipe)
    return codes.preshuffle() if layer.preshuffled else codes, recipe
