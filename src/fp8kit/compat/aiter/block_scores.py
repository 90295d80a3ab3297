"""MiniMax-M3's indexer, which scores each page of keys by its best product with a query."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp8kit.blocks import ceil_div
from fp8kit.checks import INDEX_DTYPES, check_shape, check_tensor_on, is_integer
from fp8kit.compat.aiter.operands import check_rank
from fp8kit.compat.aiter.sequences import (
    check_bounds,
    check_indices,
    owners,
    padded,
    rows_of,
    unpadded,
)
from fp8kit.compat.arguments import check_operand

_FIRST, _LAST = 1e30, 1e29  # the scores that force a page into the selection
_MOST_ELEMENTS = 1 << 24  # of each temporary, unless one page of each sequence needs more


def pa_sparse_block_score_decode(
    q_idx: Tensor,
    key_cache_idx: Tensor,
    score: Tensor,
    block_table: Tensor,
    seq_lens: Tensor,
    init_blocks: int = 0,
    local_blocks: int = 0,
    query_len: int = 1,
    max_seq_len: int = 0,
    rank: int = 0,
    world: int = 1,
) -> None:
    """`pa_sparse_block_score_prefill` for `query_len` tokens of each sequence. It is slow too.

    Column j of `score` is for the sequence's page `j * world + rank`.
    """
    _check_operands(q_idx, key_cache_idx, score, block_table, seq_lens)
    _check_positive(query_len=query_len, max_seq_len=max_seq_len)
    check_shape("q_idx", q_idx, (len(seq_lens) * query_len, *q_idx.shape[1:]), "by query_len")
    if not 0 <= rank < world:
        raise ValueError(f"rank must be from 0 to world - 1, {world - 1}; got {rank}.")
    bounds = torch.arange(len(seq_lens) + 1, device=q_idx.device) * query_len
    _score(
        q_idx, key_cache_idx, score, block_table, bounds, seq_lens, (init_blocks, local_blocks),
        (query_len, max_seq_len), rank, world,
    )  # fmt: skip


def pa_sparse_block_score_prefill(
    q_idx: Tensor,
    key_cache_idx: Tensor,
    score: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    seq_lens: Tensor,
    init_blocks: int = 0,
    local_blocks: int = 0,
    max_query_len: int = 0,
    max_seq_len: int = 0,
) -> None:
    """Writes to `score` [H, T, pages] each query's largest product with the keys that it sees.

    `q_idx` is FP8 [T, H, D] and the cache FP8 [pages, P, D]. A query's first `init_blocks` pages
    get 1e30 and its last `local_blocks` 1e29. Pages that it does not see stay as they are.

    It is slow: PyTorch computes it in float32, with every sequence padded to both maxima. One with
    more queries than that gives NaN.
    """
    _check_operands(q_idx, key_cache_idx, score, block_table, seq_lens)
    _check_positive(max_query_len=max_query_len, max_seq_len=max_seq_len)
    check_bounds("cu_seqlens_q", cu_seqlens_q, len(seq_lens), q_idx.device)
    _score(
        q_idx, key_cache_idx, score, block_table, cu_seqlens_q, seq_lens,
        (init_blocks, local_blocks), (max_query_len, max_seq_len), 0, 1,
    )  # fmt: skip


def _score(
    q: Tensor,
    cache: Tensor,
    out: Tensor,
    table: Tensor,
    bounds: Tensor,
    lengths: Tensor,
    forced: tuple[int, int],
    longest: tuple[int, int],
    rank: int,
    world: int,
) -> None:
    (count, heads, depth), size, queries = q.shape, cache.shape[1], longest[0]
    table = table[:, rank : ceil_div(longest[1], size) : world]
    if out.shape[2] < table.shape[1]:
        raise ValueError(f"score must have {table.shape[1]} columns or more; got {out.shape[2]}.")
    if not (q.numel() and len(cache)):
        return
    batch = padded(q.float(), bounds, queries).flatten(1, 2)
    seen = lengths[:, None] + torch.arange(1 - queries, 1, device=q.device)
    sequence, place, is_used = owners(bounds, count)
    last_seen = (lengths[sequence] - bounds.diff()[sequence] + place)[:, None] // size
    step = max(_MOST_ELEMENTS // (len(table) * size * max(queries * heads, depth)), 1)
    for first in range(0, table.shape[1], step):
        pages = table[:, first : first + step]
        order = (first + torch.arange(pages.shape[1], device=q.device)) * world + rank
        keys = rows_of(cache, pages.clamp(0, len(cache) - 1)).flatten(1, 2).float()
        with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
            products = (batch @ keys.mT).view(len(table), queries, heads, -1, size)
        places = order[:, None] * size + torch.arange(size, device=q.device)
        best = products.masked_fill(places >= seen[..., None, None, None], -math.inf).amax(-1)
        new = unpadded(best, bounds, count)[0].transpose(0, 1)
        new = new.masked_fill(order < forced[0], _FIRST)
        new = new.masked_fill(order > last_seen - forced[1], _LAST)
        old = out[:, :, first : first + pages.shape[1]]
        old.copy_(new.where((order <= last_seen) & is_used[:, None], old))


def _check_operands(q: Tensor, cache: Tensor, out: Tensor, table: Tensor, lengths: Tensor) -> None:
    check_operand("q_idx", q)
    check_tensor_on("key_cache_idx", cache, (q.dtype,), "q_idx", q.device)
    check_tensor_on("score", out, (torch.float32,), "q_idx", q.device)
    for name, x in (("q_idx", q), ("key_cache_idx", cache), ("score", out)):
        check_rank(name, x, 3)
    check_shape("key_cache_idx", cache, (*cache.shape[:2], q.shape[2]), "as wide as q_idx")
    check_shape("score", out, (q.shape[1], len(q), out.shape[2]), "with the heads first")
    check_tensor_on("block_table", table, INDEX_DTYPES, "q_idx", q.device)
    check_rank("block_table", table, 2)
    check_indices("seq_lens", lengths, len(table), q.device)


def _check_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if not is_integer(size) or size < 1:
            raise ValueError(f"{name} must be a positive integer; got {size!r}.")
