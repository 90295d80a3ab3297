"""Steps for Inductor, for layers with the same input, as q, k and v have.

They quantise it once, and on Hopper they multiply in one launch.

That launch takes two or three frozen layers with row or block scales and no bias, at small M. It
can split K in another way than eager calls do, and so change the last bits.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import torch
from torch.fx import Node

from fp8kit.devices import architecture_of
from fp8kit.ops.inductor.fx_nodes import (
    DENSE_GEMM,
    JOINED_GEMM,
    QUANTIZER,
    RESHAPES,
    add_call,
    add_operator,
    arguments_of,
    region_of,
)
from fp8kit.plans.hopper import MOST_SKINNY_ROWS
from fp8kit.tensor import QTensor, parts_of

_aten = torch.ops.aten
_VIEWS = (*RESHAPES, _aten.alias.default, operator.getitem)
_MOST_JOINED = 3  # a product that is brought forward holds its memory for longer


def reuse_earlier_call(match: Any, *_: Any, **__: Any) -> None:
    """Inductor merges no equal calls in a graph without gradients."""
    call = match.output_node()
    for other in _calls_like(call):
        if other < call and _same(other, call) and all(map(_only_multiplied, (other, call))):
            call.replace_all_uses_with(other)
            match.graph.erase_node(call)
            return


def join_products(match: Any, *_: Any, **__: Any) -> None:
    graph, last = match.graph, match.output_node()
    if (own := _joinable(last)) is None:
        return
    products = {
        call: found[1]
        for call in _calls_like(last)
        if (found := _joinable(call)) and found[2] == own[2] and _same(found[0], own[0])
    }
    if not 1 < len(products) <= _MOST_JOINED:
        return

    first, end = min(products), 0
    a, _, _, out_dtype, *_ = arguments_of(first)
    with graph.inserting_before(first):
        joined = add_operator(last, JOINED_GEMM, a, [*products.values()], out_dtype)
        for call in products:
            start, end = end, end + call.meta["val"].shape[-1]
            part = add_call(last, _aten.slice.Tensor, joined, -1, start, end)
            # What follows expects the strides of a product. Inductor fuses the copy into it.
            copy = add_call(last, _aten.clone.default, part, memory_format=torch.contiguous_format)
            call.replace_all_uses_with(copy)
    for call in products:
        graph.erase_node(call)


def _calls_like(call: Node) -> list[Node]:
    """In order, and with no write to any tensor between them."""
    calls = call.graph.find_nodes(op="call_function", target=call.target)
    return sorted(each for each in calls if region_of(each) == region_of(call))


def _same(first: Any, second: Any) -> bool:
    """Equal views of one tensor, and equal calls of ours, give the same values."""
    if isinstance(first, (tuple, list)) and isinstance(second, (tuple, list)):
        return len(first) == len(second) and all(map(_same, first, second))
    if first is second or not (isinstance(first, Node) and isinstance(second, Node)):
        return bool(first == second)
    is_pure = first.target == second.target and first.target in (*_VIEWS, QUANTIZER)
    return is_pure and first.kwargs == second.kwargs and _same(first.args, second.args)


def _only_multiplied(node: Node) -> bool:
    """If a result left the graph, a write to it would reach the other call's too."""
    return all(
        user.target is DENSE_GEMM or (user.target in _VIEWS and _only_multiplied(user))
        for user in node.users
    )


def _joinable(call: Node) -> tuple[Any, QTensor, Any] | None:
    """Its input, weight and settings, if that is stored and so can be multiplied at any time."""
    result, arguments = call.meta["val"], arguments_of(call)
    if arguments is None or architecture_of(result.device).family != "hopper":
        return None
    a, b, bias, out_dtype, *fast_accum = arguments
    if not isinstance(a, QTensor) or b.preshuffled or bias is not None or any(fast_accum):
        return None
    rows, cols = math.prod(result.shape[:-1]), result.shape[-1]
    may_be_skinny = not isinstance(rows, int) or rows <= MOST_SKINNY_ROWS
    is_stored = b.data.op == b.scale.op == "placeholder" and isinstance(cols, int)
    return (parts_of(a), b, (b.block, out_dtype)) if is_stored and may_be_skinny else None
