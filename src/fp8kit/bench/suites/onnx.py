"""`fp8kit bench onnx`: an FP8 model beside its original, on the same runner.

On a GPU both run in float16 and are replayed as a graph. The time is that of `run_tensors` on
inputs that are on the device, and both results are checked against float32.

On an H100, ResNet's stem and first stage take about half of the FP8 time and gain nothing, since
their most sensitive layers stay in float16. The gain also needs its shortcuts in FP8.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from onnx import ModelProto
from torch import Tensor

from fp8kit.bench.harness.results import Measurement, ShapeResult
from fp8kit.bench.harness.shapes import Shape
from fp8kit.bench.harness.timing import race_queued
from fp8kit.check.cases.case import worst_of
from fp8kit.formats import dtype_name
from fp8kit.onnx.files.batches import read_batches
from fp8kit.onnx.files.loading import load_model
from fp8kit.onnx.flops import product_flops
from fp8kit.onnx.graph import Kernel, Node, Outputs, first_of
from fp8kit.onnx.runtime.interpreter import Interpreter
from fp8kit.onnx.runtime.session import Session
from fp8kit.onnx.tensors import to_tensor
from fp8kit.onnx.verify.comparison import check_ports, check_reference
from fp8kit.onnx.verify.measures import Noise
from fp8kit.onnx.verify.pairs import PRODUCTS

OURS = "fp8kit FP8"

_BATCH_SIZE, _GPU_CALLS, _WARM_UP_CALLS = 64, 4, 3
_UNQUANTIZED_BOUND = 0.02
# The FP8 kernels may add little to what the file loses when its nodes run one by one.
_FP8_FACTOR, _FP8_CEILING = 1.25, 0.25


class Rivals(NamedTuple):
    name: str
    original: ModelProto
    quantized: ModelProto
    feeds: Mapping[str, Tensor]

    @property
    def shape(self) -> Shape:
        """Of the first input."""
        return tuple(next(iter(self.feeds.values())).shape)


@dataclass(frozen=True)
class Race:
    result: ShapeResult
    fp8_share: float  # of the products' FLOPs
    file_error: float  # of the quantised model, node by node in its own types
    not_replayed: dict[str, str]  # entrants, and why


def read_rivals(original: Path, quantized: Path, inputs: Path, batch_size: int | None) -> Rivals:
    models = load_model(original), load_model(quantized)
    batch = read_batches(inputs, models[0], batch_size or _BATCH_SIZE)[0]
    names = [port.name for port in models[0].graph.input if port.name in batch]
    return Rivals(original.name, *models, {name: to_tensor(batch[name]) for name in names})


def float_dtype(device: torch.device) -> torch.dtype:
    return torch.float16 if device.type == "cuda" else torch.float32


def peer_name(device: torch.device) -> str:
    return f"fp8kit {dtype_name(float_dtype(device))}"


def measure(rivals: Rivals, device: torch.device) -> Race:
    feeds = {name: tensor.to(device) for name, tensor in rivals.feeds.items()}
    reference, unfused = (Interpreter(x, device) for x in (rivals.original, rivals.quantized))
    check_ports(reference.graph, unfused.graph)
    expected = reference.run(feeds)
    check_reference(expected)
    outputs, flops = count_flops(unfused, feeds)
    file_error = _error([outputs[name] for name in expected], expected)
    del reference, unfused, outputs

    peer = peer_name(device)
    models = {OURS: rivals.quantized, peer: rivals.original}
    sessions = {
        name: Session(model, device, float_dtype=float_dtype(device))
        for name, model in models.items()
    }
    calls = {}
    for name, session in sessions.items():
        call = functools.partial(session.run_tensors, list(expected), feeds)
        for _ in range(_WARM_UP_CALLS):
            call()
        calls[name] = [call] * (_GPU_CALLS if device.type == "cuda" else 1)

    bounds = {
        OURS: min(_FP8_FACTOR * file_error + _UNQUANTIZED_BOUND, _FP8_CEILING),
        peer: _UNQUANTIZED_BOUND,
    }
    found, total = {}, sum(flops.values())
    for name, (microseconds, results) in race_queued(calls, device).items():
        error = _error(results, expected)
        found[name] = Measurement(microseconds, error, error <= bounds[name], operations=total)
    return Race(
        ShapeResult(rivals.shape, found, rivals.name),
        fp8_share(flops, sessions[OURS].fp8_nodes),
        file_error,
        {
            name: session.why_no_replay or "its graph was not captured"
            for name, session in sessions.items()
            if device.type == "cuda" and not session.replayed
        },
    )


def count_flops(
    interpreter: Interpreter, feeds: Mapping[str, Tensor]
) -> tuple[dict[str, Tensor], dict[str, int]]:
    """The outputs, and the FLOPs of each product outside subgraphs."""
    flops = {}

    def count(node: Node, inputs: list[Any], kernel: Kernel) -> Outputs:
        output = kernel(*inputs)
        if node.op in PRODUCTS:
            flops[node.name] = product_flops(node, inputs[0], inputs[1], first_of(output))
        return output

    return interpreter.run(feeds, count), flops


def fp8_share(flops: Mapping[str, int], fp8_nodes: Sequence[str]) -> float:
    return sum(flops.get(name, 0) for name in fp8_nodes) / max(sum(flops.values()), 1)


def _error(results: Sequence[Tensor], expected: Mapping[str, Tensor]) -> float:
    """Of the worst output. For integers, it is the share that differ, and only if all are such."""
    errors: dict[bool, list[float]] = {True: [], False: []}
    for found, reference in zip(results, expected.values(), strict=True):
        if found.shape != reference.shape:
            return math.inf
        if reference.is_floating_point():
            (noise := Noise()).add(found, reference)
            errors[True].append(noise.relative_error)
        else:
            errors[False].append(int((found != reference).sum()) / max(found.numel(), 1))
    return worst_of(errors[True] or errors[False])
