"""Layers of experts as users get them, frozen and trained."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch

from fp8kit.activations import ACTIVATIONS
from fp8kit.check.cases.case import Case, random_values, worst_of
from fp8kit.check.cases.moe import EXPERTS, some_ids
from fp8kit.check.oracles import moe_oracle, oracle
from fp8kit.nn.moe.layer import fused_moe

# A result has met six roundings to E4M3, counting the gate's and up's apart. That leaves 23.5 dB.
_BOUND = 10 ** (-21 / 20)
_HIDDEN, _INNER, _TOP_K = 144, 128, 2


def moe_layer_cases() -> Iterator[Case]:
    for recipe in ("rowwise", "blockwise"):
        for name, tokens in (("one token", 1), ("trained", 50)):
            run = functools.partial(_worst_error, recipe, tokens, name == "trained")
            yield Case("fused_moe, whole", f"{name}, {recipe}", run, _BOUND)


def _worst_error(recipe: str, tokens: int, is_trained: bool, device: torch.device) -> float:
    """Of the result and each gradient, against float64 on the operands before any rounding."""
    shapes = (tokens, _HIDDEN), (EXPERTS, 2 * _INNER, _HIDDEN), (EXPERTS, _HIDDEN, _INNER)
    x, gate_up, down = (random_values(shape, torch.bfloat16, device) for shape in shapes)
    ids, grad = some_ids(tokens, _TOP_K).to(device), x.flip(1)
    leaves = [x, gate_up / 16, down / 16, 1 + random_values(ids.shape, x.dtype, device).abs()]
    x, gate_up, down, weights = (each.requires_grad_(is_trained) for each in leaves)
    wide = [each.detach().double().requires_grad_() for each in leaves]
    actual = [fused_moe(x, gate_up, down, ids, weights, recipe=recipe)]
    expected = [moe_oracle.mixture(wide[0], (wide[1], wide[2]), ids, wide[3], ACTIVATIONS["silu"])]
    if is_trained:
        actual += torch.autograd.grad(actual, leaves, grad)
        expected += torch.autograd.grad(expected, wide, grad.double())
    pairs = zip(actual, expected, strict=True)
    return worst_of(oracle.relative_error(found.detach(), exact.detach()) for found, exact in pairs)
