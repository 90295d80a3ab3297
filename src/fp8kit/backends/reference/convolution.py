"""The convolution and max pooling in plain PyTorch."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from fp8kit.backends.epilogues import Epilogue, Pair, Results, Scaled, Window
from fp8kit.backends.reference.dense import without_autocast
from fp8kit.backends.reference.epilogue import finish
from fp8kit.plans.plan import Plan


def convolve(
    x: Scaled,
    weight: Scaled,
    bias: Tensor | None,
    window: Window,
    epilogue: Epilogue,
    out: Results,
    plan: Plan,
) -> None:
    stride, (top, left), (bottom, right), dilation, groups = window
    # No setting narrows float64, and cuDNN's inexact Winograd and FFT kernels do no harm in it.
    bare_codes = x.data.dtype.itemsize == 1
    wide = torch.float32 if bare_codes and x.data.is_cpu else torch.float64
    padded = functional.pad(x.data.to(wide), (left, right, top, bottom))
    with without_autocast(padded.device.type):
        sums = functional.conv2d(padded, weight.data.to(wide), None, stride, 0, dilation, groups)
    total = sums.float() * (x.scale[:, None] * weight.scale)[:, :, None, None]
    finish(total if bias is None else total + bias.float()[:, None, None], epilogue, out)


def max_pool(x: Tensor, kernel: Pair, window: Window, epilogue: Epilogue, out: Results) -> None:
    stride, (top, left), (bottom, right), dilation, _ = window
    padded = functional.pad(x.float(), (left, right, top, bottom), value=-torch.inf)
    finish(functional.max_pool2d(padded, kernel, stride, 0, dilation), epilogue, out)
