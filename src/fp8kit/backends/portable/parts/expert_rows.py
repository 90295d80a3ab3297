"""How kernels write the input of an experts' product: as floats, or quantised on the way."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.experts import ExpertRows
from fp8kit.backends.portable.parts.codec import encode
from fp8kit.backends.portable.parts.converters import converter_of
from fp8kit.backends.portable.parts.floats import divide, nan, reciprocal_for, round_to
from fp8kit.backends.portable.parts.operands import offset
from fp8kit.backends.portable.quantizers.scale_rule import (
    bounds_argument,
    finite_amax,
    is_usable,
    power_of_two_above,
    scale_for,
    store_scale,
)
from fp8kit.encoding import plain_scale
from fp8kit.formats import FORMATS, Format
from fp8kit.scales import Scaling


class Target(NamedTuple):
    """It serves as `Bounds` too. Triton 3.6 loses constants in nested tuples, and cannot pass on a
    tuple's None, so another tensor stands in for one that is absent."""

    ptr: Tensor
    cols: int
    scales_ptr: Tensor
    static_ptr: Tensor
    block_stride: int = 0  # of the scales, whose rows follow one another
    static_stride: int = 0
    amax_floor: float = 0.0
    amax_limit: float = 0.0
    top: float = 0.0


@dataclass(frozen=True)
class Writing:
    format: Format | None = None  # None for floats
    is_static: bool = False
    pow2: bool = False
    may_overflow: bool = False
    converter: int = 0


def target_arguments(out: ExpertRows) -> tuple[Target, Writing]:
    data, scale, scaling, static = out
    if scale is None or scaling is None:
        return Target(data, data.shape[1], data, data), Writing()
    scale = plain_scale(scale)
    target = Target(
        data.view(torch.uint8),
        data.shape[1],
        scale,
        scale if static is None else static,
        0 if scaling.block == "row" else scale.stride(1),
        0 if static is None else static.stride(0),
        *bounds_argument(scaling),
    )
    return target, writing_of(scaling, static is not None, data.device)


def writing_of(scaling: Scaling | None, is_static: bool, device: torch.device) -> Writing:
    converter = converter_of(device)
    if scaling is None:
        return Writing(converter=converter)
    may_overflow = is_static or scaling.amax_limit is not None
    return Writing(FORMATS[scaling.dtype], is_static, scaling.pow2, may_overflow, converter)


@triton.jit
def encode_rows(values, scale, HOW: tl.constexpr):
    FORMAT: tl.constexpr = HOW.format
    quotient = divide(values, scale, reciprocal_for(scale), HOW.may_overflow)
    if HOW.is_static:
        quotient = tl.where(is_usable(scale), quotient, nan())
    return encode(quotient, FORMAT, True, HOW.converter)


@triton.jit
def store_rows(
    target, values, rows, experts, row_inside, cols, col_inside, block, HOW: tl.constexpr
):
    """`rows`, `experts` and `row_inside` are [R, 1], `cols` and `col_inside` [1, C].

    Unless the scales are static, each row of `values` is that row's block number `block`.
    """
    FORMAT: tl.constexpr = HOW.format
    pointers, inside = target.ptr + offset(rows, target.cols) + cols, row_inside & col_inside
    if FORMAT is None:
        tl.store(pointers, round_to(values, target.ptr.dtype.element_ty), inside)
    else:
        amax = finite_amax(tl.where(col_inside, values, 0.0), False, True)
        scale = store_scales(target, amax, rows, experts, row_inside, block, HOW)
        tl.store(pointers, encode_rows(values, scale, HOW), inside)


@triton.jit
def store_scales(target, amax, rows, experts, row_inside, block, HOW: tl.constexpr):
    """It returns them too."""
    if not HOW.is_static:
        scale = scale_for(amax, target)
        places, writes_scale = offset(block, target.block_stride) + rows, row_inside
    else:
        scale = tl.load(target.static_ptr + offset(experts, target.static_stride), row_inside, 1.0)
        places, writes_scale = rows, tl.where(block == 0, row_inside, False)
    if HOW.pow2:
        scale = power_of_two_above(scale)
    store_scale(target.scales_ptr + places, scale, writes_scale)
    return scale
