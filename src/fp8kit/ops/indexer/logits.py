"""mqa_logits and paged_mqa_logits: the scores of a sparse-attention indexer."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.backends import load_backend, preference_for
from fp8kit.backends.keys import LARGEST_GRAIN, Keys, Windows, grain_of, keys_in_cache
from fp8kit.blocks import block_extents, spread
from fp8kit.devices import architecture_of
from fp8kit.ops.gemm.checks import check_quantized
from fp8kit.ops.gemm.operands import widened
from fp8kit.ops.indexer.checks import Names, check_contiguous_call, check_paged_call
from fp8kit.plans.hopper_tiles import SLAB
from fp8kit.plans.logits import Scoring, plan_logits
from fp8kit.plans.plan import Plan
from fp8kit.runtime import operator, planned, replayed
from fp8kit.tensor import QTensor

_OWN_NAMES = Names()


class Pages(NamedTuple):
    cache: Tensor
    lengths: Tensor
    table: Tensor
    preshuffled: bool


@replayed
def mqa_logits(q: Tensor, k: QTensor, weights: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """`out[i, j] = sum over h of weights[i, h] * relu(q[i, h] . k[j])`, as float32 [S, T].

    `q` is FP8 [S, H, D], and its scales are folded into `weights`, [S, H]. `k` is [T, D], with one
    scale for each key. Row i is -inf outside `starts[i] <= j < ends[i]`. There is no gradient.

    `weights` is float32 or has 16 bits, and may be negative. Windows are int32 or int64, and are
    clamped to the keys. More than 2^30 keys raise. A NaN or an infinity spoils only the logits that
    use it.

    On normal random data a call is within 1e-3 of its largest logit, against float64 on the same
    codes. On cards with a short accumulator (sm89, sm90, sm120), a logit whose heads cancel can be
    off by more than 1e-3 of itself. `use_backend("portable", fp8_units=False)` avoids that.

    The fast path needs the card's own encoding, and D of at most 256 in a multiple of 16. A
    preshuffled `k` is copied. On an H100 a faster kernel takes up to 128 heads, with D of at most
    128, if the keys are contiguous, and their scales are contiguous and aligned to 16 bytes.
    """
    check_quantized("k", k)
    check_contiguous_call(q, k, weights, starts, ends, _OWN_NAMES)
    _, block_cols = block_extents(k.block, k.shape)
    if block_cols is not None and not 0 < k.shape[1] <= block_cols:
        raise ValueError(
            f"k must have one scale for each key, as block='row' gives; got block {k.block!r}."
        )
    return _mqa_logits(q, k, weights, Windows(starts, ends))


@replayed
def paged_mqa_logits(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    max_length: int,
    *,
    preshuffled: bool = False,
) -> Tensor:
    """`mqa_logits` over the keys that `store_paged_keys` wrote, as float32 [B * n, max_length].

    `q` is FP8 [B, n, H, D], and the cache is read in its format. `weights` is [B * n, H]. Key j of
    sequence b lies in page `block_table[b, j // P]`, and its query t sees the keys
    `j <= lengths[b] - n + t`. All other cells are -inf, as are keys whose page is not in the cache.

    `weights` may also be [B, n, H]. Lengths are clamped to the table and to `max_length`. Every
    cell is written, so a large `max_length` costs time. The fast path also needs P in a multiple of
    4, best of 64. The H100's faster kernel needs plain pages of a multiple of 64, so preshuffled
    pages are much slower there.
    """
    check_paged_call(q, cache, weights, lengths, block_table, max_length, preshuffled, _OWN_NAMES)
    pages = Pages(cache, lengths, block_table, bool(preshuffled))
    return _paged_logits(q, pages, weights, max_length)


@operator
def _mqa_logits(q: Tensor, k: QTensor, weights: Tensor, windows: Windows) -> Iterator[Tensor]:
    yield (out := q.new_empty((q.shape[0], k.shape[0]), dtype=torch.float32))
    scales = spread(widened(k.scale).reshape(-1), block_extents(k.block, k.shape)[:1], k.shape)
    keys = Keys(k.unshuffle().data[None], scales.expand(k.shape[0])[None])
    _launch(q[None], keys, weights[None], windows, out)


@operator
def _paged_logits(q: Tensor, pages: Pages, weights: Tensor, width: int) -> Iterator[Tensor]:
    yield (out := q.new_empty((q.shape[0] * q.shape[1], width), dtype=torch.float32))
    _launch_on_pages(q, pages, weights, out)


@operator
def paged_logits_into(out: Tensor, q: Tensor, pages: Pages, weights: Tensor) -> Iterator[None]:
    yield None
    if out.stride(1) == 1:
        _launch_on_pages(q, pages, weights, out)
    else:
        out.copy_(_paged_logits(q, pages, weights, int(out.shape[1])))


def _launch_on_pages(q: Tensor, pages: Pages, weights: Tensor, out: Tensor) -> None:
    keys = keys_in_cache(pages.cache, q.dtype, pages.preshuffled, pages.table)
    _launch(q, keys, weights.view(q.shape[:3]), Windows(None, pages.lengths), out)


def _plan_for(q: Tensor, keys: Keys, width: int) -> Plan:
    byte_loads = 1 in (grain_of(q), grain_of(keys.codes))
    suits_tma = grain_of(q) == LARGEST_GRAIN and keys.suit_tma(SLAB)
    sequences, queries, heads, depth = q.shape
    sizes, dtypes = (sequences, queries, heads, depth, width), (q.dtype, keys.codes.dtype)
    scoring = Scoring(*sizes, *dtypes, keys.table is not None, byte_loads, suits_tma)
    return planned(plan_logits, scoring, architecture_of(q.device), preference_for(q.device))


def _launch(q: Tensor, keys: Keys, weights: Tensor, windows: Windows, out: Tensor) -> None:
    plan = _plan_for(q, keys, out.shape[1])
    backend = load_backend(plan.backend, out.device)
    if out.numel():
        backend.mqa_logits(q, keys, weights, windows, out, plan)
