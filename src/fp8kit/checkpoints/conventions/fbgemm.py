"""The `fbgemm_fp8` convention: a scale for each row, and for each token up to a limit."""

from __future__ import annotations

from fp8kit.checkpoints.conventions.settings import Settings
from fp8kit.checkpoints.scheme import LayerScheme, Scheme
from fp8kit.recipes import Recipe


def read(settings: Settings) -> Scheme:
    try:
        recipe = Recipe("row", "row", amax_limit=settings.get("activation_scale_ub", 1200.0))
    except (TypeError, ValueError):
        settings.refuse("activation_scale_ub", "it must be a positive number")
    layer = LayerScheme(recipe)
    ignored = settings.loose_matcher("modules_to_not_convert")
    return Scheme("fbgemm_fp8", lambda module: None if ignored(module) else layer)
