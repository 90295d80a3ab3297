"""The other quantisers of `aiter.ops.triton`. A format of None is the device's own E4M3."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.backends.arguments import NO_PROLOGUE, NOTHING_GIVEN, Given, Prologue
from fp8kit.backends.reference.prologue import ACTIVATIONS
from fp8kit.checks import OUTPUT_DTYPES, check_dtype, check_tensor, check_tensor_on
from fp8kit.compat.aiter import quant_into
from fp8kit.compat.aiter.fused_quant import MUL_ACTIVATIONS, fused_rms_fp8_group_quant
from fp8kit.compat.aiter.layouts import shuffled_layout
from fp8kit.compat.aiter.norms import checked_norm
from fp8kit.compat.aiter.operands import check_rank
from fp8kit.compat.aiter.outputs import delivered, delivered_scales
from fp8kit.compat.aiter.quant import group_scaling, per_tensor_quant, quantize_groups
from fp8kit.compat.arguments import check_matrix, check_scale, single_scale
from fp8kit.compat.quantizing import checked_format
from fp8kit.compat.scale_marks import mark_layout
from fp8kit.devices import fp8_dtype
from fp8kit.ops.quantize.fused_checks import checked_activation, checked_halves
from fp8kit.ops.quantize.plain import quantizer

_SCALE_FORMATS = {"fp32": torch.float32, "ue8m0": torch.uint8}


def static_per_tensor_quant_fp8_i8(qx: Tensor, x_in: Tensor, scale_in: Tensor) -> Tensor:
    """Unlike the other quantisers, it takes a negative scale, at the cost of a pass."""
    check_tensor("x_in", x_in, OUTPUT_DTYPES)
    single_scale("scale_in", scale_in, x_in.device)
    signed = x_in * scale_in.sign().reshape(()).to(x_in.dtype)
    quant_into.static_per_tensor_quant(qx, signed, scale_in.abs())
    return qx


def dynamic_per_tensor_quant_fp8_i8(
    qx: Tensor, x_in: Tensor, scale_out: Tensor
) -> tuple[Tensor, Tensor]:
    quant_into.dynamic_per_tensor_quant(qx, x_in, scale_out)
    return qx, scale_out


def dynamic_per_token_quant_fp8_i8(
    qx: Tensor, x_in: Tensor, scale_out: Tensor
) -> tuple[Tensor, Tensor]:
    quant_into.dynamic_per_token_scaled_quant(qx, x_in, scale_out)
    return qx, scale_out


def downcast_to_static_fp8(x: Tensor, scale: Tensor) -> Tensor:
    """Codes of `x / scale`. `x` may be FP8 already."""
    if isinstance(x, Tensor) and x.is_floating_point() and x.element_size() == 1:
        x = x.float()
    check_tensor("x", x, OUTPUT_DTYPES)
    check_scale("scale", scale, x.device)
    return per_tensor_quant(x, scale, quant_dtype=fp8_dtype(x.device))[0]


downcast_to_static_fp8_3d = downcast_to_static_fp8


def rmsnorm2d_fwd_with_dynamicquant(
    out: Tensor,
    input: Tensor,
    yscale: Tensor,
    weight: Tensor,
    epsilon: float,
    scale_ub: Tensor | None = None,
    clamp_out: bool = False,
    dump_rms_norm: bool = False,
) -> Tensor | None:
    """Codes of the norm by row, and the norm if `dump_rms_norm`. Codes are always clamped."""
    norm = checked_norm("input", input, weight, epsilon)
    given = Given(amax_limit=single_scale("scale_ub", scale_ub, input.device))
    kept = None, input.dtype if dump_rms_norm else None
    return quant_into.quantize_into(out, yscale, input, norm, by_products=kept, given=given)[1]


def fused_flatten_fp8_group_quant(
    x: Tensor,
    group_size: int,
    dtype_quant: torch.dtype | None = None,
    transpose_scale: bool = False,
) -> tuple[Tensor, Tensor]:
    """For `x` [M, N1, N2] as [M, N1 * N2]. Here `transpose_scale` gives true strides."""
    check_tensor("x", x, OUTPUT_DTYPES)
    check_rank("x", x, 3)
    fmt = checked_format("dtype_quant", dtype_quant, x.device)
    return quantize_groups(x.flatten(1), NO_PROLOGUE, fmt, group_size, strided=transpose_scale)[:2]


def fused_reduce_act_mul_fp8_group_quant(
    x: Tensor,
    activation: str = "silu",
    x2: Tensor | None = None,
    group_size: int = 128,
    dtype_quant: torch.dtype | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> tuple[tuple[Tensor, Tensor], Tensor | None]:
    """`act_mul_and_fp8_group_quant` of `x`, or of the sum of its stack, and the sum of `x2`'s.

    Partial sums are added in a pass of their own.
    """
    gate, up = checked_halves("x", _summed("x", x))
    prologue = Prologue(gate=gate, activation=checked_activation(activation, MUL_ACTIVATIONS))
    fmt = checked_format("dtype_quant", dtype_quant, x.device)
    check_dtype("dtype", dtype, OUTPUT_DTYPES)
    second = None if x2 is None else _summed("x2", x2).to(dtype)
    return quantize_groups(up, prologue, fmt, group_size)[:2], second


def fused_reduce_rms_fp8_group_quant(
    inp1: Tensor,
    inp1_weight: Tensor,
    inp1_epsilon: float,
    inp2: Tensor | None = None,
    inp2_weight: Tensor | None = None,
    inp2_epsilon: float | None = None,
    inp3: Tensor | None = None,
    group_size: int = 128,
    dtype_quant: torch.dtype | None = None,
    dtype: torch.dtype | None = None,
    res1: Tensor | None = None,
    output_unquantized_inp1: bool = False,
    out3: Tensor | None = None,
    transpose_scale: bool = False,
    is_x_scale_strided: bool = False,
) -> tuple[tuple[Tensor, Tensor], Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    """`fused_rms_fp8_group_quant` of the sums of stacks, and then the sum of `inp3`'s.

    Partial sums are added in a pass of their own.
    """
    first, second = _summed("inp1", inp1), None if inp2 is None else _summed("inp2", inp2)
    dtype = inp1.dtype if dtype is None else dtype
    check_dtype("dtype", dtype, OUTPUT_DTYPES)
    if inp3 is None and out3 is not None:
        raise ValueError("out3 must be None when there is no inp3.")
    quantized, *wide = fused_rms_fp8_group_quant(
        first.to(torch.promote_types(first.dtype, dtype)), inp1_weight, inp1_epsilon,
        second, inp2_weight, inp2_epsilon, group_size, dtype_quant, res1,
        output_unquantized_inp1, transpose_scale, is_x_scale_strided,
    )  # fmt: skip
    norm1, norm2, sums = [None if each is None else each.to(dtype) for each in wide]
    third = None if inp3 is None else delivered("out3", out3, _summed("inp3", inp3).to(dtype))
    return quantized, norm1, norm2, sums, third


def fused_clamp_act_mul(
    inp: Tensor,
    out: Tensor | None = None,
    scale: Tensor | None = None,
    swiglu_limit: float = 0,
    activation: str = "silu",
    weights: Tensor | None = None,
    dtype_quant: torch.dtype | None = None,
    transpose_scale: bool = False,
    quant_block_size: int = 128,
    scale_dtype_fmt: str = "fp32",
    shuffle_scale: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`activation(gate) * up * weights` of the clamped halves, or its codes and scales.

    Here a `dtype_quant` of None leaves the result wide. `weights` is [M, 1] or [M, N]. A limit or
    `weights` takes a pass of its own.
    """
    check_matrix("inp", inp, OUTPUT_DTYPES)
    gate, up = quant_into.clamped_halves("inp", inp, "swiglu_limit", swiglu_limit)
    activation = checked_activation(activation, MUL_ACTIVATIONS)
    if weights is not None:
        check_tensor_on("weights", weights, OUTPUT_DTYPES, "inp", inp.device)
        if weights.shape != up.shape and weights.shape != (up.shape[0], 1):
            raise ValueError(
                f"weights must have shape {(up.shape[0], 1)} or {tuple(up.shape)}; "
                f"got {tuple(weights.shape)}."
            )
        up = up.float() * weights
    if scale_dtype_fmt not in _SCALE_FORMATS:
        raise ValueError(f"scale_dtype_fmt must be 'fp32' or 'ue8m0'; got {scale_dtype_fmt!r}.")
    scale_dtype = _SCALE_FORMATS[scale_dtype_fmt]
    layout = shuffled_layout(shuffle_scale, quant_block_size, scale_dtype)
    if shuffle_scale and (layout != "swizzled" or transpose_scale):
        raise ValueError(
            "shuffle_scale needs scale_dtype_fmt='ue8m0', quant_block_size=32 and "
            "transpose_scale=False."
        )
    if dtype_quant is None:
        if scale_dtype_fmt != "fp32" or scale is not None:
            raise ValueError("dtype_quant must be given with a scale or with 'ue8m0'; got None.")
        values = ACTIVATIONS[activation](gate.float()) * up
        return values.to(inp.dtype) if out is None else delivered("out", out, values)

    fmt = checked_format("dtype_quant", getattr(out, "dtype", dtype_quant), inp.device)
    scaling = group_scaling(fmt, quant_block_size, scale_dtype)
    prologue = Prologue(gate=gate, activation=activation)
    codes, found, _, _ = quantizer(up, scaling, NOTHING_GIVEN, prologue)
    layout = "transposed" if transpose_scale else layout
    scales = delivered_scales("scale", scale, found.view(scale_dtype), layout)
    if transpose_scale and scales.is_contiguous():  # AITER takes [G, M], and returns it as [M, G]
        scales = mark_layout(scales.view(found.shape), layout)
    return delivered("out", out, codes), scales


def _summed(name: str, x: Tensor) -> Tensor:
    """A matrix, or the sum of a stack of partial sums."""
    check_tensor(name, x, OUTPUT_DTYPES)
    if x.ndim == 3:
        return x.sum(0, dtype=torch.float32)
    check_rank(name, x, 2)
    return x
