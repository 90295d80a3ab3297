"""A bias, a residual, an activation and the next quantising join the kernel before them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from fp8kit.backends.epilogues import Epilogue, Results
from fp8kit.checks import OUTPUT_DTYPES
from fp8kit.onnx.fusion.editing import Editor
from fp8kit.onnx.fusion.heads import Head, Tail
from fp8kit.onnx.fusion.merging import merge
from fp8kit.onnx.fusion.operands import Decode, Encode, Operands
from fp8kit.onnx.graph import Node
from fp8kit.onnx.runtime.narrowing import narrowed
from fp8kit.ops.gemm.epilogue import finish

_ACTIVATIONS = ("Relu", "Clip", "Sigmoid", "Swish", "Gelu")


def keep_residuals_as_codes(editor: Editor, operands: Operands) -> None:
    """A sum that reads FP8 shares the codes of the products that do."""
    for node in editor.narrow_nodes("Add"):
        inputs = [_decoded(editor, operands, name) for name in node.inputs]
        if inputs != node.inputs:
            editor.replace([node], replace(node, inputs=inputs))


def _decoded(editor: Editor, operands: Operands, name: str) -> str:
    stated = operands.stated(name)
    if stated is None or stated.scale.ndim or not editor.maker(stated.codes, "QuantizeLinear"):
        return name
    operand, values = operands.placed(name), editor.new_name(name)
    kernel = Decode(float(operand.scale), operand.dtype)
    editor.add(Node("Decode", name, [operand.codes], [values], kernel=kernel))
    return values


def join_tails(editor: Editor, *ops: str) -> None:
    # Of two that meet in a sum, the one with a bias takes it, and the other is its residual.
    for node in sorted(editor.nodes(*ops), key=lambda node: -len(node.inputs)):
        if isinstance(node.kernel, Head):
            _join_tail(editor, node, node.kernel)


def join_activations(editor: Editor) -> None:
    """Those that no product took, with the quantising after them."""
    for node in editor.nodes(*_ACTIVATIONS):
        activation, encoder = _activation(editor, node), encoder_of(editor, node.outputs[0])
        if activation and encoder:
            _join_activation(editor, node, activation, encoder)


def encoder_of(editor: Editor, name: str) -> Node | None:
    return next((node for node in editor.readers(name) if isinstance(node.kernel, Encode)), None)


def with_encoder(
    editor: Editor, nodes: Sequence[Node], tail: Tail, encoder: Node | None
) -> tuple[list[Node], list[str], Tail]:
    """The nodes to merge, their outputs and their tail, if `encoder` reads the last of them."""
    result = nodes[-1].outputs[0]
    if encoder is None or not isinstance(encoder.kernel, Encode):
        return list(nodes), [result], tail
    wants_values = not editor.is_private(result, [encoder])
    epilogue = tail.epilogue._replace(encoding=encoder.kernel.encoding)
    outputs = [result] * wants_values + encoder.outputs
    return [*nodes, encoder], outputs, Tail(tail.bias, epilogue, wants_values)


def _join_tail(editor: Editor, first: Node, head: Head) -> None:
    nodes, bias, residual, epilogue = [first], None, None, Epilogue()

    def next_addend() -> tuple[Node, str] | None:
        result = nodes[-1].outputs[0]
        node = editor.only_reader(result, "Add")
        if node is None or node.wide:
            return None
        return node, next(x for x in node.inputs if x != result)

    if head.takes_bias and (found := next_addend()):
        vector = editor.constants.get(found[1])
        if vector is not None and _is_bias(vector):
            nodes.append(found[0])
            bias = vector.to(editor.device)
    if head.takes_residual and (found := next_addend()):
        nodes.append(found[0])
        residual = found[1]
    node = editor.only_reader(nodes[-1].outputs[0], *_ACTIVATIONS)
    if node and (activation := _activation(editor, node)) and head.takes_activation(activation):
        nodes.append(node)
        epilogue = activation
        if head.takes_late_residual and residual is None and (found := next_addend()):
            nodes.append(found[0])
            residual, epilogue = found[1], epilogue._replace(residual_last=True)
    decoder = editor.maker(residual or "", "Decode")
    if decoder and isinstance(decoder.kernel, Decode) and head.takes_residual_codes:
        nodes.insert(1, decoder)
        residual = decoder.inputs[0]
        epilogue = epilogue._replace(residual_scale=decoder.kernel.scale)
    encoder = encoder_of(editor, nodes[-1].outputs[0]) if head.takes_encoding else None
    nodes, outputs, tail = with_encoder(editor, nodes, Tail(bias, epilogue), encoder)

    def fused(given: Mapping[str, Tensor]) -> Results | None:
        whole = tail.epilogue._replace(residual=None if residual is None else given[residual])
        return head.run([given[name] for name in first.inputs], tail._replace(epilogue=whole))

    if len(nodes) > 1:
        merge(editor, nodes, outputs, fused)


def _is_bias(constant: Tensor) -> bool:
    return constant.ndim > 0 and all(size == 1 for size in constant.shape[:-1])


def _join_activation(editor: Editor, node: Node, activation: Epilogue, encoder: Node) -> None:
    nodes, outputs, tail = with_encoder(editor, [node], Tail(epilogue=activation), encoder)

    def fused(given: Mapping[str, Tensor]) -> Results | None:
        if (x := given[node.inputs[0]]).dtype not in OUTPUT_DTYPES:
            return None
        return finish(x, tail.epilogue, x.dtype if tail.wants_values else None)

    merge(editor, nodes, outputs, fused)


def _activation(editor: Editor, node: Node) -> Epilogue | None:
    if node.wide:
        return None
    if node.op == "Relu":
        return Epilogue(activation="clip")
    if node.op == "Sigmoid":
        return Epilogue(activation="sigmoid")
    if node.op == "Swish":
        return Epilogue(activation="silu") if node.attributes.get("alpha", 1.0) == 1 else None
    if node.op == "Gelu":
        is_exact = node.attributes.get("approximate", "none") == "none"
        return Epilogue(activation="gelu" if is_exact else "gelu_tanh")
    floor_name, ceiling_name = [*node.inputs, "", ""][1:3]
    floor = _bound(editor, floor_name) if floor_name else -math.inf
    ceiling = _bound(editor, ceiling_name) if ceiling_name else math.inf
    if floor is None or ceiling is None or node.attributes or not floor <= ceiling:
        return None
    return Epilogue(activation="clip", bounds=(floor, ceiling))


def _bound(editor: Editor, name: str) -> float | None:
    """Narrowed, so that a floor of 1e-12 does not end as zero in the result's type."""
    if editor.number(name) is None:
        return None
    return float(narrowed(editor.constants[name], editor.float_dtype))
