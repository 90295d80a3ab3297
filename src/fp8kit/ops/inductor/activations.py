"""Finding an activation in Inductor's graph, where PyTorch has spelled it out in float32."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from fp8kit.ops.inductor.fx_nodes import inputs_of, region_of

_CONVERT = torch.ops.prims.convert_element_type.default
_ERF = "erf(mul({0}, 0.707107))"
_TANH = "tanh(mul(add({0}, mul(mul(mul({0}, {0}), {0}), 0.044715)), 0.797885))"
# The arguments are numbered as they first appear.
_FUNCTIONS = {
    "mul(x0, sigmoid(x0))": "silu",
    "div(x0, add(exp(neg(x0)), 1))": "silu",
    f"mul(mul(x0, 0.5), add({_ERF.format('x0')}, 1))": "gelu",
    f"mul(mul(x0, 0.5), add({_TANH.format('x0')}, 1))": "gelu_tanh",
}
_SILU_GRADIENT = "mul(mul(x0, {0}), add(mul(x1, sub(1, {0})), 1))"
_GRADIENTS = {
    _SILU_GRADIENT.format("sigmoid(x1)"): "silu",
    _SILU_GRADIENT.format("mul(reciprocal(add(exp(neg(x1)), 1)), 1)"): "silu",  # PyTorch 2.11's
    f"mul(x0, add(mul(add({_ERF.format('x1')}, 1), 0.5), "
    "mul(x1, mul(exp(mul(mul(x1, x1), -0.5)), 0.398942))))": "gelu",
    "mul(x0, add(mul(add({0}, 1), 0.5), mul(mul(mul(x1, 0.5), sub(1, mul({0}, {0}))), "
    "mul(add(mul(mul(x1, x1), 0.134145), 1), 0.797885))))".format(_TANH.format("x1")): "gelu_tanh",
}
_DEEPEST = 13


def activation_of(result: Any, reader: Node) -> tuple[Any, ...] | None:
    """Its name and its argument, if `result` is one, and the argument is unwritten by `reader`."""
    return _looked_up(result, reader, _FUNCTIONS)


def activation_gradient_of(result: Any, reader: Node) -> tuple[Any, ...] | None:
    """Likewise an activation's name, the gradient of its result, and its argument."""
    return _looked_up(result, reader, _GRADIENTS)


def _looked_up(result: Any, reader: Node, spellings: dict[str, str]) -> tuple[Any, ...] | None:
    wide, *_ = inputs_of(result, _CONVERT) or [None]
    leaves: dict[Node, str] = {}
    name = spellings.get(_spelled(wide, leaves, _DEEPEST))
    if name is None or any(region_of(each) != region_of(reader) for each in leaves):
        return None
    return name, *(each.args[0] for each in leaves)


def _spelled(value: Any, leaves: dict[Node, str], depth: int) -> str:
    if isinstance(value, (int, float)):
        return f"{value:g}"
    if inputs_of(value, _CONVERT):
        return leaves.setdefault(value, f"x{len(leaves)}")
    if (
        not depth
        or getattr(getattr(value, "target", None), "namespace", "") != "aten"
        or value.kwargs
    ):
        return "?"
    arguments = ", ".join(_spelled(each, leaves, depth - 1) for each in value.args)
    return f"{value.target.overloadpacket.__name__}({arguments})"
