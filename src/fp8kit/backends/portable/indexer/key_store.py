"""The kernel that quantises keys into the slots of a paged cache."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.keys import Keys
from fp8kit.backends.portable.indexer.key_reading import (
    depth_offsets,
    page_offset,
    prepare_keys,
    slot_offsets,
)
from fp8kit.backends.portable.parts.codec import encode
from fp8kit.backends.portable.parts.converters import converter_of
from fp8kit.backends.portable.parts.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.parts.floats import divide, reciprocal_for, to_bits, to_float32
from fp8kit.backends.portable.parts.operands import (
    matrix_argument,
    offset,
    tile_pointers,
    vector_argument,
)
from fp8kit.backends.portable.quantizers.scale_rule import (
    bounds_argument,
    finite_amax,
    power_of_two_above,
    scale_for,
)
from fp8kit.blocks import ceil_div, next_power_of_two
from fp8kit.devices import architecture_of
from fp8kit.formats import FORMATS
from fp8kit.runtime import launcher
from fp8kit.scales import Scaling

_TILE_ELEMENTS = 2048


@triton.jit(do_not_specialize=["count", "pages"])
def _store_keys(
    source,
    slots,
    codes,
    scales,
    bounds,
    count,
    pages,
    HOW: tl.constexpr,
    PAGE: tl.constexpr,
    FORMAT: tl.constexpr,
    POW2: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    CONVERTER: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    rows, cols = offset(tl.program_id(0), ROWS) + tl.arange(0, ROWS), tl.arange(0, COLS)
    in_depth = (cols < HOW.depth)[None, :]
    wait_for_inputs(DEPENDENT)
    slot = tl.load(slots.ptr + rows * slots.stride, rows < count, other=-1)
    x = tl.load(tile_pointers(source, rows, cols), (rows < count)[:, None] & in_depth, other=0.0)
    if x.dtype != tl.float64:
        x = to_float32(x)
    scale = scale_for(finite_amax(x, False, True), bounds)
    if POW2:
        scale = power_of_two_above(scale)
    encoded = encode(divide(x, scale, reciprocal_for(scale), False), FORMAT, True, CONVERTER)

    page, place = slot // PAGE, (slot % PAGE).to(tl.int32)
    stored = ((slot >= 0) & (page < pages))[:, None]
    starts = page_offset(codes, page, HOW) + slot_offsets(codes, place, HOW)
    offsets = starts[:, None] + depth_offsets(codes, cols, HOW)[None, :]
    tl.store(codes.ptr + offsets, encoded, stored & in_depth)
    pointers = (scales.ptr + offset(page, scales.page_stride) + place * scales.stride)[:, None]
    if scales.ptr.dtype.element_ty == tl.float32:
        tl.store(pointers, scale, stored)
    else:
        byte = tl.arange(0, 4)[None, :]
        tl.store(pointers + byte, (to_bits(scale) >> (8 * byte)).to(tl.uint8), stored)


def store_keys(x: Tensor, slots: Tensor, cache: Keys, scaling: Scaling) -> None:
    architecture, fmt = architecture_of(x.device), FORMATS[cache.codes.dtype]
    codes, scales, reading = prepare_keys(cache, decoded=False)
    cols = next_power_of_two(x.shape[1])
    rows = max(1, _TILE_ELEMENTS // cols)
    launcher(_store_keys, ceil_div(x.shape[0], rows))(
        matrix_argument(x),
        vector_argument(slots),
        codes._replace(ptr=codes.ptr.view(torch.uint8)),
        scales,
        bounds_argument(scaling),
        x.shape[0],
        cache.codes.shape[0],
        HOW=reading,
        PAGE=cache.codes.shape[1],
        FORMAT=fmt,
        POW2=scaling.pow2,
        ROWS=rows,
        COLS=cols,
        CONVERTER=converter_of(x.device),
        DEPENDENT=architecture.dependent_launch,
        enable_fp_fusion=False,  # as `divide` needs
        **launch_options(architecture.dependent_launch),
    )
