"""The forms of a cache of latents, and of the queries and lists of pages that go with it."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.checks import INDEX_DTYPES, OUTPUT_DTYPES, check_device, check_shape, check_tensor_on
from fp8kit.compat.aiter.latent_softmax import Keys, LatentCache
from fp8kit.compat.aiter.operands import check_rank
from fp8kit.compat.aiter.prompt_attention import repeated_scale
from fp8kit.compat.aiter.sequences import check_bounds, check_indices, rows_of
from fp8kit.compat.arguments import FP8_OR_WIDER, check_operand, check_scale
from fp8kit.devices import fp8_dtype
from fp8kit.encoding import wide_scale
from fp8kit.formats import E8M0, FP8_DTYPES

V4_DEPTH, V4_BYTES = 512, 584
_V4_CODES, _V4_SCALES = 448, 8


def scaled_queries(q: Tensor, scale_name: str, scale: Tensor | None, factor: float) -> Tensor:
    """Float32. As in AITER, only FP8 queries have a scale: vLLM passes one with any."""
    check_operand("q", q, FP8_OR_WIDER)
    check_rank("q", q, 3)
    scale = scale if q.dtype in FP8_DTYPES else None
    return q.detach().float() * (repeated_scale(scale_name, scale, q.device) * factor)


def checked_sinks(sinks: Tensor | None, q: Tensor) -> Tensor | None:
    if sinks is not None:
        check_tensor_on("attn_sink", sinks, OUTPUT_DTYPES, "the queries", q.device)
        check_shape("attn_sink", sinks, q.shape[-2:-1], "one for each head")
    return sinks


def single_head(name: str, cache: Tensor, q: Tensor) -> Tensor:
    """[pages, P, D], from [pages, P, 1, D]."""
    check_operand(name, cache, FP8_OR_WIDER)
    check_device(name, cache.device, "q", q.device)
    check_rank(name, cache, 4)
    check_shape(name, cache, (*cache.shape[:2], 1, q.shape[-1]), "one head as wide as those of q")
    return cache[:, :, 0]


def plain_cache(cache: Tensor, scale_name: str, scale: Tensor | None) -> LatentCache:
    """For [pages, P, D]. Only FP8 has a scale."""
    factor = repeated_scale(scale_name, scale if cache.dtype in FP8_DTYPES else None, cache.device)
    return LatentCache(len(cache), cache.shape[1], lambda *at: rows_of(cache, *at).float() * factor)


def shuffled_cache(cache: Tensor, scale: Tensor | None, value_dim: int) -> LatentCache:
    """Each page holds its latents and then its other columns, each shuffled as a weight is."""
    (pages, size, depth), run = cache.shape, 16 // cache.element_size()
    if size % 16 or value_dim % run or depth % run:
        raise ValueError(
            f"kv_buffer must have whole tiles of 16 x {run} to be shuffled; got {size} x {depth}."
        )
    factor = repeated_scale(
        "kv_descale", scale if cache.dtype in FP8_DTYPES else None, cache.device
    )
    parts = [
        part.view(pages, size // 16, part.shape[1] // (size * run), 16, run).transpose(2, 3)
        for part in cache.flatten(1).split([size * value_dim, size * (depth - value_dim)], 1)
    ]

    def read(page: Tensor, place: Tensor) -> Tensor:
        rows = [rows_of(part, page, place // 16, place % 16).flatten(-2).float() for part in parts]
        return torch.cat(rows, -1) * factor

    return LatentCache(pages, size, read)


def grouped_cache(cache: Tensor, scales: Tensor) -> LatentCache:
    """For FP8 [slots, D], with a scale for each 64."""
    check_scale("kv_scale", scales, cache.device)
    if cache.shape[1] % 64 or scales.shape != (cache.shape[0], cache.shape[1] // 64):
        raise ValueError(
            "kv_scale must have one element, or one for each 64 of a cache of "
            f"{tuple(cache.shape)}; got {tuple(scales.shape)}."
        )
    return LatentCache(len(cache), 1, lambda slot, _: _scaled(rows_of(cache, slot), scales[slot]))


def v3_bytes(value_dim: int, rope_dim: int) -> int:
    return value_dim + value_dim // 128 * 4 + rope_dim * 2


def packed_v3_cache(cache: Tensor, value_dim: int) -> LatentCache:
    """A token's bytes are its codes, a float32 scale for each 128, and bfloat16 for RoPE."""
    dtype, first_rope = _codes_dtype(cache), v3_bytes(value_dim, 0)

    def read(page: Tensor, place: Tensor) -> Tensor:
        codes, scales, rope = cache.view(torch.uint8)[page, place].tensor_split(
            [value_dim, first_rope], -1
        )
        latents = _scaled(codes.view(dtype), scales.contiguous().view(torch.float32))
        return torch.cat([latents, rope.contiguous().view(torch.bfloat16).float()], -1)

    return LatentCache(len(cache), cache.shape[1], read)


def packed_v4_cache(cache: Tensor) -> LatentCache:
    """A page holds each token's 448 codes and 64 bfloat16, and then their E8M0 scales for 64."""
    (pages, size, _), dtype = cache.shape, _codes_dtype(cache)
    widths = V4_BYTES - _V4_SCALES, _V4_SCALES
    tokens, scales = cache.view(torch.uint8).flatten(1).split([size * each for each in widths], 1)

    def read(page: Tensor, place: Tensor) -> Tensor:
        codes, rope = tokens.view(pages, size, -1)[page, place].tensor_split([_V4_CODES], -1)
        factors = scales.view(pages, size, -1)[page, place][..., : _V4_CODES // 64].view(E8M0)
        latents = _scaled(codes.view(dtype), wide_scale(factors))
        return torch.cat([latents, rope.contiguous().view(torch.bfloat16).float()], -1)

    return LatentCache(pages, size, read)


def by_slot(cache: LatentCache) -> LatentCache:
    """The same keys, in pages of one."""
    size = cache.page_size
    return LatentCache(cache.pages * size, 1, lambda slot, _: cache.read(slot // size, slot % size))


def listed_keys(
    cache: LatentCache, names: tuple[str, str], bounds: Tensor, slots: Tensor, q: Tensor
) -> Keys:
    """A list of slots for each of `len(q)` sequences."""
    check_bounds(names[0], bounds, len(q), q.device)
    check_indices(names[1], slots, None, q.device)
    return Keys(by_slot(cache), slots, bounds[:-1], bounds.diff())


def tabled_keys(
    cache: LatentCache, names: tuple[str, str], table: Tensor, lengths: Tensor, q: Tensor
) -> Keys:
    check_tensor_on(names[0], table, INDEX_DTYPES, "q", q.device)
    check_rank(names[0], table, 2)
    check_shape(names[0], table, (len(q), table.shape[1]), "a row for each sequence")
    check_indices(names[1], lengths, len(q), q.device)
    starts = torch.arange(len(table), device=q.device) * table.shape[1]
    return Keys(cache, table.flatten(), starts, lengths.clamp(max=table.shape[1] * cache.page_size))


def _codes_dtype(cache: Tensor) -> torch.dtype:
    return fp8_dtype(cache.device) if cache.dtype == torch.uint8 else cache.dtype


def _scaled(codes: Tensor, scales: Tensor) -> Tensor:
    return (torch.unflatten(codes.float(), -1, (scales.shape[-1], -1)) * scales[..., None]).flatten(
        -2
    )
