"""Steps for Inductor, for layers with the same input, as q, k and v have.

They quantise it once, and on Hopper they multiply in one launch. No other calls are touched.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch.fx import Node, map_arg

from fp8kit.devices import architecture_of
from fp8kit.ops.joined_gemm import joined_gemm  # noqa: F401 (registers the operator)
from fp8kit.plans.hopper import MOST_SKINNY_ROWS

_aten = torch.ops.aten
_VIEWS = (_aten.view.default, _aten.reshape.default, _aten.alias.default, operator.getitem)
_MOST_JOINED = 3  # a product that is brought forward holds its memory for longer


@functools.cache
def teach_inductor() -> None:
    """Inductor merges no equal calls in a graph without gradients."""
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

    steps = (
        (torch.ops.fp8kit.quantize, _reuse_earlier_call),
        (torch.ops.fp8kit.gemm, _join_products),
    )
    for patterns, (op, step) in zip(pass_patterns, steps, strict=False):
        register_graph_pattern(CallFunctionVarArgs(op.default), pass_dict=patterns)(step)


def _calls_like(call: Node) -> list[Node]:
    return sorted(call.graph.find_nodes(op="call_function", target=call.target))


def _reuse_earlier_call(match: Any, *_: Any, **__: Any) -> None:
    call = match.output_node()
    for other in _calls_like(call):
        if other < call and _same(other, call) and all(map(_only_multiplied, (other, call))):
            call.replace_all_uses_with(other)
            match.graph.erase_node(call)
            return


def _same(first: Any, second: Any) -> bool:
    """The graph is functional here, so equal views and calls of ours give the same values."""
    if first is second or not (isinstance(first, Node) and isinstance(second, Node)):
        return bool(first == second)
    is_pure = first.target in (*_VIEWS, torch.ops.fp8kit.quantize.default)
    same_rest = (first.target, first.args[1:], first.kwargs) == (
        second.target,
        second.args[1:],
        second.kwargs,
    )
    return is_pure and same_rest and _same(first.args[0], second.args[0])


def _only_multiplied(node: Node) -> bool:
    """If a result left the graph, a write to it would reach the other call's too."""
    product = torch.ops.fp8kit.gemm.default
    return all(
        user.target is product or (user.target in _VIEWS and _only_multiplied(user))
        for user in node.users
    )


def _join_products(match: Any, *_: Any, **__: Any) -> None:
    graph, last = match.graph, match.output_node()
    if not _may_join(last):
        return
    calls = [
        call
        for call in _calls_like(last)
        if _may_join(call)
        and all(map(_same, call.args[:4], last.args[:4]))
        and call.args[6:] == last.args[6:]
    ]
    if not 1 < len(calls) <= _MOST_JOINED:
        return

    def add(op: Any, *arguments: Any, **options: Any) -> Node:
        node: Node = graph.call_function(op, arguments, options)
        with last.meta["val"].fake_mode:
            node.meta["val"] = op(*map_arg(arguments, lambda each: each.meta["val"]), **options)
        return node

    shared, start = calls[0].args, 0
    codes, scales = ([call.args[i] for call in calls] for i in (4, 5))
    with graph.inserting_before(calls[0]):
        arguments = *shared[:4], codes, scales, *shared[6:8], shared[9]
        joined = add(torch.ops.fp8kit.joined_gemm.default, *arguments)
        for call in calls:
            part = add(
                _aten.slice.Tensor, joined, 1, start, start := start + call.meta["val"].shape[1]
            )
            # What follows expects the strides of a product. Inductor fuses the copy into it.
            call.replace_all_uses_with(
                add(_aten.clone.default, part, memory_format=torch.contiguous_format)
            )
    for call in calls:
        graph.erase_node(call)


def _may_join(call: Node) -> bool:
    """A plain product with a stored weight of a known size, which can be made at any time."""
    a_scale, codes, scale, bias, fast_accum, *shapes = (
        call.args[i] for i in (1, 4, 5, 8, *range(10, len(call.args)))
    )
    result = call.meta["val"]
    is_plain = a_scale is not None and bias is None and not fast_accum and not any(shapes)
    is_stored = all(isinstance(each, Node) and each.op == "placeholder" for each in (codes, scale))
    on_hopper = architecture_of(result.device).family == "hopper"
    rows, cols = result.shape
    may_be_skinny = not isinstance(rows, int) or rows <= MOST_SKINNY_ROWS
    return is_plain and is_stored and isinstance(cols, int) and may_be_skinny and on_hopper
