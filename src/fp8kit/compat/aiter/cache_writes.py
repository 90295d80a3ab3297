"""Storing tokens at their slots, in any of the orders that AITER's caches have."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.backends.arguments import as_integers
from fp8kit.checks import INDEX_DTYPES, check_device, check_tensor_on
from fp8kit.compat.aiter.operands import check_rank
from fp8kit.compat.arguments import FP8_OR_WIDER, check_operand, single_scale
from fp8kit.compat.epilogue import finish


class Slots(NamedTuple):
    """A view of a cache. Its first `axes` count the slots, and the others hold a token."""

    name: str
    view: Tensor
    axes: int

    def check(self, heads: int, depth: int) -> Slots:
        token = self.view.shape[self.axes :]
        if not token or token[0] != heads or math.prod(token[1:]) != depth:
            raise ValueError(
                f"{self.name} must hold {heads} heads of {depth} in each slot; got {tuple(token)}."
            )
        return self

    def store(self, values: Tensor, scale: Tensor | None, slots: Tensor) -> Tensor:
        """Stores `values / scale`, and returns that in the cache's type."""
        store(self.view, self.axes, new := rounded(values, scale, self.view.dtype), slots)
        return new


def paged(name: str, cache: Tensor, order: str, device: torch.device) -> Slots:
    """`order` names the axes: pages, tiles and slots in a page, heads, and parts of a head."""
    check_operand(name, cache, FP8_OR_WIDER)
    check_device(name, cache.device, "the tokens", device)
    check_rank(name, cache, len(order))
    axes = [order.index(axis) for axis in "ptshdx" if axis in order]
    return Slots(name, cache.permute(axes), len([axis for axis in order if axis in "pts"]))


def tiled_pair(
    names: tuple[str, str], keys: Tensor, values: Tensor, device: torch.device
) -> tuple[Slots, Slots]:
    """Keys [pages, heads, D / x, P, x], and values [pages, heads, P / x, D, x] or without x."""
    order = "phds" if getattr(values, "ndim", 0) == 4 else "phtds"
    return paged(names[0], keys, "phdsx", device), paged(names[1], values, order, device)


def checked_slots(name: str, slots: Tensor, count: int, device: torch.device) -> Tensor:
    """Those of the first `count` tokens."""
    check_tensor_on(name, slots, INDEX_DTYPES, "the tokens", device)
    if slots.ndim != 1 or len(slots) < count:
        raise ValueError(f"{name} must have a slot for {count} tokens; got {tuple(slots.shape)}.")
    return slots[:count]


def static_scale(name: str, scale: Tensor | None, device: torch.device) -> Tensor | None:
    """One element, which may be on the host: a kernel then takes it as a number."""
    return single_scale(name, scale, scale.device if getattr(scale, "is_cpu", False) else device)  # type: ignore[union-attr]


def rounded(values: Tensor, scale: Tensor | None, dtype: torch.dtype) -> Tensor:
    """`values / scale`, which saturates in FP8."""
    return finish(values if scale is None else values.float() / scale, dtype, None, False)


def store(cache: Tensor, axes: int, rows: Tensor, slots: Tensor) -> None:
    """Row i goes to `slots[i]`, counted over the first `axes`, or nowhere if there is no such."""
    room = math.prod(cache.shape[:axes])
    if not (len(slots) and room):
        return
    # A row without a slot repeats one that has one. If none has, slot 0 keeps what it holds.
    has_slot = (slots >= 0) & (slots < room)
    chosen = torch.arange(len(slots), device=slots.device).where(has_slot, has_slot.int().argmax())
    slots = (slots * has_slot)[chosen].long()
    at = tuple(
        [slots // math.prod(cache.shape[i + 1 : axes]) % cache.shape[i] for i in range(axes)]
    )
    target = as_integers(cache)
    old = target[at]
    target[at] = as_integers(rows)[chosen].reshape(old.shape).where(has_slot.any(), old)
