"""The quantiser for a row of several parts, each with an activation of its own.

A program holds its row as a run of short chunks, so a width far from a power of two wastes nothing.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.arguments import Quantized
from fp8kit.backends.portable.parts.activations import activate
from fp8kit.backends.portable.parts.codec import encode
from fp8kit.backends.portable.parts.converters import converter_of
from fp8kit.backends.portable.parts.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.parts.floats import INTERPRETED, to_float32
from fp8kit.backends.portable.parts.operands import matrix_argument, offset
from fp8kit.backends.portable.quantizers.scale_rule import (
    bounds_argument,
    dynamic_scale,
    finite_amax,
    store_scale,
)
from fp8kit.devices import architecture_of
from fp8kit.encoding import plain_scale
from fp8kit.formats import FORMATS, Format
from fp8kit.plans.quantize import plan_activated
from fp8kit.runtime import launcher
from fp8kit.scales import Scaling


@dataclass(frozen=True)
class _Chunk:
    part: int
    source: int  # its first column there
    target: int
    count: int
    activation: str


class _Config(NamedTuple):
    chunks: tuple[_Chunk, ...]
    chunk_count: int
    lanes: int
    width: int
    format: Format
    pow2: bool
    converter: int
    dependent: bool


@triton.constexpr_function
def _chunk(config: _Config, index: int) -> _Chunk:
    return config.chunks[index]


@triton.jit
def _load(parts, row, lanes, CHUNK: tl.constexpr):
    part = parts[CHUNK.part]
    places = offset(row, part.row_stride) + offset(CHUNK.source + lanes, part.col_stride)
    return tl.load(part.ptr + places, lanes < CHUNK.count, other=0.0)


@triton.jit
def _activated(x, CHUNK: tl.constexpr):
    ACTIVATION: tl.constexpr = CHUNK.activation
    x = activate(to_float32(x), ACTIVATION)
    return tl.fma(x, 0.0, x)  # infinity becomes NaN, which sets no scale


@triton.jit
def _store(codes_ptr, codes, lanes, CHUNK: tl.constexpr):
    tl.store(codes_ptr + CHUNK.target + lanes, codes, lanes < CHUNK.count)


@triton.jit
def _quantize_activated(parts, codes_ptr, scales_ptr, bounds, CONFIG: tl.constexpr):
    FORMAT: tl.constexpr = CONFIG.format
    LANES: tl.constexpr = CONFIG.lanes
    COUNT: tl.constexpr = CONFIG.chunk_count
    row, lanes = tl.program_id(0), tl.arange(0, LANES)
    wait_for_inputs(CONFIG.dependent)
    loaded, values = (), ()
    amax = tl.zeros((LANES,), tl.float32)
    for i in tl.static_range(COUNT):
        loaded += (_load(parts, row, lanes, _chunk(CONFIG, i)),)
    for i in tl.static_range(COUNT):
        values += (_activated(loaded[i], _chunk(CONFIG, i)),)
        size = finite_amax(values[i], False, False) if INTERPRETED else tl.abs(values[i])
        amax = tl.maximum(amax, size)
    scale = dynamic_scale(tl.max(amax, 0, keep_dims=True), bounds, None, None, CONFIG.pow2)
    store_scale(scales_ptr + row + tl.arange(0, 1), scale, None)

    factor = tl.div_rn(tl.full((1,), 1.0, tl.float32), scale)
    for i in tl.static_range(COUNT):
        codes = encode(values[i] * factor, FORMAT, True, CONFIG.converter)
        _store(codes_ptr + offset(row, CONFIG.width), codes, lanes, _chunk(CONFIG, i))


def quantize_activated(
    parts: Sequence[Tensor], activations: Sequence[str], out: Quantized, scaling: Scaling
) -> None:
    card, widths = architecture_of(out.data.device), tuple(int(each.shape[1]) for each in parts)
    tile = plan_activated(card, widths)
    assert tile is not None
    chunks = tuple(
        _Chunk(i, start, sum(widths[:i]) + start, min(tile.cols, width - start), activations[i])
        for i, width in enumerate(widths)
        for start in range(0, width, tile.cols)
    )
    settings = (
        FORMATS[scaling.dtype],
        scaling.pow2,
        converter_of(out.data.device),
        card.dependent_launch,
    )
    launcher(_quantize_activated, out.data.shape[0])(
        tuple(map(matrix_argument, parts)),
        out.data.view(torch.uint8),
        plain_scale(out.scale),
        bounds_argument(scaling),
        CONFIG=_Config(chunks, len(chunks), tile.cols, sum(widths), *settings),
        num_warps=tile.warps,
        enable_fp_fusion=True,
        **launch_options(card.dependent_launch),
    )
