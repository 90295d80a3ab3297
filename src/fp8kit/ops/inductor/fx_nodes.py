"""What fp8kit's steps for Inductor share, to read and to extend its graph."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node, map_arg

import fp8kit.ops.gemm.joined
import fp8kit.ops.quantize.activated  # noqa: F401 (each defines its custom op)
from fp8kit.runtime.custom_ops import pack, unpack

QUANTIZER, DENSE_GEMM, JOINED_GEMM = (
    getattr(torch.ops.fp8kit, name).default for name in ("quantizer", "dense_gemm", "joined_gemm")
)
ACTIVATING_QUANTIZER = torch.ops.fp8kit.activating_quantizer.default
RESHAPES = (torch.ops.aten.view.default, torch.ops.aten.reshape.default)


def add_call(beside: Node, op: Any, *arguments: Any, **options: Any) -> Node:
    """A new node at the insertion point of the graph that has `beside`, with its fake result."""
    node: Node = beside.graph.call_function(op, arguments, options)
    example: Any = beside.meta["val"]
    with (example[0] if isinstance(example, (tuple, list)) else example).fake_mode:
        node.meta["val"] = op(*map_arg(arguments, lambda each: each.meta["val"]), **options)
    return node


def arguments_of(call: Any) -> Any:
    """An operator's own, with nodes for its tensors. None if a number is not known yet."""
    return None if any(isinstance(n, Node) for n in call.args[1]) else unpack(*call.args)


def add_operator(beside: Node, op: Any, *arguments: Any) -> Node:
    return add_call(beside, op, *pack(arguments))


def inputs_of(node: Any, op: Any) -> tuple[Any, ...]:
    """Empty unless it is a call of `op`."""
    return node.args if isinstance(node, Node) and node.target is op and not node.kwargs else ()


def region_of(node: Node) -> object:
    """No tensor is written between two nodes of the same region."""
    return node.meta.get("mutation_region_id")
