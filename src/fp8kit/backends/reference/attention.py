"""Attention over a prompt and over a paged cache, in plain PyTorch."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from fp8kit.backends.attention import (
    CENTER_SAMPLES,
    CODE_EXCESS,
    KEY_BLOCK,
    LOG2_E,
    ROTATED,
    TOP_CODE,
    HeadNorms,
    KVPages,
    PagedQueries,
    Prompt,
    Softmax,
)
from fp8kit.backends.reference.dense import without_autocast
from fp8kit.encoding import decode, encode_quotient, finite_magnitudes
from fp8kit.formats import E4M3FN, FORMATS, SMALLEST_SCALE
from fp8kit.plans.plan import Plan
from fp8kit.scales import Scaling

_SCORES_AT_ONCE = 2**24
# Under powers of two, FNUZ's codes stand for the same values.
_PROMPT_SCALING = Scaling(E4M3FN.dtype, pow2=True, scale_floor=SMALLEST_SCALE)


def prompt_attention(prompt: Prompt, softmax: Softmax, out: Tensor, plan: Plan) -> None:
    (batch, _, queries, _), (_, key_heads, count, _) = prompt.q.shape, prompt.k.shape
    keys = torch.arange(count, device=out.device)
    starts, ends = (
        keys.new_full((batch, 1), default) if given is None else given[:, None].clamp(0, count)
        for given, default in ((prompt.key_starts, 0), (prompt.key_ends, count))
    )
    exists = (keys >= starts) & (keys < ends)
    with without_autocast(out.device.type):
        k, v = _rotated(prompt.k), prompt.v.float()
        center = _center(k, starts, ends)
        k = (k - center).masked_fill(~v.isfinite().all(3, keepdim=True), math.nan)
        k, v = (
            _rounded(each.masked_fill(~exists[:, None, :, None], 0), KEY_BLOCK)
            for each in (k, v.nan_to_num(0, 0, 0))
        )
        for rows in _chunks(queries, out.shape[:2].numel() * count):
            q = _rotated(prompt.q[:, :, rows]) * (softmax.scale * LOG2_E / ROTATED)
            q = q.unflatten(1, (key_heads, -1))
            scores = torch.einsum("bhgsd,bhtd->bhgst", _rounded(q, 1), k)
            positions = torch.arange(rows.start, rows.stop, device=out.device) + count - queries
            seen = exists[:, None] & _sees(positions, keys, prompt.causal, softmax.window)
            offsets = (q * center[:, :, None]).sum(4, keepdim=True)
            weights = _weights(scores, offsets, seen, softmax, rounds=True)
            out[:, :, rows] = torch.einsum("bhgst,bhtd->bhgsd", weights, v).flatten(1, 2)


def paged_attention(
    queries: PagedQueries, pages: KVPages, softmax: Softmax, out: Tensor, plan: Plan
) -> None:
    (q, starts, lengths, table), (count, page_size, heads, _) = queries, pages.keys.shape
    keys = torch.arange(table.shape[1] * page_size, device=out.device)
    exists = ((table >= 0) & (table < count)).repeat_interleave(page_size, 1)
    exists &= keys >= (0 if starts is None else starts[:, None])
    table, tokens = table.clamp(0, count - 1), q.shape[1]
    k, v = (
        (decode(codes.view(torch.uint8)[table].view(codes.dtype)) * scales[table][..., None])
        for codes, scales in (pages[0:3:2], pages[1:4:2])
    )
    k, v = k.flatten(1, 2), v.flatten(1, 2)
    is_spoilt, v = (~v.isfinite()).float(), v.nan_to_num(0, 0, 0)  # 0 times NaN would be NaN
    center = k.new_zeros(k.shape[2:]) if pages.key_center is None else pages.key_center.float()
    with without_autocast(out.device.type):
        for rows in _chunks(tokens, q.shape[0] * q.shape[2] * len(keys)):
            scaled = q[:, rows].float().unflatten(2, (heads, -1)) * (softmax.scale * LOG2_E)
            scores = torch.einsum("bshgd,bthd->bhgst", scaled, k)
            offsets = torch.einsum("bshgd,hd->bhgs", scaled, center)[..., None]
            positions = torch.arange(rows.start, rows.stop, device=out.device) - tokens
            seen = exists[:, None] & _sees(lengths[:, None] + positions, keys, True, softmax.window)
            weights = _weights(scores, offsets, seen, softmax, rounds=False)
            spoilt = torch.einsum("bst,bthd->bshd", seen.float(), is_spoilt)[:, :, :, None] > 0
            result = torch.einsum("bhgst,bthd->bshgd", weights, v).masked_fill(spoilt, math.nan)
            out[:, rows] = result.flatten(2, 3)


def store_kv(
    k: Tensor, v: Tensor, slots: Tensor, pages: KVPages, are_static: tuple[bool, bool]
) -> None:
    count, page_size = pages.keys.shape[:2]
    is_stored = (slots >= 0) & (slots < count * page_size)
    # Dropping the others would wait for the device, so they repeat a token that is stored. If none
    # is, they write back what was there.
    tokens = torch.arange(len(slots), device=slots.device).where(
        is_stored, is_stored.int().argmax()
    )
    slots = slots[tokens].clamp(0, count * page_size - 1)
    places, writes = (slots // page_size, slots % page_size), is_stored.any()
    k = k.float() if pages.key_center is None else k.float() - pages.key_center.float()
    scaling = Scaling(pages.keys.dtype, scale_floor=SMALLEST_SCALE)
    sides = zip((k, v.float()), pages[:2], (pages[2], pages[3]), are_static, strict=True)
    for x, stored, scales, is_static in sides:
        scale, codes = scales[places], stored.view(torch.uint8)
        if not is_static:
            scale = scaling.scales_for(finite_magnitudes(x[tokens]).amax(2)).where(writes, scale)
            scales[places] = scale
        encoded = encode_quotient(x[tokens], scale[..., None], FORMATS[scaling.dtype])
        codes[places] = encoded.view(torch.uint8).where(writes, codes[places])


def embed_positions(
    x: Tensor, cos: Tensor, sin: Tensor, norms: HeadNorms | None, out: Tensor
) -> None:
    x, half, cos, sin = x.float(), cos.shape[1], cos[:, None].float(), sin[:, None].float()
    if norms is not None:
        is_query = torch.arange(x.shape[1], device=x.device)[:, None] < norms.query_heads
        weights = torch.where(is_query, norms.query_weight, norms.key_weight)
        x = x * (x.square().mean(2, keepdim=True) + norms.eps).rsqrt() * weights
    first, second, rest = x.tensor_split((half, 2 * half), 2)
    out.copy_(torch.cat([first * cos - second * sin, second * cos + first * sin, rest], 2))


def _chunks(rows: int, scores_in_a_row: int) -> list[slice]:
    step = max(1, _SCORES_AT_ONCE // scores_in_a_row)
    return [slice(first, min(first + step, rows)) for first in range(0, rows, step)]


def _rotated(x: Tensor) -> Tensor:
    """Each run of channels times a Hadamard matrix, which spreads an outlier over the run."""
    x = pad(x.float(), (0, -x.shape[-1] % ROTATED))
    hadamard = x.new_ones(1, 1)
    while len(hadamard) < ROTATED:
        hadamard = torch.cat([hadamard.repeat(1, 2), torch.cat([hadamard, -hadamard], 1)])
    return torch.matmul(x.unflatten(-1, (-1, ROTATED)), hadamard).flatten(-2)


def _center(k: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """A median of medians of evenly spaced keys, so that no single key can move it far."""
    steps = 2 * torch.arange(CENTER_SAMPLES, device=k.device) + 1
    sampled = (starts + steps * (ends - starts) // (2 * CENTER_SAMPLES)).clamp(max=k.shape[2] - 1)
    center = k.take_along_dim(sampled[:, None, :, None], 2).nan_to_num(0, 0, 0)
    while center.shape[2] > 1:
        center = (center.unflatten(2, (-1, 4)).sort(3).values[:, :, :, 1:3] / 2).sum(3)
    return center.masked_fill((ends <= starts)[..., None, None], 0)


def _rounded(x: Tensor, rows: int) -> Tensor:
    """To E4M3, with a scale for each block of rows."""
    blocks = pad(x, (0, 0, 0, -x.shape[-2] % rows)).unflatten(-2, (-1, rows))
    scales = _PROMPT_SCALING.scales_for(finite_magnitudes(blocks).amax((-2, -1), keepdim=True))
    values = decode(encode_quotient(blocks, scales, E4M3FN)) * scales
    return values.flatten(-3, -2)[..., : x.shape[-2], :]


def _sees(positions: Tensor, keys: Tensor, causal: bool, window: int | None) -> Tensor:
    behind = positions[..., None] - keys
    return ((behind >= 0) | (not causal)) & (behind < (window or math.inf))


def _weights(
    scores: Tensor, offsets: Tensor, seen: Tensor, softmax: Softmax, rounds: bool
) -> Tensor:
    """`scores`, [B, Hkv, group, S, T], are powers of two, less the `offsets` of their rows."""
    if softmax.softcap is not None:
        cap = softmax.softcap * LOG2_E
        scores, offsets = ((scores + offsets) / cap).tanh() * cap, torch.zeros_like(offsets)
    scores = scores.masked_fill(~seen[:, None, None], -math.inf)
    top = scores.amax(4, keepdim=True).ceil().nan_to_num(math.nan, neginf=0)
    powers = _coded_powers(scores - top) if rounds else (scores - top).exp2()
    total = powers.sum(4, keepdim=True)
    if softmax.sinks is not None:
        sinks = softmax.sinks.float().reshape(*scores.shape[1:3], 1, 1) * LOG2_E
        total += (sinks - offsets - top).exp2()
    return (powers / total).masked_fill(~seen[:, None, None], 0)


def _coded_powers(scores: Tensor) -> Tensor:
    """Kernels give each tile a power of two of its own, so nothing underflows here."""
    exponents = ((8 * scores.clamp(min=-1000)).round() + TOP_CODE) / 8
    whole = exponents.floor()
    return (whole - TOP_CODE / 8 - CODE_EXCESS).exp2() * (1 + exponents - whole)
