"""diffusers' group offloading, which keeps lists of the layers and tensors that it moves."""

from __future__ import annotations

from typing import Any

from torch.nn import Module


def check_not_in_groups(model: Module, action: str) -> None:
    if _group_hooks(model):
        raise ValueError(
            f"model is offloaded in groups, which would not move new layers. {action} the model "
            "before enabling group offloading."
        )


def check_not_on_disk(model: Module, action: str) -> None:
    """Between calls its tensors have the right shapes, and whatever was in that memory."""
    if any(hook.config.offload_to_disk_path for hook in _group_hooks(model)):
        raise ValueError(
            f"model must hold its weights, but they are offloaded to disk. {action} the model "
            "before enabling group offloading."
        )


def _group_hooks(model: Module) -> list[Any]:
    registries = (vars(each).get("_diffusers_hook") for each in model.modules())
    return [hook for each in registries if each and (hook := each.get_hook("group_offloading"))]
