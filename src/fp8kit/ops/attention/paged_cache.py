"""store_paged_keys: keys, quantised into the pages that `paged_mqa_logits` reads."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.backends.keys import keys_in_cache
from fp8kit.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_shape,
    check_tensor,
    check_tensor_on,
)
from fp8kit.devices import format_on
from fp8kit.ops.attention.indexer_checks import check_cache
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
    check_tensor_on("slots", slots, INDEX_DTYPES, "keys", keys.device)
    check_shape("slots", slots, keys.shape[:1], "one for each key")
    fmt = format_on(keys.device, dtype)
    run = _traced_store if is_traced(keys, cache, slots) else _store
    run(detached(keys), cache, slots, fmt.dtype, pow2, preshuffled)


def _store(
    keys: Tensor, cache: Tensor, slots: Tensor, dtype: torch.dtype, pow2: bool, preshuffled: bool
) -> None:
    backend = backend_for(keys.device)
    if len(keys) and len(cache):
        with on_device(keys.device):
            stored = keys_in_cache(cache, dtype, preshuffled)
            backend.store_keys(keys, slots, stored, ScaleLimits(pow2))


_traced_store = torch.library.custom_op("fp8kit::store_paged_keys", _store, mutates_args=["cache"])
