"""Trained layers as users get them, forward and backward."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

from fp8kit.check.cases.case import TRAINING_BOUND, Case, random_values, worst_of
from fp8kit.check.cases.grouped import groups_of
from fp8kit.check.oracles import oracle
from fp8kit.nn.functional import grouped_linear, linear
from fp8kit.recipes import Recipe

TRAINING_RECIPES = ("rowwise", "tensorwise", "blockwise")

_N, _K = 208, 272
_SIZES = {"linear": (700,), "grouped_linear": (500, 0, 1, 777)}


def training_cases() -> Iterator[Case]:
    for operator in _SIZES:
        for recipe in TRAINING_RECIPES:
            run = functools.partial(_worst_error, operator, recipe)
            yield Case(f"{operator}, trained", recipe, run, TRAINING_BOUND)
        run = functools.partial(_worst_error, operator, Recipe((32, 32), (1, 32)))
        yield Case(f"{operator}, trained", "blocks of 32", run, TRAINING_BOUND)


def _worst_error(operator: str, recipe: Recipe | str, device: torch.device) -> float:
    """Of the result and both gradients, against float64 on the operands before any rounding."""
    groups, spans = groups_of(_SIZES[operator], device)
    rows, unused = spans[-1].stop, groups.rows - spans[-1].stop
    x, weight, grad = (
        random_values(shape, torch.bfloat16, device)
        for shape in ((groups.rows, _K), (len(spans), _N, _K), (groups.rows, _N))
    )
    leaves = x.requires_grad_(), weight.requires_grad_()
    if operator == "linear":
        result = torch.nn.functional.pad(
            linear(x[:rows], weight[0], recipe=recipe), (0, 0, 0, unused)
        )
    else:
        result = grouped_linear(x, weight, groups.offsets, recipe=recipe)
    actual = result.detach(), *torch.autograd.grad(result, leaves, grad)

    wide_x, wide_weight = (each.detach().double().requires_grad_() for each in leaves)
    parts = [wide_x[span] @ wide_weight[group].T for group, span in enumerate(spans)]
    wide = torch.cat([*parts, wide_x.new_zeros(unused, _N)])
    expected = wide.detach(), *torch.autograd.grad(wide, (wide_x, wide_weight), grad.double())
    return worst_of(map(oracle.relative_error, actual, expected))
