"""A store as a layer of transformers' `DynamicCache`, which any model's own code can use too."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from fp8kit.blocks import ceil_div
from fp8kit.integrations.transformers.generation.stores import PAGE, Layout, Store

_GROWTH = 8  # a full store grows by at least this part of its length


def _float_tensor(name: str) -> property:
    """A user may change what they take from a cache, so from then on it holds their floats."""
    return property(
        lambda layer: getattr(layer.to_floats(), name) if layer.length else None,
        lambda layer, value: setattr(layer.to_floats(), name, value),
    )


class StoredLayer(CacheLayerMixin):
    """`room` is the number of tokens that are expected after those that are written."""

    is_croppable, supports_early_init = True, False

    def __init__(self, kind: type[Store], window: int | None = None, room: int = 0) -> None:
        self.kind, self.room = kind, room
        self.sliding_window, self.is_sliding = window, bool(window)
        self.store: Store | None = None
        self.length = self.oldest = 0  # a ring has lost the positions before the latter

    keys, values = _float_tensor("keys"), _float_tensor("values")
    is_initialized = property(lambda self: self.length > 0)
    device = property(lambda self: self.store.layout.device)
    dtype = property(lambda self: self.store.layout.dtype)

    def first_seen(self, length: int) -> int:
        """The oldest position that the token after `length` others sees."""
        return max(0, length - self.sliding_window + 1) if self.sliding_window else 0

    def past(self) -> tuple[Tensor, Tensor]:
        assert self.store is not None
        positions = torch.arange(self.first_seen(self.length), self.length, device=self.device)
        return self.store.read(self.store.layout.slots(positions))

    def to_floats(self) -> Any:
        """Become transformers' own layer, in place."""
        window = self.sliding_window
        own: Any = DynamicSlidingWindowLayer(window) if window else DynamicLayer()
        if self.length:
            own.update(*self.past())
        if window:
            own.cumulative_length = self.length
        self.__class__, self.__dict__ = type(own), vars(own)
        return self

    def activate_past_recording(self, **options: Any) -> None:
        if self.sliding_window:  # which a ring cannot do
            self.to_floats().activate_past_recording(**options)

    def capacity_for(self, length: int) -> int:
        return ceil_div(length + max(self.room, self.length // _GROWTH), PAGE) * PAGE

    def extend(self, count: int) -> Store:
        """Count tokens that are about to be written, and make room for them."""
        assert self.store is not None
        if self.length + count > self.store.layout.capacity:
            self.store = self.store.resized(self.capacity_for(self.length + count))
        self.length += count
        self.oldest = max(self.oldest, self.length - self.store.layout.places)
        return self.store

    def append(self, k: Tensor, v: Tensor) -> None:
        """Of [B, S, heads, D]."""
        (batch, count, heads, depth), is_first = k.shape, not self.length
        sizes = self.capacity_for(count), self.sliding_window, heads, depth, v.shape[3]
        layout = Layout(batch, *sizes, k.dtype, k.device)
        if is_first and (
            self.store is None or self.store.layout._replace(capacity=layout.capacity) != layout
        ):
            with torch.inference_mode(False):  # or it could not be written outside that mode
                self.store = self.kind(layout)
        store = self.extend(count)
        if is_first:
            store.begin(k.detach())
        kept = min(count, store.layout.places)
        slots = store.layout.slots(torch.arange(self.length - kept, self.length, device=k.device))
        store.write(k[:, -kept:].flatten(0, 1), v[:, -kept:].flatten(0, 1), slots.flatten())

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        past = self.past() if self.length else None
        self.append(key_states.transpose(1, 2), value_states.transpose(1, 2))
        if past is None:
            return key_states, value_states
        return torch.cat([past[0], key_states], 2), torch.cat([past[1], value_states], 2)

    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        """`append` allocates, once it knows how much."""

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = self.first_seen(self.length)
        return self.length - first + query_length, first

    def get_seq_length(self) -> int:
        return self.length

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def reset(self) -> None:
        self.length = self.oldest = 0

    def crop(self, tokens: int) -> None:
        """A negative number is taken away, and a positive one is kept, as in transformers."""
        length = min(tokens, self.length) if tokens > 0 else max(0, self.length + tokens)
        if length and self.first_seen(length) < self.oldest:
            raise RuntimeError(
                f"a sliding window's cache cannot go back from {self.length} tokens to {length}: "
                "it has overwritten keys that those would see."
            )
        self.length, self.oldest = int(length), min(self.oldest, int(length))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.store is not None and len(beam_idx) == self.store.layout.batch:
            self.store.take(self.store, beam_idx.to(self.device))  # in place, which keeps a graph
        else:
            self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Any) -> None:
        if self.store is not None:
            rows = torch.arange(self.store.layout.batch, device=self.device)[indices]
            self.store = self.store.resized(self.store.layout.capacity, rows)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.store is not None:
            self.batch_select_indices(
                torch.arange(self.store.layout.batch).repeat_interleave(repeats)
            )
