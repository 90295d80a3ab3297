"""A step for Inductor: layers with the same input, as q, k and v have, quantise it once."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch.fx import Node

_aten = torch.ops.aten
_VIEWS = (_aten.view.default, _aten.reshape.default, _aten.alias.default, operator.getitem)


@functools.cache
def teach_inductor() -> None:
    """Inductor merges no equal calls in a graph without gradients. Only ours are touched."""
    from torch._inductor.fx_passes.post_grad import pass_patterns
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

    pattern = CallFunctionVarArgs(torch.ops.fp8kit.quantize.default)
    register_graph_pattern(pattern, pass_dict=pass_patterns[0])(_reuse_earlier_call)


def _reuse_earlier_call(match: Any, *_: Any, **__: Any) -> None:
    call = match.output_node()
    for other in match.graph.find_nodes(op="call_function", target=call.target):
        if (
            other < call
            and _same_arguments(other, call)
            and all(map(_only_multiplied, (other, call)))
        ):
            call.replace_all_uses_with(other)
            match.graph.erase_node(call)
            return


def _same_arguments(first: Node, second: Node) -> bool:
    same_rest = (first.args[1:], first.kwargs) == (second.args[1:], second.kwargs)
    return same_rest and _same_values(first.args[0], second.args[0])


def _same_values(first: Any, second: Any) -> bool:
    """The graph is functional here, so equal views of one tensor hold the same values."""
    if first is second:
        return True
    return (
        first.target == second.target and first.target in _VIEWS and _same_arguments(first, second)
    )


def _only_multiplied(node: Node) -> bool:
    """If a result left the graph, a write to it would reach the other call's too."""
    product = torch.ops.fp8kit.gemm.default
    return all(
        user.target is product or (user.target in _VIEWS and _only_multiplied(user))
        for user in node.users
    )
