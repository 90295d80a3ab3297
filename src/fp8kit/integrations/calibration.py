"""Static input scales, from the largest inputs that a model's layers see on sample batches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, functional

from fp8kit.devices import format_on
from fp8kit.encoding import finite_magnitudes, round_up_to_power_of_two, scale_for
from fp8kit.integrations import experts
from fp8kit.integrations.batches import run_batches
from fp8kit.recipes import Recipe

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
    records: dict[Module, _Record] = {module: defaultdict(_Seen) for module in modules}
    with ExitStack() as hooks:
        for module, record in records.items():
            watch = _watch_experts if experts.uses_experts_interface(module) else _watch_layer
            hook = partial(_with_arguments, watch, record)
            hooks.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
        run_batches(model, batches)
    return {module: _scales(module, record, recipe, dtype) for module, record in records.items()}


def _with_arguments(
    watch: Callable[..., None], record: _Record, module: Module, args: Any, kwargs: Any
) -> None:
    watch(record, module, *args, **kwargs)


def _watch_layer(record: _Record, _: Module, *args: Tensor, **kwargs: Tensor) -> None:
    (x,) = *args, *kwargs.values()  # its name differs between classes
    record["weight", 0].add(x)


def _watch_experts(
    record: _Record, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> None:
    """The second product's input never leaves the experts, so it is computed again here."""
    up, down = experts.weight_names(module)
    weights, biases = experts.float_stack(module, up), experts.bias_of(module, up)
    for expert, weight in enumerate(weights):
        rows = hidden_states[(top_k_index == expert).any(-1)].to(weight)
        if len(rows):
            record[up, expert].add(rows)
            product = functional.linear(rows, weight, None if biases is None else biases[expert])
            record[down, expert].add(experts.activate(module, product))


def _scales(
    module: Module, record: _Record, recipe: Recipe, dtype: torch.dtype | None
) -> Calibrated:
    if not record:
        return Calibrated({}, ["calibration never reached it, so its input scale is dynamic"])
    result = Calibrated({}, [])
    if any(seen.non_finite for seen in record.values()):
        result.notes.append("NaN or infinity in its calibration inputs was left out of the scale")
    for name, seen in _by_weight(module, record):
        weight, largest = getattr(module, name), max(each.amax for each in seen)
        if largest == 0:
            result.scales.clear()  # checkpoints have one scheme for a module
            result.notes.append("calibration gave it no usable input, so its scale is dynamic")
            return result
        amax = [each.amax if _is_enough(each) else largest for each in seen]
        limited = torch.tensor(amax, dtype=torch.float64).clamp(0, recipe.amax_limit)
        scale = scale_for(limited, format_on(weight.device, dtype))
        scale = round_up_to_power_of_two(scale) if recipe.pow2 else scale
        result.scales[name] = scale.view(weight.shape[:-2]).to(weight.device)
    rare = [str(expert) for expert, each in enumerate(seen) if not _is_enough(each)]
    if rare and weight.ndim == 3:
        result.notes.append(
            f"{len(rare)} of {len(seen)} experts got fewer than {ENOUGH_TOKENS} calibration "
            f"tokens, and take the layer's largest scale: {', '.join(rare)}"
        )
    return result


def _by_weight(module: Module, record: _Record) -> Iterator[tuple[str, list[_Seen]]]:
    for name in dict.fromkeys(name for name, _ in record):
        count = getattr(module, name).shape[:-2].numel()
        yield name, [record[name, expert] for expert in range(count)]


def _is_enough(seen: _Seen) -> bool:
    return seen.tokens >= ENOUGH_TOKENS and seen.amax > 0
