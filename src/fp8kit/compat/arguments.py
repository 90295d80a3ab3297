"""Checks shared by the adapters. They take names, so that errors use the caller's own words."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8kit.checks import OUTPUT_DTYPES, check_device, check_tensor, check_tensor_on
from fp8kit.compat.scale_marks import check_layout
from fp8kit.formats import FP8_DTYPES

FP8_OR_WIDER = FP8_DTYPES + OUTPUT_DTYPES


def check_operand(name: str, value: Tensor, dtypes: Sequence[torch.dtype] = FP8_DTYPES) -> None:
    if isinstance(value, Tensor) and value.dtype in (torch.int8, torch.uint8):
        raise TypeError(
            f"{name} must have a floating type, such as torch.float8_e4m3fn; got {value.dtype}. "
            "There are no integer products. If it holds FP8 bytes, view it as their format."
        )
    check_tensor(name, value, dtypes)


def check_matrix(name: str, value: Tensor, dtypes: Sequence[torch.dtype] = FP8_DTYPES) -> None:
    check_operand(name, value, dtypes)
    if value.ndim != 2:
        raise ValueError(f"{name} must have 2 dimensions; got shape {tuple(value.shape)}.")


def check_pair(a_name: str, a: Tensor, b_name: str, b: Tensor, *, k_axis: int) -> None:
    """The operands share a device and K, which is the last axis of `a` and `k_axis` of `b`."""
    check_device(b_name, b.device, a_name, a.device)
    if a.ndim == 0 or a.shape[-1] != b.shape[k_axis]:
        raise ValueError(
            f"{a_name} must have shape (M, K) and {b_name} {'(N, K)' if k_axis else '(K, N)'}; "
            f"got {tuple(a.shape)} and {tuple(b.shape)}."
        )


def check_scale(name: str, scale: Tensor, device: torch.device) -> None:
    if isinstance(scale, Tensor) and scale.dtype == torch.float8_e8m0fnu:
        raise TypeError(
            f"{name} must be float32; got {scale.dtype}. Microscaling needs such scales on both "
            "operands, in compat.torch.scaled_mm, fp8kit.gemm or fp8kit.grouped_gemm."
        )
    check_tensor_on(name, scale, (torch.float32,), "the operands", device)
    check_layout(name, scale, "plain")


def single_scale(name: str, scale: Tensor | None, device: torch.device) -> Tensor | None:
    if scale is None:
        return None
    check_scale(name, scale, device)
    if scale.numel() != 1:
        raise ValueError(f"{name} must have one element; got shape {tuple(scale.shape)}.")
    return scale.reshape(())


def bias_vector(bias: Tensor | None, columns: int, device: torch.device) -> Tensor | None:
    if bias is None:
        return None
    check_tensor_on("bias", bias, OUTPUT_DTYPES, "the operands", device)
    if bias.numel() != columns or (bias.ndim > 0 and bias.shape[-1] != columns):
        raise ValueError(
            f"bias must have shape {(columns,)} or {(1, columns)}, one value for each output "
            f"column; got {tuple(bias.shape)}."
        )
    return bias if bias.ndim == 1 else bias.reshape(columns)
