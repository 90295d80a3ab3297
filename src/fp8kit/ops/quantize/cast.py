"""cast: floats to FP8 codes, with no scale."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.checks import FLOAT_DTYPES, check_tensor
from fp8kit.devices import format_on
from fp8kit.encoding import decode
from fp8kit.formats import FORMATS, FP8_DTYPES
from fp8kit.ops.dispatch import backend_for, detached, is_traced, on_device


def cast(x: Tensor, dtype: torch.dtype | None, *, saturate: bool = True) -> Tensor:
    """Round `x` once, to nearest even, to an FP8 format.

    With `saturate`, overflow and infinities become the format's largest value. Without it they
    become NaN, or infinity in E5M2. NaN stays NaN. The bytes are the same on every backend.
    """
    check_tensor("x", x, FLOAT_DTYPES + FP8_DTYPES)
    fmt = format_on(x.device, dtype)
    x = detached(x)
    if x.dtype in FORMATS:
        x = decode(x)
    out: Tensor = (_traced_cast if is_traced(x) else _cast)(x, fmt.dtype, saturate)
    return out


def _allocate(x: Tensor, dtype: torch.dtype, saturate: bool) -> Tensor:
    return x.new_empty(x.shape, dtype=dtype)


def _cast(x: Tensor, dtype: torch.dtype, saturate: bool) -> Tensor:
    backend = backend_for(x.device)
    out = _allocate(x, dtype, saturate)
    if x.numel():
        with on_device(x.device):
            backend.cast(x.reshape(-1), out.view(-1), FORMATS[dtype], saturate)
    return out


_traced_cast = torch.library.custom_op("fp8kit::cast", _cast, mutates_args=())
_traced_cast.register_fake(_allocate)
