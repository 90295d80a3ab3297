"""store_paged_keys: keys, quantised into the pages that `paged_mqa_logits` reads."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from fp8kit.backends import backend_for
from fp8kit.backends.keys import keys_in_cache
from fp8kit.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_shape,
    check_tensor,
    check_tensor_on,
)
from fp8kit.devices import format_on
from fp8kit.ops.indexer.checks import check_cache
from fp8kit.runtime import operator, replayed
from fp8kit.scales import Scaling


@replayed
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

    That is not checked, since it would wait for the device. The cache does not record its format or
    layout, so read it with those that wrote it. The layout is that of AITER, DeepGEMM and vLLM:
    despite the shape, a page holds all its codes and then all its scales, and padding may lie
    between pages. For the key at place s, these are the bytes in its page:

        code d               s * D + d
        code d, preshuffled  s // 16 * 16 * D + d // 16 * 256 + s % 16 * 16 + d % 16
        its float32 scale    P * D + 4 * s

    With `preshuffled`, P and D are multiples of 16.
    """
    check_tensor("keys", keys, FLOAT_DTYPES)
    if keys.ndim != 2:
        raise ValueError(f"keys must have shape (T, D); got {tuple(keys.shape)}.")
    check_cache("cache", cache, "keys", keys, preshuffled)
    check_tensor_on("slots", slots, INDEX_DTYPES, "keys", keys.device)
    check_shape("slots", slots, keys.shape[:1], "one for each key")
    scaling = Scaling(format_on(keys.device, dtype).dtype, "row", bool(pow2))
    _store_keys(cache, keys, slots, scaling, bool(preshuffled))


@operator
def _store_keys(
    out: Tensor, keys: Tensor, slots: Tensor, scaling: Scaling, preshuffled: bool
) -> Iterator[None]:
    yield None
    backend = backend_for(keys.device)
    if keys.shape[0] and out.shape[0]:
        backend.store_keys(keys, slots, keys_in_cache(out, scaling.dtype, preshuffled), scaling)
