"""Convolutions, plain and transposed."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8kit.onnx.operators.arguments import along
from fp8kit.onnx.operators.registry import operator
from fp8kit.onnx.operators.windows import AutoPad, Window, halves, padded, window_over


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Window,
    padding: Sequence[int],
    groups: int,
    extra: Sequence[int] | None = None,
) -> Tensor:
    """Transposed if `extra`, its output padding, is given.

    The public calls round float32 to TF32 unless a flag of the whole process is changed.
    """
    if not 3 <= x.ndim <= 5:
        raise ValueError(f"A convolution needs 1 to 3 spatial axes; got shape {tuple(x.shape)}.")
    cudnn, transposed = torch.backends.cudnn, extra is not None
    geometry = window.strides, padding, window.dilations, transposed, extra or [0] * len(padding)
    if x.is_meta:  # which PyTorch 2.11's private call refuses
        return torch.convolution(x, weight, bias, *geometry, groups)
    return torch._convolution(
        x,
        weight,
        bias,
        *geometry,
        groups,
        benchmark=cudnn.benchmark,
        deterministic=transposed or cudnn.deterministic,
        cudnn_enabled=cudnn.enabled,
        allow_tf32=False,
    )


@operator("Conv", ignores=("kernel_shape",))
def conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    window = window_over(x.shape[2:], weight.shape[2:], auto_pad, pads, strides, dilations)
    if window.before == window.after:
        return _convolve(x, weight, bias, window, window.before, group)
    x = padded(x, window.before, window.after)
    return _convolve(x, weight, bias, window, [0] * len(window.before), group)


@operator("ConvTranspose", ignores=("kernel_shape",))
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Sequence[int] = (),
    group: int = 1,
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
) -> Tensor:
    sizes, rank = x.shape[2:], x.ndim - 2
    pads = pads if auto_pad == "NOTSET" else ()
    window = window_over(sizes, weight.shape[2:], "NOTSET", pads, strides, dilations)
    extra = list(output_padding or [0] * rank)
    if output_shape or auto_pad.startswith("SAME"):
        for axis, (size, stride) in enumerate(zip(sizes, window.strides, strict=True)):
            wanted = output_shape[axis - rank] if output_shape else size * stride
            total = (size - 1) * stride + extra[axis] + window.spans[axis] - wanted
            window.before[axis], window.after[axis] = halves(max(total, 0), auto_pad)
            extra[axis] += max(-total, 0)
    fits = all(each < stride for each, stride in zip(extra, window.strides, strict=True))
    if window.before == window.after and fits:
        return _convolve(x, weight, bias, window, window.before, group, extra)
    whole = _convolve(x, weight, None, window, [0] * rank, group, [0] * rank)
    after = [added - cut for added, cut in zip(extra, window.after, strict=True)]
    y = padded(whole, [-cut for cut in window.before], after)
    return y if bias is None else y + along(bias, 1, y.ndim)
