"""Running a model on calibration batches, in the forms that data loaders and tokenizers give."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils import _pytree as pytree


def check_batches(batches: object) -> None:
    """One batch is iterable too, but its rows or keys are no batches."""
    is_indexed = hasattr(batches, "__getitem__")
    if isinstance(batches, (Tensor, Mapping, str)) or not (
        isinstance(batches, Iterable) or is_indexed
    ):
        raise TypeError(
            f"calibration must be an iterable of batches; got {type(batches).__name__}. "
            "Put a single batch in a list."
        )


def run_batches(model: Module, batches: Iterable[Any]) -> None:
    """In evaluation mode, so that dropout stays off and no running statistics move."""
    modes = {module: module.training for module in model.modules()}
    device, count = next(model.parameters()).device, 0
    try:
        model.eval()
        for count, batch in enumerate(batches, 1):
            args, kwargs = _arguments(model, batch, count)
            if device.type != "meta":  # an offloaded model moves its inputs itself
                args, kwargs = pytree.tree_map_only(Tensor, lambda x: x.to(device), (args, kwargs))
            with torch.no_grad():
                model(*args, **kwargs)
    finally:
        for module, mode in modes.items():
            module.training = mode
    if not count:
        raise ValueError(
            "calibration must hold at least one batch; got none. Was it a generator that has "
            "been used already?"
        )


def _arguments(model: Module, batch: object, number: int) -> tuple[list[Any], dict[str, Any]]:
    args: list[Any] = []
    kwargs: dict[str, Any] = {}
    if isinstance(batch, Mapping):
        kwargs = dict(batch)
    else:
        args = list(batch) if isinstance(batch, (tuple, list)) else [batch]
    if not any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves((args, kwargs))):
        raise TypeError(
            f"calibration batch {number} must be a tensor, or a tuple or dict with tensors; "
            f'got {batch!r:.80}. Tokenise text first, with return_tensors="pt".'
        )
    return args[: _positional_count(model)], kwargs


def _positional_count(model: Module) -> int | None:
    """A loader's (input, label) pairs hold more than most models take."""
    kinds = [each.kind for each in inspect.signature(model.forward).parameters.values()]
    if inspect.Parameter.VAR_POSITIONAL in kinds:
        return None
    return sum(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
