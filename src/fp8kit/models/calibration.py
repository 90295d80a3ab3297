"""Static input scales, from the largest inputs that a model's layers see on sample batches."""

from __future__ import annotations

import inspect
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from torch.utils import _pytree as pytree

from fp8kit.devices import format_on
from fp8kit.encoding import finite_magnitudes
from fp8kit.formats import Format
from fp8kit.models.layer_kinds import product_weights
from fp8kit.models.libraries import experts_interface
from fp8kit.models.pipelines import Pipeline
from fp8kit.recipes import OWN_RULES, Recipe

# The largest of fewer values says too little of what an expert will meet later.
ENOUGH_TOKENS = 64


class Calibrated(NamedTuple):
    scales: dict[str, Tensor]  # by the weight's name; one that is absent stays dynamic
    notes: list[str]


@dataclass
class _Seen:
    amax: float = 0.0
    tokens: int = 0
    non_finite: bool = False

    def add(self, x: Tensor) -> None:
        if x.is_nested:  # PyTorch's encoder packs padded batches
            x = torch.cat(x.unbind())
        if x.numel():
            self.amax = max(self.amax, finite_magnitudes(x).max().item())
            self.tokens += x.numel() // x.shape[-1]
            self.non_finite |= not x.isfinite().all()


# By the weight's name and the expert, which is 0 for a linear layer.
_Record = defaultdict[tuple[str, int], _Seen]


def calibrate(
    model: Module,
    modules: Iterable[Module],
    batches: Iterable[Any],
    recipe: Recipe,
    dtype: torch.dtype | None,
) -> dict[Module, Calibrated]:
    """Watch `modules`, which are float layers and experts, and leave the model as it was."""
    if recipe.microscaling:
        raise ValueError("calibration must be None with microscaling, which has no static scales.")
    records: dict[Module, _Record] = {module: defaultdict(_Seen) for module in modules}
    with ExitStack() as hooks:
        for module, record in records.items():
            hook = partial(_watch, record)
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        _run_batches(model, batches)
    return {module: _scales(module, record, recipe, dtype) for module, record in records.items()}


def _watch(record: _Record, module: Module, args: Any, kwargs: Any) -> None:
    if experts := experts_interface(module):
        for name, expert, rows in experts.product_inputs(module, *args, **kwargs):
            record[name, expert].add(rows)
    else:
        x = args[0] if args else next(iter(kwargs.values()))  # its name differs between classes
        record["weight", 0].add(x)


def _scales(
    module: Module, record: _Record, recipe: Recipe, dtype: torch.dtype | None
) -> Calibrated:
    if not record:
        return Calibrated({}, ["calibration never reached it, so its input scale is dynamic"])
    names, notes = product_weights(module), []
    weight = getattr(module, names[0])
    shape = weight.shape[:-2]
    seen = {name: [record[name, expert] for expert in range(shape.numel())] for name in names}
    if any(each.non_finite for each in record.values()):
        notes.append("NaN or infinity in its calibration inputs was left out of the scale")
    if not all(any(each.amax for each in seen[name]) for name in names):
        return Calibrated({}, [*notes, "calibration gave it no usable input, so it stays dynamic"])
    rare = [str(index) for index, each in enumerate(seen[names[-1]]) if not _is_enough(each)]
    if rare and shape:
        notes.append(
            f"{len(rare)} of {shape[0]} experts got fewer than {ENOUGH_TOKENS} calibration "
            f"tokens, and take the layer's largest scale: {', '.join(rare)}"
        )
    fmt = format_on(weight.device, dtype)
    scales = {name: _scale(seen[name], recipe, fmt).view(shape).to(weight.device) for name in names}
    return Calibrated(scales, notes)


def _scale(seen: list[_Seen], recipe: Recipe, fmt: Format) -> Tensor:
    largest = max(each.amax for each in seen)
    amax = [each.amax if _is_enough(each) else largest for each in seen]
    return OWN_RULES.input(recipe, fmt.dtype).scales_for(torch.tensor(amax, dtype=torch.float64))


def _is_enough(seen: _Seen) -> bool:
    return seen.tokens >= ENOUGH_TOKENS and seen.amax > 0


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


def _run_batches(model: Module, batches: Iterable[Any]) -> None:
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
    if isinstance(model, Pipeline):  # it tokenises, and its first argument is not always the prompt
        is_prompts = args and all(isinstance(each, str) for each in args)
        return ([], {"prompt": args}) if is_prompts else (args, kwargs)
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
