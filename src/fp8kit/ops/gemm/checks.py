"""Checks of a product's arguments, which `gemm`, `linear` and their relatives share."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8kit.checks import (
    OUTPUT_DTYPES,
    check_device,
    check_distinct_elements,
    check_dtype,
    check_shape,
    check_tensor,
    check_tensor_on,
)
from fp8kit.formats import FP8_DTYPES
from fp8kit.tensor import QTensor


def check_quantized(name: str, value: object) -> None:
    if not isinstance(value, QTensor):
        raise TypeError(
            f"{name} must be a QTensor, as fp8kit.quantize returns; got {type(value).__name__}."
        )


def check_codes(name: str, value: object) -> None:
    if isinstance(value, Tensor) and value.dtype in (torch.int8, torch.uint8):
        raise TypeError(
            f"{name} must have an FP8 type, such as torch.float8_e4m3fn; got {value.dtype}, which "
            "does not say which format it holds. View it as that format."
        )
    check_tensor(name, value, FP8_DTYPES)


def check_operands(
    a: QTensor | Tensor, b: QTensor | Tensor, a_name: str = "a", b_name: str = "b"
) -> None:
    a_shape, b_shape = a.shape, b.shape
    if len(a_shape) < 1 or len(b_shape) != 2 or a_shape[-1] != b_shape[1]:
        raise ValueError(
            f"{a_name} must have shape (..., M, K) and {b_name} (N, K); got {tuple(a_shape)} and "
            f"{tuple(b_shape)}. If {b_name} is (K, N), transpose it before quantizing."
        )
    check_device(b_name, b.device, a_name, a.device)


def check_grouped_operands(
    a: QTensor | Tensor, b: QTensor | Tensor, a_name: str = "a", b_name: str = "b"
) -> None:
    if a.ndim != 2 or b.ndim != 3 or a.shape[1] != b.shape[2]:
        raise ValueError(
            f"{a_name} must have shape (M, K) and {b_name} (E, N, K); got {tuple(a.shape)} and "
            f"{tuple(b.shape)}. If {b_name} is (E, K, N), transpose it before quantizing."
        )
    check_device(b_name, b.device, a_name, a.device)


def check_offsets(
    offsets: Tensor, groups: int, device: torch.device, name: str = "offsets"
) -> None:
    check_tensor_on(name, offsets, (torch.int32,), "the operands", device)
    if offsets.shape != (groups,):
        raise ValueError(
            f"{name} must have shape {(groups,)}: where each group ends, with no leading 0; "
            f"got {tuple(offsets.shape)}."
        )


def check_bias_and_out_dtype(
    b: QTensor | Tensor, bias: Tensor | None, out_dtype: torch.dtype
) -> None:
    check_dtype("out_dtype", out_dtype, OUTPUT_DTYPES)
    if bias is not None:
        check_tensor_on("bias", bias, OUTPUT_DTYPES, "the operands", b.device)
        check_shape("bias", bias, b.shape[:-1], "one value for each output column")


def check_out(
    out: Tensor,
    shape: tuple[int, ...],
    out_dtype: torch.dtype | None,
    device: torch.device,
    dtypes: Sequence[torch.dtype] = OUTPUT_DTYPES,
) -> None:
    check_tensor_on("out", out, dtypes, "the operands", device)
    if out_dtype is not None and out.dtype != out_dtype:
        raise TypeError(f"out must be of type out_dtype, {out_dtype}; got {out.dtype}.")
    if out.shape != shape:
        raise ValueError(f"out must have shape {shape}; got {tuple(out.shape)}.")
    if out.requires_grad:
        raise ValueError("out must not require a gradient: of the products, only linear has one.")
    check_distinct_elements("out", out)
