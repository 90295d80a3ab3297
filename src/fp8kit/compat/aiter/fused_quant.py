"""AITER's quantisers of a norm or an activation. A format of None is the device's own E4M3."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.backends.arguments import NOTHING_GIVEN, Given, Prologue
from fp8kit.blocks import Block
from fp8kit.checks import OUTPUT_DTYPES, check_device
from fp8kit.compat.aiter.norms import normalized
from fp8kit.compat.aiter.quant import quantize_groups
from fp8kit.compat.arguments import check_matrix
from fp8kit.compat.quantizing import checked_format, checked_top, group_block
from fp8kit.compat.scale_marks import mark_layout
from fp8kit.formats import E4M3FNUZ, Format, format_of
from fp8kit.ops.quantize.fused_checks import (
    GATE_ACTIVATIONS,
    check_alike,
    check_vector,
    checked_activation,
    checked_eps,
    checked_halves,
)
from fp8kit.ops.quantize.plain import given_scale, quantizer
from fp8kit.recipes import check_positive_float32
from fp8kit.scales import Scaling

MUL_ACTIVATIONS = ("silu", "gelu", "gelu_tanh")


def fused_rms_fp8_group_quant(
    inp1: Tensor,
    inp1_weight: Tensor,
    inp1_epsilon: float,
    inp2: Tensor | None = None,
    inp2_weight: Tensor | None = None,
    inp2_epsilon: float | None = None,
    group_size: int = 128,
    dtype_quant: torch.dtype | None = None,
    res1: Tensor | None = None,
    output_unquantized_inp1: bool = False,
    transpose_scale: bool = False,
    is_x_scale_strided: bool = False,
) -> tuple[tuple[Tensor, Tensor], Tensor | None, Tensor | None, Tensor | None]:
    """`((codes, scales), norm1, norm2, inp1 + res1)`; what was not asked for is None.

    `transpose_scale` lays the scales by column, although their strides say otherwise.
    `is_x_scale_strided` gives that layout with true strides. A scale is `max(amax, 1e-10) / MAX`,
    where `MAX` is 240 in E4M3FNUZ. `inp2` takes a second launch.
    """
    first = _first_norm(inp1, inp1_weight, inp1_epsilon, res1)
    second = _second_norm(inp1, inp2, inp2_weight, inp2_epsilon)
    codes, scales, sums, values = quantize_groups(
        inp1,
        first,
        checked_format("dtype_quant", dtype_quant, inp1.device),
        group_size,
        "transposed" if transpose_scale else "plain",
        strided=is_x_scale_strided,
        by_product_dtypes=_by_product_dtypes(inp1, res1, output_unquantized_inp1),
    )
    return (codes, scales), values, _normalized(inp2, second, inp1.dtype), sums


def fused_rms_fp8_per_tensor_static_quant(
    inp1: Tensor,
    inp1_weight: Tensor,
    inp1_epsilon: float,
    inp1_scale: Tensor,
    inp2: Tensor | None = None,
    inp2_weight: Tensor | None = None,
    inp2_epsilon: float | None = None,
    dtype_quant: torch.dtype | None = None,
    res1: Tensor | None = None,
    output_unquantized_inp1: bool = False,
    rmsnorm_convert_to_inp1_type: bool = False,
) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]:
    """`(codes, norm1, norm2, inp1 + res1)`; what was not asked for is None.

    `inp2` takes a second launch.
    """
    first = _first_norm(inp1, inp1_weight, inp1_epsilon, res1, rmsnorm_convert_to_inp1_type)
    second = _second_norm(inp1, inp2, inp2_weight, inp2_epsilon)
    scaling = Scaling(checked_format("dtype_quant", dtype_quant, inp1.device).dtype, "tensor")
    given = Given(given_scale("inp1_scale", inp1_scale, inp1, "tensor", False))
    by_products = _by_product_dtypes(inp1, res1, output_unquantized_inp1)
    codes, _, sums, values = quantizer(inp1, scaling, given, first, by_products)
    return codes, values, _normalized(inp2, second, inp1.dtype), sums


def fused_rms_gated_fp8_group_quant(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor,
    eps: float,
    *,
    norm_before_gate: bool = True,
    use_ue8m0: bool = False,
    activation: str = "silu",
    out_dtype: torch.dtype | None = None,
    fp8_min: float | None = None,
    fp8_max: float | None = None,
    fp8_min_scaling_factor: float | None = None,
    group_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Codes of the norm of `x`, gated by `z`, and scales [M] or [M, N / group_size].

    The norm runs over the whole row. The floor on the scales comes after `use_ue8m0`. A scale is
    `amax / fp8_max`, and at least `1 / (512 * fp8_max)`. An unknown activation raises, and so does
    an `fp8_min` other than `-fp8_max`.
    """
    check_matrix("x", x, OUTPUT_DTYPES)
    check_vector("weight", weight, "x", x)
    if bias is not None:
        check_vector("bias", bias, "x", x)
    check_alike("z", z, "x", x)
    eps, activation = checked_eps("eps", eps), checked_activation(activation, GATE_ACTIVATIONS)
    fmt = checked_format("out_dtype", out_dtype, x.device)
    block: Block = "row" if group_size is None else group_block(group_size)
    if group_size is not None and (group_size > x.shape[1] or x.shape[1] % group_size):
        raise ValueError(f"group_size must divide N, {x.shape[1]}; got {group_size}.")
    top, floor = _top_and_floor(fmt, fp8_min, fp8_max, fp8_min_scaling_factor)
    scaling = Scaling(fmt.dtype, block, bool(use_ue8m0), top=top, scale_floor=floor, alignment=None)
    prologue = Prologue(None, z, weight, bias, eps, activation, bool(norm_before_gate))
    result = quantizer(x, scaling, NOTHING_GIVEN, prologue)
    scales = result.scale[:, 0] if group_size is None else mark_layout(result.scale, "plain")
    return result.data, scales


def fused_silu_mul_fp8_per_tensor_static_quant(
    inp: Tensor,
    inp_scale: Tensor,
    dtype_quant: torch.dtype | None = None,
    silu_convert_to_inp_type: bool = False,
) -> Tensor:
    """Codes of `silu(inp[:, :N]) * inp[:, N:]` under one given scale."""
    gate, up = checked_halves("inp", inp)
    scaling = Scaling(checked_format("dtype_quant", dtype_quant, inp.device).dtype, "tensor")
    given = Given(given_scale("inp_scale", inp_scale, up, "tensor", False))
    prologue = Prologue(gate=gate, rounds=bool(silu_convert_to_inp_type))
    return quantizer(up, scaling, given, prologue).data


def act_mul_and_fp8_group_quant(
    x: Tensor, activation: str, group_size: int, dtype_quant: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Codes of `activation(x[:, :N]) * x[:, N:]`, and scales [M, N / group_size], rounding up.

    A scale is `max(amax, 1e-10) / MAX`.
    """
    check_matrix("x", x, OUTPUT_DTYPES)
    gate, up = checked_halves("x", x)
    prologue = Prologue(gate=gate, activation=checked_activation(activation, MUL_ACTIVATIONS))
    fmt = checked_format("dtype_quant", dtype_quant, x.device)
    return quantize_groups(up, prologue, fmt, group_size)[:2]


def get_fp8_min_max_bounds(fp8_dtype: torch.dtype) -> tuple[float, float]:
    """The gated norm's default bounds: the format's own, but 224 in E4M3FNUZ."""
    fmt = format_of(fp8_dtype)
    top = fmt.top if fmt is E4M3FNUZ else fmt.max_value
    return -top, top


def _first_norm(
    inp1: Tensor, weight: Tensor, eps: float, res1: Tensor | None, rounds: bool = False
) -> Prologue:
    check_matrix("inp1", inp1, OUTPUT_DTYPES)
    check_vector("inp1_weight", weight, "inp1", inp1)
    if res1 is not None:
        check_alike("res1", res1, "inp1", inp1)
    return Prologue(res1, weight=weight, eps=checked_eps("inp1_epsilon", eps), rounds=bool(rounds))


def _second_norm(
    inp1: Tensor, inp2: Tensor | None, weight: Tensor | None, eps: float | None
) -> Prologue | None:
    if inp2 is None:
        return None
    check_matrix("inp2", inp2, OUTPUT_DTYPES)
    check_device("inp2", inp2.device, "inp1", inp1.device)
    if inp2.shape[0] != inp1.shape[0]:
        raise ValueError(
            f"inp2 must have {inp1.shape[0]} rows, as inp1 has; got shape {tuple(inp2.shape)}."
        )
    if weight is None:
        raise TypeError("inp2_weight must be a torch.Tensor when inp2 is given; got None.")
    check_vector("inp2_weight", weight, "inp2", inp2)
    return Prologue(weight=weight, eps=checked_eps("inp2_epsilon", eps))


def _normalized(x: Tensor | None, norm: Prologue | None, dtype: torch.dtype) -> Tensor | None:
    return None if x is None or norm is None else normalized(x, norm, dtype)


def _by_product_dtypes(
    inp1: Tensor, res1: Tensor | None, keeps_norm: bool
) -> tuple[torch.dtype | None, torch.dtype | None]:
    return None if res1 is None else inp1.dtype, inp1.dtype if keeps_norm else None


def _top_and_floor(
    fmt: Format, fp8_min: float | None, fp8_max: float | None, floor: float | None
) -> tuple[float, float | None]:
    top = get_fp8_min_max_bounds(fmt.dtype)[1]
    if fp8_max is not None:
        top = checked_top("fp8_max", fp8_max, fmt)
    if fp8_min != (None if fp8_max is None else -top):
        raise ValueError(
            "fp8_min and fp8_max must both be None, or both be given and differ only in sign; "
            f"got {fp8_min!r} and {fp8_max!r}."
        )
    if floor is None:
        floor = 1 / (512 * top)
    if floor == 0:
        return top, None
    check_positive_float32("fp8_min_scaling_factor", floor)
    return top, float(floor)
