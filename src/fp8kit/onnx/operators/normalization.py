"""Normalisations. Statistics are taken in float32 at least, whatever `stash_type` allows."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8kit.onnx.graph import Node
from fp8kit.onnx.operators.arguments import axes_in, axis_in
from fp8kit.onnx.operators.context import Context
from fp8kit.onnx.operators.dtypes import at_least_float32
from fp8kit.onnx.operators.registry import operator
from fp8kit.onnx.operators.windows import padded


@operator("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    node: Node,
    context: Context,
) -> Tensor | Sequence[Tensor]:
    shape = x.shape[axis_in(axis, x.ndim) :]
    fit = (each is None or (each.shape, each.dtype) == (shape, x.dtype) for each in (scale, bias))
    if all(fit) and not any(node.outputs[1:]):
        return F.layer_norm(x, shape, scale, bias, epsilon)
    y, mean, factor = torch.native_layer_norm(at_least_float32(x), shape, None, None, epsilon)
    y = y * scale if bias is None else torch.addcmul(bias, y, scale)
    return y.to(x.dtype), mean.to(context.dtype(stash_type)), factor.to(context.dtype(stash_type))


@operator("RMSNormalization", ignores=("stash_type",))
def rms_norm(x: Tensor, scale: Tensor, *, axis: int = -1, epsilon: float = 1e-5) -> Tensor:
    shape = x.shape[axis_in(axis, x.ndim) :]
    if (scale.shape, scale.dtype) == (shape, x.dtype):
        return F.rms_norm(x, shape, scale, epsilon)
    return (F.rms_norm(at_least_float32(x), shape, None, epsilon) * scale).to(scale.dtype)


def _check_batch_norm(node: Node) -> None:
    if node.opset < 14 and any(node.outputs[1:]):
        raise ValueError("BatchNormalization in training mode needs opset 14 or later.")


@operator("BatchNormalization", wide_inputs=(1, 2, 3, 4), check=_check_batch_norm)
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Tensor,
    variance: Tensor,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Tensor | Sequence[Tensor]:
    channels = x[:, None] if x.ndim == 1 else x
    wide = torch.promote_types(x.dtype, torch.float32)
    used_mean, used_variance = mean.to(wide), variance.to(wide)
    if training_mode:
        axes = [0, *range(2, x.ndim)]
        used_variance, used_mean = torch.var_mean(channels.to(wide), axes, correction=0)
    y, _, _ = torch.native_batch_norm(
        channels, scale.to(wide), bias.to(wide), used_mean, used_variance, False, 0.0, epsilon
    )
    if not training_mode:
        return y.view_as(x)
    mean = used_mean.lerp(mean.to(wide), momentum).to(mean.dtype)
    return y.view_as(x), mean, used_variance.lerp(variance.to(wide), momentum).to(variance.dtype)


@operator("GroupNormalization", ignores=("stash_type",))
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float = 1e-5, node: Node
) -> Tensor:
    if node.opset < 21 and scale.numel() == num_groups:  # one for each group, not each channel
        width = x.shape[1] // num_groups
        scale, bias = (each[:, None].expand(-1, width).reshape(-1) for each in (scale, bias))
    return torch.group_norm(x, num_groups, scale, bias, epsilon)


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float = 1e-5) -> Tensor:
    return torch.group_norm(x, x.shape[1], scale, bias, epsilon)


@operator("MeanVarianceNormalization")
def standardize(x: Tensor, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Tensor:
    wide = at_least_float32(x)
    deviation, mean = torch.std_mean(wide, axes_in(axes, x.ndim), correction=0, keepdim=True)
    return ((wide - mean) / (deviation + epsilon)).to(x.dtype)


@operator("LpNormalization")
def lp_normalize(x: Tensor, *, axis: int = -1, p: Literal[1, 2] = 2) -> Tensor:
    wide = at_least_float32(x)
    norm = torch.linalg.vector_norm(wide, p, axis, keepdim=True)
    return torch.where(norm == 0, 0, wide / norm).to(x.dtype)


@operator("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    wide = at_least_float32(x)
    squares = padded(wide.square().movedim(1, -1), [(size - 1) // 2], [size // 2])
    means = squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)
    return (wide / (bias + alpha * means).pow(beta)).to(x.dtype)
