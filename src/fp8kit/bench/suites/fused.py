"""The fused quantisers beside the same steps in eager PyTorch and under torch.compile.

Bandwidth counts 3 bytes an element for RMSNorm, 7 with a residual, and 5 for the gated norm and
SiLU-mul, whose K is the result's width.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from fp8kit.bench.harness.gemm_race import refusal_of
from fp8kit.bench.harness.results import Measurement, Pair
from fp8kit.bench.harness.shapes import Shape
from fp8kit.bench.harness.timing import input_copies, race
from fp8kit.blocks import Block
from fp8kit.check.cases.fused import FUSED_BOUND, dynamic_error
from fp8kit.check.oracles import oracle
from fp8kit.devices import fp8_dtype
from fp8kit.formats import FORMATS
from fp8kit.ops.quantize.fused import (
    add_rms_norm_quantize,
    gated_rms_norm_quantize,
    rms_norm_quantize,
    silu_mul_quantize,
)
from fp8kit.tensor import QTensor

HALF_STEP = 2**-4  # of E4M3, relative
_CHECKED_ELEMENTS = 1 << 23  # at a time, since the oracle makes many float64 copies


class _Operation(NamedTuple):
    widths: tuple[int, ...]  # of its matrices, in multiples of K
    has_weight: bool
    ours: Callable[..., Any]
    steps: Callable[..., Tensor]  # in float32
    exact: Callable[..., Tensor]
    returns_sum: bool = False

    @property
    def bytes_per_element(self) -> int:
        return 2 * sum(self.widths) + 1 + 2 * self.returns_sum


def _norm(x: Tensor, weight: Tensor) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(1, keepdim=True) + 1e-6) * weight


def _gated(activation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    gate, up = x.float().chunk(2, 1)
    return activation(gate) * up


OPERATIONS = {
    "rms_norm": _Operation((1,), True, rms_norm_quantize, _norm, oracle.rms_norm),
    "add_rms_norm": _Operation(
        (1, 1),
        True,
        add_rms_norm_quantize,
        lambda x, residual, weight: _norm(x.float() + residual, weight),
        lambda x, residual, weight: oracle.rms_norm(x.double() + residual, weight),
        returns_sum=True,
    ),
    "gated_rms_norm": _Operation(
        (1, 1),
        True,
        gated_rms_norm_quantize,
        lambda x, gate, weight: _norm(x, weight) * silu(gate.float()),
        lambda x, gate, weight: oracle.rms_norm(x, weight) * oracle.activation(gate),
    ),
    "silu_mul": _Operation(
        (2,),
        False,
        silu_mul_quantize,
        lambda x: _gated(silu, x),
        lambda x: _gated(oracle.activation, x),
    ),
}
_BLOCKS: dict[str, Block] = {"row": "row", "1x128": (1, 128)}

PAIRS = tuple(
    Pair(f"fp8kit {operation} {block}", f"{peer} {operation} {block}")
    for peer in ("torch.compile", "torch")
    for operation in OPERATIONS
    for block in _BLOCKS
)


def measure(shape: Shape, device: torch.device, compiles: bool) -> dict[str, Measurement]:
    found = {}
    for name, operation in OPERATIONS.items():
        copies = input_sets(operation, shape, device)
        for block_name, block in _BLOCKS.items():
            for entrant, result in _race(operation, block, copies, compiles).items():
                found[f"{entrant} {name} {block_name}"] = result
    return found


def input_sets(operation: _Operation, shape: Shape, device: torch.device) -> list[list[Tensor]]:
    (rows, cols), generator = shape, torch.Generator(device).manual_seed(0)
    draw = functools.partial(torch.randn, device=device, dtype=torch.bfloat16, generator=generator)
    weight = [draw(cols)] * operation.has_weight
    count = input_copies(2 * sum(operation.widths) * rows * cols, device)
    return [[*(draw(rows, n * cols) for n in operation.widths), *weight] for _ in range(count)]


def _race(
    operation: _Operation, block: Block, copies: Sequence[list[Tensor]], compiles: bool
) -> dict[str, Measurement]:
    device = copies[0][0].device
    dtype = fp8_dtype(device)
    top = FORMATS[dtype].top

    def in_torch(*inputs: Tensor) -> Any:
        result = _quantize_in_torch(operation.steps(*inputs), block, dtype, top)
        return (result, inputs[0] + inputs[1]) if operation.returns_sum else result

    entrants: dict[str, Callable[..., Any]] = {
        "fp8kit": functools.partial(operation.ours, block=block),
        "torch": in_torch,
    }
    refused = {}
    if compiles:
        torch.compiler.reset()  # or Dynamo would count every race against one limit of recompiles
        compiled = torch.compile(in_torch, fullgraph=True, dynamic=False)
        if refusal := refusal_of(lambda: compiled(*copies[0])):
            refused["torch.compile"] = Measurement(note=refusal)
        else:
            entrants["torch.compile"] = compiled
    calls = {
        name: [functools.partial(call, *inputs) for inputs in copies]
        for name, call in entrants.items()
    }
    timed = {}
    for name, (microseconds, result) in race(calls, device).items():
        is_ours = name == "fp8kit"
        error = result_error(
            operation, result, copies[-1], dynamic_error if is_ours else _peer_error
        )
        correct = error <= (FUSED_BOUND if is_ours else HALF_STEP)
        moved = operation.bytes_per_element * copies[0][0].numel() // operation.widths[0]
        timed[name] = Measurement(microseconds, error, correct, moved_bytes=moved)
    return timed | refused


def _quantize_in_torch(x: Tensor, block: Block, dtype: torch.dtype, top: float) -> QTensor:
    rows, cols = x.shape
    size = block[1] if isinstance(block, tuple) else cols
    groups = (pad(x, (0, -cols % size)) if cols % size else x).view(rows, -1, size)
    scale = groups.abs().amax(2, keepdim=True) / top
    return QTensor((groups / scale).to(dtype).view(rows, -1)[:, :cols], scale.view(rows, -1), block)


def _peer_error(result: QTensor, exact: Tensor) -> float:
    return oracle.relative_error(oracle.values(result), exact)


def result_error(
    operation: _Operation,
    result: Any,
    inputs: list[Tensor],
    error_of: Callable[[QTensor, Tensor], float],
) -> float:
    if operation.returns_sum:
        result, sums = result
        if not torch.equal(sums, inputs[0] + inputs[1]):
            return math.inf
    (rows, cols), total = result.shape, 0.0
    step = max(1, _CHECKED_ELEMENTS // cols)
    for start in range(0, rows, step):
        span = slice(start, start + step)
        exact = operation.exact(*[each if each.ndim == 1 else each[span] for each in inputs])
        part = QTensor(result.data[span], result.scale[span], result.block)
        total += error_of(part, exact) * len(exact) / rows
    return total
