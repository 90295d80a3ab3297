"""What fp8kit's steps for Inductor share, to read and to extend its graph."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node, map_arg

RESHAPES = (torch.ops.aten.view.default, torch.ops.aten.reshape.default)


def add_call(beside: Node, op: Any, *arguments: Any, **options: Any) -> Node:
    """A new node at the insertion point of the graph that has `beside`, with its fake result."""
    node: Node = beside.graph.call_function(op, arguments, options)
    example: Any = beside.meta["val"]
    with (example[0] if isinstance(example, (tuple, list)) else example).fake_mode:
        node.meta["val"] = op(*map_arg(arguments, lambda each: each.meta["val"]), **options)
    return node


def region_of(node: Node) -> object:
    """No tensor is written between two nodes of the same region."""
    return node.meta.get("mutation_region_id")
