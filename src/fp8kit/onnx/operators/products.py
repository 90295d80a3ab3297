"""Matrix products."""

from __future__ import annotations

import math
from functools import reduce

import torch
from torch import Tensor

from fp8kit.onnx.operators.dtypes import at_least_float32, on_bits
from fp8kit.onnx.operators.registry import operator

_TERMS_AT_ONCE = 16


@operator("MatMul", adapter=on_bits)
def matmul(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point() or a.is_cpu:
        return torch.matmul(a, b)
    return summed_terms(a, b)


def summed_terms(a: Tensor, b: Tensor) -> Tensor:
    """An exact product of integers, which PyTorch lacks on a GPU."""
    if b.ndim == 1:
        return summed_terms(a, b[:, None]).squeeze(-1)
    if a.ndim == 1:
        return summed_terms(a[None], b).squeeze(-2)
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"Shapes {tuple(a.shape)} and {tuple(b.shape)} cannot be multiplied.")
    pairs = zip(torch.split(a, _TERMS_AT_ONCE, -1), torch.split(b, _TERMS_AT_ONCE, -2), strict=True)
    parts = ((left[..., None] * right[..., None, :, :]).sum(-2) for left, right in pairs)
    return reduce(torch.add, parts).to(a.dtype)


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Tensor,
    c: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    if not a.ndim or b.ndim != 2:
        raise ValueError(f"Gemm needs two matrices; got {tuple(a.shape)} and {tuple(b.shape)}.")
    a, b = a.mT if transA and a.ndim > 1 else a, b.T if transB else b
    if a.ndim != 2:  # from opset 29
        rows, shape = math.prod(a.shape[:-1]), (*a.shape[:-1], b.shape[1])
        c = None if c is None else c.expand(shape).reshape(rows, b.shape[1])
        return gemm(a.reshape(rows, a.shape[-1]), b, c, alpha=alpha, beta=beta).reshape(shape)
    if not a.is_floating_point():
        return _integer_gemm(a, b, c, alpha, beta)
    if alpha == 0:  # BLAS would not read the operands, and so lose a NaN
        return a @ b * 0 if c is None or beta == 0 else (a @ b * 0).add_(c, alpha=beta)
    if c is not None:
        return torch.addmm(c, a, b, beta=beta, alpha=alpha)
    return a @ b if alpha == 1 else torch.addmm(a.new_zeros(()), a, b, beta=0, alpha=alpha)


def _integer_gemm(a: Tensor, b: Tensor, c: Tensor | None, alpha: float, beta: float) -> Tensor:
    product = matmul(a.long(), b.long())
    terms = [(product, alpha)] if c is None else [(product, alpha), (c.long(), beta)]
    if alpha % 1 or beta % 1:  # as its own type, or a large uint64 would count as negative
        scaled = [x.to(a.dtype).double() * factor for x, factor in terms]
    else:
        scaled = [x * int(factor) for x, factor in terms]
    return sum(scaled[1:], start=scaled[0]).to(a.dtype)


@operator("Einsum", adapter=on_bits)
def einsum(*inputs: Tensor, equation: str) -> Tensor:
    contract = torch.einsum if inputs[0].is_floating_point() or inputs[0].is_cpu else summed_labels
    return contract(equation.replace(" ", ""), *inputs).to(inputs[0].dtype)


def summed_labels(equation: str, *inputs: Tensor) -> Tensor:
    """Einsum that multiplies first and sums afterwards, since a GPU has no product of integers."""
    operands, arrow, result = equation.partition("->")
    labels = sorted(filter(str.isalpha, set(operands)))
    if not arrow:
        result = "..." + "".join(each for each in labels if operands.count(each) == 1)
    summed = "".join(each for each in labels if each not in result)
    terms = torch.einsum(f"{operands}->{result}{summed}", *inputs)
    return terms.sum(tuple(range(-len(summed), 0))) if summed else terms


@operator("Det", waits=True)
def determinant(x: Tensor) -> Tensor:
    result: Tensor = torch.linalg.det(at_least_float32(x))
    return result.to(x.dtype)
