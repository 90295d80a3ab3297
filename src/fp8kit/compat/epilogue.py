"""What follows a product when `gemm` alone cannot give the result."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.formats import FP8_DTYPES
from fp8kit.ops.gemm.dense import gemm
from fp8kit.ops.quantize.cast import cast
from fp8kit.tensor import QTensor


def gemm_with_epilogue(
    a: QTensor,
    b: QTensor,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    *,
    out_scale: Tensor | None = None,
    gelu: bool = False,
    fast_accum: bool = False,
) -> Tensor:
    """`gelu(a @ b.T + bias) * out_scale`, rounded once to `out_dtype`, which may be FP8."""
    if out_scale is None and not gelu and out_dtype not in FP8_DTYPES:
        return gemm(a, b, bias=bias, out_dtype=out_dtype, fast_accum=fast_accum)
    sums = gemm(a, b, bias=bias, out_dtype=torch.float32, fast_accum=fast_accum)
    return finish(sums, out_dtype, out_scale, gelu)


def finish(sums: Tensor, out_dtype: torch.dtype, out_scale: Tensor | None, gelu: bool) -> Tensor:
    if gelu:
        sums = torch.nn.functional.gelu(sums, approximate="tanh")  # the form that hipBLASLt uses
    if out_scale is not None:
        sums = sums * out_scale.detach()
    return cast(sums, out_dtype) if out_dtype in FP8_DTYPES else sums.to(out_dtype)
