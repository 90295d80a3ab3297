"""`fp8kit bench training`: a layer's forward and backward pass, with all its quantising.

The peers are `F.linear` and `torch._grouped_mm`. The result and both gradients must reach 27.5 dB
against float64, on 64 rows of every group. What a layer keeps is what stays allocated between the
passes, for an input that nothing else holds.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from fp8kit.bench.harness.gemm_race import refusal_of
from fp8kit.bench.harness.memory import kept_bytes
from fp8kit.bench.harness.results import Measurement, Pair, ShapeResult
from fp8kit.bench.harness.samples import normal_values, spread_over
from fp8kit.bench.harness.shapes import Shape
from fp8kit.bench.harness.timing import input_copies, race
from fp8kit.bench.suites.grouped import bf16_product, uneven_offsets
from fp8kit.check.cases.case import TRAINING_BOUND, worst_of
from fp8kit.check.cases.training import TRAINING_RECIPES
from fp8kit.check.oracles import oracle
from fp8kit.nn.functional import grouped_linear, linear

_CHECKED_ROWS = 64  # of each group's results

PAIRS = tuple(Pair(f"fp8kit {recipe}", "bf16") for recipe in TRAINING_RECIPES)

_Layer = Callable[[Tensor, Tensor], Tensor]
_Three = tuple[Tensor, Tensor, Tensor]


def measure(shape: Shape, device: torch.device) -> ShapeResult:
    groups, m, n, k = shape
    offsets = uneven_offsets(groups, m, device)
    shapes = ((m, k), (n, k) if groups == 1 else (groups, n, k), (m, n))
    inputs = [
        [normal_values(each, device, 3 * copy + i) for i, each in enumerate(shapes)]
        for copy in range(input_copies(2 * (m * k + groups * n * k + m * n), device))
    ]
    layers = _layers(None if groups == 1 else offsets)
    calls = {
        name: [functools.partial(_both_passes, layer, *each) for each in inputs]
        for name, layer in layers.items()
    }
    found = {}
    if refusal := refusal_of(calls["bf16"][0]):
        found["bf16"] = Measurement(note=refusal)
        del calls["bf16"]
    for name, (microseconds, results) in race(calls, device).items():
        error = worst_error(results, inputs[-1], offsets)
        kept = kept_bytes(layers[name], *inputs[0][:2])
        found[name] = Measurement(microseconds, error, error <= TRAINING_BOUND, kept_bytes=kept)
    return ShapeResult(shape, {name: found[name] for name in layers})


def _layers(offsets: Tensor | None) -> dict[str, _Layer]:
    ours = linear if offsets is None else functools.partial(grouped_linear, offsets=offsets)
    layers: dict[str, _Layer] = {
        f"fp8kit {recipe}": functools.partial(ours, recipe=recipe) for recipe in TRAINING_RECIPES
    }
    if offsets is None:
        return layers | {"bf16": torch.nn.functional.linear}
    return layers | {"bf16": functools.partial(bf16_product, offsets=offsets)}


def _both_passes(layer: _Layer, x: Tensor, weight: Tensor, grad: Tensor) -> _Three:
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    result = layer(x, weight)
    grad_x, grad_weight = torch.autograd.grad(result, (x, weight), grad)
    return result.detach(), grad_x, grad_weight


def worst_error(results: _Three, inputs: list[Tensor], offsets: Tensor) -> float:
    """Of the result and the two gradients, each against float64 on some rows of every group."""
    (result, grad_x, grad_weight), (x, weight, grad) = results, inputs
    weight, grad_weight = (each.view(-1, *each.shape[-2:]) for each in (weight, grad_weight))
    ends, channels = offsets.tolist(), spread_over(0, weight.shape[1], _CHECKED_ROWS)
    actual, expected = [], []
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        rows, span = spread_over(start, end, _CHECKED_ROWS), slice(start, end)
        actual.append((result[rows], grad_x[rows], grad_weight[group, channels]))
        expected.append(
            (
                oracle.product(x[rows], weight[group]),
                oracle.product(grad[rows], weight[group].T),
                oracle.product(grad[span, channels].T, x[span].T),
            )
        )
    pooled = (map(torch.cat, zip(*parts, strict=True)) for parts in (actual, expected))
    return worst_of(map(oracle.relative_error, *pooled))
