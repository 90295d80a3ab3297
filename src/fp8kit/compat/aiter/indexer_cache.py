"""Writing and reading the indexer's paged keys. A cache is [pages, P, D + 4], in bytes or FP8."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.checks import INDEX_DTYPES, check_tensor, check_tensor_on
from fp8kit.compat.aiter.operands import check_rank
from fp8kit.compat.aiter.sequences import check_bounds, owners
from fp8kit.devices import fp8_dtype
from fp8kit.formats import FP8_DTYPES
from fp8kit.ops.indexer.checks import check_cache
from fp8kit.ops.indexer.paged_cache import store_paged_keys

_CODES = (*FP8_DTYPES, torch.uint8)
_TILE = 16


def indexer_k_quant_and_cache(
    k: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    quant_block_size: int,
    scale_fmt: str | None,
    preshuffle: bool = False,
) -> None:
    """`fp8kit.store_paged_keys`. With `scale_fmt="ue8m0"` the scales are powers of two.

    Each key has one scale, by fp8kit's rule: no floor, and 224 in E4M3FNUZ.
    """
    cache = _as_bytes(kv_cache)
    if quant_block_size != cache.shape[3] - 4:
        raise ValueError(
            f"quant_block_size must be the length of a key, {cache.shape[3] - 4}, which has one "
            f"scale; got {quant_block_size!r}."
        )
    dtype = kv_cache.dtype if kv_cache.dtype in FP8_DTYPES else fp8_dtype(cache.device)
    if isinstance(k, Tensor) and isinstance(slot_mapping, Tensor) and k.ndim == 2:
        k = k[: slot_mapping.numel()]  # vLLM pads the keys, but not their slots
    pow2 = scale_fmt == "ue8m0"
    store_paged_keys(k, cache, slot_mapping, dtype, pow2=pow2, preshuffled=preshuffle)


def cp_gather_indexer_k_quant_cache(
    kv_cache: Tensor,
    dst_k: Tensor,
    dst_scale: Tensor,
    block_table: Tensor,
    cu_seq_lens: Tensor,
    preshuffle: bool = False,
) -> None:
    """Copies each sequence's keys to its rows of `dst_k`, and their scales to `dst_scale`.

    It is plain PyTorch.
    """
    cache = _as_bytes(kv_cache)
    check_tensor("dst_k", dst_k, _CODES)
    check_rank("dst_k", dst_k, 2)
    check_cache("kv_cache", cache, "dst_k", dst_k, preshuffle)
    check_tensor_on("dst_scale", dst_scale, (torch.float32, *_CODES), "dst_k", dst_k.device)
    check_tensor_on("block_table", block_table, INDEX_DTYPES, "dst_k", dst_k.device)
    check_rank("block_table", block_table, 2)
    check_bounds("cu_seq_lens", cu_seq_lens, block_table.shape[0], dst_k.device)
    (count, depth), (pages, size) = dst_k.shape, cache.shape[:2]
    if dst_scale.numel() * dst_scale.element_size() != 4 * count or not dst_scale.is_contiguous():
        raise ValueError(
            f"dst_scale must be contiguous, with a float32 for each of {count} keys; "
            f"got {dst_scale.dtype} of shape {tuple(dst_scale.shape)}."
        )
    if count == 0:
        return

    sequence, place, is_used = owners(cu_seq_lens, count)
    place = place * is_used
    page, slot = block_table[sequence, place // size].long() * is_used, place % size
    codes, scales = cache.flatten(1).split([size * depth, size * 4], 1)
    if preshuffle:
        tiles = codes.view(pages, size // _TILE, depth // _TILE, _TILE, _TILE)
        keys = tiles[page, slot // _TILE, :, slot % _TILE].flatten(1)
    else:
        keys = codes.view(pages, size, depth)[page, slot]
    for out, found in ((dst_k, keys), (dst_scale, scales.view(pages, size, 4)[page, slot])):
        target = out.view(torch.uint8).view(found.shape)
        target.copy_(found.where(is_used[:, None], target))


def _as_bytes(cache: Tensor) -> Tensor:
    check_tensor("kv_cache", cache, _CODES)
    cache = cache.unsqueeze(2) if cache.ndim == 3 else cache
    check_rank("kv_cache", cache, 4)
    return cache.view(torch.uint8)
