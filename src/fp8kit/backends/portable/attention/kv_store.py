"""The kernel that quantises keys and values into the slots of a paged cache."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.attention import KVPages
from fp8kit.backends.portable.attention.heads import (
    heads_argument,
    load_rows,
    pages_argument,
    places_of,
    row_places,
)
from fp8kit.backends.portable.parts.codec import encode
from fp8kit.backends.portable.parts.converters import converter_of
from fp8kit.backends.portable.parts.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.parts.floats import (
    SMALLEST_NORMAL,
    divide,
    reciprocal_for,
    to_float32,
)
from fp8kit.backends.portable.parts.operands import offset, vector_argument
from fp8kit.backends.portable.quantizers.scale_rule import finite_amax
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.formats import FORMATS, Format
from fp8kit.plans.attention import padded_size
from fp8kit.runtime import launcher

_TILE_ELEMENTS = 1024


@dataclass(frozen=True)
class _Config:
    rows: int
    cols: int
    page_size: int
    depth: int
    width: int
    static_keys: bool
    static_values: bool
    format: Format
    converter: int
    dependent: bool


@triton.jit
def _store_rows(
    x, codes, scales, place, SIZE: tl.constexpr, STATIC: tl.constexpr, CONFIG: tl.constexpr
):
    FORMAT: tl.constexpr = CONFIG.format
    page, head, row, is_stored = place
    scale_ptr = (scales.ptr + row_places(scales, page, head, row))[:, None]
    if STATIC:
        scale = tl.load(scale_ptr, is_stored[:, None], other=1.0)
    else:  # zeros get the least scale, since a large one would drown small values beside them
        scale = tl.maximum(tl.div_rn(finite_amax(x, False, True), FORMAT.top), SMALLEST_NORMAL)
        tl.store(scale_ptr, scale, is_stored[:, None])
    encoded = encode(
        divide(x, scale, reciprocal_for(scale), STATIC), FORMAT, True, CONFIG.converter
    )
    cols = tl.arange(0, CONFIG.cols)
    inside = is_stored[:, None] & (cols < SIZE)[None, :]
    tl.store(codes.ptr + places_of(codes, page, head, row, cols), encoded, inside)


@triton.jit(do_not_specialize=["tokens", "pages"])
def _store_kv(
    k,
    v,
    slots,
    center,
    keys,
    values,
    key_scales,
    value_scales,
    tokens,
    heads,
    pages,
    CONFIG: tl.constexpr,
):
    COLS: tl.constexpr = CONFIG.cols
    index = offset(tl.program_id(0), CONFIG.rows) + tl.arange(0, CONFIG.rows)
    token, head, zero = index // heads, index % heads, tl.zeros((), tl.int32)
    exist = token < tokens
    wait_for_inputs(CONFIG.dependent)
    slot = tl.load(slots.ptr + token * slots.stride, exist, other=-1)
    x = to_float32(load_rows(k, zero, head, token, exist, CONFIG.depth, COLS))
    y = to_float32(load_rows(v, zero, head, token, exist, CONFIG.width, COLS))
    if center is not None:
        x -= to_float32(load_rows(center, zero, zero, head, exist, CONFIG.depth, COLS))
    page = slot // CONFIG.page_size
    place = (page, head, slot % CONFIG.page_size, (slot >= 0) & (page < pages))
    _store_rows(x, keys, key_scales, place, CONFIG.depth, CONFIG.static_keys, CONFIG)
    _store_rows(y, values, value_scales, place, CONFIG.width, CONFIG.static_values, CONFIG)


def store_kv(
    k: Tensor, v: Tensor, slots: Tensor, pages: KVPages, are_static: tuple[bool, bool]
) -> None:
    (tokens, heads, depth), architecture = k.shape, architecture_of(k.device)
    sizes = int(pages.keys.shape[1]), int(depth), int(v.shape[2])
    cols = padded_size(max(sizes[1:]))
    config = _Config(
        _TILE_ELEMENTS // cols,
        cols,
        *sizes,
        *are_static,
        FORMATS[pages.keys.dtype],
        converter_of(k.device),
        architecture.dependent_launch,
    )
    launcher(_store_kv, ceil_div(tokens * heads, config.rows))(
        *(pages_argument(each[None]) for each in (k, v)),
        vector_argument(slots),
        None if pages.key_center is None else heads_argument(pages.key_center[None, None]),
        *(pages_argument(each.view(torch.uint8)) for each in (pages.keys, pages.values)),
        *map(pages_argument, (pages.key_scales, pages.value_scales)),
        tokens,
        heads,
        pages.keys.shape[0],
        CONFIG=config,
        enable_fp_fusion=False,  # as `divide` needs
        **launch_options(architecture.dependent_launch),
    )
