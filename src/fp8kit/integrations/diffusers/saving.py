"""A diffusers model becomes a checkpoint, which plain diffusers refuses if it has FP8 layers."""

from __future__ import annotations

import json
import os
from typing import Any

import torch

from fp8kit.checkpoints import CheckpointWriter, QuantizedLayer, write_checkpoint
from fp8kit.integrations.accelerate import in_memory
from fp8kit.integrations.diffusers.configs import empty_model
from fp8kit.integrations.diffusers.fused_projections import FUSED
from fp8kit.integrations.model_guards import DTYPE_MARKER, first_frozen
from fp8kit.models.report import first_few
from fp8kit.nn import Linear
from fp8kit.nn.frozen.state import keys_of


def save_model(
    model: Any,
    folder: str | os.PathLike[str],
    convention: str,
    max_shard_bytes: int,
    overwrite: bool = False,
) -> None:
    if not hasattr(model, "to_json_string"):
        raise ValueError(
            f"A {type(model).__name__} has no config, so it would not load again. Save each model "
            "in it by itself, and a pipeline without it."
        )
    config = json.loads(model.to_json_string())
    keys, written_as = _stored_keys(model, config), convention if first_frozen(model) else None
    with write_checkpoint(folder, config, written_as, max_shard_bytes, overwrite=overwrite) as out:
        for key in keys:
            path, _, leaf = key.rpartition(".")
            with in_memory(module := model.get_submodule(path)):
                if isinstance(module, Linear) and leaf == "weight":
                    layer = QuantizedLayer(module.qweight, module.recipe, module.input_scale)
                    out.add_layer(path, layer)
                else:
                    out.add(key, getattr(module, leaf))
        describe_layers(out)


def describe_layers(writer: CheckpointWriter) -> None:
    """Under `fp8`, to leave out the model's own `proj_out` is to leave out every block's too.

    A float weight is read as it is, listed or not.
    """
    contents = writer.contents
    writer.refusals.by_transformers = None  # which has no class for this model
    layers = [name for names in contents.layers.values() for name in names]
    if writer.convention == "fp8":
        contents.ignored = [
            name for name in contents.ignored if not any(each.endswith(name) for each in layers)
        ]


def _stored_keys(model: Any, config: dict[str, Any]) -> list[str]:
    """Those of the model that the config describes. Fused projections are copies of others."""
    with torch.device("meta"):
        needed = empty_model(type(model), config, torch.float32).state_dict()
    shapes = {key: each.shape for key, each in model.state_dict().items() if key != DTYPE_MARKER}
    for path, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, Linear):
            shapes[f"{path}.weight"] = module.weight_data.shape
            for key in keys_of("weight", f"{path}."):
                shapes.pop(key, None)
    extra = [key for key in shapes if key not in needed and FUSED.keys().isdisjoint(key.split("."))]
    if other := extra or [key for key, each in needed.items() if shapes.get(key) != each.shape]:
        raise ValueError(
            f"model differs from its config in {first_few(other)}, so it would not load again. "
            "Take out what was added to it, such as an IP-Adapter."
        )
    return list(needed)
