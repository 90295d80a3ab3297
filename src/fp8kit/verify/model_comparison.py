"""How far a quantised model's outputs are from its original's, in all and layer by layer.

The KL divergence is KL(original || quantised), as a mean over the predictions. The output error is
relative, in norm: of the logits, each row less its mean, or else of every float tensor returned. A
layer that is never called, because its parent reads its weight, is not listed.
"""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fp8kit.nn.frozen.module import FrozenModule
from fp8kit.verify.model_inputs import Batch, on_model

_ROWS_AT_ONCE = 128  # logits in float64 are large


@dataclass(frozen=True)
class Findings:
    """A measure that does not apply is None. A NaN in any output makes one of them NaN."""

    layer_errors: dict[str, float]  # the worst first
    original_perplexity: float | None = None
    quantized_perplexity: float | None = None
    perplexity_rise: float | None = None
    kl_divergence: float | None = None
    top1_agreement: float | None = None
    output_error: float | None = None


class _Ratio:
    def __init__(self) -> None:
        self.above, self.below = 0.0, 0.0

    def add(self, above: Tensor, below: Tensor | int) -> None:
        self.above += float(above.sum())
        self.below += float(below)

    def add_squared_error(self, found: Tensor, expected: Tensor) -> None:
        expected = expected.double()
        self.add((found - expected).square(), expected.square().sum())

    @property
    def value(self) -> float:
        if self.below == 0:
            return math.inf if self.above else 0.0
        return self.above / self.below


@torch.no_grad()
def compare_models(original: Any, quantized: Any, batches: Iterable[Batch]) -> Findings:
    sums: dict[str, _Ratio] = defaultdict(_Ratio)
    with _layer_errors(original, quantized) as layers:
        for batch in batches:
            arguments = on_model(original, batch.arguments)
            _add_outputs(sums, original(**arguments), quantized(**arguments), batch)
    if not sums:
        raise ValueError("The model gave no output to compare on these inputs.")

    means = {name: ratio.value for name, ratio in sums.items()}
    if "squared_error" in means:
        means["output_error"] = math.sqrt(means.pop("squared_error"))
    if "original_loss" in means:
        before, after = means.pop("original_loss"), means.pop("quantized_loss")
        means["original_perplexity"], means["quantized_perplexity"] = _exp(before), _exp(after)
        means["perplexity_rise"] = _exp(after - before) - 1
    errors = [(name, math.sqrt(ratio.value)) for name, ratio in layers.items()]
    errors.sort(key=lambda each: -math.inf if math.isnan(each[1]) else -each[1])
    return Findings(dict(errors), **means)


def _add_outputs(
    sums: dict[str, _Ratio], expected: Mapping[str, Any], found: Mapping[str, Any], batch: Batch
) -> None:
    logits = expected.get("logits")
    if not isinstance(logits, Tensor) or logits.shape[-1] == 1:
        for name, output in expected.items():
            if isinstance(output, Tensor) and output.is_floating_point():
                sums["squared_error"].add_squared_error(found[name], output)
        return

    before, after = (
        (each if batch.scored is None else each[:, batch.scored]).flatten(0, -2)
        for each in (logits, found["logits"])
    )
    for start in range(0, len(before), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        targets = None if batch.next_tokens is None else batch.next_tokens[rows].to(logits.device)
        _add_logits(sums, before[rows].double(), after[rows].double(), targets)


def _add_logits(
    sums: dict[str, _Ratio], before: Tensor, after: Tensor, targets: Tensor | None
) -> None:
    log_p, log_q, count = before.log_softmax(-1), after.log_softmax(-1), len(before)
    is_ruled_out = log_p == -math.inf
    sums["kl_divergence"].add((log_p.exp() * (log_p - log_q)).masked_fill(is_ruled_out, 0), count)
    sums["top1_agreement"].add(before.argmax(-1) == after.argmax(-1), count)
    if targets is None:
        # An offset that all of a row's logits share changes nothing, and would hide the error.
        centred = [each - each.mean(-1, keepdim=True) for each in (after, before)]
        sums["squared_error"].add_squared_error(*centred)
    else:
        sums["original_loss"].add(-log_p.gather(1, targets[:, None]), count)
        sums["quantized_loss"].add(-log_q.gather(1, targets[:, None]), count)


def _exp(power: float) -> float:
    try:
        return math.exp(power)
    except OverflowError:
        return math.inf


@contextlib.contextmanager
def _layer_errors(original: Module, quantized: Module) -> Iterator[dict[str, _Ratio]]:
    """Each FP8 layer gets its original's input too, so that it answers for its own error alone."""
    errors: dict[str, _Ratio] = defaultdict(_Ratio)

    def record(name: str, layer: Module, _: Module, args: Any, kwargs: Any, output: Tensor) -> None:
        errors[name].add_squared_error(layer(*args, **kwargs), output)

    with contextlib.ExitStack() as hooks:
        for name, layer in quantized.named_modules():
            if isinstance(layer, FrozenModule):
                hook = partial(record, name, layer)
                twin = original.get_submodule(name)
                hooks.enter_context(twin.register_forward_hook(hook, with_kwargs=True))
        yield errors
