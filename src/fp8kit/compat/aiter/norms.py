"""AITER's RMS norms that write codes to the caller's tensors. The type of `out` is the format.

A `group_size` of 0 is the whole row. `gemma_norm` adds 1 to the weight. Results are copied to those
tensors, and `use_model_sensitive_rmsnorm` raises.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.backends.arguments import NO_PROLOGUE, NOTHING_GIVEN, Prologue
from fp8kit.checks import OUTPUT_DTYPES, check_tensor
from fp8kit.compat.aiter.enums import QuantType, checked_member
from fp8kit.compat.aiter.operands import check_rank
from fp8kit.compat.aiter.outputs import delivered
from fp8kit.compat.aiter.quant_into import quantize_into
from fp8kit.compat.arguments import check_operand
from fp8kit.compat.quantizing import check_output, group_block
from fp8kit.devices import fp8_dtype
from fp8kit.ops.quantize.fused_checks import check_alike, check_rows, check_vector, checked_eps
from fp8kit.ops.quantize.plain import quantizer
from fp8kit.scales import Scaling

_GROUP_SIZES = {
    QuantType.No: 0,
    QuantType.per_Token: 0,
    QuantType.per_1x32: 32,
    QuantType.per_1x128: 128,
    QuantType.per_128x128: 128,
    QuantType.per_256x128: 128,
    QuantType.per_1024x128: 128,
}


def rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    scale: Tensor,
    weight: Tensor,
    epsilon: float,
    group_size: int = 0,
    shuffle_scale: bool = False,
    gemma_norm: bool = False,
) -> None:
    """Codes of the norm of `input`, with float32 or E8M0 scales."""
    norm = checked_norm("input", input, weight, epsilon, gemma=gemma_norm)
    quantize_into(out, scale, input, norm, group_size, shuffle_scale)


def add_rmsnorm_quant(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    scale: Tensor,
    weight: Tensor,
    epsilon: float,
    group_size: int = 0,
    shuffle_scale: bool = False,
    gemma_norm: bool = False,
) -> None:
    """The same for `input + residual_in`, which goes to `residual_out`."""
    norm = checked_norm("input", input, weight, epsilon, residual_in, gemma_norm)
    _write(out, scale, input, norm, residual_out, None, group_size, shuffle_scale)


def rmsnorm(
    out: Tensor, input: Tensor, weight: Tensor, epsilon: float, gemma_norm: bool = False
) -> None:
    """The norm that `rmsnorm_quant` quantises."""
    norm = checked_norm("input", input, weight, epsilon, gemma=gemma_norm)
    _write(None, None, input, norm, None, out)


def add_rmsnorm(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    weight: Tensor,
    epsilon: float,
    gemma_norm: bool = False,
) -> None:
    """The norm that `add_rmsnorm_quant` quantises."""
    norm = checked_norm("input", input, weight, epsilon, residual_in, gemma_norm)
    _write(None, None, input, norm, residual_out, out)


def rmsnorm2d_fwd_with_dynamicquant(
    out: Tensor,
    input: Tensor,
    yscale: Tensor,
    weight: Tensor,
    epsilon: float,
    use_model_sensitive_rmsnorm: int = 0,
    group_size: int = 0,
    shuffle_scale: bool = False,
) -> None:
    """Codes of the norm, copied to `out`. `use_model_sensitive_rmsnorm` raises."""
    _check_rounding(use_model_sensitive_rmsnorm)
    rmsnorm_quant(out, input, yscale, weight, epsilon, group_size, shuffle_scale)


def rmsnorm2d_fwd_with_add_dynamicquant(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    yscale: Tensor,
    weight: Tensor,
    epsilon: float,
    use_model_sensitive_rmsnorm: int = 0,
    group_size: int = 0,
    shuffle_scale: bool = False,
) -> None:
    """The same after adding the residual. `use_model_sensitive_rmsnorm` raises."""
    _check_rounding(use_model_sensitive_rmsnorm)
    add_rmsnorm_quant(
        out, input, residual_in, residual_out, yscale, weight, epsilon, group_size, shuffle_scale
    )


def rmsnorm2d_fwd_with_smoothquant(
    out: Tensor,
    input: Tensor,
    xscale: Tensor,
    yscale: Tensor,
    weight: Tensor,
    epsilon: float,
    use_model_sensitive_rmsnorm: int = 0,
) -> None:
    """Codes of the norm times `xscale`, which has a factor for each column."""
    _check_rounding(use_model_sensitive_rmsnorm)
    norm = checked_norm("input", input, weight, epsilon)
    quantize_into(out, yscale, input, _smoothed(norm, input, xscale))


def rmsnorm2d_fwd_with_add_smoothquant(
    out: Tensor,
    input: Tensor,
    residual_in: Tensor,
    residual_out: Tensor,
    xscale: Tensor,
    yscale: Tensor,
    weight: Tensor,
    epsilon: float,
    out_before_quant: Tensor | None = None,
    use_model_sensitive_rmsnorm: int = 0,
) -> None:
    """`out_before_quant` takes the norm, without `xscale`."""
    _check_rounding(use_model_sensitive_rmsnorm)
    norm = checked_norm("input", input, weight, epsilon, residual_in)
    smoothed = _smoothed(norm, input, xscale)
    # Found first and written last, since either output may be an input too.
    plain = None if out_before_quant is None else normalized(input, norm, torch.float32)
    _write(out, yscale, input, smoothed, residual_out, None)
    if plain is not None:
        delivered("out_before_quant", out_before_quant, plain)


def fused_qk_rmsnorm_group_quant(
    q_out_quantized: Tensor | None = None,
    q_out_scale: Tensor | None = None,
    q: Tensor | None = None,
    q_weight: Tensor | None = None,
    q_epsilon: float = 1e-6,
    q_out_unquantized: Tensor | None = None,
    k_out: Tensor | None = None,
    q_res_out: Tensor | None = None,
    k: Tensor | None = None,
    k_weight: Tensor | None = None,
    k_epsilon: float | None = None,
    q_residual: Tensor | None = None,
    group_size: int = 128,
    transpose_scale: bool = False,
    gemma_norm: bool = False,
) -> None:
    """Codes of the norm of `q + q_residual`, if there is a `q_out_scale`, and the norm of `k`."""
    if q is None or (q_out_scale is None and q_out_unquantized is None):
        raise ValueError("q must be given, and so must q_out_scale or q_out_unquantized.")
    if (k is None) != (k_out is None):
        raise ValueError("k and k_out must both be given, or both be None.")
    q_norm = checked_norm("q", q, q_weight, q_epsilon, q_residual, gemma_norm)
    k_eps = q_epsilon if k_epsilon is None else k_epsilon
    k_norm = None if k is None else checked_norm("k", k, k_weight, k_eps, gemma=gemma_norm)
    if transpose_scale and getattr(q_out_scale, "dtype", torch.float32) != torch.float32:
        raise ValueError("transpose_scale must be False unless q_out_scale is float32.")
    outputs = q_res_out, q_out_unquantized
    _write(q_out_quantized, q_out_scale, q, q_norm, *outputs, group_size, transpose_scale)
    if k is not None and k_norm is not None:
        _write(None, None, k, k_norm, None, k_out)


def fused_qk_rmsnorm_per_token_quant(
    q_out_quantized: Tensor,
    q_out_scale: Tensor,
    q: Tensor,
    q_weight: Tensor,
    q_epsilon: float,
    q_out_unquantized: Tensor | None = None,
    k_out: Tensor | None = None,
    q_res_out: Tensor | None = None,
    k: Tensor | None = None,
    k_weight: Tensor | None = None,
    k_epsilon: float | None = None,
    q_residual: Tensor | None = None,
    gemma_norm: bool = False,
) -> None:
    """`fused_qk_rmsnorm_group_quant` with a scale for each row."""
    fused_qk_rmsnorm_group_quant(
        q_out_quantized, q_out_scale, q, q_weight, q_epsilon, q_out_unquantized, k_out, q_res_out,
        k, k_weight, k_epsilon, q_residual, 0, False, gemma_norm,
    )  # fmt: skip


def fused_qk_rmsnorm(
    q_out_quantized: Tensor | None = None,
    q_out_scale: Tensor | None = None,
    q: Tensor | None = None,
    q_weight: Tensor | None = None,
    q_epsilon: float = 1e-6,
    q_out_unquantized: Tensor | None = None,
    k_out: Tensor | None = None,
    q_res_out: Tensor | None = None,
    k: Tensor | None = None,
    k_weight: Tensor | None = None,
    k_epsilon: float | None = None,
    q_residual: Tensor | None = None,
    gemma_norm: bool = False,
    quant_type: QuantType = QuantType.No,
    group_size: int | None = None,
    transpose_scale: bool = False,
) -> None:
    """Either of the two, by `quant_type`. With `No`, the wide norm goes to `q_out_quantized`."""
    quant_type = checked_member("quant_type", quant_type, list(_GROUP_SIZES))
    if group_size is None or _GROUP_SIZES[quant_type] == 0:
        group_size = _GROUP_SIZES[quant_type]
    if quant_type == QuantType.No:
        if q_out_scale is not None or q_out_unquantized is not None:
            raise ValueError("q_out_scale and q_out_unquantized must be None with QuantType.No.")
        q_out_quantized, q_out_unquantized = None, q_out_quantized
    fused_qk_rmsnorm_group_quant(
        q_out_quantized, q_out_scale, q, q_weight, q_epsilon, q_out_unquantized, k_out, q_res_out,
        k, k_weight, k_epsilon, q_residual, group_size, transpose_scale, gemma_norm,
    )  # fmt: skip


def gated_rmsnorm_fp8_group_quant(
    out: Tensor,
    scale: Tensor,
    x: Tensor,
    z: Tensor,
    weight: Tensor,
    epsilon: float,
    group_size: int,
    transpose_scale: bool = False,
) -> None:
    """Codes [T, heads * D] of `norm(x) * silu(z)`, for `x` [T, heads, D] with a norm to a head.

    It takes two passes.
    """
    group_block(group_size)
    _write_gated(out, scale, x, z, weight, epsilon, group_size, transpose_scale)


def gated_rmsnorm_fp8_per_token_quant(
    out: Tensor, scale: Tensor, x: Tensor, z: Tensor, weight: Tensor, epsilon: float
) -> None:
    """The same with one scale for all of a token's heads. It takes two passes."""
    _write_gated(out, scale, x, z, weight, epsilon, 0, False)


def checked_norm(
    name: str,
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    residual: Tensor | None = None,
    gemma: bool = False,
) -> Prologue:
    check_rows(name, x)
    if weight is None:
        raise TypeError(f"The weight of {name} must be a torch.Tensor; got None.")
    check_vector(f"The weight of {name}", weight, name, x)
    if residual is not None:
        check_alike(f"The residual of {name}", residual, name, x)
    eps = checked_eps(f"The epsilon of {name}", eps)
    return Prologue(residual, weight=weight.float() + 1 if gemma else weight, eps=eps)


def normalized(x: Tensor, norm: Prologue, dtype: torch.dtype) -> Tensor:
    values = _unquantized(x, norm, None, dtype)[1]
    assert values is not None
    return values


def _unquantized(
    x: Tensor, norm: Prologue, sum_dtype: torch.dtype | None, dtype: torch.dtype | None
) -> tuple[Tensor | None, Tensor | None]:
    # Codes that nobody reads cost less than the several passes of a norm in PyTorch.
    return quantizer(x, Scaling(fp8_dtype(x.device)), NOTHING_GIVEN, norm, (sum_dtype, dtype))[2:]


def _write(
    out: Tensor | None,
    scale: Tensor | None,
    x: Tensor,
    norm: Prologue,
    sums: Tensor | None,
    values: Tensor | None,
    group_size: int = 0,
    shuffle: bool = False,
) -> None:
    outputs = {"The residual's output": sums, "The norm's output": values}
    for name, each in outputs.items():
        if each is not None:
            check_output(name, each, OUTPUT_DTYPES, "the input", x)
    if sums is not None and norm.residual is None:
        raise ValueError("The residual's output must be None when there is no residual.")
    dtypes = None if sums is None else sums.dtype, None if values is None else values.dtype
    if scale is None and out is None:
        results = _unquantized(x, norm, *dtypes)
    elif scale is None or out is None:
        raise ValueError("The outputs for the codes and for their scales must both be given.")
    else:
        results = quantize_into(out, scale, x, norm, group_size, shuffle, dtypes)
    for (name, each), result in zip(outputs.items(), results, strict=True):
        if result is not None:
            delivered(name, each, result)


def _write_gated(
    out: Tensor,
    scale: Tensor,
    x: Tensor,
    z: Tensor,
    weight: Tensor,
    eps: float,
    group_size: int,
    transposed: bool,
) -> None:
    norm = checked_norm("x", x, weight, eps)._replace(gate=z)
    check_rank("x", x, 3)
    check_alike("z", z, "x", x)
    check_operand("out", out)
    check_tensor("scale", scale, (torch.float32,))
    # The quantiser's norm spans the row that it scales, and here a row holds several norms.
    values = normalized(x, norm, torch.float32).flatten(1)
    quantize_into(out, scale, values, NO_PROLOGUE, group_size, transposed)


def _smoothed(norm: Prologue, x: Tensor, xscale: Tensor) -> Prologue:
    check_vector("xscale", xscale, "input", x)
    return norm._replace(gate=xscale.expand(x.shape), activation="identity")


def _check_rounding(use_model_sensitive_rmsnorm: int) -> None:
    if use_model_sensitive_rmsnorm:
        raise ValueError(
            "use_model_sensitive_rmsnorm must be 0, since the norm is never rounded before its "
            f"weight multiplies it; got {use_model_sensitive_rmsnorm!r}."
        )
