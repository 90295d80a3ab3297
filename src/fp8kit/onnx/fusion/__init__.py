"""Rewrites a graph so that several nodes run as one kernel, and products of FP8 values in FP8.

A product is fused if both operands come from a DequantizeLinear of FP8, with constant scales and no
zero point but 0. Reshapes and transposes may lie in between.

- Conv needs one or two spatial axes, one scale for the input, and a constant weight with one scale
  or one for each output channel. It takes a residual, an activation and the next quantising.
- MatMul and Gemm take a bias, and in Hopper's persistent kernel an activation and the next
  quantising. Otherwise those and a residual share a second kernel.
- Two MatMuls around a Softmax, with a factor and a mask, need one scale for each operand and heads
  of up to 128. They take the next quantising. Other shapes run node by node, still in FP8.

The activations are Relu, Clip, Sigmoid, SiLU and GELU. Quantising in such a kernel sees the sum in
float32 and multiplies by the scale's reciprocal, so a value near a tie may get the neighbouring
code. No shapes are inferred.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

import torch

from fp8kit.onnx.fusion.attention import fuse_attention
from fp8kit.onnx.fusion.convolutions import fuse_convolutions
from fp8kit.onnx.fusion.editing import Editor
from fp8kit.onnx.fusion.floats import prepare_floats
from fp8kit.onnx.fusion.operands import Operands
from fp8kit.onnx.fusion.patterns import drop_copies, name_functions
from fp8kit.onnx.fusion.products import fuse_products
from fp8kit.onnx.fusion.tails import join_activations, join_tails, keep_residuals_as_codes
from fp8kit.onnx.graph import Graph, Node
from fp8kit.onnx.runtime.placement import Origin, Place, origins_in


def fuse(graph: Graph, device: torch.device, float_dtype: torch.dtype) -> Graph:
    """`graph` is folded, but for what follows from dequantising an FP8 constant."""
    return _fused(graph, Place(device, float_dtype), {})


def _fused(graph: Graph, data: Place, outer: Mapping[str, Origin]) -> Graph:
    origins = origins_in(graph, data, outer)
    nodes = [_with_fused_subgraphs(node, data, origins) for node in graph.nodes]
    editor = Editor(replace(graph, nodes=nodes), data, outer)
    drop_copies(editor)
    name_functions(editor)
    operands = Operands(editor)
    fuse_products(editor, operands)
    fuse_convolutions(editor, operands)
    keep_residuals_as_codes(editor, operands)
    # Without what was prepared for a product that then could not be fused.
    editor = Editor(editor.finished(), data, outer)
    fuse_attention(editor)
    join_tails(editor, "FP8MatMul", "FP8Gemm", "FP8Conv")
    prepare_floats(editor)
    join_tails(editor, "MatMul", "Conv", "MaxPool")
    join_activations(editor)
    return editor.finished()


def _with_fused_subgraphs(node: Node, data: Place, origins: Mapping[str, Origin]) -> Node:
    """Control flow that the runner keeps in float32 is left, since fusing would narrow it."""
    if not node.subgraphs or not any(origins[x].place == data for x in node.outputs if x):
        return node
    attributes = dict(node.attributes)
    for key, inner in node.attributes.items():
        if isinstance(inner, Graph):
            outer = {name: origins[name] for name in inner.outer_names}
            outer |= {port.name: Origin(data) for port in inner.inputs}
            attributes[key] = _fused(inner, data, outer)
    return replace(node, attributes=attributes)
