"""Which `Activation` a module of experts computes, found by trying its code."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.nn import Module

from fp8kit.activations import FUNCTIONS, Activation, checked_activation
from fp8kit.backends.reference.moe import activated
from fp8kit.blocks import ceil_div
from fp8kit.integrations.transformers.experts.stacks import (
    activate,
    bias_name,
    is_transposed,
    weight_names,
)

_LIMITS = ("limit", "swiglu_limit")
_ALPHAS = ("alpha", "swiglu_alpha")
_QUICK_GELU_ALPHA = 1.702
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
# Close together where the functions bend, and then far past any limit, named or not.
_MAGNITUDES = (2**-9, *(0.05 + step / 4 for step in range(24)), 9.3, 21, 77, 300, 5e3, 1e5, 1e9)
_LEAST_ROWS = 16
_TOLERANCE = 4e-6  # float32's noise; the two GELUs are up to 5e-4 apart

_Results = tuple[Tensor, Tensor]  # the values, and the gradient of their sum


def find_activation(experts: Module) -> Activation | None:
    """One with the values and gradients of the float module's own code, or None if none has."""
    if _has_state(experts):
        return None
    gated = bool(getattr(experts, "has_gate", True))
    form = Activation("silu", gated, gated and not getattr(experts, "is_concatenated", True))
    width = getattr(experts, weight_names(experts)[0]).shape[2 if is_transposed(experts) else 1]
    limits = _numbers(experts, _LIMITS)
    # Code that needs a GPU, or fails in any other way, is simply called as it is.
    with _on_plain_cpu(), suppress(Exception):
        probe, room = _probe(form, width, limits)
        own = [_own_results(experts, probe, training) for training in (False, True)]
        for candidate in _candidates(form, limits, _numbers(experts, _ALPHAS)):
            wanted = _results(partial(activated, activation=candidate), probe)
            if all(_agree(each, wanted, room) for each in own):
                return candidate
    return None


def _has_state(experts: Module) -> bool:
    """Besides weights and biases. It could change later, or want a gradient or a call."""
    names = weight_names(experts)
    known = {*names, *(bias_name(experts, name) for name in names)}
    if any(
        name not in known for name, _ in (*experts.named_parameters(), *experts.named_buffers())
    ):
        return True
    _, *parts = modules = list(experts.modules())
    if any(isinstance(value, Tensor) for each in modules for value in vars(each).values()):
        return True
    return any(vars(part).get(name) for part in parts for name in ("forward", *_HOOKS))


def _numbers(experts: Module, names: tuple[str, ...]) -> list[float]:
    values = [getattr(each, name, None) for each in experts.modules() for name in names]
    return sorted(
        {float(each) for each in values if isinstance(each, (int, float)) and 0 < each < math.inf}
    )


def _candidates(form: Activation, limits: list[float], alphas: list[float]) -> Iterator[Activation]:
    functions = [(name, 1.0) for name in FUNCTIONS]
    functions += [("silu", alpha) for alpha in (*alphas, _QUICK_GELU_ALPHA)]
    shifts = (0.0, 1.0) if form.gated else (0.0,)
    for limit, (function, alpha), shift in product([*limits, None], functions, shifts):
        yield checked_activation(
            form._replace(function=function, limit=limit, alpha=alpha, shift=shift)
        )


def _probe(form: Activation, width: int, limits: list[float]) -> tuple[Tensor, _Results]:
    """Rows with every pair of a gate and an up, and the factor on each result's rounding error."""
    near_limits = [limit * factor for limit in limits for factor in (0.99, 1.01, 64)]
    values = torch.tensor([*_MAGNITUDES, *near_limits], dtype=torch.float32)
    values = torch.cat([values, -values])
    pairs, columns = torch.cartesian_prod(values, values), width // form.parts
    rows = max(ceil_div(len(pairs), columns), _LEAST_ROWS)
    up, gate = pairs[torch.arange(rows * columns) % len(pairs)].T.reshape(2, rows, columns)
    ones, factor = torch.ones_like(gate), 1 + up.abs()
    if not form.gated:
        return gate, (ones, ones)
    axis = 2 if form.interleaved else 1
    probe, of_gradient = (
        torch.stack(pair, axis).flatten(1) for pair in ((gate, up), (factor, ones))
    )
    return probe, (factor, of_gradient)


def _results(function: Callable[[Tensor], Tensor], probe: Tensor) -> _Results:
    leaf = probe.clone().requires_grad_()
    values = function(leaf.clone())  # which it may overwrite
    return values.detach(), torch.autograd.grad(values.sum(), leaf)[0]


def _own_results(experts: Module, probe: Tensor, training: bool) -> _Results:
    modes = {each: each.training for each in experts.modules()}
    try:
        for each in modes:
            each.training = training
        return _results(partial(activate, experts), probe)
    finally:
        for each, mode in modes.items():
            each.training = mode


def _agree(found: _Results, wanted: _Results, room: _Results) -> bool:
    return all(
        own.shape == other.shape
        and bool(((own - other).abs() <= _TOLERANCE * (other.abs() + size)).all())
        for own, other, size in zip(found, wanted, room, strict=True)
    )


@contextmanager
def _on_plain_cpu() -> Iterator[None]:
    """Whatever the caller's modes are, and with its random numbers left as they were."""
    with (
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.random.fork_rng(devices=[]),
    ):
        yield
