"""Runs the calibration data once, and notes what each product meets."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fp8kit.onnx.flops import product_flops
from fp8kit.onnx.graph import Kernel, Node, Port, first_of
from fp8kit.onnx.quantizer.products import Operand, Product
from fp8kit.onnx.quantizer.shortcuts import Shortcut
from fp8kit.onnx.runtime.feeds import checked_feeds

Feeds = dict[str, Tensor]

# The leading bits of a float32 magnitude are its bin, which is then at most 0.4% wide.
_DROPPED_BITS = 15
_BINS = 1 << (31 - _DROPPED_BITS)


def checked_batches(
    calibration: Iterable[Mapping[str, Any]], ports: Sequence[Port]
) -> Iterator[Feeds]:
    """Copies on the CPU, since a loader may fill the same array again."""
    if calibration is None:
        raise ValueError("calibration must hold sample inputs; got None. Scales are never made up.")
    is_iterable = isinstance(calibration, Iterable) or hasattr(calibration, "__getitem__")
    if isinstance(calibration, (Mapping, str, bytes)) or not is_iterable:
        raise TypeError(
            "calibration must be an iterable of {input name: array}; got "
            f"{type(calibration).__name__}. Put a single batch in a list, and read a .npz file "
            "with fp8kit.onnx.read_batches."
        )
    number = 0
    for number, batch in enumerate(calibration, 1):
        yield _checked_batch(batch, ports, number)
    if not number:
        raise ValueError(
            "calibration must hold at least one batch; got none. Scales are never made up. "
            "Was it a generator that has been used already?"
        )


def _checked_batch(batch: Mapping[str, Any], ports: Sequence[Port], number: int) -> Feeds:
    try:
        feeds = {name: x.to("cpu", copy=True) for name, x in checked_feeds(batch, ports).items()}
    except (TypeError, ValueError) as error:
        raise type(error)(f"calibration batch {number}: {error}") from None
    for name, x in feeds.items():
        # An attention mask may hold -inf. If that reaches a product, it is refused there.
        if x.is_floating_point() and not (x.double() < math.inf).all():
            raise ValueError(
                f"calibration batch {number}: input {name!r} must be finite; it holds NaN or "
                "infinity."
            )
    if feeds and not any(x.numel() for x in feeds.values()):
        raise ValueError(f"calibration batch {number} must hold at least one sample; it is empty.")
    return feeds


@dataclass
class Range:
    """The magnitudes that an activation has taken."""

    amax: float = 0.0
    counts: Tensor | None = None

    def count(self, x: Tensor) -> None:
        bins = x.float().abs().flatten().view(torch.int32) >> _DROPPED_BITS
        counts = torch.bincount(bins, minlength=_BINS).cpu()
        self.counts = counts if self.counts is None else self.counts + counts

    def limit(self, percentile: float | None) -> float:
        """Zeros are not counted: they need no range, and in a sparse tensor would leave none."""
        if percentile is None or self.counts is None:
            return self.amax
        below = self.counts[1:].cumsum(0)
        index = 1 + (below < math.ceil(below[-1].item() * percentile / 100)).sum()
        upper_edge = ((index + 1) << _DROPPED_BITS).int().view(torch.float32)
        return min(self.amax, upper_edge.item())


@dataclass
class Observer:
    """An `intercept` for the interpreter."""

    products: Mapping[str, Product]
    shortcuts: dict[str, Shortcut]  # it drops those that turn out not to be
    skipped: Collection[str]
    wanted_constants: Collection[str]
    with_histograms: bool
    ranges: dict[str, Range] = field(default_factory=lambda: defaultdict(Range))
    constants: dict[str, Tensor] = field(default_factory=dict)
    dtypes: dict[str, torch.dtype] = field(default_factory=dict)  # of the products that ran
    flops: Counter[str] = field(default_factory=Counter)
    _noted: set[str] = field(default_factory=set)

    def start_batch(self) -> None:
        self._noted.clear()

    def __call__(self, node: Node, inputs: Sequence[Any], kernel: Kernel) -> Any:
        for name, value in zip(node.inputs, inputs, strict=False):
            if name in self.wanted_constants:
                self.constants.setdefault(name, value)
        outputs = kernel(*inputs)
        if product := self.products.get(node.name):
            self.dtypes[node.name] = inputs[0].dtype
            if inputs[0].is_floating_point():
                result = first_of(outputs)
                self.flops[node.name] += product_flops(node, inputs[0], inputs[1], result)
                self._note_operands(product, inputs)
        elif shortcut := self.shortcuts.get(node.name):
            value = inputs[shortcut.position]
            is_residual = value.dtype == torch.float32 and inputs[0].shape == inputs[1].shape
            if not (is_residual and self._note(shortcut.operand, value)):
                del self.shortcuts[node.name]
        return outputs

    def _note_operands(self, product: Product, inputs: Sequence[Tensor]) -> None:
        for operand, value in zip(product.operands, inputs, strict=False):
            if operand.is_weight:
                self.constants.setdefault(operand.name, value)
            if product.name not in self.skipped and not self._note(operand, value):
                raise ValueError(
                    f"its {'weight' if operand.is_weight else 'input'} {operand.name!r} holds NaN "
                    "or infinity in calibration, and must be finite to have a scale. Mend the data "
                    "or the model, or skip the node."
                )

    def _note(self, operand: Operand, value: Tensor) -> bool:
        """False if it is not finite."""
        name, is_weight, _ = operand
        if name in self._noted or (is_weight and name in self.ranges) or not value.numel():
            return True
        if not math.isfinite(amax := value.abs().max().item()):
            return False
        self._noted.add(name)
        self.ranges[name].amax = max(self.ranges[name].amax, amax)
        if self.with_histograms and not is_weight:
            self.ranges[name].count(value)
        return True
