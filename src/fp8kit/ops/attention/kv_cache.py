"""KVCache: keys and values as FP8 codes and scales, in pages."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fp8kit.backends import backend_for
from fp8kit.backends.attention import KVPages
from fp8kit.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    check_distinct_elements,
    check_shape,
    check_tensor,
    check_tensor_on,
    is_integer,
)
from fp8kit.devices import format_on
from fp8kit.encoding import is_usable_scale
from fp8kit.formats import FP8_DTYPES
from fp8kit.ops.attention.checks import check_axes, check_head_size
from fp8kit.runtime import operator, replayed

_StaticScale = Tensor | float


class KVCache:
    """Each token and head has scales of its own, unless static ones are given.

    `keys` and `values` are [pages, page_size, heads, head_dim]. `key_scales` and `value_scales` are
    float32, of [pages, page_size, heads], or if they are static of [heads] or []. `key_center`,
    [heads, head_dim], is taken from every key before it is rounded; results allow for that.

    `key_scale` and `value_scale` give static scales, as a number or one for each head, and larger
    values then saturate. A `key_center` is a typical key for each head, and must not change while
    the cache is in use. `value_dim` is the size of the values' heads, if it is not `head_dim`. Any
    page size works, and multiples of 64 are the fastest.

    `nbytes` is 0.52 of a bf16 cache's with heads of 128, 0.53 with 64, and 0.5 with static scales.
    """

    def __init__(
        self,
        pages: int,
        page_size: int,
        heads: int,
        head_dim: int,
        *,
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        value_dim: int | None = None,
        key_scale: _StaticScale | None = None,
        value_scale: _StaticScale | None = None,
        key_center: Tensor | None = None,
    ) -> None:
        value_dim = head_dim if value_dim is None else value_dim
        _check_size("pages", pages, least=0)
        sizes = {"page_size": page_size, "heads": heads, "head_dim": head_dim}
        for name, size in (*sizes.items(), ("value_dim", value_dim)):
            _check_size(name, size, least=1)
        check_head_size("the keys", head_dim)
        check_head_size("the values", value_dim)
        device = torch.empty(0, device=device).device
        dtype = format_on(device, dtype).dtype

        def zeros(kind: torch.dtype, *shape: int) -> Tensor:
            return torch.zeros(pages, heads, *shape, dtype=kind, device=device)

        # A head's part of a page is contiguous, along the axis that its product sums over.
        keys = zeros(dtype, page_size, head_dim).permute(0, 2, 1, 3)
        values = zeros(dtype, value_dim, page_size).permute(0, 3, 1, 2)
        scales = [
            zeros(torch.float32, page_size).mT
            if given is None
            else _static_scale(name, given, heads, device)
            for name, given in (("key_scale", key_scale), ("value_scale", value_scale))
        ]
        self._hold(keys, values, *scales, key_center=key_center)

    @classmethod
    def wrap(
        cls,
        keys: Tensor,
        values: Tensor,
        key_scales: Tensor,
        value_scales: Tensor,
        *,
        key_center: Tensor | None = None,
    ) -> KVCache:
        """A cache in these tensors, which may have any strides. Nothing is copied.

        The format is read from the type, so view bytes as the format that wrote them. fp8kit's own
        cache keeps a value's tokens contiguous, which reads faster.
        """
        cache = cls.__new__(cls)
        cache._hold(keys, values, key_scales, value_scales, key_center=key_center)
        return cache

    def _hold(self, *parts: Tensor, key_center: Tensor | None) -> None:
        self.keys, self.values, self.key_scales, self.value_scales = parts
        self.key_center = key_center
        checked_pages(*self.parts())

    def parts(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor | None]:
        return self.keys, self.values, self.key_scales, self.value_scales, self.key_center

    @property
    def nbytes(self) -> int:
        return sum(each.nbytes for each in self.parts() if each is not None)

    def store(self, k: Tensor, v: Tensor, slots: Tensor) -> None:
        """Quantise `k` and `v`, [T, heads, D]. No two tokens may share a slot.

        Token i goes to place `slots[i] % page_size` of page `slots[i] // page_size`, or nowhere if
        that is negative or past the cache.
        """
        _store(k, v, slots, *self.parts())

    def __repr__(self) -> str:
        names = "pages", "page_size", "heads", "head_dim"
        sizes = "".join(f"{name}={n}, " for name, n in zip(names, self.keys.shape, strict=True))
        return f"KVCache({sizes}dtype={self.keys.dtype}, device='{self.keys.device}')"


def checked_pages(
    keys: Tensor, values: Tensor, key_scales: Tensor, value_scales: Tensor, center: Tensor | None
) -> KVPages:
    """With a scale for each token and head, by repeating static ones."""
    check_tensor("keys", keys, FP8_DTYPES)
    check_tensor_on("values", values, (keys.dtype,), "keys", keys.device)
    for name, codes in (("keys", keys), ("values", values)):
        check_axes(name, codes, "pages, page_size, heads, head_dim")
        check_head_size(name, codes.shape[3])
    places = keys.shape[:3]
    check_shape("values", values, (*places, values.shape[3]), "with the pages and heads of keys")
    if not (places[1] and places[2]):
        raise ValueError(f"keys must have a place and a head in each page; got {tuple(places)}.")
    for name, scales in (("key_scales", key_scales), ("value_scales", value_scales)):
        check_tensor_on(name, scales, (torch.float32,), "keys", keys.device)
        if scales.ndim > 1 or scales.numel() != 1:
            needed = places[2:] if scales.ndim == 1 else places
            check_shape(name, scales, needed, "one for each token and head, for each head, or one")
    if center is not None:
        check_tensor_on("key_center", center, FLOAT_DTYPES, "keys", keys.device)
        check_shape("key_center", center, keys.shape[2:], "a key for each head")
    return KVPages(keys, values, key_scales.expand(places), value_scales.expand(places), center)


def _check_size(name: str, size: int, least: int) -> None:
    if not is_integer(size):
        raise TypeError(f"{name} must be an integer; got {type(size).__name__}.")
    if size < least:
        raise ValueError(f"{name} must be at least {least}; got {size}.")


def _static_scale(name: str, given: _StaticScale, heads: int, device: torch.device) -> Tensor:
    if isinstance(given, bool) or not isinstance(given, (int, float)):
        check_tensor(name, given, FLOAT_DTYPES)
    scale = torch.as_tensor(given, dtype=torch.float32).detach().flatten()
    if len(scale) not in (1, heads):
        raise ValueError(f"{name} must be one number, or one for each head; got {len(scale)}.")
    if not is_usable_scale(scale).all():
        raise ValueError(f"{name} must be positive and finite; got {scale.tolist()}.")
    return scale.to(device, copy=True).squeeze(0)


@replayed
def _store(k: Tensor, v: Tensor, slots: Tensor, *parts: Any) -> None:
    pages = checked_pages(*parts)
    for name, x, codes, scales in (("k", k, parts[0], parts[2]), ("v", v, parts[1], parts[3])):
        check_tensor_on(name, x, FLOAT_DTYPES, "the cache", codes.device)
        check_axes(name, x, "T, heads, D")
        check_shape(name, x, (k.shape[0], *codes.shape[2:]), "with the cache's heads")
        for each in (codes, scales):
            check_distinct_elements("a cache that is written to", each)
    check_tensor_on("slots", slots, INDEX_DTYPES, "the cache", pages.keys.device)
    check_shape("slots", slots, k.shape[:1], "one for each token")
    _store_kv(parts[:4], pages.key_center, k, v, slots)


@operator
def _store_kv(
    out: tuple[Tensor, Tensor, Tensor, Tensor],
    key_center: Tensor | None,
    k: Tensor,
    v: Tensor,
    slots: Tensor,
) -> Iterator[None]:
    yield None
    backend = backend_for(k.device)
    if k.shape[0] and out[0].shape[0]:
        are_static = out[2].ndim < 3, out[3].ndim < 3
        backend.store_kv(k, v, slots, checked_pages(*out, key_center), are_static)
