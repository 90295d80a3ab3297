"""Steps for Inductor, for layers with the same input, as q, k and v have.

They quantise it once, and on Hopper they multiply in one launch.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fp8kit.devices import architecture_of
from fp8kit.ops.inductor.fx_nodes import RESHAPES, add_call, region_of
from fp8kit.plans.hopper import MOST_SKINNY_ROWS

_aten, _ours = torch.ops.aten, torch.ops.fp8kit
_VIEWS = (*RESHAPES, _aten.alias.default, operator.getitem)
_MOST_JOINED = 3  # a product that is brought forward holds its memory for longer


class _Product(NamedTuple):
    """The arguments of a call of `fp8kit::gemm`."""

    a: tuple[Any, ...]  # codes, scale and the block's extents
    codes: Node
    scale: Node
    settings: tuple[Any, ...]  # the extents of the weight's block, and the type of the result
    is_plain: bool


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
    a, _codes, _scale, settings, _is_plain = _product_of(last)
    products = {
        call: product
        for call in _calls_like(last)
        if _may_join(call, product := _product_of(call))
        and product.settings == settings
        and all(map(_same, product.a, a))
    }
    if last not in products or not 1 < len(products) <= _MOST_JOINED:
        return

    add = functools.partial(add_call, last)
    first, end = min(products), 0
    codes = [each.codes for each in products.values()]
    scales = [each.scale for each in products.values()]
    with graph.inserting_before(first):
        joined = add(_ours.joined_gemm.default, *products[first].a, codes, scales, *settings)
        for call in products:
            start, end = end, end + call.meta["val"].shape[1]
            part = add(_aten.slice.Tensor, joined, 1, start, end)
            # What follows expects the strides of a product. Inductor fuses the copy into it.
            copy = add(_aten.clone.default, part, memory_format=torch.contiguous_format)
            call.replace_all_uses_with(copy)
    for call in products:
        graph.erase_node(call)


def _calls_like(call: Node) -> list[Node]:
    """In order, and with no write to any tensor between them."""
    calls = call.graph.find_nodes(op="call_function", target=call.target)
    return sorted(each for each in calls if region_of(each) == region_of(call))


def _same(first: Any, second: Any) -> bool:
    """Equal views of one tensor, and equal calls of ours, give the same values."""
    if first is second or not (isinstance(first, Node) and isinstance(second, Node)):
        return bool(first == second)
    is_pure = first.target == second.target and first.target in (*_VIEWS, _ours.quantize.default)
    same_rest = (first.args[1:], first.kwargs) == (second.args[1:], second.kwargs)
    return is_pure and same_rest and _same(first.args[0], second.args[0])


def _only_multiplied(node: Node) -> bool:
    """If a result left the graph, a write to it would reach the other call's too."""
    return all(
        user.target is _ours.gemm.default or (user.target in _VIEWS and _only_multiplied(user))
        for user in node.users
    )


def _product_of(call: Any) -> _Product:
    a, (codes, scale, rows, cols, bias, out_dtype, *options) = call.args[:4], call.args[4:]
    is_plain = a[1] is not None and bias is None and not any((*options, *call.kwargs.values()))
    return _Product(a, codes, scale, (rows, cols, out_dtype), is_plain)


def _may_join(call: Node, product: _Product) -> bool:
    """A stored weight, of a known size, can be multiplied at any time."""
    result = call.meta["val"]
    if not product.is_plain or architecture_of(result.device).family != "hopper":
        return False
    rows, cols = result.shape
    may_be_skinny = not isinstance(rows, int) or rows <= MOST_SKINNY_ROWS
    is_stored = product.codes.op == product.scale.op == "placeholder"
    return is_stored and isinstance(cols, int) and may_be_skinny
