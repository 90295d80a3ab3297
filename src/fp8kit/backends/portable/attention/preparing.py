"""From a prompt's floats to the operands of both products, padded to whole blocks.

Queries and keys are rotated, keys lose their center, and values are transposed. Scales are powers
of two, so every card rounds alike. One without FP8 units gets the same values as float16.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends import attention
from fp8kit.backends.attention import Prompt, Softmax
from fp8kit.backends.portable.attention.heads import heads_argument, load_rows
from fp8kit.backends.portable.attention.softmax import KEY_BLOCK, key_bounds
from fp8kit.backends.portable.parts.codec import decode_natively, encode
from fp8kit.backends.portable.parts.converters import converter_of
from fp8kit.backends.portable.parts.dependent_launch import wait_for_inputs
from fp8kit.backends.portable.parts.floats import (
    LARGEST,
    SMALLEST_NORMAL,
    convert_exactly,
    from_bits,
    to_bits,
    to_float32,
)
from fp8kit.backends.portable.parts.matrix_units import gemm_options
from fp8kit.backends.portable.parts.operands import offset, vector_argument
from fp8kit.backends.portable.quantizers.scale_rule import finite_amax, power_of_two_above
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.formats import Format, find_format
from fp8kit.plans.attention import padded_size, preparing_warps
from fp8kit.plans.plan import Plan, Tile
from fp8kit.runtime import launcher

_ROTATED, _SAMPLES = tl.constexpr(attention.ROTATED), tl.constexpr(attention.CENTER_SAMPLES)
_QUERY_ROWS = tl.constexpr(64)


class Prepared(NamedTuple):
    """Each head's rows follow the last head's."""

    q: Tensor  # [rows, depth]
    k: Tensor
    v: Tensor  # [blocks * width, KEY_BLOCK]
    query_scales: Tensor
    block_scales: Tensor  # of the keys and the values of each block
    offsets: Tensor | None  # each query's score for the center, where a softmax notices that


@dataclass(frozen=True)
class _Config:
    depth: int
    width: int
    padded_depth: int
    padded_width: int
    format: Format
    interleaves: bool
    converter: int
    dependent: bool


@triton.jit
def _rotated(x):
    index = tl.arange(0, _ROTATED)
    shared_bits = index[:, None] & index[None, :]
    parity = ((0x6996 >> (shared_bits & 15)) ^ (shared_bits >> 4)) & 1
    signs = 1.0 - 2.0 * parity.to(tl.float32)
    runs = x.reshape(x.numel // _ROTATED, _ROTATED)
    if x.dtype.primitive_bitwidth == 16:
        rotated = tl.dot(convert_exactly(runs, x.dtype), convert_exactly(signs, x.dtype))
    else:  # as two bfloat16 parts, whose 16 digits are plenty before a rounding to four
        runs, signs = to_float32(runs), convert_exactly(signs, tl.bfloat16)
        high = from_bits(to_bits(runs) & -(2**16))
        rotated = tl.dot(convert_exactly(runs - high, tl.bfloat16), signs)
        rotated = tl.dot(convert_exactly(high, tl.bfloat16), signs, rotated)
    return rotated.reshape(x.shape)


@triton.jit
def _along_rows(x, REDUCE: tl.constexpr):
    """Run by run. In one go, Triton 3.6 reduces the wrong lanes of a rotated tile on AMD."""
    of_runs = REDUCE(x.reshape(x.numel // _ROTATED, _ROTATED), 1)
    return REDUCE(of_runs.reshape(x.shape[0], x.shape[1] // _ROTATED), 1)


@triton.jit
def _medians_of_four(x):
    pairs = x.reshape(x.shape[0] // 4, 2, 2, x.shape[1])
    return tl.max(tl.min(pairs, 2), 1) * 0.5 + tl.min(tl.max(pairs, 2), 1) * 0.5


@triton.jit
def _find_center(k, starts, ends, centers_ptr, matrix, heads, count, CONFIG: tl.constexpr):
    """A median of medians of evenly spaced keys, so that no single key can move it far."""
    DEPTH: tl.constexpr = CONFIG.padded_depth
    batch, head = matrix // heads, matrix % heads
    start, end = key_bounds(starts, ends, batch, count)
    steps = 2 * tl.arange(0, _SAMPLES) + 1
    rows = start + offset(steps, tl.maximum(end - start, 0)) // (2 * _SAMPLES)
    x = _rotated(load_rows(k, batch, head, rows, rows < end, CONFIG.depth, DEPTH))
    center = _medians_of_four(_medians_of_four(_medians_of_four(tl.where(x - x == 0, x, 0.0))))
    tl.store(centers_ptr + offset(matrix, DEPTH) + tl.arange(0, DEPTH)[None, :], center)


@triton.jit
def _store_rounded(ptr, places, x, amax, CONFIG: tl.constexpr):
    """It gives the scale."""
    FORMAT: tl.constexpr = CONFIG.format
    scale = power_of_two_above(tl.maximum(tl.div_rn(amax, FORMAT.top), SMALLEST_NORMAL))
    quotients = x * from_bits((254 << 23) - to_bits(scale))
    codes = encode(quotients, FORMAT, True, CONFIG.converter)
    if ptr.dtype.element_ty != tl.uint8:
        codes = decode_natively(codes, FORMAT, CONFIG.converter)
    tl.store(ptr + places, codes)
    return scale


@triton.jit(do_not_specialize=["heads", "group", "count", "padded_count"])
def _prepare_queries(
    q,
    centers_ptr,
    codes_ptr,
    scales_ptr,
    offsets_ptr,
    factor,
    heads,
    group,
    count,
    padded_count,
    CONFIG: tl.constexpr,
):
    DEPTH: tl.constexpr = CONFIG.padded_depth
    tiles, lanes, cols = padded_count // _QUERY_ROWS, tl.arange(0, _QUERY_ROWS), tl.arange(0, DEPTH)
    matrix, rows = tl.program_id(0) // tiles, tl.program_id(0) % tiles * _QUERY_ROWS + lanes
    first = offset(tl.program_id(0), _QUERY_ROWS)
    wait_for_inputs(CONFIG.dependent)
    x = load_rows(q, matrix // heads, matrix % heads, rows, rows < count, CONFIG.depth, DEPTH)
    x = _rotated(x) * factor
    x = tl.fma(x, 0.0, x)  # infinity becomes NaN
    places = lanes[:, None] * DEPTH + cols[None, :]
    amax = _along_rows(finite_amax(x, False, False), tl.max)[:, None]
    scale = _store_rounded(codes_ptr + first * DEPTH, places, x, amax, CONFIG)
    tl.store(scales_ptr + first + lanes[:, None], scale)
    if offsets_ptr is not None:
        center = tl.load(centers_ptr + offset(matrix // group, DEPTH) + cols)
        tl.store(offsets_ptr + first + lanes, _along_rows(x * center[None, :], tl.sum))


@triton.jit
def _load_block(x, starts, ends, block, heads, count, SIZE: tl.constexpr, PADDED: tl.constexpr):
    """And which of its rows exist."""
    blocks = tl.cdiv(count, KEY_BLOCK)
    matrix, rows = block // blocks, block % blocks * KEY_BLOCK + tl.arange(0, KEY_BLOCK)
    start, end = key_bounds(starts, ends, matrix // heads, count)
    exist = (rows >= start) & (rows < end)
    return load_rows(x, matrix // heads, matrix % heads, rows, exist, SIZE, PADDED), exist


@triton.jit(do_not_specialize=["matrices", "heads", "count"])
def _prepare_values(
    k,
    v,
    starts,
    ends,
    centers_ptr,
    spoilt_ptr,
    codes_ptr,
    scales_ptr,
    matrices,
    heads,
    count,
    CONFIG: tl.constexpr,
):
    """The first programs find the keys' centers meanwhile."""
    WIDTH: tl.constexpr = CONFIG.padded_width
    block, lanes = tl.program_id(0) - matrices, tl.arange(0, KEY_BLOCK)[:, None]
    wait_for_inputs(CONFIG.dependent)
    if block < 0:
        _find_center(k, starts, ends, centers_ptr, tl.program_id(0), heads, count, CONFIG)
        return
    x = to_float32(_load_block(v, starts, ends, block, heads, count, CONFIG.width, WIDTH)[0])
    # A weight of 0 would not hide a NaN, so that moves to the token's key, which a mask does hide.
    tl.store(spoilt_ptr + offset(block, KEY_BLOCK) + lanes, tl.sum(x * 0.0, 1, keep_dims=True))
    amax = tl.max(finite_amax(x, False, True))
    cols = tl.arange(0, WIDTH)[None, :]
    if CONFIG.interleaves:  # as a thread of Hopper's instruction holds its weights and its results
        x = x.reshape(KEY_BLOCK // 16, 2, 4, 2, WIDTH).permute(0, 2, 1, 3, 4).reshape(x.shape)
        cols = cols & ~30 | (cols & 6) << 2 | (cols & 24) >> 2
    places = lanes + cols * KEY_BLOCK
    codes_ptr += offset(block, KEY_BLOCK * WIDTH)
    scale = _store_rounded(codes_ptr, places, tl.where(tl.abs(x) <= LARGEST, x, 0.0), amax, CONFIG)
    tl.store(scales_ptr + offset(block, 2) + 1, scale)


@triton.jit(do_not_specialize=["heads", "count"])
def _prepare_keys(
    k,
    starts,
    ends,
    centers_ptr,
    spoilt_ptr,
    codes_ptr,
    scales_ptr,
    heads,
    count,
    CONFIG: tl.constexpr,
):
    DEPTH: tl.constexpr = CONFIG.padded_depth
    block, lanes, cols = tl.program_id(0), tl.arange(0, KEY_BLOCK), tl.arange(0, DEPTH)
    wait_for_inputs(CONFIG.dependent)
    center = tl.load(centers_ptr + offset(block // tl.cdiv(count, KEY_BLOCK), DEPTH) + cols)
    zero_or_nan = tl.load(spoilt_ptr + offset(block, KEY_BLOCK) + lanes)
    loaded, exist = _load_block(k, starts, ends, block, heads, count, CONFIG.depth, DEPTH)
    x = _rotated(loaded) - center[None, :] * (zero_or_nan + exist.to(tl.float32))[:, None]
    x = tl.fma(x, 0.0, x)
    places, amax = lanes[:, None] * DEPTH + cols[None, :], tl.max(finite_amax(x, False, False))
    scale = _store_rounded(codes_ptr + offset(block, KEY_BLOCK * DEPTH), places, x, amax, CONFIG)
    tl.store(scales_ptr + offset(block, 2), scale)


def prepare(prompt: Prompt, softmax: Softmax, plan: Plan) -> Prepared:
    assert plan.tile is not None
    (q, k, v, _, *bounds), architecture = prompt, architecture_of(prompt.q.device)
    (batch, heads, queries, depth), (_, key_heads, keys, width) = q.shape, v.shape
    fmt, (depth, width) = find_format("e4m3", architecture.fnuz), (int(depth), int(width))
    config = _Config(
        depth,
        width,
        padded_size(depth),
        padded_size(width),
        fmt,
        plan.backend == "hopper",
        converter_of(q.device),
        architecture.dependent_launch,
    )
    dtype, block = plan.operand_dtype or torch.uint8, attention.KEY_BLOCK
    query_rows = padded_queries(queries, plan)
    rows, blocks = batch * heads * query_rows, batch * key_heads * ceil_div(keys, block)
    centers = q.new_empty((batch * key_heads, config.padded_depth), dtype=torch.float32)
    out = Prepared(
        q.new_empty((rows, config.padded_depth), dtype=dtype),
        q.new_empty((blocks * block, config.padded_depth), dtype=dtype),
        q.new_empty((blocks * config.padded_width, block), dtype=dtype),
        q.new_empty((rows,), dtype=torch.float32),
        q.new_empty((blocks, 2), dtype=torch.float32),
        q.new_empty((rows,), dtype=torch.float32) if softmax.sees_shifts else None,
    )
    starts, ends = map(vector_argument, bounds)
    row_bytes = max(config.padded_depth, config.padded_width) * k.element_size()
    warps, key_warps, value_warps = (preparing_warps(architecture, row_bytes, x) for x in "qkv")
    options = gemm_options(Tile(0, 0, 0, warps, stages=1), architecture) | {"CONFIG": config}
    spoilt = q.new_empty((blocks, block), dtype=torch.float32)
    launcher(_prepare_values, batch * key_heads + blocks)(
        *map(heads_argument, (k, v)),
        starts,
        ends,
        centers,
        spoilt,
        out.v,
        out.block_scales,
        batch * key_heads,
        key_heads,
        keys,
        **options | {"num_warps": value_warps},
    )
    launcher(_prepare_keys, blocks)(
        heads_argument(k),
        starts,
        ends,
        centers,
        spoilt,
        out.k,
        out.block_scales,
        key_heads,
        keys,
        **options | {"num_warps": key_warps},
    )
    launcher(_prepare_queries, rows // _QUERY_ROWS.value)(
        heads_argument(q),
        centers,
        out.q,
        out.query_scales,
        out.offsets,
        softmax.scale * attention.LOG2_E / attention.ROTATED,
        heads,
        heads // key_heads,
        queries,
        query_rows,
        **options | {"num_warps": max(4, warps // 2) if q.element_size() == 2 else warps},
    )
    if plan.operand_dtype is not None:
        return out
    return out._replace(q=out.q.view(fmt.dtype), k=out.k.view(fmt.dtype), v=out.v.view(fmt.dtype))


def padded_queries(queries: int, plan: Plan) -> int:
    assert plan.tile is not None
    multiple = max(plan.tile.m, _QUERY_ROWS.value)
    return ceil_div(queries, multiple) * multiple
