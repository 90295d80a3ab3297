"""A step for Inductor: the activation that makes a layer's input is computed in its quantiser.

It takes a 16-bit `f(gate) * up` that nothing else reads, for a SiLU or GELU `f`. With row scales it
also takes `f(x)`, alone or joined to other columns as in Flux's single blocks. The input is then
computed in float32, and rounded only to FP8.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from fp8kit.backends.arguments import NO_PROLOGUE, NOTHING_GIVEN, Given, Prologue
from fp8kit.devices import architecture_of
from fp8kit.ops.inductor.activations import activation_of
from fp8kit.ops.inductor.fx_nodes import (
    ACTIVATING_QUANTIZER,
    JOINED_GEMM,
    QUANTIZER,
    RESHAPES,
    add_call,
    add_operator,
    arguments_of,
    inputs_of,
    is_like,
    region_of,
    unshared,
)
from fp8kit.plans.quantize import plan_activated
from fp8kit.scales import Scaling

_aten = torch.ops.aten


def fuse_activation(match: Any, *_: Any, **__: Any) -> None:
    """Only in 16 bits, where Inductor already rounds in other places than eager code does."""
    call = match.output_node()
    if (arguments := arguments_of(call)) is None:
        return
    source, scaling, given, *rest = arguments
    plain = Scaling(*scaling[:3])._replace(scale_dtype=scaling.scale_dtype)
    is_plain = scaling == plain and rest in ([], [NO_PROLOGUE, (None, None)])
    by_row = scaling.block == "row" or (isinstance(scaling.block, tuple) and scaling.block[0] == 1)
    if not (is_plain and by_row and source.meta["val"].dtype.itemsize == 2):
        return
    with match.graph.inserting_before(call):
        fused = _gated(call, source, scaling, given) or _joined(call, source, scaling, given)
    if fused is not None:
        call.replace_all_uses_with(fused)
        match.graph.erase_node(call)


def _gated(call: Node, source: Any, scaling: Scaling, given: Given) -> Node | None:
    """For `activation(gate) * up`."""
    product = unshared(source)
    factors = inputs_of(product, _aten.mul.Tensor)
    for activated, up in (factors, factors[::-1]) if factors else ():
        name, gate = activation_of(activated, call) or ("", None)
        if all(is_like(each, product) for each in (gate, up)):
            gate, up = (_shaped_as(source, _uncopied(each), call) for each in (gate, up))
            prologue = Prologue(gate=gate, activation=name)
            return add_operator(call, QUANTIZER, up, scaling, given, prologue)
    return None


def _joined(call: Node, source: Any, scaling: Scaling, given: Given) -> Node | None:
    """For `activation(x)`, alone or side by side with other parts."""
    whole, example = unshared(source), source.meta["val"]
    if whole is None or scaling.block != "row" or given != NOTHING_GIVEN:
        return None
    parts, axis = _parts_and_axis(source) or ([whole], -1)
    if axis not in (-1, example.ndim - 1) or region_of(whole) != region_of(call):
        return None
    names, inputs = zip(*(_own_activation(each, call) for each in parts), strict=True)
    values = [each.meta["val"] for each in inputs]
    widths = (example.shape[-1],) if len(parts) == 1 else tuple(each.shape[-1] for each in values)
    is_plain = all(type(each) is int and each for each in widths)
    if not is_plain or set(names) == {"identity"} or any(x.dtype != example.dtype for x in values):
        return None
    if plan_activated(architecture_of(example.device), widths) is None:
        return None
    nodes = [_shaped_as(source, _uncopied(x), call) for x in inputs]
    return add_operator(call, ACTIVATING_QUANTIZER, nodes, names, scaling)


def _parts_and_axis(node: Any) -> tuple[Any, int] | None:
    """Of a `cat`. A graph leaves out the axis if it is 0."""
    if not (inputs := inputs_of(node, _aten.cat.default)):
        return None
    return inputs[0], inputs[1] if len(inputs) > 1 else 0


def _own_activation(part: Any, call: Node) -> tuple[str, Any]:
    """Its name and its input. One that something else reads too is left where it is."""
    found = activation_of(part, call) if len(part.users) == 1 else None
    return found or ("identity", part)


def _shaped_as(source: Any, node: Any, call: Node) -> Any:
    is_view = source.target in RESHAPES
    return add_call(call, _aten.reshape.default, node, source.args[1]) if is_view else node


def _uncopied(node: Any) -> Any:
    """A part of a joined GEMM is read where it lies."""
    part = node.args[0] if node.target is _aten.clone.default else node
    return (
        part if part.target is _aten.slice.Tensor and part.args[0].target is JOINED_GEMM else node
    )
