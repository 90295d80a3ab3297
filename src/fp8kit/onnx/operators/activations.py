"""Activation functions, and the softmax family."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8kit.onnx.graph import Node
from fp8kit.onnx.operators.arguments import axis_in, wants
from fp8kit.onnx.operators.dtypes import at_least_float32
from fp8kit.onnx.operators.registry import operator

operator("Relu")(torch.relu)
operator("Sigmoid")(torch.sigmoid)


@operator("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float = 0.01) -> Tensor:
    return F.leaky_relu(x, alpha)


@operator("PRelu")
def parametric_relu(x: Tensor, slope: Tensor) -> Tensor:
    return torch.where(x < 0, x * slope, x) if x.dtype.is_signed else x


@operator("ThresholdedRelu")
def thresholded_relu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return torch.where(x > alpha, x, 0)


@operator("Elu")
def elu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.elu(x, alpha)


@operator("Celu")
def celu(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.celu(x, alpha)


@operator("Selu")
def selu(x: Tensor, *, alpha: float = 1.6732632, gamma: float = 1.050701) -> Tensor:
    return F.elu(x, alpha) * gamma


@operator("Gelu")
def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    return F.gelu(x, approximate=approximate)


@operator("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float = 0.2, beta: float = 0.5) -> Tensor:
    if beta == 0.5 and math.isclose(alpha, 1 / 6, rel_tol=1e-7):
        return F.hardsigmoid(x)
    return (x * alpha + beta).clamp_(0, 1)


@operator("HardSwish")
def hard_swish(x: Tensor) -> Tensor:
    return F.hardswish(x)


@operator("Swish")
def swish(x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return F.silu(x) if alpha == 1 else x * torch.sigmoid(x * alpha)


@operator("SwiGLU")
def swish_gated(gate: Tensor, x: Tensor, *, alpha: float = 1.0) -> Tensor:
    return swish(gate, alpha=alpha) * x


@operator("Mish")
def mish(x: Tensor) -> Tensor:
    return F.mish(x)


@operator("Softplus")
def softplus(x: Tensor) -> Tensor:
    return F.softplus(x, threshold=40)  # from there it is x in float64 too


@operator("Softsign")
def softsign(x: Tensor) -> Tensor:
    return x / (1 + x.abs())


@operator("Shrink")
def shrink(x: Tensor, *, bias: float = 0.0, lambd: float = 0.5) -> Tensor:
    wide = x if x.is_floating_point() else x.double()
    shrunk = torch.where(wide < -lambd, wide + bias, torch.where(wide > lambd, wide - bias, 0))
    return shrunk.to(x.dtype)


@operator("Dropout", host_inputs=(1, 2), ignores=("seed", "ratio"))
def dropout(
    x: Tensor, ratio: Tensor | None = None, training: Tensor | None = None, *, node: Node
) -> tuple[Tensor, Tensor | None]:
    if training is not None and training.item() and (ratio is None or ratio.item()):
        raise ValueError(
            "Dropout in training mode is not supported; export the model in eval mode."
        )
    return x, torch.ones_like(x, dtype=torch.bool) if wants(node, 1) else None


def _over_axis(
    function: Callable[[Tensor, int], Tensor], x: Tensor, axis: int, node: Node
) -> Tensor:
    """Before opset 13, `axis` stands for itself and all later axes."""
    axis = axis_in(axis, x.ndim)
    if node.opset >= 13 or axis == x.ndim - 1:
        return function(x, axis)
    return function(x.flatten(axis), axis).reshape(x.shape)


@operator("Softmax")
def softmax(x: Tensor, *, axis: int = -1, node: Node) -> Tensor:
    return _over_axis(torch.softmax, x, axis, node)


@operator("LogSoftmax")
def log_softmax(x: Tensor, *, axis: int = -1, node: Node) -> Tensor:
    return _over_axis(_log_probabilities, x, axis, node) if x.numel() else x


def _log_probabilities(x: Tensor, axis: int) -> Tensor:
    """PyTorch's own rounds the logarithm of a probability near 1 to zero."""
    largest, place = x.max(axis, keepdim=True)
    shifted = at_least_float32(x) - largest
    others = shifted.exp().scatter_(axis, place, 0).sum(axis, keepdim=True)
    return (shifted - others.log1p()).to(x.dtype)


@operator("Hardmax")
def hardmax(x: Tensor, *, axis: int = -1, node: Node) -> Tensor:
    return _over_axis(_mark_largest, x, axis, node) if x.numel() else x


def _mark_largest(x: Tensor, axis: int) -> Tensor:
    return torch.zeros_like(x).scatter_(axis, x.argmax(axis, keepdim=True), 1)
