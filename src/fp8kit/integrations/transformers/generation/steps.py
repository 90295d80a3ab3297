"""A prompt through the fused decoder, and a step of decoding, which a GPU replays from a graph."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fp8kit.integrations.transformers.generation.decoder import Decoder
from fp8kit.integrations.transformers.generation.stores import Store
from fp8kit.ops.attention.prompt import attention
from fp8kit.runtime.graphs import Graph

if TYPE_CHECKING:
    from fp8kit.integrations.transformers.generation.cache_layers import StoredLayer


def run_prompt(
    decoder: Decoder,
    layers: Sequence[StoredLayer],
    states: Tensor,
    positions: Tensor,
    starts: Tensor,
    numbers: Sequence[int] | None = None,
) -> Tensor:
    """Its own keys reach attention before they are rounded for the cache."""

    def attend(number: int, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        layer = layers[number]
        first = layer.first_seen(layer.length)
        q, k, v = (each.unflatten(0, states.shape[:2]).transpose(1, 2) for each in (q, k, v))
        options = options | {
            "window": layer.sliding_window,
            "key_starts": starts - first if first else starts,
        }
        return (
            attention(q, *layer.update(k, v), causal=True, **options).transpose(1, 2).flatten(0, 1)
        )

    return decoder.run(states, decoder.angles(positions), attend, numbers)


class Step:
    """For a set of stores. It holds no module, so a model that keeps one can still be freed."""

    def __init__(self, stores: Sequence[Store], fingerprint: Hashable) -> None:
        self.stores, self.fingerprint = list(stores), fingerprint
        self.inputs: list[Tensor] = []
        self.graph: Graph | None = None

    def run(
        self,
        decoder: Decoder,
        tokens: Tensor,
        positions: Tensor,
        starts: Tensor,
        length: int,
        replays: bool,
    ) -> Tensor:
        given = [
            tokens,
            positions,
            starts,
            *(() if decoder.has_fixed_angles else decoder.angles(positions)),
        ]
        is_first = not self.inputs
        if is_first:
            with torch.inference_mode(False):  # or they could not be written outside that mode
                self.inputs = [
                    torch.empty(each.shape, dtype=each.dtype, device=each.device)
                    for each in (starts, *given)
                ]
        self.inputs[0].fill_(length)
        for buffer, value in zip(self.inputs[1:], given, strict=True):
            buffer.copy_(value)
        if is_first or not replays:  # which compiles, and makes the libraries' handles
            return run_step(decoder, self.stores, *self.inputs)
        with torch.cuda.device(tokens.device):
            self.graph = self.graph or Graph(
                functools.partial(run_step, decoder, self.stores, *self.inputs)
            )
            states: Tensor = self.graph.replay()
        return states.clone()


def run_step(
    decoder: Decoder,
    stores: Any,
    lengths: Tensor,
    tokens: Tensor,
    positions: Tensor,
    starts: Tensor,
    *angles: Tensor,
    numbers: Sequence[int] | None = None,
) -> Tensor:
    """`lengths` count the new token."""
    slots_in = functools.cache(lambda layout: layout.slots(lengths[:, None] - 1)[:, 0])

    def attend(number: int, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any]) -> Tensor:
        store: Store = stores[number]
        store.write(k, v, slots_in(store.layout))
        return store.attend(q, starts, lengths, options)

    return decoder.run(decoder.embed(tokens), angles or decoder.angles(positions), attend, numbers)
