"""Finding an activation in Inductor's graph, where PyTorch has spelled it out in float32."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from fp8kit.ops.inductor.fx_nodes import inputs_of, region_of

_CONVERT = torch.ops.prims.convert_element_type.default
_SPELLINGS = {
    "mul(x, sigmoid(x))": "silu",
    "div(x, add(exp(neg(x)), 1))": "silu",
    "mul(mul(x, 0.5), add(erf(mul(x, 0.707107)), 1))": "gelu",
    "mul(mul(x, 0.5), add(tanh(mul(add(x, mul(mul(mul(x, x), x), 0.044715)), 0.797885)), 1))": (
        "gelu_tanh"
    ),
}
_DEEPEST = 9


def activation_of(result: Any, reader: Node) -> tuple[str, Any] | None:
    """Its name and its argument, if `result` is one, and the argument is unwritten by `reader`."""
    wide, *_ = inputs_of(result, _CONVERT) or [None]
    leaves: set[Node] = set()
    name = _SPELLINGS.get(_spelled(wide, leaves, _DEEPEST))
    if name is None or len(leaves) != 1 or region_of(widened := leaves.pop()) != region_of(reader):
        return None
    return name, widened.args[0]


def _spelled(value: Any, leaves: set[Node], depth: int) -> str:
    if isinstance(value, (int, float)):
        return f"{value:g}"
    if inputs_of(value, _CONVERT):
        leaves.add(value)
        return "x"
    if (
        not depth
        or getattr(getattr(value, "target", None), "namespace", "") != "aten"
        or value.kwargs
    ):
        return "?"
    arguments = ", ".join(_spelled(each, leaves, depth - 1) for each in value.args)
    return f"{value.target.overloadpacket.__name__}({arguments})"
