"""A race between products, with a check of each result that was timed."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8kit.bench.harness.results import Measurement, ShapeResult, is_ours
from fp8kit.bench.harness.samples import spread_over
from fp8kit.bench.harness.shapes import Shape
from fp8kit.bench.harness.timing import input_copies, race
from fp8kit.check.oracles import oracle
from fp8kit.ops.gemm.explain import explain
from fp8kit.ops.quantize.plain import quantize
from fp8kit.tensor import QTensor

# The bound on a float32 result, plus the most that rounding it to bfloat16 can add.
TOLERANCE = 6e-4 + 2**-8
_CHECKED_ROWS = 256


class Entrant(NamedTuple):
    prepare: Callable[[Tensor, Tensor], tuple[Any, Any]]  # its operands, from bfloat16 ones
    product: Callable[[Any, Any], Tensor]
    setting: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    # What is multiplied in the end, if the product changes its operands first.
    multiplied: Callable[[Any, Any], tuple[Any, Any]] = lambda a, b: (a, b)

    def run(self, a: Any, b: Any) -> Tensor:
        with self.setting():
            return self.product(a, b)


def with_row_scales(x: Tensor, weight: Tensor) -> tuple[QTensor, QTensor]:
    return quantize(x), quantize(weight)


def scaled_mm(a: QTensor, b: QTensor) -> Tensor:
    b = b.mT
    return torch._scaled_mm(a.data, b.data, a.scale, b.scale, out_dtype=torch.bfloat16)


BF16 = Entrant(lambda x, weight: (x, weight), torch.nn.functional.linear)
TORCH_ROW = Entrant(with_row_scales, scaled_mm)


def race_products(
    entrants: Mapping[str, Entrant],
    shape: Shape,
    device: torch.device,
    count_outliers: bool = False,
) -> ShapeResult:
    m, n, k = shape
    inputs = [
        normal_inputs(shape, device, seed) for seed in range(input_copies((m + n) * k, device))
    ]
    preparations = {entrant.prepare for entrant in entrants.values()}
    operands = {prepare: [prepare(*each) for each in inputs] for prepare in preparations}
    found, calls = {}, {}
    for name, entrant in entrants.items():
        first_call = functools.partial(entrant.run, *operands[entrant.prepare][0])
        if entrant.product is scaled_mm and (refusal := refusal_of(first_call)):
            found[name] = Measurement(note=refusal)
        else:
            calls[name] = [
                functools.partial(entrant.run, *each) for each in operands[entrant.prepare]
            ]

    for name, (microseconds, result) in race(calls, device).items():
        a, b = entrants[name].multiplied(*operands[entrants[name].prepare][-1])
        with entrants[name].setting():
            note = str(explain(a, b)) if is_ours(name) else ""
        error = product_error(result, a, b)
        outliers = _outliers(result, a, b) if count_outliers else None
        found[name] = Measurement(microseconds, error, error <= TOLERANCE, note, outliers)
    return ShapeResult(shape, {name: found[name] for name in entrants})


def normal_inputs(shape: Shape, device: torch.device, seed: int) -> tuple[Tensor, Tensor]:
    """Normal data, since constants draw less power and so run faster than real data would."""
    m, n, k = shape
    generator = torch.Generator(device).manual_seed(seed)
    x, weight = (
        torch.randn(rows, k, device=device, dtype=torch.bfloat16, generator=generator)
        for rows in (m, n)
    )
    return x, weight


def product_error(result: Tensor, a: QTensor | Tensor, b: QTensor | Tensor) -> float:
    """Against float64, on rows from the first to the last."""
    rows = spread_over(0, len(result), _CHECKED_ROWS)
    return oracle.relative_error(result[rows], oracle.product(oracle.values(a)[rows], b))


def _outliers(result: Tensor, a: QTensor | Tensor, b: QTensor | Tensor) -> float:
    """AITER's measure, over the whole result."""
    expected = oracle.product(a, b).to(result.dtype).float()
    return float((~torch.isclose(result.float(), expected, rtol=0.01, atol=0.01)).double().mean())


def refusal_of(call: Callable[[], object]) -> str:
    """Why a peer does not take this call; empty if it does."""
    try:
        call()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError) as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return ""
