"""Cases for the indexer: logits over contiguous and paged keys, and the cache's writer."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.check.cases.case import Case, card_dtypes, random_operand, random_values
from fp8kit.check.oracles import logits_oracle, oracle
from fp8kit.devices import Architecture
from fp8kit.formats import dtype_name
from fp8kit.ops.indexer.logits import mqa_logits, paged_mqa_logits
from fp8kit.ops.indexer.paged_cache import store_paged_keys
from fp8kit.plans.logits import Scoring, plan_logits
from fp8kit.plans.selection import Preference

LOGITS_BOUND = 1e-3

_WIDTH = 300  # two programs share it, and the second ends inside a tile
_STARTS, _ENDS = (-3, 70, 200, 131, 299), (_WIDTH + 9, 261, 200, 140, _WIDTH)
_MANY_LENGTHS = (2000, 0, 700, 1, *range(5, 600, 10))  # enough to be dealt programs by length


class _Kind(NamedTuple):
    """A usual shape, or one that takes a path of its own through the kernel."""

    dtype: torch.dtype
    heads: int = 64
    depth: int = 128
    page_size: int | None = None
    preshuffled: bool = False
    lengths: tuple[int, ...] = (_WIDTH - 7, 1)

    @property
    def name(self) -> str:
        layout = "contiguous" if self.page_size is None else f"pages of {self.page_size}"
        layout += ", preshuffled" * self.preshuffled
        layout += ", many sequences" * (self.lengths == _MANY_LENGTHS)
        return f"{layout}, {self.heads} heads of {self.depth}, {dtype_name(self.dtype)}"


def logits_cases(architecture: Architecture) -> Iterator[Case]:
    own, foreign, e5m2 = card_dtypes(architecture)
    for kind in (
        _Kind(own),
        _Kind(own, heads=32),
        _Kind(own, page_size=64),
        *[_Kind(own, page_size=64, lengths=_MANY_LENGTHS)] * (architecture.family == "hopper"),
        _Kind(foreign, heads=32, depth=256, page_size=16, preshuffled=True),
        _Kind(own, heads=130, depth=160),
        _Kind(e5m2, heads=5, depth=64, page_size=1),
        _Kind(own, heads=16, depth=99, page_size=3),
    ):
        paged = kind.page_size is not None
        run = functools.partial(_paged_error if paged else _contiguous_error, kind)
        byte_loads = kind.depth % 4 != 0
        suits_tma = kind.page_size in (None, 64) and kind.depth % 16 == 0 and not kind.preshuffled
        sizes = 1, 2, kind.heads, kind.depth, _WIDTH
        scoring = Scoring(*sizes, kind.dtype, kind.dtype, paged, byte_loads, suits_tma)
        plan = plan_logits(scoring, architecture, Preference()) if architecture.gpu else None
        yield Case("logits", kind.name, run, LOGITS_BOUND, plan)
    for page_size, depth, preshuffled in ((16, 128, True), (3, 99, False)):
        name = f"pages of {page_size}" + ", preshuffled" * preshuffled
        run = functools.partial(_store_error, own, page_size, depth, preshuffled)
        yield Case("store_paged_keys", name, run)


def _queries(kind: _Kind, count: int, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Their codes, the values of those, and their weights."""
    q = random_operand(kind.heads, kind.depth, kind.dtype, "tensor", device, 0, count).data
    return q, oracle.values(q), random_values((count, kind.heads), torch.float32, device)


def _indices(values: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, dtype=torch.int32, device=device)


def _contiguous_error(kind: _Kind, device: torch.device) -> float:
    q, values, weights = _queries(kind, len(_STARTS), device)
    k = random_operand(_WIDTH, kind.depth, kind.dtype, "row", device, seed=1)
    windows = _indices(_STARTS, device), _indices(_ENDS, device)
    expected = logits_oracle.logits(values, oracle.values(k), weights, *windows)
    return logits_oracle.error(mqa_logits(q, k, weights, *windows), expected)


def _paged_error(kind: _Kind, device: torch.device) -> float:
    """Two queries for each sequence. One page number is negative, and one is past the cache."""
    assert kind.page_size is not None
    count, width = len(kind.lengths), kind.lengths[0] + 7
    q, values, weights = _queries(kind, 2 * count, device)
    pages = width // kind.page_size + 1
    k = random_operand(kind.page_size, kind.depth, kind.dtype, "row", device, 1, pages)
    cache = logits_oracle.cache_of(k.data, k.scale[..., 0], kind.preshuffled)
    table = torch.arange(pages - 1, -1, -1, dtype=torch.int32, device=device).repeat(count, 1)
    table[0, 1], table[0, 3] = -1, pages
    rest = weights, _indices(kind.lengths, device), table, width
    expected = logits_oracle.paged_logits(values.unflatten(0, (-1, 2)), oracle.values(k), *rest)
    found = paged_mqa_logits(q.unflatten(0, (-1, 2)), cache, *rest, preshuffled=kind.preshuffled)
    return logits_oracle.error(found, expected)


def _store_error(
    dtype: torch.dtype, page_size: int, depth: int, preshuffled: bool, device: torch.device
) -> float:
    """The share of wrong bytes in a cache of three pages. Two of the slots are not in it."""
    count = 3 * page_size
    keys = random_values((count, depth), torch.bfloat16, torch.device("cpu"))
    slots = torch.arange(count - 1, -1, -1)
    values = oracle.quantized_values(keys, dtype, 1, depth)
    scales = keys.float().abs().amax(1) / oracle.top_of(dtype)
    codes = (values / scales[:, None]).float().to(dtype).view(torch.uint8)
    slots[1], slots[4] = -1, count
    codes[[1, 4]], scales[[1, 4]] = 0, 0
    expected = logits_oracle.cache_of(
        codes.flip(0).view(3, page_size, depth), scales.flip(0).view(3, page_size), preshuffled
    )
    cache = torch.zeros_like(expected, device=device)
    store_paged_keys(keys.to(device), cache, slots.to(device), dtype, preshuffled=preshuffled)
    return float((cache.cpu() != expected).double().mean())
