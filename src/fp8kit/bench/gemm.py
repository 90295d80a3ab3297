"""`fp8kit bench gemm`: our product beside bf16 and PyTorch's three FP8 products."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8kit.bench.results import Measurement, ShapeResult
from fp8kit.bench.shapes import Shape
from fp8kit.bench.timing import input_copies, race
from fp8kit.blocks import Block
from fp8kit.ops.explain import explain
from fp8kit.ops.gemm import gemm
from fp8kit.ops.quantize import quantize
from fp8kit.tensor import QTensor
from fp8kit.verify import oracle

# The bound on a float32 result, plus the most that rounding it to bfloat16 can add.
_TOLERANCE = 6e-4 + 2**-8
_CHECKED_ROWS = 256

_BLOCKS: dict[str, tuple[Block, Block]] = {
    "row": ("row", "row"),
    "tensor": ("tensor", "tensor"),
    "block": ((1, 128), (128, 128)),
}


class _Entrant(NamedTuple):
    scaling: str | None  # None takes the bfloat16 operands
    product: Callable[[Any, Any], Tensor]


def _scaled_mm(a: QTensor, b: QTensor) -> Tensor:
    b = b.mT
    return torch._scaled_mm(a.data, b.data, a.scale, b.scale, out_dtype=torch.bfloat16)


_ENTRANTS = {
    "fp8kit row": _Entrant("row", gemm),
    "fp8kit block": _Entrant("block", gemm),
    "bf16": _Entrant(None, torch.nn.functional.linear),
    "torch row": _Entrant("row", _scaled_mm),
    "torch tensor": _Entrant("tensor", _scaled_mm),
    "torch block": _Entrant("block", _scaled_mm),
}
PAIRS = (
    ("fp8kit row", "torch row"),
    ("fp8kit row", "bf16"),
    ("fp8kit row", "torch tensor"),
    ("fp8kit block", "torch block"),
    ("fp8kit block", "bf16"),
)


def measure(shape: Shape, device: torch.device) -> ShapeResult:
    m, n, k = shape
    copies = [_operands(shape, device, seed) for seed in range(input_copies((m + n) * k, device))]
    found, calls = {}, {}
    for name, (scaling, product) in _ENTRANTS.items():
        if refusal := _refusal(product, *copies[0][scaling]):
            found[name] = Measurement(note=refusal)
        else:
            calls[name] = [functools.partial(product, *each[scaling]) for each in copies]

    rows = torch.linspace(0, m - 1, min(m, _CHECKED_ROWS), dtype=torch.float64).long().to(device)
    for name, (microseconds, result) in race(calls, device).items():
        scaling, product = _ENTRANTS[name]
        a, b = copies[-1][scaling]
        error = oracle.relative_error(result[rows], oracle.product(oracle.values(a)[rows], b))
        note = str(explain(a, b)) if product is gemm else ""
        found[name] = Measurement(microseconds, error, error <= _TOLERANCE, note)
    return ShapeResult(shape, {name: found[name] for name in _ENTRANTS})


def _operands(shape: Shape, device: torch.device, seed: int) -> dict[str | None, tuple[Any, Any]]:
    """Normal data, since constants draw less power and so run faster than real data would."""
    m, n, k = shape
    generator = torch.Generator(device).manual_seed(seed)
    x, weight = (
        torch.randn(rows, k, device=device, dtype=torch.bfloat16, generator=generator)
        for rows in (m, n)
    )
    operands: dict[str | None, tuple[Any, Any]] = {None: (x, weight)}
    for scaling, (a_block, b_block) in _BLOCKS.items():
        operands[scaling] = quantize(x, block=a_block), quantize(weight, block=b_block)
    # PyTorch wants these scales by column and without gaps; both entrants get them so.
    a, b = operands["block"]
    operands["block"] = QTensor(a.data, a.scale.T.contiguous().T, a.block), b
    return operands


def _refusal(product: Callable[[Any, Any], Tensor], a: Any, b: Any) -> str:
    if product is _scaled_mm:
        try:
            product(a, b)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, ValueError) as error:
            return str(error).strip().partition("\n")[0] or type(error).__name__
    return ""
