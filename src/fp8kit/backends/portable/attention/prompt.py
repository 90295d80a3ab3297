"""Attention over a prompt: a program keeps a tile of queries, and streams keys past them."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.attention import LOG2_E, Prompt, Softmax
from fp8kit.backends.portable.attention.heads import heads_argument, places_of
from fp8kit.backends.portable.attention.preparing import padded_queries, prepare
from fp8kit.backends.portable.attention.softmax import (
    KEY_BLOCK,
    NO_LIMIT,
    Reach,
    advance,
    capped,
    final_factors,
    key_bounds,
    masked,
    score_factors,
    seen_keys,
    start_running,
    weight_codes,
)
from fp8kit.backends.portable.parts.dependent_launch import wait_for_inputs
from fp8kit.backends.portable.parts.floats import INTERPRETED, from_bits, round_to, to_bits
from fp8kit.backends.portable.parts.matrix_units import gemm_options, sum_limit
from fp8kit.backends.portable.parts.operands import offset, program_by_chiplet, vector_argument
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.formats import find_format
from fp8kit.plans.attention import padded_size
from fp8kit.plans.plan import Plan
from fp8kit.runtime import launcher

_LONGEST_SUM = 128
SIZES = ["heads", "group", "queries", "query_rows", "keys", "behind", "ahead"]


@dataclass(frozen=True)
class _Config:
    queries: int
    keys: int
    cols: int  # of the values
    depth: int
    width: int
    bias: int  # of the weights' exponents
    depth_limit: int | None
    short_sums: bool  # the instruction's own would lose a long sum's digits
    keys_limit: int | None
    chiplets: int
    dependent: bool


@triton.jit
def _operand(x):
    return x.to(tl.float32) if INTERPRETED else x


@triton.jit
def _rounded(codes, DTYPE: tl.constexpr, BIAS: tl.constexpr):
    """As an operand, and each row's sum. Scaled down, a float32 begins with its FP8 code."""
    UP: tl.constexpr = 2.0 ** (127 - BIAS)
    whole = tl.where(codes < 0, 0.0, codes) + 2.0**23
    values = tl.fma(whole, 0.0, from_bits(to_bits(whole) << 20))  # NaN stays
    if DTYPE.is_fp8():
        operand = to_bits(whole).to(tl.uint8).to(DTYPE, bitcast=True)
    else:
        operand = (values * UP).to(DTYPE)
    return operand, tl.sum(values, 1) * UP


@triton.jit(do_not_specialize=SIZES)
def _attention(
    prepared,
    starts,
    ends,
    sinks,
    cap,
    out,
    heads,
    group,
    queries,
    query_rows,
    keys,
    behind,
    ahead,
    WIDTH: tl.constexpr,
    CONFIG: tl.constexpr,
):
    ROWS: tl.constexpr = CONFIG.queries
    KEYS: tl.constexpr = CONFIG.keys
    DEPTH: tl.constexpr = CONFIG.depth
    BIAS: tl.constexpr = CONFIG.bias
    program, tiles = program_by_chiplet(tl.num_programs(0), CONFIG.chiplets), tl.cdiv(queries, ROWS)
    PARTS: tl.constexpr = (WIDTH - 1) // CONFIG.cols + 1
    program, part = program // PARTS, program % PARTS
    matrix, row = program // tiles, (tiles - 1 - program % tiles) * ROWS  # the longest first
    lanes, key_lanes, depth = tl.arange(0, ROWS), tl.arange(0, KEYS), tl.arange(0, DEPTH)
    cols = part * CONFIG.cols + tl.arange(0, CONFIG.cols)
    own, blocks = (
        offset(matrix, query_rows) + row,
        offset(matrix // group, tl.cdiv(keys, KEY_BLOCK)),
    )
    wait_for_inputs(CONFIG.dependent)
    q = _operand(tl.load(prepared.q + own * DEPTH + (lanes[:, None] * DEPTH + depth[None, :])))
    query_scales = tl.load(prepared.query_scales + own + lanes)
    offsets = query_scales * 0.0
    if prepared.offsets is not None:
        offsets = tl.load(prepared.offsets + own + lanes)
    start, end = key_bounds(starts, ends, matrix // heads, keys)
    reach, position = Reach(start, end, behind, ahead), keys - queries + row
    first_key, end_for_all = seen_keys(reach, position)
    first_for_all, end_key = seen_keys(reach, tl.minimum(position + ROWS, keys) - 1)

    running, total = start_running(lanes), tl.zeros((ROWS,), tl.float32)
    sums = tl.zeros((ROWS, cols.shape[0]), tl.float32)
    for step in range(first_key // KEYS, tl.cdiv(end_key, KEYS)):
        key = step * KEYS
        block = blocks + key // KEY_BLOCK
        k_ptr = prepared.k + (blocks * KEY_BLOCK + key) * DEPTH
        k = _operand(tl.load(k_ptr + (key_lanes[None, :] * DEPTH + depth[:, None])))
        v_ptr = prepared.v + block * (CONFIG.width * KEY_BLOCK) + key % KEY_BLOCK // KEYS * KEYS
        v = _operand(tl.load(v_ptr + (cols[None, :] * KEY_BLOCK + key_lanes[:, None])))
        factors = score_factors(query_scales, tl.load(prepared.block_scales + 2 * block))
        value_scale = tl.load(prepared.block_scales + 2 * block + 1)

        scores = tl.dot(q, k, max_num_imprecise_acc=CONFIG.depth_limit)
        if cap is not None:
            scores = capped(scores * factors[:, None] + offsets[:, None], cap)
            factors = tl.full((ROWS,), 1.0, tl.float32)
        if (key < first_for_all) | (key + KEYS > end_for_all):
            scores = masked(scores, key, key_lanes, reach, position + lanes)
        running, shrinks = advance(running, scores, factors, value_scale)
        weights, added = _rounded(weight_codes(scores, factors, running, 1.0), v.dtype, BIAS)
        total = total * shrinks[0] + added
        sums *= (shrinks[0] * shrinks[1])[:, None]
        if CONFIG.short_sums:
            sums += tl.dot(weights, v, max_num_imprecise_acc=CONFIG.keys_limit)
        else:
            sums = tl.dot(weights, v, sums)

    last = final_factors(running, total, offsets, sinks, matrix % heads, cap, BIAS)
    result = round_to(sums * last[:, None] * running.value_unit, out.ptr.dtype.element_ty)
    inside = (row + lanes < queries)[:, None] & (cols < WIDTH)[None, :]
    places = places_of(out, matrix // heads, matrix % heads, row + lanes, cols)
    tl.store(out.ptr + places, result, inside)


def prompt_attention(prompt: Prompt, softmax: Softmax, out: Tensor, plan: Plan) -> None:
    assert plan.tile is not None
    (batch, heads, queries, width), tile = out.shape, plan.tile
    architecture, depth = architecture_of(out.device), padded_size(int(prompt.q.shape[3]))
    config = _Config(
        *tile[:3],
        depth,
        padded_size(int(width)),
        find_format("e4m3", architecture.fnuz).bias,
        _LONGEST_SUM if depth > _LONGEST_SUM else None,
        plan.fp8_units and architecture.short_accumulator,
        sum_limit(architecture, tile.n),
        architecture.chiplets,
        architecture.dependent_launch,
    )
    launcher(_attention, batch * heads * ceil_div(queries, tile.m) * ceil_div(width, tile.k))(
        prepare(prompt, softmax, plan),
        *shared_arguments(prompt, softmax, out, plan),
        CONFIG=config,
        **gemm_options(tile, architecture, crowded=True),
    )


def shared_arguments(prompt: Prompt, softmax: Softmax, out: Tensor, plan: Plan) -> tuple[Any, ...]:
    """From `starts` to `WIDTH`."""
    (_, heads, queries, width), (_, key_heads, keys, _) = out.shape, prompt.k.shape
    return (
        *map(vector_argument, (prompt.key_starts, prompt.key_ends, softmax.sinks)),
        None if softmax.softcap is None else softmax.softcap * LOG2_E,
        heads_argument(out),
        heads,
        heads // key_heads,
        queries,
        padded_queries(queries, plan),
        keys,
        (softmax.window or NO_LIMIT) - 1,
        0 if prompt.causal else NO_LIMIT,
        int(width),
    )
