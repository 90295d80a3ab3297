"""Products that AITER fuses with a neighbouring step. Here the steps follow one another."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.backends.reference.prologue import ACTIVATIONS
from fp8kit.checks import OUTPUT_DTYPES, check_dtype, check_tensor_on, checked_number
from fp8kit.compat.aiter.operands import product
from fp8kit.compat.aiter.outputs import delivered
from fp8kit.compat.aiter.triton.gemm import Config, block_operands, is_split, partial_product
from fp8kit.compat.aiter.triton.mxfp8 import dynamic_mxfp8_quant
from fp8kit.compat.aiter.tuned_gemm import tgemm
from fp8kit.compat.arguments import check_matrix
from fp8kit.ops.quantize.fused_checks import checked_activation
from fp8kit.tensor import QTensor

_ACTIVATIONS = {
    **{name: ACTIVATIONS[name] for name in ("gelu", "gelu_tanh", "relu", "silu")},
    "silu_exp2": ACTIVATIONS["silu"],
}


def fused_gemm_a8w8_blockscale_a16w16(
    x_fp8: Tensor,
    w_fp8: Tensor,
    x_fp8_scale: Tensor,
    w_fp8_scale: Tensor,
    x_bf16: Tensor,
    w_bf16: Tensor,
    bias_fp8: Tensor | None = None,
    bias_bf16: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    y_fp8: Tensor | None = None,
    y_bf16: Tensor | None = None,
    skip_reduce: bool = False,
    config: Config = None,
) -> tuple[Tensor, Tensor]:
    """A product with block scales, and one of wide operands. The steps are separate launches."""
    a, b = block_operands(x_fp8, w_fp8, x_fp8_scale, w_fp8_scale)
    split = is_split(config, skip_reduce, bias_bf16, y_bf16)
    wide = _wide_product(x_bf16, w_bf16, bias_bf16, dtype, y_bf16, split)
    return partial_product(a, b, dtype, y_fp8, config, skip_reduce, bias_fp8), wide


def fused_gemm_a8w8_blockscale_mul_add(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor,
    w_scales: Tensor,
    a: Tensor | float,
    b: Tensor | float,
    dtype: torch.dtype = torch.bfloat16,
    y: Tensor | None = None,
    config: Config = None,
    fuse_type: int = 0,
) -> Tensor:
    """`a * (x @ w.T) + b`, or with `fuse_type=1`, `a * b + x @ w.T`.

    The steps are separate launches.
    """
    if fuse_type not in (0, 1):
        raise ValueError(f"fuse_type must be 0 or 1; got {fuse_type!r}.")
    check_dtype("dtype", dtype, OUTPUT_DTYPES)
    sums = product(*block_operands(x, w, x_scales, w_scales), torch.float32)
    a, b = _term("a", a, sums), _term("b", b, sums)
    result = sums + a * b if fuse_type else sums * a + b
    return result.to(dtype) if y is None else delivered("y", y, result)


def fused_gemm_a8w8_blockscale_split_cat(
    x: Tensor,
    w: Tensor,
    y: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    S1: int,
    S2: int,
    dtype: torch.dtype = torch.bfloat16,
    config: Config = None,
) -> tuple[Tensor, Tensor]:
    """Of the product as [M, D, S1 + S2], the first S1 columns joined to `y`, and the rest.

    The steps are separate launches.
    """
    return _split_and_join(*block_operands(x, w, x_scale, w_scale), y, S1, S2, dtype)


def fused_gemm_a8w8_blockscale_preshuffle_split_cat(
    x: Tensor,
    w: Tensor,
    y: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    S1: int,
    S2: int,
    dtype: torch.dtype = torch.bfloat16,
    config: Config = None,
    is_x_scale_transposed: bool = True,
) -> tuple[Tensor, Tensor]:
    """`fused_gemm_a8w8_blockscale_split_cat` for a `w` from `shuffle_weight`."""
    a, b = block_operands(x, w, x_scale, w_scale, True, is_x_scale_transposed)
    return _split_and_join(a, b, y, S1, S2, dtype)


def fused_gemm_a16w16_quant_x(
    x: Tensor,
    w: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    quant_dtype: torch.dtype | None = None,
    y: Tensor | None = None,
    x_quant: Tensor | None = None,
    x_scales: Tensor | None = None,
    config: Config = None,
    activation: str | None = None,
    skip_reduce: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """`activation(x @ w.T + bias)` of wide operands, and `dynamic_mxfp8_quant(x)`.

    The steps are separate launches.
    """
    split = is_split(config, skip_reduce, bias, y, activation)
    if activation is None:
        result = _wide_product(x, w, bias, dtype, y, split)
    else:
        function = _ACTIVATIONS[checked_activation(activation, list(_ACTIVATIONS))]
        check_dtype("dtype", dtype, OUTPUT_DTYPES)
        result = function(_wide_product(x, w, bias, torch.float32, None, False))
        result = result.to(dtype) if y is None else delivered("y", y, result)
    if quant_dtype is None:
        quant_dtype = x_quant.dtype if isinstance(x_quant, Tensor) else torch.float8_e4m3fn
    codes, scales = dynamic_mxfp8_quant(x, x_scales, quant_dtype)
    return result, delivered("x_quant", x_quant, codes), scales


def _wide_product(
    x: Tensor, w: Tensor, bias: Tensor | None, dtype: torch.dtype, y: Tensor | None, split: bool
) -> Tensor:
    check_matrix("The wide input", x, OUTPUT_DTYPES)
    if split:
        return tgemm.mm(x, w, otype=torch.float32)[None]
    return delivered("y", y, tgemm.mm(x, w, bias, y.dtype if isinstance(y, Tensor) else dtype))


def _term(name: str, value: Tensor | float, sums: Tensor) -> Tensor | float:
    if not isinstance(value, Tensor):
        return checked_number(name, value)
    check_tensor_on(name, value, OUTPUT_DTYPES, "x", sums.device)
    if value.numel() != 1 and value.shape != sums.shape:
        raise ValueError(
            f"{name} must have shape {tuple(sums.shape)} or one element; got {tuple(value.shape)}."
        )
    return value.float().reshape(() if value.numel() == 1 else sums.shape)


def _split_and_join(
    a: QTensor, b: QTensor, y: Tensor, first: int, second: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    check_tensor_on("y", y, OUTPUT_DTYPES, "x", a.device)
    rows, columns = a.shape[0], b.shape[0]
    fits = y.ndim == 3 and min(first, second) >= 0 and y.shape[1] * (first + second) == columns
    if not fits or y.shape[0] != rows:
        raise ValueError(
            f"y must have shape ({rows}, D, S3), where D * (S1 + S2) is N, {columns}; "
            f"got {tuple(y.shape)}, with S1 = {first} and S2 = {second}."
        )
    heads = product(a, b, dtype).view(rows, y.shape[1], first + second)
    return torch.cat([heads[..., :first], y.to(dtype)], -1), heads[..., first:].contiguous()
