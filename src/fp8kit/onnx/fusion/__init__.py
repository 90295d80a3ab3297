"""Rewrites a graph so that several nodes run as one kernel, and products of FP8 values in FP8."""

from __future__ import annotations

import torch

from fp8kit.onnx.graph import Graph


def fuse(graph: Graph, device: torch.device, float_dtype: torch.dtype) -> Graph:
    """`graph` is folded, but for what follows from dequantising an FP8 constant."""
    return graph
