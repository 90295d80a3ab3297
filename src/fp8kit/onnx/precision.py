"""The precision that a graph runs in: float32 that is float32, or a narrower type in its place."""

from __future__ import annotations

import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

_MASK = 1e9  # a constant of this size or more stands for infinity


def narrowed(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Float32 in `dtype`. A mask stays finite, and a lone epsilon does not become zero."""
    if x.dtype != torch.float32 or dtype == torch.float32:
        return x
    limits = torch.finfo(dtype)
    least = limits.smallest_normal * limits.eps if x.numel() == 1 else 0.0
    kept = x.abs().clamp(least, limits.max).copysign(x)
    return torch.where(x.isinf() | (x == 0), x, kept).to(dtype)


def warn_if_clipped(name: str, x: Tensor, dtype: torch.dtype) -> None:
    top = torch.finfo(dtype).max
    if x.dtype != torch.float32 or top >= _MASK:
        return
    sizes = x.abs()
    if len(clipped := x[(sizes > top) & (sizes < _MASK)]):
        warnings.warn(
            f"constant {name!r} holds {float(clipped[0]):g}, which {dtype} cuts to a size of "
            f"{top:g}. Unless it is a mask, use float_dtype=torch.bfloat16 or float32.",
            stacklevel=1,
        )


@contextmanager
def plain_arithmetic(device: torch.device) -> Iterator[None]:
    """Without gradients, autocast and TF32, whatever the caller has set."""
    with (
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda" if device.type == "cuda" else "cpu", enabled=False),
        _FULL_FLOAT32.held(device),
    ):
        yield


class _FullFloat32:
    """PyTorch's settings hold for the whole process, so the last thread out puts them back."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.holders = 0
        self.changed: list[tuple[Any, str]] = []

    @contextmanager
    def held(self, device: torch.device) -> Iterator[None]:
        try:
            with self.lock:
                self.holders += 1
                self._set(device)
            yield
        finally:
            with self.lock:
                self.holders -= 1
                while self.changed and not self.holders:
                    setting, value = self.changed.pop()
                    setting.fp32_precision = value

    def _set(self, device: torch.device) -> None:
        backends: Any = torch.backends
        settings = [backends.mkldnn.matmul, backends.mkldnn.conv, backends.mkldnn.rnn]
        if device.type == "cuda":
            cudnn = backends.cudnn
            settings += [cudnn, backends.cuda.matmul, cudnn.conv, cudnn.rnn]
        if all(each.fp32_precision in ("none", "ieee") for each in settings):
            return
        # Parents first: what then still differs is not inherited, and can be put back as it was.
        for setting in (backends, *settings):
            if (value := setting.fp32_precision) != "ieee":
                self.changed.append((setting, value))
                setting.fp32_precision = "ieee"


_FULL_FLOAT32 = _FullFloat32()
