"""Fourier transforms. A last axis of 1 holds a real signal, and one of 2 a complex one."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.onnx.operators.arguments import axis_in
from fp8kit.onnx.operators.registry import operator


def _signal(x: Tensor) -> Tensor:
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ValueError(f"A signal's last axis must have size 1 or 2; got shape {tuple(x.shape)}.")
    x = x.double()  # in float32, each library leaves its own noise in the quiet bins
    return x[..., 0] if x.shape[-1] == 1 else torch.complex(x[..., 0], x[..., 1])


def _parts(y: Tensor, dtype: torch.dtype) -> Tensor:
    return (torch.view_as_real(y.resolve_conj()) if y.is_complex() else y[..., None]).to(dtype)


@operator("DFT", host_inputs=(1, 2))
def fourier_transform(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    if inverse:
        transform = torch.fft.irfft if onesided else torch.fft.ifft
    else:
        transform = torch.fft.rfft if onesided else torch.fft.fft
    along = axis_in(-2 if axis is None else int(axis), x.ndim)
    return _parts(transform(_signal(x), None if length is None else int(length), along), x.dtype)


@operator("STFT", host_inputs=(1, 3))
def short_time_transform(
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    # PyTorch's exporter leaves out the last axis of a real signal.
    signal = _signal(x if x.ndim == 3 else x[..., None])
    width = signal.shape[1] if window is None else len(window)
    frames = signal.unfold(1, width if length is None else int(length), int(step))
    frames = frames if window is None else frames * window
    return _parts(torch.fft.rfft(frames) if onesided else torch.fft.fft(frames), x.dtype)
