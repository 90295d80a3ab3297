"""AITER's quantisers that write to the caller's tensors. The type of `out` is the format."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.backends.arguments import NO_PROLOGUE, NOTHING_GIVEN, Given, Prologue
from fp8kit.checks import INDEX_DTYPES, OUTPUT_DTYPES, check_tensor, check_tensor_on, checked_number
from fp8kit.compat.aiter.layouts import BYTE_SCALES, shuffled_layout
from fp8kit.compat.aiter.outputs import delivered, delivered_scales
from fp8kit.compat.aiter.quant import check_all_rows, group_scaling
from fp8kit.compat.arguments import check_operand, single_scale
from fp8kit.compat.quantizing import check_output, quantize_to
from fp8kit.formats import FORMATS, FP8_DTYPES
from fp8kit.ops.gemm.operands import as_matrix
from fp8kit.ops.quantize.fused_checks import check_alike, check_rows, check_vector, checked_halves
from fp8kit.ops.quantize.plain import ByProducts, given_scale, quantizer
from fp8kit.scales import Scaling


def static_per_tensor_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    """Codes of `input / scale`. A negative scale gives NaN."""
    scaling = _tensor_scaling(out, input)
    quantize_to(out, input, scaling, Given(given_scale("scale", scale, input, "tensor", False)))


def dynamic_per_tensor_quant(out: Tensor, input: Tensor, scale: Tensor) -> None:
    """Codes, and their one scale."""
    scaling = _tensor_scaling(out, input)
    single_scale("scale", scale, input.device)
    scale.copy_(quantize_to(out, input, scaling).scale)


def dynamic_per_token_scaled_quant(
    out: Tensor,
    input: Tensor,
    scales: Tensor,
    scale_ub: Tensor | None = None,
    shuffle_scale: bool = False,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> None:
    """Codes, and a scale for each row of `input`, whose amax is capped at `scale_ub`.

    If `out` has longer rows, those of `input` are its groups, and `shuffle_scale` transposes.
    """
    check_rows("input", input)
    check_operand("out", out)
    group_size = 0
    if out.numel() == input.numel() > 0 and out.ndim and out.shape[-1] != input.shape[-1]:
        if out.shape[-1] % input.shape[-1]:
            raise ValueError(
                f"out must have the shape of input, {tuple(input.shape)}, or whole rows of it in "
                f"each of its own; got {tuple(out.shape)}."
            )
        group_size, input = input.shape[-1], input.reshape(out.shape)
    check_all_rows(num_rows, "transposed" if shuffle_scale and group_size else "plain")
    check_tensor("scales", scales, (torch.float32,))
    given = Given(amax_limit=single_scale("scale_ub", scale_ub, input.device))
    quantize_into(out, scales, input, NO_PROLOGUE, group_size, shuffle_scale, given=given)


def dynamic_per_group_scaled_quant(
    out: Tensor,
    input: Tensor,
    scales: Tensor,
    group_size: int = 32,
    shuffle_scale: bool = True,
    num_rows: Tensor | None = None,
    num_rows_factor: int = 1,
) -> None:
    """Codes, and float32 or E8M0 scales. Shuffling swizzles MXFP8's, and transposes others."""
    check_rows("input", input)
    check_tensor("scales", scales, (torch.float32, *BYTE_SCALES))
    check_all_rows(num_rows, shuffled_layout(shuffle_scale, group_size, scales.dtype))
    quantize_into(out, scales, input, NO_PROLOGUE, group_size, shuffle_scale)


def smooth_per_token_scaled_quant(
    out: Tensor,
    input: Tensor,
    scales: Tensor,
    smooth_scale: Tensor,
    smooth_scale_map: Tensor | None = None,
) -> None:
    """Codes by row of `input * smooth_scale`, or of `input * smooth_scale[smooth_scale_map]`.

    The arguments after `smooth_scale_map` are not offered.
    """
    check_rows("input", input)
    check_tensor_on("smooth_scale", smooth_scale, OUTPUT_DTYPES, "input", input.device)
    if isinstance(out, Tensor) and out.ndim > 2 and not out.is_contiguous():
        raise ValueError("out must be contiguous, or AITER's order of the scales would follow it.")
    if smooth_scale_map is None:
        check_vector("smooth_scale", smooth_scale, "input", input)
        factors = smooth_scale.expand(input.shape)
    else:
        check_tensor_on("smooth_scale_map", smooth_scale_map, INDEX_DTYPES, "input", input.device)
        factors = smooth_scale[smooth_scale_map]
        check_alike("smooth_scale[smooth_scale_map]", factors, "input", input)
    quantize_into(out, scales, input, Prologue(gate=factors, activation="identity"))


def smoothquant_fwd(out: Tensor, input: Tensor, x_scale: Tensor, y_scale: Tensor) -> None:
    """Codes by row of the input times a factor for each column."""
    smooth_per_token_scaled_quant(out, input, y_scale, x_scale)


def scaled_silu_and_mul(out: Tensor, input: Tensor, scale: Tensor) -> None:
    """`silu(gate) * up / scale`, for the halves of `input`. `out` may be FP8 or wider."""
    gate, up = checked_halves("input", input)
    check_output("out", out, FP8_DTYPES + OUTPUT_DTYPES, "half of input", up)
    scale = given_scale("scale", scale, up, "tensor", False)
    if out.dtype in OUTPUT_DTYPES:
        out.copy_(torch.nn.functional.silu(gate.float()) * up / scale)
    else:
        result = quantizer(up, Scaling(out.dtype, "tensor"), Given(scale), Prologue(gate=gate))
        delivered("out", out, result.data)


def silu_and_mul_quant(
    out: Tensor,
    input: Tensor,
    scale: Tensor,
    group_size: int,
    limit: float = 0.0,
    shuffle_scale: bool = False,
) -> None:
    """Codes of `silu(gate) * up` in groups. A positive `limit` clamps both halves first.

    The limit takes a pass of its own.
    """
    gate, up = clamped_halves("input", input, "limit", limit)
    quantize_into(out, scale, up, Prologue(gate=gate), group_size, shuffle_scale)


def clamped_halves(name: str, x: Tensor, limit_name: str, limit: float) -> tuple[Tensor, Tensor]:
    """The gate is clamped from above, and up on both sides."""
    gate, up = checked_halves(name, x)
    limit = checked_number(limit_name, limit)
    if limit <= 0:
        return gate, up
    # The input's type may not hold the limit.
    return gate.float().clamp(max=limit), up.float().clamp(-limit, limit)


def quantize_into(
    out: Tensor,
    scales: Tensor,
    x: Tensor,
    prologue: Prologue,
    group_size: int = 0,
    shuffle: bool = False,
    by_products: ByProducts = (None, None),
    given: Given = NOTHING_GIVEN,
) -> tuple[Tensor | None, Tensor | None]:
    """A `group_size` of 0 is the row. It returns the sums and the values that were asked for."""
    check_operand("out", out)
    check_output("out", out, FP8_DTYPES, "the input", x)
    check_tensor_on("scale", scales, (torch.float32, *BYTE_SCALES), "the input", x.device)
    fmt = FORMATS[out.dtype]
    scaling = group_scaling(fmt, 1 if group_size == 0 else group_size, scales.dtype)
    if group_size == 0:
        scaling = scaling._replace(block="row", amax_floor=None)
    if prologue is NO_PROLOGUE:
        result = quantize_to(out, x, scaling, given)
    else:
        result = quantizer(x, scaling, given, prologue, by_products)
        delivered("out", out, result.data)
    layout = shuffled_layout(shuffle and group_size != 0, group_size, scales.dtype)
    delivered_scales("scale", scales, as_matrix(result.scale), layout)
    return result.sums, result.values


def _tensor_scaling(out: Tensor, x: Tensor) -> Scaling:
    check_tensor("input", x, OUTPUT_DTYPES)
    check_operand("out", out)
    check_output("out", out, FP8_DTYPES, "input", x)
    return Scaling(out.dtype, "tensor", top=FORMATS[out.dtype].max_value)
