"""Attention in which all heads share each key, and a key's first columns are its value.

Its heads are wider than any kernel here takes, so PyTorch computes it in float32. Lengths stay on
the device: the keys of all sequences are cut into tiles, and as many tiles are computed as the list
of pages has room for, a bounded number at a time.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.blocks import ceil_div

_TILE = 128  # keys
_MOST_ELEMENTS = 1 << 24  # of each temporary


class LatentCache(NamedTuple):
    pages: int
    page_size: int
    read: Callable[[Tensor, Tensor], Tensor]  # the float32 keys at these pages and places


class Keys(NamedTuple):
    """Sequence b has `lengths[b]` keys, in the pages from `pages[starts[b]]` on."""

    cache: LatentCache
    pages: Tensor
    starts: Tensor
    lengths: Tensor


class Partial(NamedTuple):
    """A softmax before its division: weights are `exp(score - top)`, and add up to `total`."""

    top: Tensor
    total: Tensor
    sums: Tensor

    def result(self) -> Tensor:
        return self.sums / self.total.masked_fill(self.total == 0, 1)[..., None]

    def lse(self) -> Tensor:
        return self.top + self.total.log()

    def under(self, top: Tensor) -> Partial:
        factor = (self.top - _finite(top)).exp()
        return Partial(top, self.total * factor, self.sums * factor[..., None])

    def joined(self, other: Partial) -> Partial:
        top = torch.maximum(self.top, other.top)
        a, b = self.under(top), other.under(top)
        return Partial(top, a.total + b.total, a.sums + b.sums)

    def with_sinks(self, sinks: Tensor | None) -> Partial:
        if sinks is None:
            return self
        return self.joined(Partial(sinks.float(), sinks.new_ones(()), sinks.new_zeros(1)))

    def joined_by(self, owners: Tensor, count: int) -> Partial:
        """One for each owner, from 0 to `count - 1`. `owners` must be sorted."""
        bounds = torch.searchsorted(owners, torch.arange(count + 1, device=owners.device))

        def reduced(x: Tensor, how: str, initial: float) -> Tensor:  # unlike index_add, in order
            return torch.segment_reduce(x, how, offsets=bounds, unsafe=True, initial=initial)

        top = reduced(self.top, "max", -math.inf)
        parts = self.under(top[owners])
        return Partial(top, reduced(parts.total, "sum", 0), reduced(parts.sums, "sum", 0))


def causal_counts(lengths: Tensor, queries: int) -> Tensor:
    """How many keys each of the last `queries` tokens of each sequence sees."""
    return lengths[:, None] + torch.arange(1 - queries, 1, device=lengths.device)


@torch.no_grad()
def attend(q: Tensor, keys: Keys, seen: Tensor | None, value_dim: int) -> Partial:
    """For scaled float32 `q` [B, n, H, D]. A query sees its sequence's first `seen` [B, n] keys.

    A page that the cache does not have, such as -1, is not seen.
    """
    count, queries, heads, depth = q.shape
    room = keys.pages.numel() * keys.cache.page_size
    tiles = ceil_div(room, _TILE) + count if room and keys.cache.pages and q.numel() else 0
    step = max(_MOST_ELEMENTS // (max(queries * heads, _TILE) * max(depth, _TILE)), 1)
    # With a tile or more for each sequence, a step meets at most `reach` of them.
    reach, shape = min(step, count), (queries, heads)
    counts = ((keys.lengths + _TILE - 1) // _TILE).clamp(min=1)
    ends = counts.cumsum(0)
    top = q.new_full((count + reach, *shape), -math.inf)
    whole = Partial(top, torch.zeros_like(top), q.new_zeros((*top.shape, value_dim)))
    for first in range(0, tiles, step):
        tile = torch.arange(first, min(first + step, tiles), device=q.device)
        owners = torch.searchsorted(ends, tile, right=True).clamp(max=count - 1)
        places = (tile - (ends - counts)[owners])[:, None] * _TILE
        places = places + torch.arange(_TILE, device=q.device)
        parts = _of_tiles(q, keys, seen, owners, places, value_dim)
        rows = owners[:1] + torch.arange(reach, device=q.device)
        old = Partial(whole.top[rows], whole.total[rows], whole.sums[rows])
        new = old.joined(parts.joined_by(owners - owners[:1], reach))
        whole.top[rows], whole.total[rows], whole.sums[rows] = new
    is_cut_off = (ends > tiles) & (keys.lengths > 0)  # its bounds pass the end of the list
    total = whole.total[:count].masked_fill(is_cut_off[:, None, None], math.nan)
    return Partial(whole.top[:count], total, whole.sums[:count])


def _of_tiles(
    q: Tensor, keys: Keys, seen: Tensor | None, owners: Tensor, places: Tensor, value_dim: int
) -> Partial:
    size, shape = keys.cache.page_size, q.shape[1:3]
    entries = keys.starts[owners, None] + places // size
    pages = keys.pages[entries.clamp(0, keys.pages.numel() - 1)]
    is_key = (places < keys.lengths[owners, None]) & (entries < keys.pages.numel())
    is_key = is_key & (pages >= 0) & (pages < keys.cache.pages)
    is_seen = is_key[:, None]
    if seen is not None:
        is_seen = is_seen & (places[:, None] < seen[owners, :, None])
    rows = keys.cache.read(pages * is_key, places % size)
    with torch.autocast("cuda" if q.is_cuda else "cpu", enabled=False):
        scores = (q[owners].flatten(1, 2) @ rows.mT).unflatten(1, shape)
        scores = scores.masked_fill(~is_seen[:, :, None], -math.inf)
        top = scores.amax(-1)
        weights = (scores - _finite(top)[..., None]).exp()
        # A key that is not finite has spoilt the scores of the queries that see it, and no others.
        sums = weights.flatten(1, 2) @ rows[..., :value_dim].nan_to_num(0, 0, 0)
    return Partial(top, weights.sum(-1), sums.unflatten(1, shape))


def _finite(top: Tensor) -> Tensor:
    return top.masked_fill(top == -math.inf, 0)
