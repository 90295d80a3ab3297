"""Rewrites a graph so that several nodes run as one kernel, and products of FP8 values in FP8."""

from __future__ import annotations

import torch

from fp8kit.onnx.fusion.attention import fuse_attention
from fp8kit.onnx.fusion.convolutions import fuse_convolutions
from fp8kit.onnx.fusion.editing import Editor
from fp8kit.onnx.fusion.floats import prepare_floats
from fp8kit.onnx.fusion.operands import Operands
from fp8kit.onnx.fusion.patterns import drop_identities, name_functions
from fp8kit.onnx.fusion.products import fuse_products
from fp8kit.onnx.fusion.tails import join_activations, join_tails, keep_residuals_as_codes
from fp8kit.onnx.graph import Graph


def fuse(graph: Graph, device: torch.device, float_dtype: torch.dtype) -> Graph:
    """`graph` is folded, but for what follows from dequantising an FP8 constant."""
    editor = Editor(graph, device, float_dtype)
    drop_identities(editor)
    name_functions(editor)
    operands = Operands(editor)
    fuse_products(editor, operands)
    fuse_convolutions(editor, operands)
    keep_residuals_as_codes(editor, operands)
    # Without what was prepared for a product that then could not be fused.
    editor = Editor(editor.finished(), device, float_dtype)
    fuse_attention(editor)
    join_tails(editor, "FP8MatMul", "FP8Gemm", "FP8Conv")
    prepare_floats(editor)
    join_tails(editor, "MatMul", "Conv", "MaxPool")
    join_activations(editor)
    return editor.finished()
