"""`fp8kit bench grouped`: our grouped product beside PyTorch's in bf16 and in FP8.

M counts the rows of all E groups. Their sizes are uneven multiples of 16, as PyTorch needs, and in
the last two standard shapes many are empty. PyTorch's FP8 product has row scales and accurate sums.
Eight rows of every group are checked.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8kit.bench.harness import shapes
from fp8kit.bench.harness.gemm_race import TOLERANCE, refusal_of, with_row_scales
from fp8kit.bench.harness.results import Measurement, Pair, ShapeResult, is_ours
from fp8kit.bench.harness.samples import normal_values, spread_over
from fp8kit.bench.harness.shapes import Shape
from fp8kit.bench.harness.timing import input_copies, race
from fp8kit.check.oracles import oracle
from fp8kit.ops.gemm.explain import explain
from fp8kit.ops.gemm.grouped import grouped_gemm
from fp8kit.ops.quantize.plain import quantize
from fp8kit.tensor import QTensor, matrices_of

_GROUP_MULTIPLE = 16  # which PyTorch's FP8 product needs
_CHECKED_ROWS = 8  # of each group

PAIRS = (
    Pair("fp8kit row", "torch row"),
    Pair("fp8kit row", "bf16"),
    Pair("fp8kit block", "torch row"),
    Pair("fp8kit block", "bf16"),
)


def parse_shape(text: str) -> Shape:
    shape = shapes.parse_shape(text, "EMNK")
    if shape[1] % _GROUP_MULTIPLE:
        raise ValueError(f"M must be a multiple of 16, as PyTorch's groups are; got {text!r}.")
    return shape


def uneven_offsets(groups: int, rows: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    popularity = torch.rand(groups, generator=generator) + 0.25
    draws = torch.multinomial(popularity, rows // _GROUP_MULTIPLE, True, generator=generator)
    sizes = torch.bincount(draws, minlength=groups) * _GROUP_MULTIPLE
    return sizes.cumsum(0).to(device, torch.int32)


def bf16_product(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    result: Tensor = torch._grouped_mm(x, weight.mT, offsets)
    return result


def _torch_product(a: QTensor, b: QTensor, offsets: Tensor) -> Tensor:
    result: Tensor = torch._scaled_grouped_mm(
        a.data, b.data.mT, a.scale[:, 0], b.scale[:, :, 0], offsets, out_dtype=torch.bfloat16
    )
    return result


def _with_block_scales(x: Tensor, weight: Tensor) -> tuple[QTensor, QTensor]:
    return quantize(x, block=(1, 128)), quantize(weight, block=(128, 128))


_ENTRANTS: dict[str, tuple[Callable[[Tensor, Tensor], tuple[Any, Any]], Callable[..., Tensor]]] = {
    "fp8kit row": (with_row_scales, grouped_gemm),
    "fp8kit block": (_with_block_scales, grouped_gemm),
    "bf16": (lambda x, weight: (x, weight), bf16_product),
    "torch row": (with_row_scales, _torch_product),
}


def measure(shape: Shape, device: torch.device) -> ShapeResult:
    groups, m, n, k = shape
    offsets = uneven_offsets(groups, m, device)
    inputs = [
        (
            normal_values((m, k), device, 2 * copy),
            normal_values((groups, n, k), device, 2 * copy + 1),
        )
        for copy in range(input_copies((m + groups * n) * k, device))
    ]
    preparations = {prepare for prepare, _ in _ENTRANTS.values()}
    operands = {prepare: [prepare(*each) for each in inputs] for prepare in preparations}
    found, calls = {}, {}
    for name, (prepare, product) in _ENTRANTS.items():
        own_calls = [functools.partial(product, *each, offsets) for each in operands[prepare]]
        if not is_ours(name) and (refusal := refusal_of(own_calls[0])):
            found[name] = Measurement(note=refusal)
        else:
            calls[name] = own_calls
    for name, (microseconds, result) in race(calls, device).items():
        a, b = operands[_ENTRANTS[name][0]][-1]
        error = grouped_error(result, a, b, offsets)
        note = str(explain(a, b)) if is_ours(name) else ""
        found[name] = Measurement(microseconds, error, error <= TOLERANCE, note)
    return ShapeResult(shape, {name: found[name] for name in _ENTRANTS})


def grouped_error(
    result: Tensor, a: QTensor | Tensor, b: QTensor | Tensor, offsets: Tensor
) -> float:
    """Against float64, on some rows of every group."""
    values, ends = oracle.values(a), offsets.tolist()
    matrices = b if isinstance(b, Tensor) else matrices_of(b)
    actual, expected = [], []
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        rows = spread_over(start, end, _CHECKED_ROWS)
        actual.append(result[rows])
        expected.append(oracle.product(values[rows], matrices[group]))
    return oracle.relative_error(torch.cat(actual), torch.cat(expected))
