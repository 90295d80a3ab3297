"""MQA logits in float64, and a paged cache built from the byte offsets that define it.

Like `oracle`, it imports nothing from the rest of the package.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor


def logits(q: Tensor, k: Tensor, weights: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """From the float64 values of queries, [S, H, D], and of keys, [T, D]."""
    result = q.new_full((len(q), len(k)), -math.inf)
    for row, (start, end) in enumerate(zip(starts.tolist(), ends.tolist(), strict=True)):
        window = slice(max(start, 0), max(end, 0))
        result[row, window] = weights[row].double() @ (q[row] @ k[window].T).clamp(min=0)
    return result


def paged_logits(
    q: Tensor, k: Tensor, weights: Tensor, lengths: Tensor, table: Tensor, width: int
) -> Tensor:
    """From the float64 values of queries, [B, n, H, D], and of each page's keys, [pages, P, D]."""
    (sequences, n), (pages, page_size) = q.shape[:2], k.shape[:2]
    result = q.new_full((sequences, n, width), -math.inf)
    for b, own_pages in enumerate(table):
        cached = ((own_pages >= 0) & (own_pages < pages)).repeat_interleave(page_size)
        keys = k[own_pages.clamp(0, pages - 1)].flatten(0, 1)[:width]
        ends = torch.tensor([max(int(lengths[b]) - n + t + 1, 0) for t in range(n)])
        found = logits(q[b], keys, weights[b * n : (b + 1) * n], torch.zeros_like(ends), ends)
        result[b, :, : len(keys)] = found.masked_fill(~cached[:width], -math.inf)
    return result.flatten(0, 1)


def cache_of(codes: Tensor, scales: Tensor, preshuffled: bool) -> Tensor:
    """The bytes for FP8 keys, [pages, P, D], and their float32 scales, [pages, P]."""
    (pages, page_size, depth), device = codes.shape, codes.device
    s, d = torch.arange(page_size, device=device)[:, None], torch.arange(depth, device=device)
    places = s * depth + d
    if preshuffled:
        places = s // 16 * 16 * depth + d // 16 * 256 + s % 16 * 16 + d % 16
    cache = torch.empty(pages, page_size * (depth + 4), dtype=torch.uint8, device=device)
    cache[:, places] = codes.view(torch.uint8)
    cache[:, page_size * depth :] = scales.contiguous().view(torch.uint8)
    return cache.view(pages, page_size, 1, depth + 4)


def error(actual: Tensor, expected: Tensor) -> float:
    """The largest difference over the largest logit; infinite unless -inf is in just its cells."""
    outside = expected == -math.inf
    if actual.shape != expected.shape or not torch.equal(actual == -math.inf, outside):
        return math.inf
    if bool(outside.all()):
        return 0.0
    difference = (actual.double() - expected)[~outside].abs().max()
    return float(difference and difference / expected[~outside].abs().max())
