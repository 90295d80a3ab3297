"""What fp8kit's steps for Inductor share, to read and to extend its graph."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node, map_arg

import fp8kit.ops.gemm.joined
import fp8kit.ops.quantize.activated
import fp8kit.ops.quantize.both_ways
import fp8kit.ops.quantize.transpose  # noqa: F401 (each defines its custom op)
from fp8kit.runtime.custom_ops import pack, unpack

DENSE_GEMM = torch.ops.fp8kit.dense_gemm.default
JOINED_GEMM = torch.ops.fp8kit.joined_gemm.default
QUANTIZER = torch.ops.fp8kit.quantizer.default
BOTH_WAYS = torch.ops.fp8kit.both_ways.default
TRANSPOSER = torch.ops.fp8kit.transposer.default
GATED_BOTH_WAYS = torch.ops.fp8kit.gated_both_ways.default
ACTIVATING_QUANTIZER = torch.ops.fp8kit.activating_quantizer.default
RESHAPES = (torch.ops.aten.view.default, torch.ops.aten.reshape.default)


def add_call(beside: Node, op: Any, *arguments: Any, **options: Any) -> Node:
    """A new node at the insertion point of the graph that has `beside`, with its fake result."""
    node: Node = beside.graph.call_function(op, arguments, options)
    example: Any = beside.meta["val"]
    if isinstance(example, (tuple, list)):
        example = next(each for each in example if each is not None)
    with example.fake_mode:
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


def unshared(node: Any) -> Any:
    """What it is a view of. None if anything else reads that, which would be computed twice."""
    while node.target in RESHAPES and len(node.users) == 1:
        node = node.args[0]
    return node if len(node.users) == 1 else None


def is_like(node: Any, model: Node) -> bool:
    """With no broadcasting, and no change of type."""
    found, needed = node.meta.get("val") if isinstance(node, Node) else None, model.meta["val"]
    if not isinstance(found, torch.Tensor) or found.dtype != needed.dtype:
        return False
    return are_equal(found.shape, needed.shape)


def are_equal(shape: torch.Size, other: torch.Size) -> bool:
    """For every size that the graph may be given."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    return bool(statically_known_true(sym_eq(tuple(shape), tuple(other))))
