"""Cases for the kernels that prepare a layer's gradients."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fp8kit.blocks import Block
from fp8kit.check.cases.case import Case, random_operand, random_values, share_wrong, worst_of
from fp8kit.check.cases.grouped import groups_of
from fp8kit.check.oracles import oracle
from fp8kit.ops.gemm.groups import sum_groups
from fp8kit.ops.quantize.both_ways import gated_both_ways, quantize_both_ways
from fp8kit.ops.quantize.transpose import dequantized, transpose, transposer
from fp8kit.plans.grouped import BLOCK
from fp8kit.scales import Scaling
from fp8kit.tensor import QTensor

_COLS = 144
_SIZES, _FIRST_BLOCKS = (131, 0, 5), (0, 2, 3)
_BLOCKS: tuple[Block, ...] = ("row", "tensor", (1, BLOCK))
_GATINGS: tuple[tuple[str, Block, bool], ...] = (
    ("silu", "row", False),
    ("silu", "row", True),
    ("gelu", "row", True),
    ("gelu_tanh", "tensor", True),
)
_NEAR_TIES = 0.02  # the share of values that lie on or near a tie, which a last bit then decides


def transposing_cases(own: torch.dtype) -> Iterator[Case]:
    for block in _BLOCKS:
        run = functools.partial(_both_ways_error, own, block, True)
        yield Case("quantize", f"both ways, in groups, block {block}", run)
    yield Case("quantize", "both ways", functools.partial(_both_ways_error, own, "row", False))
    for name, block, is_backward in _GATINGS:
        run = functools.partial(_gating_error, Scaling(own, block), name, is_backward)
        label = f"both ways, {'gradients of ' * is_backward}gated {name}, block {block}"
        yield Case("quantize", label, run, _NEAR_TIES)
    for block in ("row", (128, 128)):
        run = functools.partial(_dequantize_error, own, block)
        yield Case("transpose", f"dequantised, block {block}", run)
        run = functools.partial(_transpose_error, own, block, True)
        yield Case("transpose", f"floats, block {block}", run)
    yield Case("transpose", "codes", functools.partial(_transpose_error, own, "row", False))
    yield Case("sum_groups", "bfloat16", _sum_error, 1e-6)


def _expected(x: Tensor, dtype: torch.dtype, block: Block) -> Tensor:
    rows, cols = x.shape
    extents = (1, cols) if block == "row" else (rows, cols) if block == "tensor" else block
    return oracle.quantized_values(x, dtype, *extents)


def _both_ways_error(
    dtype: torch.dtype, block: Block, in_groups: bool, device: torch.device
) -> float:
    groups, spans = groups_of(_SIZES if in_groups else _SIZES[:1], device)
    x = random_values((groups.rows, _COLS), torch.bfloat16, device)
    x[spans[-1].stop :] = 1e9
    factors = None
    if in_groups and block == "row":
        factors = random_values((len(spans), _COLS), torch.float32, device)
    source, offsets = (x, groups.offsets) if in_groups else (x[spans[0]], None)
    rows, columns = quantize_both_ways(source, offsets, Scaling(dtype, block), factors=factors)
    assert rows is not None
    assert columns is not None

    errors = []
    codes = oracle.values(columns.data)
    for group, (span, first) in enumerate(zip(spans, _FIRST_BLOCKS, strict=False)):
        size = span.stop - span.start
        if block == (1, BLOCK):
            scales = columns.scale[first:].T.repeat_interleave(BLOCK, 1)[:, :size]
        else:
            scales = columns.scale[group, :, None]
        padded = codes[:, first * BLOCK :][:, : (size // BLOCK + 1) * BLOCK]
        errors.append(float((padded[:, size:] != 0).any()))
        if size:
            scaled = x[span] if factors is None else x[span] * factors[group]
            errors.append(share_wrong(oracle.values(rows)[span], _expected(scaled, dtype, block)))
            errors.append(
                share_wrong(padded[:, :size] * scales, _expected(x[span].T, dtype, block))
            )
    return max(errors)


def _gating_error(
    scaling: Scaling, activation: str, is_backward: bool, device: torch.device
) -> float:
    inputs = random_values((3, _SIZES[0], _COLS), torch.bfloat16, device).unbind()
    with torch.enable_grad():
        gate, up, grad = (each.double().requires_grad_() for each in inputs)
        product = oracle.activation(gate, activation) * up
        exact = torch.autograd.grad(product, (gate, up), grad) if is_backward else [product]
    factors = random_values((2, 1, _COLS), torch.float32, device).unbind()
    given = factors if is_backward and scaling.block == "row" else [None] * len(exact)
    parts: Any = gated_both_ways(inputs[: len(exact) + 1], activation, given, scaling, True, True)
    errors = []
    for i, (values, own) in enumerate(zip(exact, given, strict=True)):
        rows, row_scales, columns, column_scales = parts[4 * i :][:4]
        x, padded = values.detach().bfloat16(), oracle.values(columns)
        found = oracle.values(rows) * row_scales, padded[:, : len(x)] * column_scales.T
        for actual, source in zip(found, (x if own is None else x * own, x.T), strict=True):
            expected = _expected(source, scaling.dtype, scaling.block).to(actual.device)
            errors.append(float((~actual.isclose(expected, 1e-5, 0)).double().mean()))
        errors.append(float((padded[:, len(x) :] != 0).any()))
    return worst_of(errors)


def _transpose_error(
    dtype: torch.dtype, block: Block, from_floats: bool, device: torch.device
) -> float:
    weight = random_operand(_COLS, 80, dtype, block, device, seed=0, groups=2)
    weight.data.view(torch.uint8)[1, 130] = 0
    values = oracle.values(weight)
    source = values.bfloat16() if from_floats else weight.data
    if block != "row":
        return share_wrong(oracle.values(transpose(source, weight.scale, block, dtype)), values.mT)
    codes, factors, one = transposer(source, weight.scale, block, dtype, True)
    assert factors is not None
    assert one is not None
    found = oracle.values(QTensor(codes, one, "tensor")) * factors[:, None]
    occupied = (values != 0).any(2).float()
    return share_wrong(found, values.mT) + share_wrong((factors != 0).float(), occupied)


def _dequantize_error(dtype: torch.dtype, block: Block, device: torch.device) -> float:
    weight = random_operand(_COLS + 3, 272, dtype, block, device, seed=0)
    expected = oracle.values(weight).float().bfloat16()
    return share_wrong(dequantized(weight, torch.bfloat16), expected)


def _sum_error(device: torch.device) -> float:
    groups, spans = groups_of(_SIZES, device)
    x = random_values((groups.rows, _COLS), torch.bfloat16, device)
    expected = torch.stack([x[span].double().sum(0) for span in spans])
    return oracle.relative_error(sum_groups(x, groups.offsets), expected)
