"""store_paged_keys, and the checks of a paged cache."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit import preshuffle
from fp8kit.backends.keys import SCALE_BYTES, keys_in_cache
from fp8kit.checks import FLOAT_DTYPES, INDEX_DTYPES, check_device, check_shape, check_tensor
from fp8kit.devices import format_on
from fp8kit.ops.dispatch import backend_for, detached, is_traced, on_device
from fp8kit.recipes import ScaleLimits


def store_paged_keys(
    keys: Tensor,
    cache: Tensor,
    slots: Tensor,
    dtype: torch.dtype | None,
    *,
    pow2: bool = False,
    preshuffled: bool = False,
) -> None:
    """Quantise `keys`, [T, D], by row as `quantize` does, and write them into `cache`.

    `cache` is uint8 [pages, P, 1, D + 4]. Key i goes to place `slots[i] % P` of page
    `slots[i] // P`, or nowhere if that is negative or past the cache. No two may share a slot.
    """
    check_tensor("keys", keys, FLOAT_DTYPES)
    if keys.ndim != 2:
        raise ValueError(f"keys must have shape (T, D); got {tuple(keys.shape)}.")
    check_cache("cache", cache, "keys", keys, preshuffled)
    check_tensor("slots", slots, INDEX_DTYPES)
    check_device("slots", slots.device, "keys", keys.device)
    check_shape("slots", slots, keys.shape[:1], "one for each key")
    fmt = format_on(keys.device, dtype)
    run = _traced_store if is_traced(keys, cache, slots) else _store
    run(detached(keys), cache, slots, fmt.dtype, pow2, preshuffled)


def check_cache(
    name: str, cache: Tensor, other_name: str, other: Tensor, preshuffled: bool
) -> None:
    """`other` has the cache's device, and its head size as its last axis."""
    check_tensor(name, cache, (torch.uint8,))
    check_device(name, cache.device, other_name, other.device)
    depth = other.shape[-1]
    entry_bytes = depth + SCALE_BYTES
    if cache.ndim != 4 or cache.shape[1] == 0 or cache.shape[2:] != (1, entry_bytes):
        raise ValueError(
            f"{name} must have shape (pages, P, 1, {entry_bytes}) with P of 1 or more: each key "
            f"takes {depth} codes and a float32 scale. Got {tuple(cache.shape)}."
        )
    page_size, (page_stride, key_stride, _, byte_stride) = cache.shape[1], cache.stride()
    gaps = byte_stride != 1 or (page_size > 1 and key_stride != entry_bytes)
    if gaps or (cache.shape[0] > 1 and page_stride < page_size * entry_bytes):
        raise ValueError(
            f"{name} must have contiguous pages that do not overlap, though padding may lie "
            f"between them; got strides {cache.stride()} for shape {tuple(cache.shape)}."
        )
    if preshuffled and (page_size % preshuffle.TILE or depth % preshuffle.TILE):
        raise ValueError(
            f"a preshuffled {name} needs a page size and a head size that are multiples of "
            f"{preshuffle.TILE}; got {page_size} and {depth}."
        )


def _store(
    keys: Tensor, cache: Tensor, slots: Tensor, dtype: torch.dtype, pow2: bool, preshuffled: bool
) -> None:
    backend = backend_for(keys.device)
    if len(keys) and len(cache):
        with on_device(keys.device):
            stored = keys_in_cache(cache, dtype, preshuffled)
            backend.store_keys(keys, slots, stored, ScaleLimits(pow2))


_traced_store = torch.library.custom_op("fp8kit::store_paged_keys", _store, mutates_args=["cache"])
