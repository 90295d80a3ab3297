"""Attention whose two products take FP8 operands, with no scores in memory.

Probabilities are rounded to FP8 after they are normalised, so each row's maximum and sum must be
known first. Keys that fill more than one tile are therefore scored twice.

That is how a Q/DQ graph rounds, and why the ONNX runner cannot share the kernels of `attention`.
"""

import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.arguments import converted
from fp8kit.backends.epilogues import Attention, Epilogue, Results
from fp8kit.backends.portable.attention.heads import Heads, heads_argument, places_of
from fp8kit.backends.portable.parts.codec import decode
from fp8kit.backends.portable.parts.dependent_launch import wait_for_inputs
from fp8kit.backends.portable.parts.epilogue import (
    codes_of_sums,
    epilogue_arguments,
    result_pointers,
    store_results,
)
from fp8kit.backends.portable.parts.floats import INTERPRETED, LARGEST, convert_exactly, to_float32
from fp8kit.backends.portable.parts.matrix_units import gemm_options, sum_limit
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.plans.attention import padded_size
from fp8kit.plans.plan import Plan
from fp8kit.runtime import launcher

_LOG2_E = tl.constexpr(math.log2(math.e))


@dataclass(frozen=True)
class _Config:
    queries: int
    keys: int
    depth: int
    width: int  # of the values
    one_tile: bool
    fp8_units: bool
    sum_limit: int | None
    dependent: bool


@triton.jit
def _load(heads, batch, head, rows, row_count, cols, col_count):
    inside = (rows < row_count)[:, None] & (cols < col_count)[None, :]
    tile = tl.load(heads.ptr + places_of(heads, batch, head, rows, cols), inside, 0.0)
    return to_float32(tile) if INTERPRETED else tile


@triton.jit
def _scores(queries, k, mask, place, keys, sizes, score_scale, CONFIG: tl.constexpr):
    batch, head, rows = place
    query_count, key_count, depth = sizes
    key_tile = _load(k, batch, head, keys, key_count, tl.arange(0, CONFIG.depth), depth)
    scores = tl.dot(queries, key_tile.T, input_precision="ieee") * score_scale
    if mask is not None:
        scores += to_float32(_load(mask, batch, head, rows, query_count, keys, key_count))
    return tl.where((keys < key_count)[None, :], scores, -math.inf)


@triton.jit
def _powers(scores, largest):
    return tl.exp2((scores - largest[:, None]) * _LOG2_E)


@triton.jit
def _weighted(powers, total, values, numbers, ENDING: tl.constexpr, CONFIG: tl.constexpr):
    FORMAT: tl.constexpr = ENDING.format
    codes = codes_of_sums(powers * (1.0 / total)[:, None], numbers, ENDING)
    if CONFIG.fp8_units:
        weights = codes.to(values.dtype, bitcast=True)
        return tl.dot(weights, values, max_num_imprecise_acc=CONFIG.sum_limit)
    else:
        weights = convert_exactly(decode(codes, FORMAT), values.dtype)
        return tl.dot(weights, values, input_precision="ieee")


@triton.jit(do_not_specialize=["heads", "query_count"])
def _attend(
    q,
    k,
    v,
    mask,
    out,
    values_ptr,
    codes_ptr,
    heads,
    query_count,
    key_count,
    depth,
    width,
    score_scale,
    result_scale,
    softmax_numbers,
    SOFTMAX: tl.constexpr,
    numbers,
    ENDING: tl.constexpr,
    CONFIG: tl.constexpr,
):
    tiles = (query_count - 1) // CONFIG.queries + 1
    matrix = tl.program_id(0) // tiles
    batch, head = matrix // heads, matrix % heads
    rows = tl.program_id(0) % tiles * CONFIG.queries + tl.arange(0, CONFIG.queries)
    keys, cols = tl.arange(0, CONFIG.keys), tl.arange(0, CONFIG.width)
    place, sizes = (batch, head, rows), (query_count, key_count, depth)

    wait_for_inputs(CONFIG.dependent)
    queries = _load(q, batch, head, rows, query_count, tl.arange(0, CONFIG.depth), depth)
    if CONFIG.one_tile:
        values = _load(v, batch, head, keys, key_count, cols, width)
        scores = _scores(queries, k, mask, place, keys, sizes, score_scale, CONFIG)
        powers = _powers(scores, tl.max(scores, 1))
        result = _weighted(powers, tl.sum(powers, 1), values, softmax_numbers, SOFTMAX, CONFIG)
    else:
        # Finite, so that a tile in which every key is masked by -inf adds nothing.
        largest = tl.full(rows.shape, -LARGEST, tl.float32)
        total = tl.zeros(rows.shape, tl.float32)
        for first in range(0, key_count, CONFIG.keys):
            scores = _scores(queries, k, mask, place, first + keys, sizes, score_scale, CONFIG)
            earlier, largest = largest, tl.maximum(largest, tl.max(scores, 1))
            total *= tl.exp2((earlier - largest) * _LOG2_E)
            total += tl.sum(_powers(scores, largest), 1)
        result = tl.zeros((rows.shape[0], cols.shape[0]), tl.float32)
        for first in range(0, key_count, CONFIG.keys):
            values = _load(v, batch, head, first + keys, key_count, cols, width)
            scores = _scores(queries, k, mask, place, first + keys, sizes, score_scale, CONFIG)
            powers = _powers(scores, largest)
            result += _weighted(powers, total, values, softmax_numbers, SOFTMAX, CONFIG)

    inside = (rows < query_count)[:, None] & (cols < width)[None, :]
    places = places_of(out, batch, head, rows, cols)
    store_results(result * result_scale, values_ptr, codes_ptr, places, inside, numbers, ENDING)


def attend(attention: Attention, epilogue: Epilogue, out: Results, plan: Plan) -> None:
    assert plan.tile is not None
    q, k, v, mask, score_scale, probabilities, result_scale = attention
    (batches, heads, query_count, depth), (key_count, width) = q.shape, v.shape[2:]
    tile, architecture = plan.tile, architecture_of(q.device)
    if plan.operand_dtype is not None:
        q, k, v = (converted(each, plan.operand_dtype) for each in (q, k, v))
    config = _Config(
        tile.m,
        tile.n,
        tile.k,
        padded_size(width),
        one_tile=key_count <= tile.n,
        fp8_units=plan.fp8_units,
        sum_limit=sum_limit(architecture, tile.n),
        dependent=architecture.dependent_launch,
    )
    values, codes = result_pointers(out)
    launcher(_attend, batches * heads * ceil_div(query_count, tile.m))(
        *map(_heads, (q, k, v, mask, codes if values is None else values)),
        values,
        codes,
        heads,
        query_count,
        key_count,
        depth,
        width,
        float(score_scale),
        float(result_scale),
        *epilogue_arguments(Epilogue(encoding=probabilities), q.device),
        *epilogue_arguments(epilogue, q.device),
        CONFIG=config,
        **gemm_options(tile, architecture),
    )


def _heads(tensor: Tensor | None) -> Heads | None:
    return None if tensor is None else heads_argument(tensor)
