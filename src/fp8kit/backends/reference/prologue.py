"""A fused quantiser's sum, norm and gate in plain PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from fp8kit.backends.arguments import Prologue, Quantized

# PyTorch's own GELUs add 1 to a number near -1, which loses the negative tail.
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: x * x.sigmoid(),
    "sigmoid": torch.sigmoid,
    "gelu": lambda x: 0.5 * x * torch.erfc(x * -math.sqrt(0.5)),
    "gelu_tanh": lambda x: x * (math.sqrt(8 / math.pi) * (x + 0.044715 * x**3)).sigmoid(),
    "relu": torch.relu,
    "relu2": lambda x: x.relu().square(),
    "identity": lambda x: x,
}


def slope_of(x: Tensor, function: str) -> Tensor:
    if function in ("relu", "relu2"):
        return x.relu().sign().where(x == x, x) if function == "relu" else 2 * x.relu()
    if function == "silu":
        return torch.ops.aten.silu_backward(torch.ones_like(x), x)  # type: ignore[no-any-return]
    form = "none" if function == "gelu" else "tanh"
    return torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate=form)  # type: ignore[no-any-return]


def apply_prologue(source: Tensor, prologue: Prologue, out: Quantized) -> Tensor:
    x, gates = source.to(torch.promote_types(source.dtype, torch.float32)), None
    if prologue.residual is not None:
        x = x + prologue.residual
    if out.sums is not None:
        out.sums.copy_(x)
    if prologue.gate is not None:
        gates = ACTIVATIONS[prologue.activation](prologue.gate.float())
    if gates is not None and not prologue.norm_before_gate:
        x = x * gates
    if prologue.weight is not None:
        squares = x.square().sum(2, keepdim=True)
        factors = (squares / x.shape[2] + prologue.eps).rsqrt()
        x = x * factors.masked_fill(squares.isinf(), math.nan) * prologue.weight
    if prologue.bias is not None:
        x = x + prologue.bias
    if gates is not None and prologue.norm_before_gate:
        x = x * gates
    if out.values is not None:
        out.values.copy_(x)
    return x.to(source.dtype).to(x.dtype) if prologue.rounds else x
