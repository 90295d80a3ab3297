"""`fp8kit bench quantize`: our quantisers beside the same steps in PyTorch."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from fp8kit.bench.harness.results import Measurement, Pair, ShapeResult
from fp8kit.bench.harness.shapes import Shape
from fp8kit.bench.harness.timing import input_copies, race
from fp8kit.bench.suites import fused
from fp8kit.blocks import Block
from fp8kit.check.oracles import oracle
from fp8kit.devices import fp8_dtype
from fp8kit.formats import FORMATS
from fp8kit.ops.quantize.plain import quantize
from fp8kit.tensor import QTensor

_BYTES_PER_ELEMENT = 3  # two read, one written

_BLOCKS: dict[str, Block] = {
    "fp8kit row": "row",
    "fp8kit 1x128": (1, 128),
    "fp8kit tensor": "tensor",
}
PAIRS = (Pair("fp8kit row", "torch row"), *fused.PAIRS)


def measure(shape: Shape, device: torch.device) -> ShapeResult:
    found = _measure_plain(shape, device)
    # On a CPU, compiling takes minutes and says nothing about any GPU.
    return ShapeResult(shape, found | fused.measure(shape, device, compiles=device.type == "cuda"))


def _measure_plain(shape: Shape, device: torch.device) -> dict[str, Measurement]:
    generator = torch.Generator(device).manual_seed(0)
    copies = [
        torch.randn(shape, device=device, dtype=torch.bfloat16, generator=generator)
        for _ in range(input_copies(2 * shape[0] * shape[1], device))
    ]
    calls = {
        name: [functools.partial(quantize, x, block=block) for x in copies]
        for name, block in _BLOCKS.items()
    }
    calls["torch row"] = [functools.partial(_eager_rowwise, x) for x in copies]
    found, moved = {}, _BYTES_PER_ELEMENT * copies[0].numel()
    for name, (microseconds, result) in race(calls, device).items():
        error = oracle.relative_error(oracle.values(result), oracle.values(copies[-1]))
        found[name] = Measurement(microseconds, error, error <= fused.HALF_STEP, moved_bytes=moved)
    return found


def _eager_rowwise(x: Tensor) -> QTensor:
    dtype = fp8_dtype(x.device)
    scale = x.abs().amax(1, keepdim=True).float() / FORMATS[dtype].top
    return QTensor((x / scale).to(dtype), scale, "row")
