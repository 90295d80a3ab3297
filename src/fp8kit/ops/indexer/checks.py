"""Checks of the indexer's queries, keys and paged cache."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit import preshuffle
from fp8kit.backends.keys import SCALE_BYTES
from fp8kit.checks import INDEX_DTYPES, OUTPUT_DTYPES, check_device, check_shape, check_tensor_on
from fp8kit.ops.gemm.checks import check_codes
from fp8kit.tensor import QTensor

_MOST_KEYS = 2**30  # kernels count keys in 32 bits, and add to the count


class Names(NamedTuple):
    """What errors call the arguments, so that an adapter can use its library's words."""

    q: str = "q"
    k: str = "k"
    starts: str = "starts"
    ends: str = "ends"
    cache: str = "cache"
    lengths: str = "lengths"
    block_table: str = "block_table"
    max_length: str = "max_length"


def check_contiguous_call(
    q: Tensor, k: QTensor | Tensor, weights: Tensor, starts: Tensor, ends: Tensor, names: Names
) -> None:
    _check_queries(names.q, q, "SHD")
    check_device(names.k, k.device, names.q, q.device)
    if k.ndim != 2 or k.shape[1] != q.shape[2] or k.shape[0] > _MOST_KEYS:
        raise ValueError(
            f"{names.k} must have shape (T, {q.shape[2]}), with the head size of {names.q} and at "
            f"most 2^30 keys; got {tuple(k.shape)}."
        )
    _check_weights(weights, q.shape[:2], names.q, q)
    for name, bound in ((names.starts, starts), (names.ends, ends)):
        check_tensor_on(name, bound, INDEX_DTYPES, names.q, q.device)
        check_shape(name, bound, q.shape[:1], "one for each query")


def check_paged_call(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    max_length: int,
    preshuffled: bool,
    names: Names,
) -> None:
    _check_queries(names.q, q, "BnHD")
    sequences, queries, heads, _ = q.shape
    check_cache(names.cache, cache, names.q, q, preshuffled)
    unfolded = isinstance(weights, Tensor) and weights.ndim == 3
    _check_weights(weights, q.shape[:3] if unfolded else (sequences * queries, heads), names.q, q)
    check_tensor_on(names.lengths, lengths, INDEX_DTYPES, names.q, q.device)
    check_shape(names.lengths, lengths, (sequences,), "one for each sequence")
    check_tensor_on(names.block_table, block_table, INDEX_DTYPES, names.q, q.device)
    if block_table.ndim != 2 or block_table.shape[0] != sequences:
        raise ValueError(
            f"{names.block_table} must have shape ({sequences}, pages of a sequence); "
            f"got {tuple(block_table.shape)}."
        )
    if isinstance(max_length, bool) or not isinstance(max_length, (int, torch.SymInt)):
        raise TypeError(
            f"{names.max_length} must be an int, since it is the width of the result; "
            f"got {type(max_length).__name__}."
        )
    if not 0 <= max_length <= _MOST_KEYS:
        raise ValueError(f"{names.max_length} must be from 0 to 2^30; got {max_length}.")


def check_cache(
    name: str, cache: Tensor, other_name: str, other: Tensor, preshuffled: bool
) -> None:
    """`other` has the cache's device, and its head size as its last axis."""
    check_tensor_on(name, cache, (torch.uint8,), other_name, other.device)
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


def _check_queries(name: str, q: Tensor, axes: str) -> None:
    if isinstance(q, QTensor):
        raise TypeError(
            f"{name} must be an FP8 tensor; got a QTensor. Quantise it by row, pass its data, and "
            "multiply weights by its scale."
        )
    check_codes(name, q)
    if q.ndim != len(axes):
        raise ValueError(f"{name} must have shape ({', '.join(axes)}); got {tuple(q.shape)}.")


def _check_weights(weights: Tensor, shape: tuple[int, ...], q_name: str, q: Tensor) -> None:
    check_tensor_on("weights", weights, OUTPUT_DTYPES, q_name, q.device)
    check_shape("weights", weights, shape, "one for each head of each query")
