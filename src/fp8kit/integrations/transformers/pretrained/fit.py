"""Whether a checkpoint's weights are those of the model that its config describes."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from fp8kit.checkpoints import Checkpoint
from fp8kit.checkpoints.file_names import CONFIG
from fp8kit.integrations.transformers.pretrained.routes import Route, find_routes
from fp8kit.models.layer_kinds import is_linear, is_transposed_linear
from fp8kit.models.layer_selection import without_numbers

# Published checkpoints lack these, and their classes do not say so. Inference does not need them.
OFTEN_MISSING = (r"(^|\.)pooler\.", r"masked_spec_embed$", r"mask_token$")


def checked_routes(model: Any, checkpoint: Checkpoint) -> list[Route]:
    """Where each stored weight goes in the empty float `model`, if they fill it exactly."""
    weights = [layer.weight for layer in checkpoint.layers.values()]
    routes = find_routes(model, [*checkpoint.plain, *weights])
    _check_complete(model, checkpoint, check_places(model, checkpoint, routes))
    return routes


def check_places(model: Any, checkpoint: Checkpoint, routes: Iterable[Route]) -> dict[str, Route]:
    """The route for each key of `model` that these fill, if all bring the right shape."""
    state, filled = model.state_dict(), {}
    shapes = {name: tensor.shape for name, tensor in checkpoint.tensors.items()}
    in_fp8 = {layer.weight for layer in checkpoint.layers.values()}
    kinds, ignored = (
        set(map(without_numbers, state)),
        model._keys_to_ignore_on_load_unexpected or (),
    )
    for route in routes:
        source, first = next(iter(route.sources)), route.first_target
        if first not in state:
            is_surplus = not kinds.isdisjoint(_kinds_in_any_class(first, model.base_model_prefix))
            if (
                is_surplus
                and not matches_any(first, ignored)
                and not _predicts_tokens(model, first)
            ):
                raise _contradiction(checkpoint, f"it has no layer for {source}")
            layer = first.removesuffix(".bias")
            if f"{layer}.weight" in state and is_linear(model.get_submodule(layer)):
                raise _contradiction(checkpoint, f"it gives {layer} no bias")
            continue
        for target, shape in route.target_shapes(shapes).items():
            needed = state[target].shape if target in state else shape
            if source in in_fp8 and is_transposed_linear(
                model.get_submodule(target.rpartition(".")[0])
            ):
                needed = needed[::-1]  # in FP8 it is stored as a Linear is
            if shape != needed:
                raise _contradiction(
                    checkpoint,
                    f"{target} must have shape {tuple(needed)} in this model, but {source} and any "
                    f"tensors joined to it give {tuple(shape)}",
                )
            filled[target] = route
    return filled


def _check_complete(model: Any, checkpoint: Checkpoint, filled: Iterable[str]) -> None:
    """Every loader would start a missing weight from random values."""
    ties = model.all_tied_weights_keys
    shared = {ties.get(key, key) for key in filled}
    optional = [*(model._keys_to_ignore_on_load_missing or ()), *OFTEN_MISSING]
    base = f"{model.base_model_prefix}."
    if model.base_model is not model and not any(base in name for name in checkpoint.tensors):
        optional.append(f"^(?!{re.escape(base)})")  # a bare model, under a config with a head
    for key, _ in model.named_parameters(remove_duplicate=False):
        if ties.get(key, key) not in shared and not matches_any(key, optional):
            raise _contradiction(checkpoint, f"it needs {key}, which they lack")


def _kinds_in_any_class(key: str, prefix: str) -> set[str]:
    return set(map(without_numbers, (key, key.removeprefix(f"{prefix}."), f"{prefix}.{key}")))


def _predicts_tokens(model: Any, key: str) -> bool:
    """Layers for multi-token prediction are numbered on from the last one of the model."""
    config, number = model.config.get_text_config(), re.search(r"layers\.(\d+)\.", key)
    counts = ("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers")
    extra = max(getattr(config, name, None) or 0 for name in counts)
    return number is not None and extra > 0 and int(number[1]) < config.num_hidden_layers + extra


def matches_any(key: str, patterns: Iterable[str]) -> bool:
    return any(re.search(pattern, key) for pattern in patterns)


def _contradiction(checkpoint: Checkpoint, cause: str) -> ValueError:
    return ValueError(f"{checkpoint.folder / CONFIG} contradicts the weights: {cause}.")
