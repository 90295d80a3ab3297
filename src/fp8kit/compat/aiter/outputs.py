"""Handing results over in the caller's own tensors."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8kit.backends.arguments import as_integers
from fp8kit.checks import OUTPUT_DTYPES, check_distinct_elements, check_shape, check_tensor_on
from fp8kit.compat.aiter.layouts import BYTE_SCALES, laid_out
from fp8kit.compat.epilogue import finish
from fp8kit.compat.scale_marks import Layout, mark_written


def delivered(name: str, out: Tensor | None, value: Tensor) -> Tensor:
    """`out`, filled with `value`, if there is one. Wide floats are rounded to its type."""
    if out is None:
        return value
    is_wide = value.dtype in OUTPUT_DTYPES
    _check(name, out, OUTPUT_DTYPES if is_wide else (value.dtype,), value)
    check_shape(name, out, value.shape, "that of the result")
    (out if is_wide else as_integers(out)).copy_(value if is_wide else as_integers(value))
    return out


def deliver_rows(out: Tensor, rows: Tensor, is_used: Tensor) -> Tensor:
    """Into a checked `out` [T, H, D], whose unused rows stay as they are."""
    new = rows if rows.dtype == out.dtype else finish(rows, out.dtype, None, False)
    old = as_integers(out)
    old.copy_(as_integers(new).where(is_used[:, None, None], old))
    return out


def delivered_scales(name: str, out: Tensor | None, scales: Tensor, layout: Layout) -> Tensor:
    """`scales` is [M, G]. A contiguous `out` may split its rows, or be flat."""
    if out is None:
        return laid_out(scales, layout)
    _check(name, out, BYTE_SCALES if scales.dtype in BYTE_SCALES else (scales.dtype,), scales)
    if not out.is_contiguous():  # its strides say where each scale goes
        if layout == "swizzled" or (layout == "transposed" and out.stride(0) != 1):
            raise ValueError(f"{name} must be contiguous for {layout} scales; got {out.stride()}.")
        needed = scales.shape[:1] if out.ndim == 1 == scales.shape[1] else scales.shape
        check_shape(name, out, needed, "a row for each of the input")
        as_integers(out).copy_(as_integers(scales).reshape(out.shape))
        return out
    stored = laid_out(scales, layout)
    widths = stored.shape if layout == "transposed" else stored.shape[1:]
    is_other_grid = out.ndim > 1 and stored.shape[1] > 1 and out.shape[-1] not in widths
    if out.numel() != stored.numel() or is_other_grid:
        raise ValueError(f"{name} must have shape {tuple(stored.shape)}; got {tuple(out.shape)}.")
    as_integers(out).copy_(as_integers(stored).reshape(out.shape))
    return mark_written(out, layout, scales.shape[1])


def _check(name: str, out: Tensor, dtypes: Sequence[torch.dtype], value: Tensor) -> None:
    check_tensor_on(name, out, dtypes, "the input", value.device)
    check_distinct_elements(name, out)
