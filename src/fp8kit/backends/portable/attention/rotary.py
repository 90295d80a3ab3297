"""The kernel that norms heads of queries and keys, and turns them by their positions."""

import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.attention import HeadNorms
from fp8kit.backends.portable.attention.heads import pages_argument, row_places
from fp8kit.backends.portable.parts.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.parts.floats import round_to, to_float32
from fp8kit.backends.portable.parts.operands import (
    matrix_argument,
    offset,
    tile_pointers,
    vector_argument,
)
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.plans.attention import padded_size
from fp8kit.runtime import launcher

_TILE_ELEMENTS = 1024


@triton.jit
def _weights(of_queries, of_keys, is_query, cols, inside):
    queries = tl.load(of_queries.ptr + offset(cols, of_queries.stride), inside, other=0.0)
    keys = tl.load(of_keys.ptr + offset(cols, of_keys.stride), inside, other=0.0)
    return tl.where(is_query[:, None], to_float32(queries)[None, :], to_float32(keys)[None, :])


@triton.jit(do_not_specialize=["tokens"])
def _embed_positions(
    x,
    cos,
    sin,
    query_weight,
    key_weight,
    query_heads,
    eps,
    out_ptr,
    tokens,
    heads,
    SIZE: tl.constexpr,
    HALF: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    index, cols = offset(tl.program_id(0), ROWS) + tl.arange(0, ROWS), tl.arange(0, COLS)
    token, head, partners = index // heads, index % heads, (cols + HALF) % (2 * HALF)
    inside = (token < tokens)[:, None] & (cols < SIZE)[None, :]
    turns = (token < tokens)[:, None] & (cols < 2 * HALF)[None, :]
    starts = x.ptr + row_places(x, tl.zeros((), tl.int32), head, token)[:, None]
    wait_for_inputs(DEPENDENT)
    own = to_float32(tl.load(starts + offset(cols, x.col_stride)[None, :], inside, other=0.0))
    other = to_float32(tl.load(starts + offset(partners, x.col_stride)[None, :], turns, other=0.0))
    cosines = to_float32(tl.load(tile_pointers(cos, token, cols % HALF), turns, other=1.0))
    sines = to_float32(tl.load(tile_pointers(sin, token, cols % HALF), turns, other=0.0))
    if query_weight is not None:
        factors = tl.rsqrt(tl.sum(own * own, 1, keep_dims=True) / SIZE + eps)
        is_query = head < query_heads
        own *= factors * _weights(query_weight, key_weight, is_query, cols, cols < SIZE)
        other *= factors * _weights(query_weight, key_weight, is_query, partners, cols < 2 * HALF)
    result = own * cosines + other * tl.where((cols < HALF)[None, :], -sines, sines)
    places = index[:, None] * SIZE + cols[None, :]
    tl.store(out_ptr + places, round_to(result, out_ptr.dtype.element_ty), inside)


def embed_positions(
    x: Tensor, cos: Tensor, sin: Tensor, norms: HeadNorms | None, out: Tensor
) -> None:
    (tokens, heads, size), dependent = x.shape, architecture_of(x.device).dependent_launch
    cols = padded_size(int(size))
    launcher(_embed_positions, ceil_div(tokens * heads, _TILE_ELEMENTS // cols))(
        pages_argument(x[None]),
        *map(matrix_argument, (cos, sin)),
        *((None,) * 4 if norms is None else (*map(vector_argument, norms[:2]), *norms[2:])),
        out,
        tokens,
        heads,
        SIZE=int(size),
        HALF=int(cos.shape[1]),
        ROWS=_TILE_ELEMENTS // cols,
        COLS=cols,
        DEPENDENT=dependent,
        **launch_options(dependent),
    )
