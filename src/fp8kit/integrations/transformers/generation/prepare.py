"""prepare_generation: a transformers model's own `generate` becomes fast."""

from __future__ import annotations

import warnings
from typing import Any

from fp8kit.integrations.model_guards import models_in
from fp8kit.integrations.transformers.attention import why_too_old
from fp8kit.integrations.transformers.generation.families import FAMILIES
from fp8kit.models.attention import FEATURE, route_layers
from fp8kit.models.layer_selection import Model, check_model
from fp8kit.models.libraries import class_name
from fp8kit.models.report import note_feature


def prepare_generation(model: Model, *, kv_cache: str | None = "fp8") -> Model:
    """Make `model.generate` use FP8 attention, an FP8 cache, fused layers and a device graph.

    It changes no weight, so call `quantize_model` first. `kv_cache=None` keeps the cache in the
    model's own type. `conversion_report(model)` says what the model got, and what its last call of
    `generate` went without.

    fp8kit then runs the decoder's layers itself: norms and gates end in quantisers, projections
    that share an input multiply together, and prompts use `attention`. Each step of decoding is one
    device graph, with the output head and the sampling outside it.

    The cache is a `DynamicCache` with fp8kit's layers, and an empty one that you pass is filled in
    place. It can be copied, cropped and reordered, and the model's own `forward` can read it. To
    read or set a layer's `keys` or `values` turns that layer into transformers' own, with floats,
    so that your changes stay. It starts with room for `max_new_tokens`, or at most 1024, and grows
    by an eighth or more. Each growth, and each new batch size, captures a new graph. A sliding
    window keeps a ring of one page more than it sees, so at least its last 64 tokens can be
    cropped. Channels of the keys that are constant over the first prompt get a center, as in
    `KVCache`.

    Each call looks at the model as it is then. These run on the model's own code:

    - a call with `use_cache=False`, another kind of cache such as "static", or a cache that holds
      floats;
    - one that asks for hidden states, attention weights or router logits, or that has guidance;
    - a mask that hides more than padding on the left, such as padding between two turns;
    - an assistant's guesses with a sliding window;
    - a model in training mode, in float64, under autocast, on several devices or offloaded;
    - one whose decoder has hooks, replaced layers or an attention function of your own, or was
      compiled;
    - one whose attention is not causal, or whose heads have a LayerNorm or more than 256 elements.
    """
    check_model(model)
    if kv_cache not in ("fp8", None):
        raise ValueError(f"kv_cache must be 'fp8' or None; got {kv_cache!r}.")
    found = models_in(model, "transformers.GenerationMixin")
    if not found:
        raise TypeError(
            f"model must be a transformers model that has `generate`; got {type(model).__name__}."
        )
    from fp8kit.integrations.transformers.generation import session, warm_up  # import transformers

    if reason := _why_not(own := found[0]):
        for feature in (session.FUSED, session.CACHE, session.GRAPH):
            note_feature(own, feature, reason)
        gets = f"only {FEATURE}" if route_layers(model, None) else "nothing"
        warnings.warn(f"prepare_generation gave this model {gets}: {reason}.", stacklevel=2)
        return model
    vars(own)["fp8_generation"] = session.Preparation(type(own), type(own.model), kv_cache)
    trial = session.Session(own, own.fp8_generation, 0)
    trial.report()
    if trial.reason:
        warnings.warn(f"generate will run the ordinary way while {trial.reason}.", stacklevel=2)
    elif own.device.type == "cuda":
        warm_up.warm_up(trial)
    return model


def _why_not(model: Any) -> str | None:
    library, _, name = class_name(type(getattr(model, "model", None))).partition(".")
    if library != "transformers" or name not in FAMILIES:
        return f"fp8kit has no fused decoder for {type(model).__name__}"
    return why_too_old()
