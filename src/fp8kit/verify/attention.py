"""A model with FP8 attention and an FP8 cache, in the one pass that `verify` makes.

Attention is about three fifths of the loss, and the cache the rest. GPT-2's grows with the
position, and its KL divergence moves by about 0.0015 when the text starts a few tokens later.
"""

from __future__ import annotations

import inspect
from typing import Any

from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from fp8kit.integrations.transformers.generation.cache_layers import StoredLayer
from fp8kit.integrations.transformers.generation.session import CACHE_NAMES
from fp8kit.integrations.transformers.generation.stores import Fp8Store
from fp8kit.models.attention import route_layers


class _RoundingLayer(StoredLayer):
    """Every key comes from the cache, so a token meets both roundings. In `generate` it has one."""

    def __init__(self) -> None:
        super().__init__(Fp8Store)

    def update(
        self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any
    ) -> tuple[Tensor, Tensor]:
        self.append(key_states.transpose(1, 2), value_states.transpose(1, 2))
        return self.past()


def round_attention(model: Any) -> bool:
    """Whether the model also got the cache, as a decoder of plain attention layers does."""
    if not route_layers(model, None, always=True):
        raise ValueError(f"--attention found no layer to convert in {type(model).__name__}.")
    names = [each for each in CACHE_NAMES if each in inspect.signature(model.forward).parameters]
    if not (names and model.can_generate()) or model.config.is_encoder_decoder:
        return False
    kinds = {type(each) for each in DynamicCache(config=model.config).layers}
    if not kinds <= {DynamicLayer, DynamicSlidingWindowLayer}:
        return False

    def give_cache(_: Any, args: Any, kwargs: Any) -> Any:
        return args, kwargs | {names[0]: Cache(layer_class_to_replicate=_RoundingLayer)}

    model.register_forward_pre_hook(give_cache, with_kwargs=True)
    return True
