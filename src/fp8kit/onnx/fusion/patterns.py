"""Functions that exporters spell out in several nodes become the one operator that they are.

That is faster, and in float16 a norm's squares no longer overflow.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from fp8kit.onnx.fusion.editing import Editor
from fp8kit.onnx.graph import Node

# An operator with the patterns of its inputs, a number, or a name that stands for any one value.
Pattern = tuple[Any, ...] | float | str

_COMMUTING = ("Add", "Mul")
_COPYING = ("Identity", "Concat", "Sum")  # if they have one input
_NEAR = 1e-6  # as near as float32 holds a constant
_OPSET = 24


def _halved_product(factor: Pattern) -> list[Pattern]:
    return [
        ("Mul", ("Mul", "x", factor), 0.5),
        ("Mul", ("Mul", "x", 0.5), factor),
        ("Mul", "x", ("Mul", factor, 0.5)),
    ]


_ERF_ARGUMENTS = [("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5))]
_CUBES = [("Pow", "x", 3.0), ("Mul", "x", ("Mul", "x", "x"))]
_TANH_ARGUMENTS = [
    ("Mul", ("Add", "x", ("Mul", cube, 0.044715)), math.sqrt(2 / math.pi)) for cube in _CUBES
]
_ACTIVATIONS: list[tuple[Pattern, str, dict[str, Any]]] = [
    (("Mul", "x", ("Sigmoid", "x")), "Swish", {"alpha": 1.0}),
    *(
        (pattern, "Gelu", {"approximate": kind})
        for op, kind, arguments in (
            ("Erf", "none", _ERF_ARGUMENTS),
            ("Tanh", "tanh", _TANH_ARGUMENTS),
        )
        for argument in arguments
        for pattern in _halved_product(("Add", (op, argument), 1.0))
    ),
]
_CENTRED = ("Sub", "x", ("ReduceMean", "x"))
_DEVIATION = ("Sqrt", ("Add", ("ReduceMean", ("Pow", _CENTRED, 2.0)), "epsilon"))
_LAYER_NORM = ("Add", ("Mul", ("Div", _CENTRED, _DEVIATION), "weight"), "bias")


class _Match(NamedTuple):
    values: dict[str, str]
    nodes: tuple[Node, ...]


def is_copy(node: Node) -> bool:
    return node.op in _COPYING and len(node.inputs) == 1


def drop_copies(editor: Editor) -> None:
    for node in reversed(list(filter(is_copy, editor.nodes(*_COPYING)))):
        (source,), (copy,) = node.inputs, node.outputs
        for reader in dict.fromkeys(editor.readers(copy)):
            if not reader.subgraphs:
                inputs = [source if name == copy else name for name in reader.inputs]
                editor.replace([reader], replace(reader, inputs=inputs))


def name_functions(editor: Editor) -> None:
    for node in editor.nodes("Mul"):
        for pattern, op, attributes in _ACTIVATIONS:
            if found := next(_matches(editor, pattern, node.outputs[0]), None):
                inputs = [found.values["x"]]
                editor.replace(
                    [node], Node(op, node.name, inputs, node.outputs, attributes, _OPSET)
                )
                break
    for node in editor.nodes("Add"):
        for found in _matches(editor, _LAYER_NORM, node.outputs[0]):
            if norm := _layer_norm(editor, node, found):
                editor.replace([node], norm)
                break


def _layer_norm(editor: Editor, last: Node, found: _Match) -> Node | None:
    inputs = [found.values[name] for name in ("x", "weight", "bias")]
    weight, bias = (editor.constants.get(name) for name in inputs[1:])
    epsilon = editor.number(found.values["epsilon"])
    if weight is None or bias is None or epsilon is None:
        return None
    if weight.ndim != 1 or len(weight) < 2 or weight.shape != bias.shape:
        return None
    if not all(_is_along_rows(editor, node) for node in found.nodes if node.op == "ReduceMean"):
        return None
    attributes = {"axis": -1, "epsilon": epsilon}
    return Node("LayerNormalization", last.name, inputs, last.outputs, attributes, _OPSET)


def _is_along_rows(editor: Editor, mean: Node) -> bool:
    axes = mean.attributes.get("axes")
    if mean.inputs[1:] and mean.inputs[1] in editor.constants:
        axes = editor.constants[mean.inputs[1]].tolist()
    return list(axes or ()) == [-1] and mean.attributes.get("keepdims", 1) == 1


def _matches(
    editor: Editor, pattern: Pattern, name: str, found: _Match | None = None
) -> Iterator[_Match]:
    """Every way in which the value is an instance of the pattern."""
    found = found or _Match({}, ())
    if isinstance(pattern, str):
        if found.values.get(pattern, name) == name:
            yield found._replace(values=found.values | {pattern: name})
    elif isinstance(pattern, float):
        if math.isclose(editor.number(name) or math.nan, pattern, rel_tol=_NEAR):
            yield found
    elif node := editor.maker(name, pattern[0]):
        for inputs in (node.inputs, node.inputs[::-1])[: 1 + (node.op in _COMMUTING)]:
            ways = [found._replace(nodes=(*found.nodes, node))]
            for part, source in zip(pattern[1:], inputs, strict=False):
                ways = [each for way in ways for each in _matches(editor, part, source, way)]
            yield from ways
