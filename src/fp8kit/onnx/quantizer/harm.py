"""Measures what quantising some products does to a model's outputs."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8kit.formats import Format
from fp8kit.onnx.graph import Graph, Kernel, Node, listed
from fp8kit.onnx.quantizer.calibration import Feeds
from fp8kit.onnx.quantizer.products import Operand, Product
from fp8kit.onnx.quantizer.protos import SHAPE_READERS
from fp8kit.onnx.quantizer.scales import rounded
from fp8kit.onnx.quantizer.shortcuts import Shortcut
from fp8kit.onnx.runtime.interpreter import Interpreter

PLAIN = 0  # the first of the two figures for an output

_MOST_KEPT_BYTES = 2**31  # of the float run's values, which trials then need not compute again


class Meter:
    def __init__(
        self,
        interpreter: Interpreter,
        products: Iterable[Product],
        shortcuts: Iterable[Shortcut],
        scales: Mapping[Operand, Tensor],
        fmt: Format,
    ) -> None:
        self.interpreter, self.fmt = interpreter, fmt
        self.products = {product.name: product for product in products}
        self.shortcuts = {shortcut.name: shortcut for shortcut in shortcuts}
        self.reads = {node.name: node.reads for node in interpreter.graph.nodes}
        self.scales = {operand: scale.to(interpreter.device) for operand, scale in scales.items()}

    def rounded_inputs(self, name: str, inputs: list[Any]) -> list[Any]:
        if shortcut := self.shortcuts.get(name):
            operands = {shortcut.position: shortcut.operand}
        else:
            operands = dict(enumerate(self.products[name].operands))
        return [
            rounded(x, self.scales[operands[index]], self.fmt) if index in operands else x
            for index, x in enumerate(inputs)
        ]

    def noise(self, trials: Sequence[Collection[str]], batches: Iterable[Feeds]) -> Tensor:
        """Noise over signal, as [trial, output, 2]. A trial names the nodes to quantise.

        The second figure is taken without the mean along an output's last axis. Logits can have
        a large one, which hides noise and decides nothing.
        """
        sums: dict[str, Tensor] = {}
        for feeds in batches:
            run = _FloatRun(self, feeds)
            noise = [run.noise(trial) for trial in trials]
            for name, value in run.watched.items():
                powers = torch.stack([_powers(value), *(each[name] for each in noise)])
                sums[name] = sums.get(name, 0) + powers
            del run  # before the next one fills the memory
        if not sums:
            return torch.zeros(len(trials), 1, 2, dtype=torch.float64, device="cpu")
        powers = torch.stack(list(sums.values()), 1)
        return torch.where(powers[0] > 0, powers[1:] / powers[0], 0.0)


class _FloatRun:
    """One batch in high precision, and trials that are compared with it.

    A trial takes this run's integers and booleans. Otherwise two near-equal scores that change
    places in a TopK would look like the loss of a whole output.
    """

    def __init__(self, meter: Meter, feeds: Feeds) -> None:
        self._meter, self._feeds = meter, feeds
        self._kept: dict[str, Tensor] = {}
        self._shapes: dict[str, torch.Size] = {}  # of the floats
        self._bytes = 0
        meter.interpreter.run(feeds, self._record)
        self._watched_names = _watched(meter.interpreter.graph, meter.products, self._shapes)
        self.watched = self._trial(())

    def noise(self, quantized: Collection[str]) -> dict[str, Tensor]:
        values = self._trial(quantized)
        return {name: _powers(values[name], value) for name, value in self.watched.items()}

    def _record(self, node: Node, inputs: list[Any], kernel: Kernel) -> Any:
        outputs = listed(kernel(*inputs))
        storages = {each.untyped_storage().data_ptr() for each in inputs if each is not None}
        for name, value in zip(node.outputs, outputs, strict=False):
            if not name or value is None:
                continue
            if value.is_floating_point():
                self._shapes[name] = value.shape
                if self._bytes > _MOST_KEPT_BYTES:
                    continue
            if value.untyped_storage().data_ptr() not in storages:
                self._bytes += value.untyped_storage().nbytes()
            self._kept[name] = value
        return outputs

    def _trial(self, quantized: Collection[str]) -> dict[str, Tensor]:
        meter = self._meter
        changed: set[str] = set()
        seen: dict[str, Tensor] = {}

        def intercept(node: Node, inputs: list[Any], kernel: Kernel) -> Any:
            is_changed = node.name in quantized or not changed.isdisjoint(meter.reads[node.name])
            is_kept = all(name in self._kept for name in node.outputs if name)
            if is_kept and not is_changed:
                outputs = [self._kept.get(name) for name in node.outputs]
            else:
                if node.name in quantized:
                    inputs = meter.rounded_inputs(node.name, inputs)
                outputs = list(map(self._followed, node.outputs, listed(kernel(*inputs))))
            for name, value in zip(node.outputs, outputs, strict=False):
                if is_changed and name in self._shapes:
                    changed.add(name)
                if value is not None and name in self._watched_names:
                    seen[name] = value
            return outputs

        meter.interpreter.run(self._feeds, intercept)
        return seen

    def _followed(self, name: str, value: Tensor | None) -> Tensor | None:
        is_comparable = value is not None and value.shape == self._shapes.get(name)
        return value if is_comparable else self._kept.get(name, value)


def _watched(graph: Graph, products: Collection[str], floats: Collection[str]) -> set[str]:
    """The outputs that products change; for a label or a mask, the scores that decide it."""
    smooth: set[str] = set()
    for node in graph.nodes:
        if node.name in products or not smooth.isdisjoint(node.reads):
            smooth.update(name for name in node.outputs if name in floats)
    wanted = {port.name for port in graph.outputs}
    for node in reversed(graph.nodes):
        is_decided = any(name in wanted and name not in smooth for name in node.outputs)
        if is_decided and node.op not in SHAPE_READERS:
            wanted.update(node.reads)
    return wanted & smooth


def _powers(value: Tensor, reference: Tensor | None = None) -> Tensor:
    """Sums of squares of `value - reference`, as it is and centred. Masked places are left out."""
    original = (value if reference is None else reference).double()
    error = original if reference is None else value.double() - original
    error = error.masked_fill(~original.isfinite(), 0).squeeze()
    plain = error.square().sum()
    centred = (error - error.mean(-1, keepdim=True)).square().sum() if error.ndim else plain
    return torch.stack([plain, centred]).nan_to_num(nan=torch.inf, posinf=torch.inf).cpu()
