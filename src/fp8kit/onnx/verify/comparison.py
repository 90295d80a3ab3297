"""How far a quantised ONNX model's outputs are from its original's, in all and node by node."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from onnx import ModelProto
from torch import Tensor

from fp8kit.formats import dtype_name
from fp8kit.onnx.files.reading import read_graph
from fp8kit.onnx.graph import Graph, Kernel, Node, Outputs, first_of
from fp8kit.onnx.runtime.interpreter import Interpreter
from fp8kit.onnx.runtime.session import Session
from fp8kit.onnx.tensors import to_tensor
from fp8kit.onnx.verify.gains import Gain, activation_gain, weight_gain
from fp8kit.onnx.verify.measures import Noise, OutputComparison, OutputFindings
from fp8kit.onnx.verify.pairs import PRODUCTS, Pair, pair_products


@dataclass(frozen=True)
class NodeFindings:
    op: str
    sqnr: float
    gain: float | None  # None if its operands are not the original's own, rounded to FP8
    gain_of: str | None


@dataclass(frozen=True)
class Findings:
    outputs: dict[str, OutputFindings]
    nodes: dict[str, NodeFindings]  # the worst first
    unpaired: dict[str, str]
    other_dequantizers: list[str]
    fp8_nodes: list[str]
    formats: list[str]

    @property
    def products(self) -> list[str]:
        """Those that are quantised. The other nodes dequantise what no product reads."""
        return [*(name for name, node in self.nodes.items() if node.op in PRODUCTS), *self.unpaired]


def compare_models(
    original: ModelProto,
    quantized: ModelProto,
    batches: Iterable[Mapping[str, Any]],
    device: torch.device,
) -> Findings:
    """The original runs node by node in its own types, and the other on a `Session`."""
    graphs = read_graph(original), read_graph(quantized)
    check_ports(*graphs)
    pairing = pair_products(*graphs)
    trials = _Trials(pairing.pairs, device)
    reference, session = Interpreter(original, device), Session(quantized, device, replay=False)
    outputs = {port.name: OutputComparison() for port in graphs[0].outputs}
    for batch in batches:
        trials.start_batch()
        expected = reference.run(batch, trials.intercept)
        check_reference(expected)
        for name, found in zip(outputs, session.run(list(outputs), batch), strict=True):
            outputs[name].add(to_tensor(found), expected[name])
    if not any(each.noise.signal or each.findings().fault for each in outputs.values()):
        raise ValueError("The original's outputs are all zero or empty on these inputs.")

    nodes = sorted(trials.findings().items(), key=lambda each: _rank(each[1].sqnr))
    return Findings(
        {name: each.findings() for name, each in outputs.items()},
        dict(nodes),
        pairing.unpaired | trials.given_up,
        pairing.other_dequantizers,
        list(session.fp8_nodes),
        trials.formats(),
    )


def check_reference(outputs: Mapping[str, Tensor]) -> None:
    for name, output in outputs.items():
        if output.isnan().any():
            raise ValueError(
                f"The original's output {name!r} has NaN on these inputs, so there is nothing "
                "to compare with."
            )


def check_ports(original: Graph, quantized: Graph) -> None:
    for kind in ("inputs", "outputs"):
        ours, theirs = ([port.name for port in getattr(g, kind)] for g in (original, quantized))
        if set(ours) != set(theirs):
            raise ValueError(
                f"The quantised model must have the original's {kind}, {ours}; got {theirs}."
            )


def _rank(sqnr: float) -> float:
    return -math.inf if math.isnan(sqnr) else sqnr


class _Trials:
    """Each product runs when its twin has, so that few of the original's tensors are kept."""

    def __init__(self, pairs: Iterable[Pair], device: torch.device) -> None:
        self.given_up: dict[str, str] = {}
        self._by_twin: dict[str, list[_Trial]] = defaultdict(list)
        self._uses: Counter[str] = Counter()
        for pair in pairs:
            self._by_twin[pair.twin.name].append(_Trial(pair, device))
            self._uses.update(pair.feeds.values())
        self.start_batch()

    def start_batch(self) -> None:
        self._kept: dict[str, Tensor] = {}
        self._uses_left = self._uses.copy()

    def intercept(self, node: Node, inputs: list[Tensor | None], kernel: Kernel) -> Outputs:
        for name, tensor in zip(node.inputs, inputs, strict=False):
            if tensor is not None and self._uses_left[name]:
                self._kept[name] = tensor
        outputs = kernel(*inputs)
        for trial in self._by_twin.get(node.name, ()):
            try:
                trial.add(self._kept, inputs, first_of(outputs))
            except ValueError as error:
                self.given_up[trial.pair.node.name] = str(error).rstrip(".")
            self._uses_left -= Counter(trial.pair.feeds.values())
            self._kept = {name: x for name, x in self._kept.items() if self._uses_left[name]}
        return outputs

    def formats(self) -> list[str]:
        trials = (each for group in self._by_twin.values() for each in group)
        return sorted({dtype_name(dtype) for each in trials for dtype in each.dtypes})

    def findings(self) -> dict[str, NodeFindings]:
        trials = {each.pair.node.name: each for group in self._by_twin.values() for each in group}
        for name, trial in trials.items():
            if not trial.noise.count:
                self.given_up.setdefault(name, "the original did not compute it on these inputs")
        return {name: each.findings() for name, each in trials.items() if name not in self.given_up}


class _Trial:
    def __init__(self, pair: Pair, device: torch.device) -> None:
        self.pair, self.noise = pair, Noise()
        self.dtypes: set[torch.dtype] = set()  # that it dequantises
        self._interpreter = Interpreter(pair.graph, device)
        self._gains: list[Gain] = []

    def add(
        self, known: Mapping[str, Tensor], operands: list[Tensor | None], expected: Tensor
    ) -> None:
        """`operands` are the twin's, and `expected` is its result."""
        if missing := [name for name in self.pair.feeds.values() if name not in known]:
            raise ValueError(f"the original has no tensor {missing[0]!r} before it")

        own = self.pair.node
        if own.op not in PRODUCTS:
            expected = known[next(iter(self.pair.feeds.values()))]

        def watch(node: Node, inputs: list[Tensor | None], kernel: Kernel) -> Outputs:
            if node.op == "DequantizeLinear" and inputs[0] is not None:
                self.dtypes.add(inputs[0].dtype)
            if node.name == own.name and node.op in PRODUCTS:
                self._add_gains(inputs, operands)
            return kernel(*inputs)

        feeds = {name: known[source] for name, source in self.pair.feeds.items()}
        (found,) = self._interpreter.run(feeds, watch).values()
        if found.shape != expected.shape:
            shapes = tuple(found.shape), tuple(expected.shape)
            raise ValueError(f"it gives the shape {shapes[0]}, and the original's {shapes[1]}")
        if own.op not in PRODUCTS:
            self._add_gains([found], [expected])
        self.noise.add(found, expected)

    def _add_gains(self, ours: list[Tensor | None], theirs: list[Tensor | None]) -> None:
        if not (self.pair.same_operands and all(each.is_floating_point for each in self.dtypes)):
            return
        for position, (found, expected) in enumerate(zip(ours[:2], theirs, strict=False)):
            if found is None or expected is None or found.shape != expected.shape:
                continue
            if not self.pair.is_weight[position]:
                gain = activation_gain(found, expected, position)
            elif not self.noise.count:
                gain = weight_gain(found, expected, self.pair.node, position)
            else:
                continue
            if gain is not None:
                self._gains.append(gain)

    def findings(self) -> NodeFindings:
        worst = max(self._gains, key=lambda each: each.distance, default=(None, None))
        return NodeFindings(self.pair.node.op, self.noise.sqnr, *worst)
