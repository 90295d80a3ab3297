"""MQA logits and the paged cache in plain PyTorch."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp8kit import preshuffle
from fp8kit.backends.arguments import NO_PROLOGUE, NOTHING_GIVEN, Quantized
from fp8kit.backends.keys import SCALE_BYTES, Keys, Windows
from fp8kit.backends.reference.dense import without_autocast
from fp8kit.backends.reference.quantizer import quantize
from fp8kit.plans.plan import Plan
from fp8kit.scales import Scaling

_MOST_DOTS = 1 << 22  # at one time; all of them would be H times the size of the result


def mqa_logits(
    q: Tensor, keys: Keys, weights: Tensor, windows: Windows, out: Tensor, plan: Plan
) -> None:
    out.fill_(-math.inf)
    if keys.codes.shape[0] == 0:
        return
    (sequences, queries, heads, _), count = q.shape, min(keys.capacity, out.shape[1])
    starts, ends = _bounds(windows, queries, count)
    for sequence in range(sequences):
        span = _hull(starts[sequence], ends[sequence], count)
        cols = torch.arange(span.start, span.stop, device=out.device)
        values, scales, exists = _gather(keys, sequence, cols)
        at_once = max(1, _MOST_DOTS // max(1, heads * len(cols)))
        own_out = out[sequence * queries : (sequence + 1) * queries, span]
        for first in range(0, queries, at_once):
            rows = sequence, slice(first, first + at_once)
            logits = _logits(q[rows], values, scales, weights[rows])
            seen = exists & (cols >= starts[rows][:, None]) & (cols < ends[rows][:, None])
            own_out[rows[1]] = logits.masked_fill_(~seen, -math.inf)


def _logits(q: Tensor, values: Tensor, scales: Tensor, weights: Tensor) -> Tensor:
    with without_autocast(q.device.type):
        # Bare codes are exact even if the user lets float32 products run in TF32 or bf16.
        dots = (q.float() @ values.T).mul_(torch.where(scales < 0, -1.0, 1.0))
    twice_relu = dots.add_(dots.abs())  # which, unlike `relu`, keeps -inf from becoming finite
    return twice_relu.mul_(weights.float()[..., None]).sum(1).mul_(scales.abs() / 2)


def _bounds(windows: Windows, queries: int, count: int) -> tuple[Tensor, Tensor]:
    """Both [sequences, queries], within the keys."""
    if windows.starts is None:
        later = torch.arange(queries - 1, -1, -1, device=windows.ends.device)
        ends = windows.ends.long().clamp(min=0)[:, None] - later
        starts = torch.zeros_like(ends)
    else:
        starts, ends = windows.starts[None], windows.ends[None]
    return starts.clamp(0, count), ends.clamp(0, count)


def _hull(starts: Tensor, ends: Tensor, count: int) -> slice:
    """On a GPU it takes every key, because reading the bounds would wait for the device."""
    if not starts.is_cpu:
        return slice(0, count)
    end = int(ends.max())
    return slice(min(int(starts.min()), end), end)


def _gather(keys: Keys, sequence: int, cols: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The values of these keys' codes, their scales, and which of them are in the cache."""
    pages, page_size = keys.codes.shape[:2]
    page = torch.zeros_like(cols) if keys.table is None else keys.table[sequence, cols // page_size]
    exists = (page >= 0) & (page < pages)
    page, slot = page.clamp(0, pages - 1), cols % page_size
    codes = _code_chunks(keys)[_chunks_of(keys, page, slot)].flatten(1)
    scales = keys.scales[page, slot]
    if scales.dtype != torch.float32:
        scales = scales.view(torch.float32)[:, 0]
    return codes.view(keys.codes.dtype).float(), scales, exists


def _code_chunks(keys: Keys) -> Tensor:
    """A view of the bytes in which `_chunks_of` finds a key."""
    codes = keys.codes.view(torch.uint8)
    return preshuffle.tiles_of(codes).transpose(-3, -2) if keys.preshuffled else codes


def _chunks_of(keys: Keys, page: Tensor, slot: Tensor) -> tuple[Tensor, ...]:
    if keys.preshuffled:
        return page, slot // preshuffle.TILE, slot % preshuffle.TILE
    return page, slot


def store_keys(x: Tensor, slots: Tensor, cache: Keys, scaling: Scaling) -> None:
    pages, page_size = cache.codes.shape[:2]
    codes = x.new_empty(x.shape, dtype=cache.codes.dtype)
    scales = x.new_empty(len(x), dtype=torch.float32)
    out = Quantized(codes[None], scales[None, :, None])
    quantize(x[None], out, scaling, NOTHING_GIVEN, NO_PROLOGUE)
    if cache.scales.dtype != torch.float32:
        scales = scales.view(torch.uint8).view(-1, SCALE_BYTES)

    # Leaving keys out would wait for the device. Each unwanted one repeats the first that is
    # wanted, and if none is, all write back what one slot holds.
    wanted = (slots >= 0) & (slots // page_size < pages)
    source = torch.where(wanted, torch.arange(len(x), device=x.device), wanted.int().argmax())
    slots = slots.masked_fill(~wanted, 0)[source]
    page, slot = slots // page_size, slots % page_size
    for stored, index, new in (
        (_code_chunks(cache), _chunks_of(cache, page, slot), codes.view(torch.uint8)),
        (cache.scales, (page, slot), scales),
    ):
        old = stored[index]
        stored[index] = torch.where(wanted.any(), new[source].view(old.shape), old)
