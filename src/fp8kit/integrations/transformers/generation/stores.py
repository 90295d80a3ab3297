"""One layer's keys and values for a batch of sequences, at addresses that a graph can keep.

Each sequence has the same number of pages. With a window they are a ring, just longer than it.
"""

from __future__ import annotations

import abc
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from fp8kit.backends.attention import CENTER_SAMPLES
from fp8kit.blocks import ceil_div
from fp8kit.encoding import decode
from fp8kit.ops.attention.kv_cache import KVCache
from fp8kit.ops.attention.paged import paged_attention

PAGE = 64
_TABLE_ALIGNMENT = 16  # or Triton would compile again for another number of pages
_FEWEST_KEYS_FOR_A_CENTER, _CONSTANT = 4, 3  # a channel's median, over its spread


class Layout(NamedTuple):
    batch: int
    capacity: int  # positions, in whole pages
    window: int | None
    heads: int
    depth: int
    width: int
    dtype: torch.dtype  # that the model computes in
    device: torch.device

    @property
    def pages(self) -> int:
        """Of one sequence. A ring's spare page lets the last tokens be taken back."""
        most = math.inf if self.window is None else ceil_div(self.window, PAGE) + 1
        return int(min(self.capacity // PAGE, most))

    @property
    def places(self) -> int:
        return self.pages * PAGE

    def slots(self, positions: Tensor) -> Tensor:
        """[B, S] for positions of [S], or of [B, S]."""
        rows = torch.arange(self.batch, device=self.device)[:, None]
        return rows * self.places + positions % self.places


class Store(abc.ABC):
    def __init__(self, layout: Layout) -> None:
        self.layout = layout

    @abc.abstractmethod
    def parts(self) -> list[Tensor]:
        """Each is [B, pages, PAGE, heads, ...]."""

    @abc.abstractmethod
    def begin(self, k: Tensor) -> None:
        """Before a prompt's keys, [B, S, heads, D], take the place of all that it holds."""

    @abc.abstractmethod
    def write(self, k: Tensor, v: Tensor, slots: Tensor) -> None:
        """Of [tokens, heads, D]."""

    @abc.abstractmethod
    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        """[B, heads, S, D] in the model's type."""

    @abc.abstractmethod
    def attend(self, q: Tensor, starts: Tensor, lengths: Tensor, options: dict[str, Any]) -> Tensor:
        """For the last token of each sequence, [B, H, D]."""

    def resized(self, capacity: int, rows: Tensor | None = None) -> Store:
        """A copy with no less room, of these sequences or of all."""
        batch = self.layout.batch if rows is None else len(rows)
        with torch.inference_mode(False):
            other = type(self)(self.layout._replace(batch=batch, capacity=capacity))
        other.take(self, rows)
        return other

    def take(self, source: Store, rows: Tensor | None) -> None:
        for own, given in zip(self.parts(), source.parts(), strict=True):
            own[:, : given.shape[1]] = given if rows is None else given[rows]

    def _gathered(self, slots: Tensor) -> list[Tensor]:
        page, place = slots // PAGE, slots % PAGE
        return [each.flatten(0, 1)[page, place].transpose(1, 2) for each in self.parts()]


class Fp8Store(Store):
    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        batch, capacity, _, heads, depth, width, _, device = layout
        self.center = torch.zeros(heads, depth, device=device)
        self.cache = KVCache(
            batch * layout.pages,
            PAGE,
            heads,
            depth,
            device=device,
            value_dim=width,
            key_center=self.center,
        )
        entries = torch.arange(
            ceil_div(capacity // PAGE, _TABLE_ALIGNMENT) * _TABLE_ALIGNMENT, device=device
        )
        self.table = (layout.slots(entries * PAGE) // PAGE).int()[:, : capacity // PAGE]

    def parts(self) -> list[Tensor]:
        cache, sizes = self.cache, (self.layout.batch, self.layout.pages)
        codes = (each.view(torch.uint8) for each in (cache.keys, cache.values))
        return [each.unflatten(0, sizes) for each in (*codes, cache.key_scales, cache.value_scales)]

    def begin(self, k: Tensor) -> None:
        """Only channels that are nearly constant get a center, since the others turn with RoPE.

        Most queries weigh the first key most, so a center goes halfway to it, but not past 0.
        """
        sample = k[:, :: ceil_div(k.shape[1], CENTER_SAMPLES)].flatten(0, 1).float()
        median, first = sample.median(0).values, k[:, 0].float().median(0).values.nan_to_num()
        is_constant = median.abs() > _CONSTANT * (sample - median).abs().median(0).values
        center = (median + first.clamp(median.clamp(max=0), median.clamp(min=0))) / 2
        self.center.copy_(center.where(is_constant & (k.shape[1] >= _FEWEST_KEYS_FOR_A_CENTER), 0))

    def write(self, k: Tensor, v: Tensor, slots: Tensor) -> None:
        self.cache.store(k, v, slots)

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        k, v, *scales = self._gathered(slots)
        k, v = (
            decode(codes.view(self.cache.keys.dtype)) * scale[..., None]
            for codes, scale in zip((k, v), scales, strict=True)
        )
        return (k + self.center[:, None]).to(self.layout.dtype), v.to(self.layout.dtype)

    def attend(self, q: Tensor, starts: Tensor, lengths: Tensor, options: dict[str, Any]) -> Tensor:
        options = options | {"window": self.layout.window, "key_starts": starts}
        return paged_attention(q[:, None], self.cache, lengths, self.table, **options)[:, 0]

    def take(self, source: Store, rows: Tensor | None) -> None:
        assert isinstance(source, Fp8Store)
        super().take(source, rows)
        self.center.copy_(source.center)

    def __reduce__(self) -> tuple[Any, ...]:
        """As bytes, since plain pickle cannot load an FP8 tensor."""
        return _restored, (self.layout, self.center, *self.parts())


@torch.inference_mode(False)
def _restored(layout: Layout, *parts: Tensor) -> Fp8Store:
    store = Fp8Store(layout._replace(device=parts[0].device))
    for own, given in zip((store.center, *store.parts()), parts, strict=True):
        own.copy_(given)
    return store


class FloatStore(Store):
    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        batch, _, _, heads, depth, width, dtype, device = layout
        self.keys, self.values = (
            torch.zeros(batch, heads, layout.places, size, dtype=dtype, device=device)
            for size in (depth, width)
        )

    def parts(self) -> list[Tensor]:
        return [each.transpose(1, 2).unflatten(1, (-1, PAGE)) for each in (self.keys, self.values)]

    def begin(self, k: Tensor) -> None:
        for each in (self.keys, self.values):
            each.zero_()  # a mask would not hide an earlier NaN

    def write(self, k: Tensor, v: Tensor, slots: Tensor) -> None:
        rows, places = slots // self.layout.places, slots % self.layout.places
        self.keys[rows, :, places], self.values[rows, :, places] = k.detach(), v.detach()

    def read(self, slots: Tensor) -> tuple[Tensor, Tensor]:
        places = slots[0] % self.layout.places
        return self.keys[:, :, places], self.values[:, :, places]

    def attend(self, q: Tensor, starts: Tensor, lengths: Tensor, options: dict[str, Any]) -> Tensor:
        places, heads = self.layout.places, self.layout.heads
        ages = (lengths[:, None] - 1 - torch.arange(places, device=q.device)) % places
        is_seen = ages < (lengths - starts).clamp(max=self.layout.window or places)[:, None]
        q, is_seen = q.unflatten(1, (heads, -1)), is_seen[:, None, None]
        scale, cap, sinks = options["scale"], options["softcap"], options["sinks"]
        if cap is None and sinks is None:
            result = scaled_dot_product_attention(q, self.keys, self.values, is_seen, scale=scale)
            return result.flatten(1, 2)
        scores = q.float() @ self.keys.mT.float() * scale
        scores = scores if cap is None else (scores / cap).tanh() * cap
        scores = scores.masked_fill(~is_seen, -math.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks.view(heads, -1, 1).expand(len(q), -1, -1, 1)], 3)
        weights: Tensor = scores.softmax(3)[..., :places].to(q.dtype)
        return (weights @ self.values).flatten(1, 2)
