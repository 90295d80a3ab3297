"""A layer of experts in float64, one expert at a time. It imports nothing from the package."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

# From the input of one expert's first (0) or second (1) product, and that expert, to its values.
Rounding = Callable[[Tensor, int, int], Tensor]

_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: functional.relu(x) ** 2,
}


def activated(product: Tensor, activation: Any) -> Tensor:
    """`activation` has the fields of an `Activation`."""
    gate, up = product.double(), torch.ones((), dtype=torch.float64)
    if activation.gated:
        pairs = gate.unflatten(1, (-1, 2) if activation.interleaved else (2, -1))
        gate, up = pairs.unbind(2 if activation.interleaved else 1)
    if (limit := activation.limit) is not None:
        # A value at the limit keeps its gradient, which `clamp` gives only in older PyTorch.
        gate = torch.where(gate > limit, limit, gate)
        up = torch.where(up.abs() > limit, limit * up.sign(), up) if activation.gated else up
    function: Tensor = _FUNCTIONS[activation.function](gate * activation.alpha) / activation.alpha
    return function * (up + float(activation.shift))


def mixture(
    x: Tensor,
    weights: tuple[Tensor, Tensor],
    ids: Tensor,
    shares: Tensor,
    activation: Any,
    biases: tuple[Tensor | None, Tensor | None] = (None, None),
    rounding: Rounding = lambda rows, which, expert: rows,
    weigh_input: bool = False,
) -> Tensor:
    """Differentiable, if `rounding` is."""

    def product(rows: Tensor, which: int, expert: int) -> Tensor:
        result, bias = rounding(rows, which, expert) @ weights[which][expert].T, biases[which]
        return result if bias is None else result + bias[expert]

    total = torch.zeros_like(x)
    for expert in range(len(weights[0])):
        tokens, choices = (ids == expert).nonzero(as_tuple=True)
        if len(tokens):
            share = shares[tokens, choices, None]
            rows = product(x[tokens] * share if weigh_input else x[tokens], 0, expert)
            rows = product(activated(rows, activation), 1, expert)
            total = total.index_add(0, tokens, rows if weigh_input else rows * share)
    return total
