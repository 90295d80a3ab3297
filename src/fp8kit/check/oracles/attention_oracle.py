"""Attention in float64, one head at a time."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_starts: Tensor | None = None,
    key_ends: Tensor | None = None,
    rows: Tensor | None = None,
) -> Tensor:
    """As `fp8kit.attention` defines it, for all queries or for those in `rows`."""
    (batches, heads, queries, depth), count = q.shape, k.shape[2]
    rows = torch.arange(queries, device=q.device) if rows is None else rows
    out = q.new_zeros((batches, heads, len(rows), v.shape[3]), dtype=torch.float64)
    for batch in range(batches):
        start = 0 if key_starts is None else max(0, int(key_starts[batch]))
        end = count if key_ends is None else min(count, int(key_ends[batch]))
        if start >= end:
            continue
        ages = (rows + count - queries)[:, None] - torch.arange(start, end, device=q.device)
        is_hidden = (ages < 0) & (causal or window is not None) | (ages >= (window or math.inf))
        for head in range(heads):
            own = batch, head * k.shape[1] // heads, slice(start, end)
            scores = q[batch, head, rows].double() @ k[own].double().T
            scores *= depth**-0.5 if scale is None else scale
            if softcap is not None:
                scores = softcap * torch.tanh(scores / softcap)
            sink = -math.inf if sinks is None else float(sinks[head])
            scores = torch.nn.functional.pad(scores.masked_fill(is_hidden, -math.inf), (0, 1))
            scores[:, -1] = sink
            weights = scores.softmax(1)[:, :-1].masked_fill(is_hidden, 0)
            out[batch, head] = weights @ v[own].double()
    return out


def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    key_starts: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """`k` and `v` are the values in the cache, [pages, page size, heads, D], which has every page
    that a sequence needs."""
    results = []
    for batch, length in enumerate(lengths.tolist()):
        pages = block_table[batch, : math.ceil(length / k.shape[1])].long()
        own = (each[pages].flatten(0, 1)[None, :length].transpose(1, 2) for each in (k, v))
        start = None if key_starts is None else key_starts[batch, None]
        results.append(
            attention(
                q[batch, None].transpose(1, 2), *own, causal=True, key_starts=start, **options
            )
        )
    return torch.cat(results).transpose(1, 2)
