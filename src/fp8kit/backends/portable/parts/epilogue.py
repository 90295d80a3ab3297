"""What follows a product inside a kernel, and a kernel that does only that."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.epilogues import Encoding, Epilogue, Results
from fp8kit.backends.portable.parts.activations import activate, quick_gelu
from fp8kit.backends.portable.parts.codec import decode_natively, encode
from fp8kit.backends.portable.parts.converters import converter_of
from fp8kit.backends.portable.parts.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.parts.floats import (
    LARGEST,
    divide,
    reciprocal_for,
    round_to,
    to_float32,
)
from fp8kit.backends.portable.parts.operands import offset
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.formats import FORMATS, Format
from fp8kit.runtime import launcher

_TILE = 2048


@dataclass(frozen=True)
class Ending:
    activation: str
    has_ceiling: bool
    residual_last: bool
    residual_format: Format | None
    format: Format | None  # of the codes, if there are any
    saturates_early: bool  # below the format's own limit
    converter: int


class Numbers(NamedTuple):
    floor: float
    ceiling: float
    scale: float
    reciprocal: float
    largest: float
    residual_scale: float


def epilogue_arguments(epilogue: Epilogue, device: torch.device) -> tuple[Numbers, Ending]:
    residual, activation, bounds, residual_last, encoding, residual_scale = epilogue
    dtype, scale, largest = encoding or Encoding(torch.float32, 1.0, 0.0)
    fmt = FORMATS.get(dtype)
    ending = Ending(
        activation,
        has_ceiling=bounds[1] <= LARGEST.value,
        residual_last=residual_last,
        residual_format=None if residual is None else FORMATS.get(residual.dtype),
        format=fmt,
        saturates_early=fmt is not None and largest < fmt.max_value,
        converter=converter_of(device),
    )
    return Numbers(*map(float, (*bounds, scale, 1 / scale, largest, residual_scale))), ending


def result_pointers(out: Results) -> tuple[Tensor | None, Tensor | None]:
    return out.values, as_bytes(out.codes)


def as_bytes(tensor: Tensor | None) -> Tensor | None:
    """Codes as bytes, since Triton refuses a format that the card lacks. Floats stay."""
    return tensor.view(torch.uint8) if tensor is not None and tensor.dtype in FORMATS else tensor


@triton.jit
def _clamp(x, bound):
    return tl.minimum(tl.maximum(x, -bound, tl.PropagateNan.ALL), bound, tl.PropagateNan.ALL)


@triton.jit
def _plus_residual(x, residual, numbers, ENDING: tl.constexpr):
    FORMAT: tl.constexpr = ENDING.residual_format
    if FORMAT is None:
        return x + to_float32(residual)
    else:
        values = decode_natively(residual, FORMAT, ENDING.converter).to(tl.float32)
        return x + values * numbers.residual_scale


@triton.jit
def activated(x, residual, numbers, ENDING: tl.constexpr):
    NAME: tl.constexpr = ENDING.activation
    if residual is not None and not ENDING.residual_last:
        x = _plus_residual(x, residual, numbers, ENDING)
    if NAME == "clip":
        x = tl.maximum(x, numbers.floor, tl.PropagateNan.ALL)
        if ENDING.has_ceiling:
            x = tl.minimum(x, numbers.ceiling, tl.PropagateNan.ALL)
    elif NAME == "gelu":
        x = quick_gelu(x)
    else:
        x = activate(x, NAME)
    if residual is not None and ENDING.residual_last:
        x = _plus_residual(x, residual, numbers, ENDING)
    return x


@triton.jit
def _encoded(quotient, numbers, ENDING: tl.constexpr):
    FORMAT: tl.constexpr = ENDING.format
    if ENDING.saturates_early:
        quotient = _clamp(quotient, numbers.largest)
    return encode(quotient, FORMAT, True, ENDING.converter)


@triton.jit
def codes_of_sums(x, numbers, ENDING: tl.constexpr):
    """The last bits of a sum are noise, which an exact division cannot help."""
    return _encoded(x * numbers.reciprocal, numbers, ENDING)


@triton.jit
def codes_of_values(x, numbers, ENDING: tl.constexpr):
    scale = tl.full((1,), numbers.scale, tl.float32)
    return _encoded(divide(_clamp(x, LARGEST), scale, reciprocal_for(scale), True), numbers, ENDING)


@triton.jit
def store_results(x, values_ptr, codes_ptr, places, inside, numbers, ENDING: tl.constexpr):
    if values_ptr is not None:
        tl.store(values_ptr + places, round_to(x, values_ptr.dtype.element_ty), inside)
    if codes_ptr is not None:
        tl.store(codes_ptr + places, codes_of_sums(x, numbers, ENDING), inside)


@triton.jit
def _finish(
    x_ptr,
    residual_ptr,
    values_ptr,
    codes_ptr,
    count,
    numbers,
    ENDING: tl.constexpr,
    TILE: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    index = offset(tl.program_id(0), TILE) + tl.arange(0, TILE)
    inside = index < count
    wait_for_inputs(DEPENDENT)
    x, residual = to_float32(tl.load(x_ptr + index, inside, 0.0)), None
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + index, inside, 0.0)
    x = activated(x, residual, numbers, ENDING)
    store_results(x, values_ptr, None, index, inside, numbers, ENDING)
    if codes_ptr is not None:
        if ENDING.activation == "identity" and residual_ptr is None:
            codes = codes_of_values(x, numbers, ENDING)
        else:
            codes = codes_of_sums(x, numbers, ENDING)
        tl.store(codes_ptr + index, codes, inside)


def finish(x: Tensor, epilogue: Epilogue, out: Results) -> None:
    architecture = architecture_of(x.device)
    launcher(_finish, ceil_div(x.numel(), _TILE))(
        x,
        as_bytes(epilogue.residual),
        *result_pointers(out),
        x.numel(),
        *epilogue_arguments(epilogue, x.device),
        _TILE,
        architecture.dependent_launch,
        # The division is exact only if its products and sums round where they are written.
        enable_fp_fusion=False,
        **launch_options(architecture.dependent_launch),
    )
