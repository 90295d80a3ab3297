"""What the adapters of quantisers share."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.backends.arguments import NOTHING_GIVEN, Given, Quantized
from fp8kit.checks import (
    check_distinct_elements,
    check_dtype,
    check_shape,
    check_tensor_on,
    checked_number,
    is_integer,
)
from fp8kit.devices import fp8_dtype
from fp8kit.formats import FORMATS, FP8_DTYPES, Format
from fp8kit.ops.quantize.plain import quantizer, quantizer_into
from fp8kit.scales import Scaling


def checked_format(name: str, dtype: torch.dtype | None, device: torch.device) -> Format:
    """None is the device's own E4M3."""
    if dtype in (torch.int8, torch.uint8):
        raise TypeError(
            f"{name} must be an FP8 format, such as torch.float8_e4m3fn; got {dtype}. "
            "There are no integer quantisers."
        )
    dtype = fp8_dtype(device) if dtype is None else dtype
    check_dtype(name, dtype, FP8_DTYPES)
    return FORMATS[dtype]


def checked_top(name: str, top: float, fmt: Format) -> float:
    number = checked_number(name, top)
    if not 1 <= number <= fmt.max_value:
        raise ValueError(f"{name} must be from 1 to {fmt.max_value} for {fmt.dtype}; got {top!r}.")
    return number


def group_block(group_size: int) -> tuple[int, int]:
    if not is_integer(group_size) or group_size < 1:
        raise ValueError(f"group_size must be a positive integer; got {group_size!r}.")
    return 1, int(group_size)


def check_output(
    name: str, out: Tensor, dtypes: tuple[torch.dtype, ...], x_name: str, x: Tensor
) -> None:
    check_tensor_on(name, out, dtypes, x_name, x.device)
    check_shape(name, out, x.shape, f"as {x_name} has")
    check_distinct_elements(name, out)


def quantize_to(
    codes: Tensor | None, x: Tensor, scaling: Scaling, given: Given = NOTHING_GIVEN
) -> Quantized:
    """Into the caller's `codes`, which may be bytes, if there are any."""
    if codes is None:
        return quantizer(x, scaling, given)
    quantizer_into((codes, scale := scaling.new_scales(x)), x, scaling, given)
    return Quantized(codes if codes.dtype == scaling.dtype else codes.view(scaling.dtype), scale)
