"""A step for Inductor: a layer's input `silu(gate) * up` is computed while it is quantised."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from fp8kit.backends.arguments import NO_PROLOGUE, Prologue
from fp8kit.ops.inductor.fx_nodes import (
    JOINED_GEMM,
    QUANTIZER,
    RESHAPES,
    add_call,
    add_operator,
    arguments_of,
    region_of,
)
from fp8kit.scales import Scaling

_aten = torch.ops.aten
_CONVERT = torch.ops.prims.convert_element_type.default


def fuse_gate(match: Any, *_: Any, **__: Any) -> None:
    """Only in 16 bits, where Inductor already rounds in other places than eager code does."""
    call = match.output_node()
    if (arguments := arguments_of(call)) is None:
        return
    source, scaling, given, *rest = arguments
    example, block = source.meta["val"], scaling.block
    is_plain = scaling == Scaling(*scaling[:3]) and rest in ([], [NO_PROLOGUE, (None, None)])
    by_row = block == "row" or (isinstance(block, tuple) and block[0] == 1)
    if not (is_plain and by_row and example.dtype.itemsize == 2):
        return
    if (halves := _gate_and_up(source, call)) is None:
        return
    with match.graph.inserting_before(call):
        gate, up = map(_uncopied, halves)
        if source.target in RESHAPES:
            gate, up = (
                add_call(call, _aten.reshape.default, x, source.args[1]) for x in (gate, up)
            )
        fused = add_operator(call, QUANTIZER, up, scaling, given, Prologue(gate=gate))
    call.replace_all_uses_with(fused)
    match.graph.erase_node(call)


def _gate_and_up(product: Any, call: Node) -> tuple[Any, Any] | None:
    while product.target in RESHAPES and len(product.users) == 1:
        product = product.args[0]
    if len(product.users) != 1:  # it would be computed twice
        return None
    factors = _inputs(product, _aten.mul.Tensor)
    for activated, up in (factors, factors[::-1]) if factors else ():
        wide, *_ = _inputs(activated, _CONVERT) or [None]
        gate, *_ = _inputs(_argument_of_silu(wide), _CONVERT) or [None]
        is_unwritten = gate is not None and region_of(_argument_of_silu(wide)) == region_of(call)
        if is_unwritten and all(_is_like(each, product) for each in (gate, up)):
            return gate, up
    return None


def _argument_of_silu(node: Any) -> Any:
    """PyTorch spells it as `x * sigmoid(x)` or as `x / (exp(-x) + 1)`, depending on its version."""
    if operands := _inputs(node, _aten.mul.Tensor):
        return operands[0] if _inputs(operands[1], _aten.sigmoid.default) == operands[:1] else None
    if operands := _inputs(node, _aten.div.Tensor):
        power, one = _inputs(operands[1], _aten.add.Tensor) or (None, None)
        negated, *_ = _inputs(power, _aten.exp.default) or [None]
        if one == 1 and _inputs(negated, _aten.neg.default) == operands[:1]:
            return operands[0]
    return None


def _inputs(node: Any, op: Any) -> tuple[Any, ...]:
    return node.args if isinstance(node, Node) and node.target is op and not node.kwargs else ()


def _is_like(node: Any, model: Node) -> bool:
    """With no broadcasting, and no change of type."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

    found, needed = node.meta.get("val") if isinstance(node, Node) else None, model.meta["val"]
    if not isinstance(found, torch.Tensor) or found.dtype != needed.dtype:
        return False
    return bool(statically_known_true(sym_eq(tuple(found.shape), tuple(needed.shape))))


def _uncopied(node: Any) -> Any:
    """A part of a joined GEMM is read where it lies."""
    part = node.args[0] if node.target is _aten.clone.default else node
    return (
        part if part.target is _aten.slice.Tensor and part.args[0].target is JOINED_GEMM else node
    )
