"""paged_attention: the newest tokens of each sequence attend to a `KVCache`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import Tensor

from fp8kit.backends import load_backend, plan_context
from fp8kit.backends.attention import KVPages, PagedQueries, Softmax
from fp8kit.checks import FLOAT_DTYPES, INDEX_DTYPES, check_shape, check_tensor_on
from fp8kit.ops.attention.checks import (
    check_axes,
    check_grouped_heads,
    check_no_gradient,
    check_per_sequence,
    check_positions,
    checked_softmax,
)
from fp8kit.ops.attention.kv_cache import KVCache, checked_pages
from fp8kit.plans.attention import plan_paged_attention
from fp8kit.runtime import operator, planned, replayed


def paged_attention(
    q: Tensor,
    cache: KVCache,
    lengths: Tensor,
    block_table: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_starts: Tensor | None = None,
) -> Tensor:
    """Causal attention for `q` of [B, n, H, D]: the last n of each sequence's `lengths` tokens.

    Token j of sequence b lies in page `block_table[b, j // page_size]`. Lengths and tables are read
    only on the device, so a bad page number cannot raise: its keys are not seen. Unused places may
    hold anything. The options are those of `attention`, but for `key_ends`.

    Only the cache is FP8. Queries and weights keep 16 bits, and sums 32. There is no gradient.
    """
    if not isinstance(cache, KVCache):
        raise TypeError(f"cache must be an fp8kit.KVCache; got {type(cache).__name__}.")
    options = scale, window, softcap, sinks, key_starts
    return _checked(q, lengths, block_table, *options, *cache.parts())


@replayed
def _checked(
    q: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    scale: float | None,
    window: int | None,
    softcap: float | None,
    sinks: Tensor | None,
    key_starts: Tensor | None,
    *parts: Any,
) -> Tensor:
    pages = checked_pages(*parts)
    _, page_size, heads, depth = pages.keys.shape
    check_tensor_on("q", q, FLOAT_DTYPES, "the cache", pages.keys.device)
    check_axes("q", q, "B, n, H, D")
    check_shape("q", q, (*q.shape[:3], depth), "with the cache's head_dim")
    check_grouped_heads(q.shape[2], heads, "the cache")
    check_per_sequence("lengths", lengths, q)
    if key_starts is not None:
        check_per_sequence("key_starts", key_starts, q)
    check_tensor_on("block_table", block_table, INDEX_DTYPES, "q", q.device)
    check_axes("block_table", block_table, "B, pages of a sequence")
    needed = q.shape[0], block_table.shape[1]
    check_shape("block_table", block_table, needed, "a row for each sequence of q")
    check_positions("block_table", block_table.shape[1] * page_size)
    check_positions("q", q.shape[1] * q.shape[2])
    softmax = checked_softmax(q, q.shape[2], scale, window, softcap, sinks)
    check_no_gradient("paged_attention", q=q, sinks=sinks)
    return _paged_attention(PagedQueries(q, key_starts, lengths, block_table), pages, softmax)


@operator
def _paged_attention(queries: PagedQueries, pages: KVPages, softmax: Softmax) -> Iterator[Tensor]:
    q, (count, _, heads, width) = queries.q, pages.values.shape
    yield (out := q.new_empty((*q.shape[:3], width)))
    sizes = q.shape[1] * q.shape[2] // heads, max(q.shape[3], width)
    plan = planned(plan_paged_attention, *sizes, _is_light(q, pages), plan_context(q.device))
    if not (count and queries.block_table.shape[1]):
        out.fill_(0)
    elif out.numel():
        load_backend(plan.backend, q.device).paged_attention(queries, pages, softmax, out, plan)


def _is_light(q: Tensor, pages: KVPages) -> bool:
    """Keys run along a head and values along a page, as in a cache that fp8kit allocates."""
    (_, page_size, _, depth), (keys, values) = pages.keys.shape, pages[:2]
    is_in_runs = keys.stride(3) == 1 and values.stride(1) == 1 and not (page_size | depth) % 16
    return bool(q.shape[1] == 1 and is_in_runs)
