"""Two products with a softmax between them become one kernel, in FP8 or in 16 bits."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8kit.backends.epilogues import Attention, Results
from fp8kit.onnx.fusion.editing import Editor
from fp8kit.onnx.fusion.heads import Tail
from fp8kit.onnx.fusion.merging import Fused, merge
from fp8kit.onnx.fusion.operands import Encode
from fp8kit.onnx.fusion.products import Product
from fp8kit.onnx.fusion.tails import encoder_of, with_encoder
from fp8kit.onnx.graph import Node, first_of
from fp8kit.onnx.operators import kernel_for
from fp8kit.onnx.runtime.narrowing import narrowed_mask
from fp8kit.onnx.tensors import torch_dtype
from fp8kit.ops.attention.encoded import attend
from fp8kit.plans.encoded_attention import MOST_HEAD_SIZE


class _Found(NamedTuple):
    nodes: list[Node]  # from the first product to the second
    factor: float
    mask: str | None
    softmax: Node
    wide: bool  # the mask is added in float32

    def tensors(
        self, given: Mapping[str, Tensor]
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None] | None:
        """Q, K, V and the mask with four axes each, or None if they are not those of attention."""
        q, k = (given[name] for name in self.nodes[0].inputs)
        v, mask = given[self.nodes[-1].inputs[1]], given[self.mask] if self.mask else None
        last_axis = self.softmax.attributes.get("axis", -1) in (-1, q.ndim - 1)
        is_empty = not (q.numel() and k.numel() and v.numel())
        if is_empty or not (last_axis and 3 <= q.ndim == k.ndim == v.ndim <= 4):
            return None
        k, scores = k.mT, (*q.shape[:-1], k.shape[-1])
        if not q.shape[:-2] == k.shape[:-2] == v.shape[:-2]:
            return None
        if q.shape[-1] != k.shape[-1] or k.shape[-2] != v.shape[-2]:
            return None
        if mask is not None and torch.broadcast_shapes(mask.shape, scores) != scores:
            return None
        if q.ndim == 3:
            q, k, v = q[None], k[None], v[None]
        return q, k, v, None if mask is None else mask.expand(*q.shape[:-1], k.shape[-2])

    def merge(self, editor: Editor, nodes: list[Node], outputs: list[str], fused: Fused) -> None:
        merged = merge(editor, nodes, outputs, fused)
        if self.mask and self.wide:
            merged.wide_inputs = (merged.inputs.index(self.mask),)

    def like_queries(self, results: Results, given: Mapping[str, Tensor]) -> Results:
        has_heads = given[self.nodes[0].inputs[0]].ndim == 4
        return Results(*(each if has_heads or each is None else each[0] for each in results))


def fuse_attention(editor: Editor) -> None:
    masks: dict[str, list[str]] = {}
    for first in editor.narrow_nodes("MatMul", "FP8MatMul"):
        if (found := _find(editor, first)) is None:
            continue
        kernels = [node.kernel for node in found.nodes if node.kernel]
        if not kernels and editor.float_dtype != torch.float32:
            _fuse_floats(editor, found, masks)
        elif len(kernels) == 3:
            _fuse_codes(editor, found, kernels)


def _find(editor: Editor, first: Node) -> _Found | None:
    nodes, factor, mask, wide = [first], 1.0, None, False

    def following(*ops: str) -> Node | None:
        return editor.only_reader(nodes[-1].outputs[0], *ops)

    def other_input(node: Node) -> str:
        return next(name for name in node.inputs if name != nodes[-1].outputs[0])

    if node := following("Mul", "Div"):
        number = editor.number(other_input(node) if node.op == "Mul" else node.inputs[1])
        if number is None or node.wide or not 0 < number < math.inf:
            return None
        factor = number if node.op == "Mul" else 1 / number
        nodes.append(node)
    if node := following("Add"):
        mask, wide = other_input(node), node.wide
        nodes.append(node)
    if (softmax := following("Softmax")) is None:
        return None
    nodes.append(softmax)
    if (node := following("Cast")) and torch_dtype(node.attributes["to"]) == torch.float32:
        nodes.append(node)
    if node := following("Encode"):
        nodes.append(node)
    second = following("MatMul", "FP8MatMul")
    if second is None or second.inputs[0] != nodes[-1].outputs[0]:
        return None
    if wide and mask in (*first.inputs, *second.inputs):  # which need it narrowed
        return None
    return _Found([*nodes, second], factor, mask, softmax, wide)


def _fuse_floats(editor: Editor, found: _Found, masks: dict[str, list[str]]) -> None:
    """PyTorch's kernels need a narrow mask. Layers share those that `masks` has."""
    nodes, narrow = list(found.nodes), []
    if found.mask and found.wide:
        narrow = masks[found.mask] = masks.get(found.mask) or _narrow_mask(editor, found.mask)
        nodes[nodes.index(found.softmax)] = _narrowing_softmax(editor, found.softmax, narrow)

    def fused(given: Mapping[str, Tensor]) -> Results | None:
        if not (tensors := found.tensors(given)) or tensors[0].dtype != editor.float_dtype:
            return None
        q, k, v, mask = tensors
        if mask is not None and narrow:
            q, mask = q * given[narrow[1]], given[narrow[0]].expand(mask.shape)
        result = F.scaled_dot_product_attention(q, k, v, mask, scale=found.factor)
        return found.like_queries(Results(result), given)

    found.merge(editor, nodes, nodes[-1].outputs, fused)


def _narrow_mask(editor: Editor, mask: str) -> list[str]:
    """Adds a node for `narrowed_mask`, and gives the names of its results."""
    names, dtype = [editor.new_name(mask), editor.new_name(mask)], editor.float_dtype

    def kernel(x: Tensor) -> tuple[Tensor, Tensor]:
        return narrowed_mask(x, dtype) if x.numel() else (x, x)

    editor.add(Node("NarrowMask", mask, [mask], names, kernel=kernel, wide_inputs=(0,)))
    return names


def _narrowing_softmax(editor: Editor, softmax: Node, also_read: list[str]) -> Node:
    """For shapes that run node by node, where the mask has made the scores float32."""
    plain, dtype = kernel_for(softmax), editor.float_dtype

    def kernel(scores: Tensor, *_: Tensor) -> Tensor:
        return first_of(plain(scores)).to(dtype)

    new = replace(softmax, inputs=[*softmax.inputs, *also_read], kernel=kernel)
    editor.replace([softmax], new)
    return new


def _fuse_codes(editor: Editor, found: _Found, kernels: Sequence[object]) -> None:
    first, encode, second = kernels
    if not (
        isinstance(first, Product) and isinstance(encode, Encode) and isinstance(second, Product)
    ):
        return
    operands = first.a, first.b, second.a, second.b
    if any(each.scale.ndim or each.format is not first.a.format for each in operands):
        return
    q_scale, k_scale, weights_scale, v_scale = (float(each.scale) for each in operands)
    encoder = encoder_of(editor, found.nodes[-1].outputs[0])
    nodes, outputs, tail = with_encoder(editor, found.nodes, Tail(), encoder)
    scales = q_scale * k_scale * found.factor, encode.encoding, weights_scale * v_scale
    values_dtype = second.a.dtype if tail.wants_values else None

    def fused(given: Mapping[str, Tensor]) -> Results | None:
        tensors = found.tensors(given)
        if not tensors or max(tensors[0].shape[3], tensors[2].shape[3]) > MOST_HEAD_SIZE:
            return None
        results = attend(Attention(*tensors, *scales), tail.epilogue.encoding, values_dtype)
        return found.like_queries(results, given)

    found.merge(editor, nodes, outputs, fused)
