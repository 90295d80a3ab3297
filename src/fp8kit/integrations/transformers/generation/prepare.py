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
