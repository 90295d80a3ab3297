"""Residual sums of convolutions that can read their shortcut in FP8.

A convolution's time goes into memory traffic, and a float shortcut is most of that.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from onnx import GraphProto, NodeProto

from fp8kit.onnx.quantizer.products import Operand
from fp8kit.onnx.quantizer.protos import SHAPE_READERS, reads

_GATES = ("Sigmoid", "HardSigmoid")
_AFTER_A_CONV = (
    *_GATES,
    "BatchNormalization",
    "Clip",
    "Gelu",
    "HardSwish",
    "LeakyRelu",
    "Relu",
    "Swish",
    "Tanh",
)


class Shortcut(NamedTuple):
    name: str  # of the Add
    position: int
    operand: Operand
    convolutions: frozenset[str]  # it saves nothing unless all of these are in FP8


def find_shortcuts(graph: GraphProto) -> list[Shortcut]:
    """Those whose float value nothing else needs, in a sum with a convolution's result."""
    makers = {name: node for node in graph.node for name in node.output if name}
    order = {node.name: index for index, node in enumerate(graph.node)}
    outputs = {port.name for port in graph.output}
    readers = defaultdict(list)
    for node in graph.node:
        for name in reads(node) if node.op_type not in SHAPE_READERS else ():
            readers[name].append(node)

    def shortcut(add: NodeProto, position: int) -> Shortcut | None:
        name, main = add.input[position], _convolution_of(add.input[1 - position], makers)
        if main is None or name in outputs:
            return None
        others = [node for node in readers[name] if node.name != add.name]
        if others:  # then it is in FP8 already
            if not all(node.op_type == "Conv" and name not in node.input[1:] for node in others):
                return None
            partners = [node.name for node in others]
        else:  # of two results, the earlier has to wait in memory
            source = _convolution_of(name, makers)
            if source is None or order[source] >= order[main]:
                return None
            partners = [source]
        return Shortcut(add.name, position, Operand(name), frozenset([main, *partners]))

    sums = [node for node in graph.node if node.op_type == "Add"]
    return [found for add in sums if (found := shortcut(add, 0) or shortcut(add, 1))]


def worthwhile(shortcuts: Iterable[Shortcut], quantized: Collection[str]) -> list[Shortcut]:
    return [each for each in shortcuts if each.convolutions.issubset(quantized)]


def _convolution_of(name: str, makers: dict[str, NodeProto]) -> str | None:
    """The Conv that gives `name`, directly or through its norm and activation."""
    while node := makers.get(name):
        if node.op_type == "Conv":
            return str(node.name)
        if node.op_type in _AFTER_A_CONV:
            name = node.input[0]
        elif node.op_type == "Mul":  # a SiLU or a hard swish, written out
            gates = [makers[each] for each in node.input if each in makers]
            gated = [each.input[0] for each in gates if each.op_type in _GATES]
            name = next((each for each in gated if each in node.input), "")
        else:
            break
    return None
