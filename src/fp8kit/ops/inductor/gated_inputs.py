"""A step for Inductor: in training, the quantisers compute a gated activation and its gradients.

That takes a 16-bit `f(gate) * up` whose only reader is a layer with row or tensor scales.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from fp8kit.ops.inductor.activations import activation_gradient_of, activation_of
from fp8kit.ops.inductor.fx_nodes import (
    BOTH_WAYS,
    GATED_BOTH_WAYS,
    QUANTIZER,
    RESHAPES,
    TRANSPOSER,
    add_operator,
    are_equal,
    arguments_of,
    inputs_of,
    is_like,
    region_of,
    unshared,
)

_MULTIPLY = torch.ops.aten.mul.Tensor
_MOVABLE = (*RESHAPES, operator.getitem, QUANTIZER, TRANSPOSER)


def fuse_gated_activation(match: Any, *_: Any, **__: Any) -> None:
    call = match.output_node()
    for activated, up in _both_orders(_source_of(call)):
        if found := activation_of(activated, call):
            _fuse(found[0], [found[1], up], [call])
            return


def fuse_gated_gradients(match: Any, *_: Any, **__: Any) -> None:
    """It starts at the gate's. Up's is `grad * f(gate)`, which the step above would also take."""
    call = match.output_node()
    name, weighed, gate = activation_gradient_of(_source_of(call), call) or ("", None, None)
    for other in match.graph.find_nodes(op="call_function", target=BOTH_WAYS) if name else ():
        for activated, grad in _both_orders(_source_of(other)):
            is_sibling = activation_of(activated, call) == (name, gate)
            ups = [up for factor, up in _both_orders(weighed) if factor is grad]
            if is_sibling and ups and region_of(other) == region_of(weighed) == region_of(call):
                _fuse(name, [gate, ups[0], grad], [call, other])
                return


def _fuse(activation: str, inputs: list[Any], calls: list[Any]) -> None:
    """`inputs` are those of `gated_both_ways`, and `calls` quantise its values."""
    graph, first, values = calls[0].graph, min(calls), _source_of(calls[0])
    factors = [arguments_of(each)[2] for each in calls]
    settings = {arguments_of(each)[3:6] for each in calls}
    late = _made_after(first, [*inputs, *factors])
    if late is None or len(settings) > 1 or not all(is_like(each, values) for each in inputs):
        return
    for node in sorted(late):
        first.prepend(node)
    with graph.inserting_before(first):
        fused = add_operator(first, GATED_BOTH_WAYS, inputs, activation, factors, *settings.pop())
    for place, call in enumerate(calls):
        for part in list(call.users):
            part.args = fused, part.args[1] + place * len(call.meta["val"])
        graph.erase_node(call)


def _source_of(call: Node) -> Any:
    """What a quantiser would read twice, if nothing else reads it and its rows are the same."""
    if (arguments := arguments_of(call)) is None:
        return None
    source, offsets, _, scaling, _, _, routing, maxima = arguments
    is_plain = all(each is None for each in (offsets, routing, maxima))
    if not is_plain or scaling.block not in ("row", "tensor"):
        return None
    values, matrix = unshared(source), source.meta["val"]
    if values is None or matrix.dtype.itemsize != 2 or region_of(values) != region_of(call):
        return None
    return values if are_equal(values.meta["val"].shape[-1:], matrix.shape[-1:]) else None


def _both_orders(product: Any) -> list[tuple[Any, ...]]:
    return [factors, factors[::-1]] if (factors := inputs_of(product, _MULTIPLY)) else []


def _made_after(first: Node, needed: Sequence[Any]) -> set[Node] | None:
    """The nodes that must be brought before `first`. None if one may not be."""
    late: set[Node] = set()
    for node in needed:
        if node is not None and not node < first:
            if node.target not in _MOVABLE:
                return None
            if (earlier := _made_after(first, node.all_input_nodes)) is None:
                return None
            late |= {node, *earlier}
    return late
