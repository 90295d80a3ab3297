"""conv2d: the convolution of two QTensors."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fp8kit.backends import load_backend, preference_for
from fp8kit.backends.epilogues import NO_EPILOGUE, Epilogue, Results, Scaled, Window
from fp8kit.checks import (
    OUTPUT_DTYPES,
    check_device,
    check_dtype,
    check_shape,
    check_tensor_on,
)
from fp8kit.devices import architecture_of
from fp8kit.encoding import wide_scale
from fp8kit.ops.conv.windows import checked_window, output_size
from fp8kit.ops.gemm.checks import check_quantized
from fp8kit.ops.gemm.epilogue import allocate_results, in_layout_of
from fp8kit.plans.convolution import Convolution, plan_convolution
from fp8kit.plans.plan import OperandLayout, Plan, Problem
from fp8kit.runtime import operator, planned, replayed
from fp8kit.tensor import QTensor

CHANNELS_LAST = (0, 2, 3, 1)
_FACTORING_BLOCKS = ("tensor", "outer")  # whose scales are the same all along a sum


@replayed
def conv2d(
    x: QTensor,
    weight: QTensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """As PyTorch's, for `x` of [N, C, H, W] and `weight` of [O, C / groups, KH, KW].

    Sums, scales and bias are float32, and the result is rounded once. There is no gradient.
    `padding` may be "same" or "valid", and each side of a padded image must be under 2^31. The
    kernel reads and writes channels last, so an operand in another layout is copied on each call.
    The result is channels-last if either operand is.

    - Blocks "tensor" or "outer", which is a scale for each image or output channel, run on the FP8
      units if they are in the card's own format. In another format, or on a card without FP8 units,
      they are decoded once into 16-bit copies.
    - Any other block, such as `quantize`'s default, "row", is dequantised to float32 copies, which
      is slow.
    - If a group's input channels are no multiple of 16, as in a first layer, they are read a byte
      at a time, which is slower than cuDNN's float16.
    - Groups whose input channels times output channels are 16 or fewer, such as depthwise ones, run
      without the matrix units.
    """
    check_quantized("x", x)
    check_quantized("weight", weight)
    window = checked_window(x.shape, weight.shape, stride, padding, dilation, groups, axes=2)
    return _convolve_quantized(x, weight, bias, window, out_dtype)


@replayed
def conv1d(
    x: QTensor,
    weight: QTensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] | str = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
    *,
    out_dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`conv2d` for `x` of [N, C, L] and `weight` of [O, C / groups, KL]."""
    check_quantized("x", x)
    check_quantized("weight", weight)
    window = checked_window(x.shape, weight.shape, stride, padding, dilation, groups, axes=1)
    result = _convolve_quantized(_with_height(x), _with_height(weight), bias, window, out_dtype)
    return result[:, :, 0]


def _convolve_quantized(
    x: QTensor, weight: QTensor, bias: Tensor | None, window: Window, out_dtype: torch.dtype
) -> Tensor:
    check_dtype("out_dtype", out_dtype, OUTPUT_DTYPES)
    check_device("weight", weight.device, "x", x.device)
    if bias is not None:
        check_tensor_on("bias", bias, OUTPUT_DTYPES, "the operands", x.device)
        check_shape("bias", bias, weight.shape[:1], "one value for each output channel")

    factors = x.block in _FACTORING_BLOCKS and weight.block in _FACTORING_BLOCKS
    left, right = _scaled(x, factors), _scaled(weight, factors)
    result = convolve(left, right, bias, window, NO_EPILOGUE, out_dtype).either
    return result if _is_channels_last(x) or _is_channels_last(weight) else result.contiguous()


@operator
def convolve(
    x: Scaled,
    weight: Scaled,
    bias: Tensor | None,
    window: Window,
    epilogue: Epilogue,
    values_dtype: torch.dtype | None,
) -> Iterator[Results]:
    """The results are channels-last; with no type there are only codes."""
    shape = result_shape(x.data, weight.data, window)
    yield (out := allocate_results(x.data, shape, CHANNELS_LAST, values_dtype, epilogue))
    launch_convolution(None, x, weight, bias, window, epilogue, out)


def launch_convolution(
    plan: Plan | None,
    x: Scaled,
    weight: Scaled,
    bias: Tensor | None,
    window: Window,
    epilogue: Epilogue,
    out: Results,
) -> None:
    device = x.data.device
    if x.data.shape[1] // window.groups % 16 == 0 or window.groups > 1:
        x = x._replace(data=channels_last(x.data))
    weight = weight._replace(data=channels_last(weight.data))
    if plan is None:
        convolution = describe_convolution(x.data, weight.data, window)
        plan = planned(
            plan_convolution, convolution, architecture_of(device), preference_for(device)
        )
    backend = load_backend(plan.backend, device)
    if out.either.numel() == 0:
        return
    epilogue = in_layout_of(out, epilogue)
    if x.data.numel() and weight.data.numel():
        backend.convolve(x, weight, bias, window, epilogue, out, plan)
    else:  # no products, only the bias or zeros
        sums = torch.zeros_like(out.either, dtype=torch.float32)
        backend.finish(sums if bias is None else sums.add_(bias[:, None, None]), epilogue, out)


def describe_convolution(x: Tensor, weight: Tensor, window: Window) -> Convolution:
    images, channels, height, width = result_shape(x, weight, window)
    depth, taps = weight.shape[1], weight.shape[2] * weight.shape[3]
    a, b = (
        OperandLayout(side.dtype, None, None, (depth | side.data_ptr()) % 16 == 0)
        for side in (x, weight)
    )
    problem = Problem(images * height * width, channels // window.groups, taps * depth, a, b)
    return Convolution(problem, window.groups, taps)


def result_shape(x: Tensor, weight: Tensor, window: Window) -> tuple[int, ...]:
    return (x.shape[0], weight.shape[0], *output_size(x.shape, weight.shape, window))


def channels_last(data: Tensor) -> Tensor:
    # As bytes, so that no copy kernel can pass codes through a float and change a NaN's.
    raw = data.view(torch.uint8) if data.element_size() == 1 else data
    return raw.permute(CHANNELS_LAST).contiguous().permute(0, 3, 1, 2).view(data.dtype)


def _is_channels_last(tensor: QTensor) -> bool:
    data = tensor.data
    return data.permute(CHANNELS_LAST).is_contiguous() and not data.is_contiguous()


def _scaled(tensor: QTensor, factors: bool) -> Scaled:
    count, scale = tensor.shape[0], wide_scale(tensor.scale)
    if factors:
        return Scaled(tensor.unshuffle().data, scale.reshape(-1).expand(count))
    return Scaled(tensor.dequantize(), scale.new_ones(()).expand(count))


def _with_height(tensor: QTensor) -> QTensor:
    """[A, B, L] as [A, B, 1, L]. Scales of blocks that span B are repeated along it."""
    tensor = tensor.unshuffle()
    data, scale, block = tensor.data[:, :, None], wide_scale(tensor.scale), tensor.block
    if block == "tensor":
        return QTensor(data, scale, block)
    if block in ("outer", "row"):
        return QTensor(data, scale[:, :, None], block)
    rows, cols = (max(1, tensor.shape[1]), 1) if isinstance(block, str) else block
    scale = scale.repeat_interleave(rows, 1)[:, : tensor.shape[1]]
    return QTensor(data, scale[:, :, None], (1, cols))
