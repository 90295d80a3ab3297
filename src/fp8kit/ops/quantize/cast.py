"""cast: floats to FP8 codes, with no scale."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from fp8kit.backends import backend_for
from fp8kit.checks import FLOAT_DTYPES, check_tensor
from fp8kit.devices import format_on
from fp8kit.formats import FORMATS, FP8_DTYPES
from fp8kit.runtime import operator, replayed


@replayed
def cast(x: Tensor, dtype: torch.dtype | None, *, saturate: bool = True) -> Tensor:
    """Round `x` once, to nearest even, to an FP8 format.

    With `saturate`, overflow and infinities become the format's largest value, with their sign.
    Without it they become NaN, or infinity in `float8_e5m2`. NaN becomes 0x7F, or 0x80 in FNUZ, and
    -0 becomes 0 in FNUZ. The bytes are the same on every backend.
    """
    check_tensor("x", x, FLOAT_DTYPES + FP8_DTYPES)
    return _cast(x, format_on(x.device, dtype).dtype, bool(saturate))


@operator
def _cast(x: Tensor, dtype: torch.dtype, saturate: bool) -> Iterator[Tensor]:
    yield (out := x.new_empty(x.shape, dtype=dtype))
    backend = backend_for(x.device)
    if x.numel():
        x = x.new_empty(x.shape, dtype=torch.float32).copy_(x) if x.dtype in FORMATS else x
        backend.cast(x.reshape(-1), out.view(-1), FORMATS[dtype], saturate)
