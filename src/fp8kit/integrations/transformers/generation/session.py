"""One call of `generate`. transformers' own loop runs it, and only the decoder's calls come here.

An empty `DynamicCache` gets fp8kit's layers. Those serve the model's own code too, so any call that
the fused decoder cannot take goes on from the same cache.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast, MoeModelOutputWithPast

from fp8kit.integrations.patching import wrap
from fp8kit.integrations.transformers.generation import obstacles
from fp8kit.integrations.transformers.generation.cache_layers import StoredLayer
from fp8kit.integrations.transformers.generation.decoder import Decoder
from fp8kit.integrations.transformers.generation.families import FAMILIES, window_of
from fp8kit.integrations.transformers.generation.steps import Step, run_prompt
from fp8kit.integrations.transformers.generation.stores import FloatStore, Fp8Store, Store
from fp8kit.models.report import note_feature

FUSED, CACHE, GRAPH = "fused decoding", "FP8 KV cache", "replayed steps"

_USUAL_ROOM, _MOST_ROOM = 256, 1024  # tokens that a new cache has beyond the prompt
_MOST_OVERSIZE = 2  # of stores that are used again, over what is needed
CACHE_NAMES = ("cache", "past_key_values")
_OUTPUTS = ("output_attentions", "output_hidden_states", "output_router_logits")
_INPUTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position")
_KNOWN = (*CACHE_NAMES, *_OUTPUTS, *_INPUTS, "use_cache", "return_dict")

_active: ContextVar[Session | None] = ContextVar("fp8kit_generation", default=None)


class _Padding(NamedTuple):
    starts: Tensor
    has_ended: bool  # in every sequence, so that later steps need not read their masks


class Preparation:
    """What a prepared model keeps: its setting, and the last call's stores with their graph."""

    def __init__(self, model_class: type, decoder_class: type, kv_cache: str | None) -> None:
        self.arguments = model_class, decoder_class, kv_cache
        self.kind: type[Store] = FloatStore if kv_cache is None else Fp8Store
        self.spare: list[tuple[Step, list[weakref.ref[StoredLayer]]]] = []
        wrap(model_class, "generate", _generate)
        wrap(decoder_class, "forward", _forward)

    def __reduce__(self) -> tuple[Any, ...]:
        return Preparation, self.arguments


def _generate(generate: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (preparation := vars(model).get("fp8_generation")) is None:
        return generate(model, *args, **kwargs)
    if type(model.model) is not preparation.arguments[1]:
        for feature in (FUSED, CACHE, GRAPH):
            note_feature(model, feature, "its decoder was replaced or compiled")
        return generate(model, *args, **kwargs)
    configs = kwargs.get("generation_config"), model.generation_config
    asked = kwargs.get("max_new_tokens"), *(getattr(each, "max_new_tokens", 0) for each in configs)
    session = Session(model, preparation, min(next(filter(None, asked), _USUAL_ROOM), _MOST_ROOM))
    session.may_change_masks = kwargs.get("custom_generate") is not None
    token = _active.set(session)
    try:
        return generate(model, *args, **kwargs)
    finally:
        _active.reset(token)
        session.close()


def _forward(forward: Callable[..., Any], decoder: Any, /, *args: Any, **kwargs: Any) -> Any:
    session = None if torch.compiler.is_compiling() else _active.get()
    is_served = session is not None and session.module is decoder and not args
    output = session.forward(kwargs) if session and is_served else None
    return forward(decoder, *args, **kwargs) if output is None else output


class Session:
    def __init__(self, model: Any, preparation: Preparation, room: int) -> None:
        self.model, self.module, self.preparation, self.room = model, model.model, preparation, room
        self.reason = obstacles.why_not_fused(self.module)
        self.why_no_graph = self.reason or obstacles.why_no_graph(self.module)
        self.fingerprint = self.why_no_graph or (obstacles.fingerprint(self.module), self.windows)
        self.may_change_masks = False  # transformers' own loops only lengthen them
        self.layers: list[StoredLayer] = []
        self.padding: _Padding | None = None
        self.step: Step | None = None

    @functools.cached_property
    def decoder(self) -> Decoder:
        return Decoder(self.module, FAMILIES[type(self.module).__name__])

    @property
    def windows(self) -> tuple[int | None, ...]:
        family, config = self.decoder.family, self.module.config
        return tuple(window_of(family, config, each) for each in range(len(self.decoder.layers)))

    def report(self) -> None:
        note_feature(self.model, FUSED, self.reason)
        is_fp8 = self.preparation.kind is Fp8Store
        why_not = None if self.layers else self.reason
        note_feature(self.model, CACHE, why_not if is_fp8 else "kv_cache is None")
        note_feature(self.model, GRAPH, self.reason or self.why_no_graph)

    def close(self) -> None:
        self.report()
        stores = [getattr(layer, "store", None) for layer in self.layers]
        if self.step is not None and self.step.graph is not None and self.step.stores == stores:
            self.preparation.spare[:] = [(self.step, list(map(weakref.ref, self.layers)))]

    def new_layers(self) -> list[StoredLayer]:
        return [StoredLayer(self.preparation.kind, each, self.room) for each in self.windows]

    def forward(self, given: dict[str, Any]) -> Any:
        """None if the model's own code must take this call."""
        cache: Any = next((given[name] for name in CACHE_NAMES if name in given), None)
        tokens: Any = given.get("input_ids")
        states: Any = given.get("inputs_embeds")
        self.reason = self.reason or self._why_not_call(given) or self._why_not_cache(cache)
        if self.reason or (tokens is None) == (states is None):
            return None
        batch, count = (states if tokens is None else tokens).shape[:2]
        past, is_own = cache.get_seq_length(), self.layers is cache.layers
        is_step = count == 1 and tokens is not None and past > 0
        has_ended = self.padding and self.padding.has_ended and not self.may_change_masks
        if not (is_step and is_own and has_ended):
            mask = given.get("attention_mask")
            self.padding = _left_padding(mask, batch, past + count, self.module.device)
        if self.padding is None:
            self.reason = "its attention mask is more than padding on the left"
            return None
        if not is_own:
            self._adopt(cache, batch, count)

        positions = given.get("position_ids")
        if positions is None:
            positions = torch.arange(past, past + count, device=self.module.device)
        positions = positions.expand(batch, count)
        if is_step and self.padding.has_ended:
            states = self._decode(tokens, positions, self.padding.starts)
        else:
            states = self.decoder.embed(tokens) if states is None else states
            states = run_prompt(self.decoder, self.layers, states, positions, self.padding.starts)
        has_experts = hasattr(self.module.config, "output_router_logits")
        output = MoeModelOutputWithPast if has_experts else BaseModelOutputWithPast
        return output(states, cache)

    def _why_not_call(self, given: dict[str, Any]) -> str | None:
        for name in _OUTPUTS:
            if given.get(name) or (
                given.get(name) is None and getattr(self.module.config, name, 0)
            ):
                return f"it was asked for {name}"
        if others := [
            name for name, value in given.items() if name not in _KNOWN and value is not None
        ]:
            return f"it was given {others[0]}"
        return "gradients were on" if torch.is_grad_enabled() else None

    def _why_not_cache(self, cache: Any) -> str | None:
        if type(cache) is not DynamicCache or cache.offloading:
            return "it was asked for no cache, or for another kind"
        is_stored = all(type(each) is StoredLayer for each in cache.layers)
        if cache.get_seq_length() and not is_stored:
            return "its cache held floats, as the model's own code or a reader had left it"
        if self.layers and cache.layers is not self.layers:
            return "it used a second cache"
        own = (getattr(each, "sliding_window", None) for each in cache.layers)
        if not self.layers and any(a != b for a, b in zip(own, self.windows, strict=False)):
            return "its cache has other windows than its layers"
        if any(getattr(each, "record_past", False) for each in cache.layers):
            return "an assistant needs all of a sliding window's past"
        return None

    def _adopt(self, cache: Any, batch: int, count: int) -> None:
        step, owners = self.preparation.spare.pop() if self.preparation.spare else (None, [])
        self.step = step if step is not None and step.fingerprint == self.fingerprint else None
        if not cache.get_seq_length():
            cache.layers, cache.layer_class_to_replicate = self.new_layers(), None
            if self.step is not None and not any(owner() for owner in owners):
                layout, needed = self.step.stores[0].layout, cache.layers[0].capacity_for(count)
                fits = needed <= layout.capacity <= _MOST_OVERSIZE * needed + _MOST_ROOM
                if fits and layout.batch == batch:
                    for layer, store in zip(cache.layers, self.step.stores, strict=True):
                        layer.store = store
            if cache.layers[0].store is None:
                self.step = None  # its memory is freed before the new stores are allocated
        self.layers = cache.layers
        for layer in self.layers:
            layer.room = self.room

    def _decode(self, tokens: Tensor, positions: Tensor, starts: Tensor) -> Tensor:
        if self.step and self.layers[0].length == self.step.stores[0].layout.capacity:
            self.step = None  # so that each store is freed as soon as it has grown
        stores = [layer.extend(1) for layer in self.layers]
        if self.step is None or self.step.stores != stores:
            self.step = Step(stores, self.fingerprint)
        length, replays = self.layers[0].length, self.why_no_graph is None
        return self.step.run(self.decoder, tokens, positions, starts, length, replays)


def _left_padding(mask: Any, batch: int, length: int, device: torch.device) -> _Padding | None:
    """None if the mask hides more than that. It waits for the device."""
    if mask is None:
        return _Padding(torch.zeros(batch, dtype=torch.int64, device=device), True)
    if not isinstance(mask, Tensor) or mask.shape != (batch, length):
        return None
    is_seen = mask.to(device, torch.bool)
    if (is_seen[:, 1:] < is_seen[:, :-1]).any():
        return None
    return _Padding((~is_seen).sum(1), bool(is_seen[:, -1].all()))
