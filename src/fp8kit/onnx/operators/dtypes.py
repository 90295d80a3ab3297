"""Types that PyTorch stores but has few kernels for: FP8, and unsigned ones above 8 bits."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from fp8kit.formats import FP8_DTYPES
from fp8kit.onnx.graph import Kernel

SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}
BYTE_FLOATS = (*FP8_DTYPES, torch.float8_e8m0fnu)
STAND_INS = {**SIGNED, **dict.fromkeys(BYTE_FLOATS, torch.uint8)}


def bits(x: Tensor) -> Tensor:
    """The same bits, in a type that has every kernel."""
    return x.view(STAND_INS[x.dtype]) if x.dtype in STAND_INS else x


def ordered(x: Tensor) -> Tensor:
    """Signed integers in the same order as the unsigned ones."""
    return bits(x) ^ torch.iinfo(SIGNED[x.dtype]).min if x.dtype in SIGNED else x


def from_ordered(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x ^ torch.iinfo(x.dtype).min).view(dtype) if dtype in SIGNED else x


def _adapter(
    enter: Callable[[Tensor], Tensor], leave: Callable[[Tensor, torch.dtype], Tensor]
) -> Callable[[Kernel], Kernel]:
    def adapt(kernel: Kernel) -> Kernel:
        def adapted(*inputs: Tensor | None) -> object:
            for first in inputs:
                if first is not None and first.dtype in STAND_INS:
                    break
            else:
                return kernel(*inputs)
            result = kernel(*(each if each is None else enter(each) for each in inputs))
            if isinstance(result, Tensor):
                return leave(result, first.dtype)
            return [each if each is None else leave(each, first.dtype) for each in result]

        return adapted  # type: ignore[return-value]

    return adapt


# For operators that move values, or whose arithmetic wraps in the same way with a sign.
on_bits = _adapter(bits, lambda x, dtype: x.view(dtype))
# For those that pick values by their order, and those that only report on it.
on_order = _adapter(ordered, from_ordered)
comparing = _adapter(ordered, lambda x, dtype: x)


def at_least_float32(x: Tensor) -> Tensor:
    """Integers become float64."""
    if x.is_floating_point():
        return x if x.dtype == torch.float64 else x.float()
    return x.double()


def saturated(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Floats as `dtype`: for integers, the nearest that it has."""
    if dtype.is_floating_point or not x.is_floating_point():
        return x.to(dtype)
    least, most = lowest(dtype), highest(dtype)
    return x.round().nan_to_num(least).clamp(float(least), float(most)).to(dtype)


def lowest(dtype: torch.dtype) -> float:
    if dtype == torch.bool:
        return False
    return -torch.inf if dtype.is_floating_point else torch.iinfo(dtype).min


def highest(dtype: torch.dtype) -> float:
    if dtype == torch.bool:
        return True
    return torch.inf if dtype.is_floating_point else torch.iinfo(dtype).max
