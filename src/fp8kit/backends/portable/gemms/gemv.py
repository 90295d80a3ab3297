"""GEMV: the product of a single row, whose time goes into reading the weight.

That leaves the vector units time to decode the weight and to quantise the row again in each
program, which spares a launch. A thread takes 16 elements of K from several rows of the weight.
The row gets the codes that the quantiser would give it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.arguments import QuantizingProduct
from fp8kit.backends.portable.parts.codec import decode_natively, decode_words_natively
from fp8kit.backends.portable.parts.dependent_launch import (
    launch_options,
    prefetch_lines,
    wait_for_inputs,
)
from fp8kit.backends.portable.parts.expert_rows import Writing, encode_rows, writing_of
from fp8kit.backends.portable.parts.floats import INTERPRETED, round_to, to_float32
from fp8kit.backends.portable.parts.matrix_units import register_limit
from fp8kit.backends.portable.parts.operands import (
    group_stride,
    offset,
    scale_offset,
    scale_rows,
    scales_argument,
    wide_scales,
)
from fp8kit.backends.portable.quantizers.scale_rule import (
    Bounds,
    bounds_argument,
    finite_amax,
    power_of_two_above,
    scale_for,
)
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of, triton_release
from fp8kit.formats import FORMATS, Format
from fp8kit.plans import gemv as plans
from fp8kit.plans.gemv import GemvTile
from fp8kit.runtime import launcher

RUN = tl.constexpr(plans.RUN)
_WORDS = tl.constexpr(plans.RUN // 4)
_LINE = tl.constexpr(128)  # bytes of the cache
# Of two axes that are not contiguous, Triton deals one out to the threads, and has changed which.
_DEALS_LATER_AXIS = tl.constexpr(triton_release() >= (3, 7))
_REGISTERS = 168
_MEASURED_AT_ONCE = 4  # steps


class Weight(NamedTuple):
    """Flat, and with the scales in the place of what is absent, as Triton 3.6 needs a tuple."""

    words_ptr: Tensor
    row_stride: int  # in codes
    group_stride: int
    scales_group_stride: int
    bias_ptr: Tensor
    bias_stride: int
    bias_group_stride: int
    static_ptr: Tensor
    static_stride: int


@dataclass(frozen=True)
class Config:
    rows: int
    segments: int
    threads: int
    strips: int  # equal parts of the weight, from which a program takes its rows in turn
    scale_rows: int  # that it needs
    format: Format  # of the weight
    preshuffled: bool
    scale_steps: bool  # the weight's scales change along K
    has_bias: bool
    input: Writing
    input_block: int | None
    measured_at_once: int
    dependent: bool
    loads_ahead: bool


@triton.jit
def _shared_max(amax, THREADS: tl.constexpr):
    by_block = amax.reshape(amax.numel // THREADS, THREADS)
    return tl.broadcast_to(tl.max(by_block, 1, keep_dims=True), by_block.shape).reshape(amax.shape)


@triton.jit
def _crossed(by_thread, by_place):
    """With two axes each, of which the threads' is the one that Triton deals out."""
    if _DEALS_LATER_AXIS:
        crossed = (by_thread[None, :], by_place[:, None])
    else:
        crossed = (by_thread[:, None], by_place[None, :])
    return crossed


@triton.jit
def _load_fours(pointers, inside):
    """[threads, places, 4], from pointers and a mask that are `_crossed`."""
    values = tl.load(pointers[:, :, None] + tl.arange(0, 4), inside[:, :, None], other=0)
    if _DEALS_LATER_AXIS:
        values = values.permute(1, 0, 2)
    return values


@triton.jit
def _load_runs(pointers, inside):
    """[threads, RUN]. In quarters, or Triton would deal a run out to several threads."""
    quarters = tl.arange(0, RUN // 4) * 4
    starts, offsets = _crossed(pointers, quarters)
    values = _load_fours(starts + offsets, _crossed(inside, quarters)[0])
    return to_float32(values).reshape(pointers.numel, RUN)


@triton.jit
def _row_amax(x, first, active, K, CONFIG: tl.constexpr):
    STEP: tl.constexpr = CONFIG.threads * RUN
    AT_ONCE: tl.constexpr = CONFIG.measured_at_once
    amax = tl.zeros((x.numel, 1), tl.float32)
    for start in range(0, K, STEP * AT_ONCE):
        for i in tl.static_range(AT_ONCE):
            k = first + (start + i * STEP)
            amax = tl.maximum(amax, finite_amax(_load_runs(x + k, active & (k < K)), False, True))
    return _shared_max(amax, CONFIG.threads)


@triton.jit
def _word_offsets(b, rows, k, CONFIG: tl.constexpr):
    """Written as multiples of a run, so that Triton still knows them to be aligned."""
    if CONFIG.preshuffled:
        runs = offset(rows >> 4, b.row_stride) + (rows & 15) + k
    else:
        runs = offset(rows, b.row_stride // RUN) + k // RUN
    return runs * _WORDS


@triton.jit
def _load_words(b, start, rows, k, inside, CONFIG: tl.constexpr):
    own_k, own_rows = _crossed(k, rows)
    pointers = _crossed(start, rows)[0] + _word_offsets(b, own_rows, own_k, CONFIG)
    return _load_fours(pointers, _crossed(inside, rows)[0])


@triton.jit
def _own_rows(tile, N, COUNT: tl.constexpr, CONFIG: tl.constexpr):
    """The first COUNT of them. Those past the end repeat the last, and are never stored."""
    places, length = tl.arange(0, COUNT), N // CONFIG.strips
    within = tile * (CONFIG.rows // CONFIG.strips) + places // CONFIG.strips
    return tl.minimum(within, length - 1) + places % CONFIG.strips * length


@triton.jit
def _load_scales(pointers, ROWS: tl.constexpr):
    """A column for each of ROWS rows, from fewer that they take in turn."""
    THREADS: tl.constexpr = pointers.shape[0]
    COUNT: tl.constexpr = pointers.shape[1]
    scales = tl.broadcast_to(
        wide_scales(tl.load(pointers))[:, None, :], THREADS, ROWS // COUNT, COUNT
    )
    return scales.reshape(THREADS, ROWS)


@triton.jit
def _halves(x):
    return x.reshape(x.shape[0], x.shape[1], 2, x.shape[2] // 2).permute(0, 1, 3, 2).split()


@triton.jit
def _dots(weights, values, sums):
    """Along the last axis, as one chain of FMAs. In Triton 3.8 `tl.sum` is a tree, which takes half
    as many instructions again, and more registers."""
    if INTERPRETED:  # which is slow to make calls
        sums = tl.sum(weights * values, 2)
    elif weights.shape[2] == 1:
        weights, values = weights.reshape(weights.shape[:2]), values.reshape(values.shape[:2])
        sums = weights * values if sums is None else weights * values + sums
    else:
        own_weights, own_values = _halves(weights), _halves(values)
        sums = _dots(own_weights[1], own_values[1], _dots(own_weights[0], own_values[0], sums))
    return sums


@triton.jit
def row_products(x, b, b_scales, bounds, groups, active, tile, N, K, CONFIG: tl.constexpr):
    """[segments, rows]. `x`, `groups` and `active` have an entry for each thread."""
    HOW: tl.constexpr = CONFIG.input
    X_FORMAT: tl.constexpr = HOW.format
    B_FORMAT: tl.constexpr = CONFIG.format
    ROWS: tl.constexpr = CONFIG.rows
    THREADS: tl.constexpr = CONFIG.segments * CONFIG.threads
    STEP: tl.constexpr = CONFIG.threads * RUN
    first = tl.arange(0, THREADS) % CONFIG.threads * RUN
    SCALE_ROWS: tl.constexpr = CONFIG.scale_rows
    rows, scaled = _own_rows(tile, N, ROWS, CONFIG), _own_rows(tile, N, SCALE_ROWS, CONFIG)
    start = b.words_ptr + offset(groups, b.group_stride // RUN) * _WORDS
    own_scales = b_scales.ptr + offset(groups, b.scales_group_stride)
    b_scale_rows = own_scales[:, None] + scale_rows(b_scales, scaled, N)[None, :]
    if CONFIG.loads_ahead:
        words = _load_words(b, start, rows, first, active & (first < K), CONFIG)
        if not CONFIG.scale_steps:  # after the loop, nothing would hide the wait for them
            row_scales = _load_scales(b_scale_rows, ROWS)

    scale = tl.full((THREADS, 1), 1.0, tl.float32)
    if HOW.is_static:
        scale = tl.load(b.static_ptr + offset(groups, b.static_stride))[:, None]
    elif X_FORMAT is not None and CONFIG.input_block is None:
        scale = scale_for(_row_amax(x, first, active, K, CONFIG), bounds)

    total, x_scale = tl.zeros((THREADS, ROWS), tl.float32), scale
    for step in tl.range(0, K, STEP):
        k = first + step
        inside = active & (k < K)
        values = _load_runs(x + k, inside)
        if CONFIG.scale_steps:
            b_scale = _load_scales(
                b_scale_rows + scale_offset(b_scales, tl.minimum(k, K - 1))[:, None], ROWS
            )
        if CONFIG.loads_ahead:
            current = words
            words = _load_words(b, start, rows, k + STEP, active & (k + STEP < K), CONFIG)
        else:
            current = _load_words(b, start, rows, k, inside, CONFIG)
        if CONFIG.input_block is not None:
            amax = _shared_max(finite_amax(values, False, True), CONFIG.input_block // RUN)
            scale = scale_for(amax, bounds)
        if X_FORMAT is not None:
            x_scale = power_of_two_above(scale) if HOW.pow2 else scale
            codes = encode_rows(values, x_scale, HOW)
            values = decode_natively(codes, X_FORMAT, HOW.converter).to(tl.float32)
        flat = current.reshape(THREADS, ROWS * _WORDS)
        weights = decode_words_natively(flat, B_FORMAT, HOW.converter).to(tl.float32)
        sums = _dots(weights.reshape(THREADS, ROWS, RUN), values[:, None, :], None)
        if CONFIG.scale_steps:
            total += sums * (x_scale * b_scale)
        else:
            total += sums if CONFIG.input_block is None else sums * x_scale
    if not CONFIG.scale_steps:
        if not CONFIG.loads_ahead:
            row_scales = _load_scales(b_scale_rows, ROWS)
        total *= x_scale * row_scales if CONFIG.input_block is None else row_scales
    if CONFIG.has_bias:  # by the first thread of each segment
        bias = b.bias_ptr + offset(groups, b.bias_group_stride)[:, None]
        bias += offset(rows, b.bias_stride)[None, :]
        total += to_float32(tl.load(bias, (first == 0)[:, None], other=0.0))
    return tl.sum(total.reshape(CONFIG.segments, CONFIG.threads, ROWS), 1)


@triton.jit
def _prefetch_rows(b, first_row, N, K, CONFIG: tl.constexpr):
    """Asks L2 for the start of a program's rows. It gives no value, so it need not wait."""
    lines = tl.arange(0, 2 * CONFIG.threads)
    rows = tl.minimum(first_row + lines % CONFIG.rows, N - 1)
    k = tl.minimum(lines // CONFIG.rows * _LINE, K - RUN)
    prefetch_lines(b.words_ptr + _word_offsets(b, rows, k, CONFIG))


@triton.jit
def _gemv(x_ptr, b, b_scales, bounds, out_ptr, N, K, CONFIG: tl.constexpr):
    THREADS: tl.constexpr = CONFIG.threads
    first_row, groups = tl.program_id(0) * CONFIG.rows, tl.zeros((THREADS,), tl.int32)
    rows = first_row + tl.arange(0, CONFIG.rows)
    if CONFIG.loads_ahead and CONFIG.dependent:
        _prefetch_rows(b, first_row, N, K, CONFIG)
    wait_for_inputs(CONFIG.dependent)
    x = x_ptr + groups
    sums = row_products(x, b, b_scales, bounds, groups, groups == 0, tl.program_id(0), N, K, CONFIG)
    tl.store(out_ptr + rows[None, :], round_to(sums, out_ptr.dtype.element_ty), rows[None, :] < N)


def gemv(x: Tensor, product: QuantizingProduct, out: Tensor, tile: GemvTile) -> None:
    (n, k), (arguments, options) = product.b.data.shape, gemv_arguments(product, tile)
    launcher(_gemv, ceil_div(n, tile.rows))(x, *arguments, out, n, k, **options)


def gemv_arguments(
    product: QuantizingProduct, tile: GemvTile, strips: int = 1
) -> tuple[Any, dict[str, Any]]:
    """The three that `row_products` takes, and the options of the launch."""
    b, bias, scaling, static = product
    scales = scales_argument(b)
    assert scales is not None

    weight = Weight(
        b.data.view(torch.int32),
        b.data.stride(-2),
        group_stride(b.data, 3),
        group_stride(b.scale, 3),
        scales.ptr if bias is None else bias,
        0 if bias is None else bias.stride(-1),
        group_stride(bias, 2),
        scales.ptr if static is None else static,
        group_stride(static, 1),
    )
    architecture = architecture_of(b.data.device)
    dependent = architecture.dependent_launch
    steps = ceil_div(b.data.shape[-1], tile.threads * plans.RUN)
    height, length = tile.rows // strips, b.data.shape[-2] // strips
    shares_scales = (b.block_rows or height) % height == 0 and (strips == 1 or length % height == 0)
    config = Config(
        *tile[:3],
        strips,
        strips if shares_scales else tile.rows,
        FORMATS[b.data.dtype],
        b.preshuffled,
        b.block_cols is not None,
        bias is not None,
        writing_of(scaling, static is not None, b.data.device),
        scaling.block[1] if scaling is not None and isinstance(scaling.block, tuple) else None,
        int(min(steps, _MEASURED_AT_ONCE)),
        dependent,
        tile.loads_ahead,
    )
    bounds = Bounds(0.0, 0.0, 0.0) if scaling is None else bounds_argument(scaling)
    options = {"CONFIG": config, "num_warps": tile.warps, "enable_fp_fusion": True}
    return (weight, scales, bounds), options | register_limit(
        architecture, _REGISTERS
    ) | launch_options(dependent)
