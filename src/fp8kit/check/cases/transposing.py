"""Cases for the kernels that prepare a layer's gradients."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from fp8kit.backends.arguments import Sharing
from fp8kit.blocks import Block
from fp8kit.check.cases.case import Case, random_operand, random_values, share_wrong
from fp8kit.check.cases.grouped import groups_of
from fp8kit.check.oracles import oracle
from fp8kit.ops.gemm.groups import sum_groups
from fp8kit.ops.quantize.both_ways import quantize_both_ways
from fp8kit.ops.quantize.transpose import transpose
from fp8kit.plans.grouped import BLOCK
from fp8kit.recipes import ScaleLimits

_COLS = 144
_SIZES, _FIRST_BLOCKS = (131, 0, 5), (0, 2, 3)
_SHARINGS: tuple[Sharing, ...] = ("line", "group", "run")


def transposing_cases(own: torch.dtype) -> Iterator[Case]:
    for sharing in _SHARINGS:
        run = functools.partial(_both_ways_error, own, sharing, True)
        yield Case("quantize", f"both ways, in groups, a scale for each {sharing}", run)
    yield Case("quantize", "both ways", functools.partial(_both_ways_error, own, "line", False))
    for block in ("row", (128, 128)):
        run = functools.partial(_transpose_error, own, block, True)
        yield Case("transpose", f"floats, block {block}", run)
    yield Case("transpose", "codes", functools.partial(_transpose_error, own, "row", False))
    yield Case("sum_groups", "bfloat16", _sum_error, 1e-6)


def _expected(x: Tensor, dtype: torch.dtype, sharing: Sharing) -> Tensor:
    rows, cols = x.shape
    block = {"line": (1, cols), "group": (rows, cols), "run": (1, BLOCK)}[sharing]
    return oracle.quantized_values(x, dtype, *block)


def _both_ways_error(
    dtype: torch.dtype, sharing: Sharing, in_groups: bool, device: torch.device
) -> float:
    groups, spans = groups_of(_SIZES if in_groups else _SIZES[:1], device)
    x = random_values((groups.rows, _COLS), torch.bfloat16, device)
    x[spans[-1].stop :] = 1e9
    factors = None
    if in_groups and sharing == "line":
        factors = random_values((len(spans), _COLS), torch.float32, device)
    source, offsets = (x, groups.offsets) if in_groups else (x[spans[0]], None)
    rows, columns = quantize_both_ways(
        source, offsets, dtype, sharing, ScaleLimits(), factors=factors
    )
    assert rows is not None
    assert columns is not None

    errors = []
    codes = oracle.values(columns.data)
    for group, (span, run) in enumerate(zip(spans, _FIRST_BLOCKS, strict=False)):
        size = span.stop - span.start
        if sharing == "run":
            scales = columns.scale[run:].T.repeat_interleave(BLOCK, 1)[:, :size]
        else:
            scales = columns.scale[group, :, None]
        padded = codes[:, run * BLOCK :][:, : (size // BLOCK + 1) * BLOCK]
        errors.append(float((padded[:, size:] != 0).any()))
        if size:
            scaled = x[span] if factors is None else x[span] * factors[group]
            errors.append(share_wrong(oracle.values(rows)[span], _expected(scaled, dtype, sharing)))
            errors.append(
                share_wrong(padded[:, :size] * scales, _expected(x[span].T, dtype, sharing))
            )
    return max(errors)


def _transpose_error(
    dtype: torch.dtype, block: Block, from_floats: bool, device: torch.device
) -> float:
    weight = random_operand(_COLS, 80, dtype, block, device, seed=0, groups=2)
    weight.data.view(torch.uint8)[1, 130] = 0
    values = oracle.values(weight)
    source = values.bfloat16() if from_floats else weight.data
    transposed, occupied = transpose(source, weight.scale, block, dtype)
    error = share_wrong(oracle.values(transposed), values.mT)
    return error + share_wrong(occupied, (values != 0).any(2).float()) if block == "row" else error


def _sum_error(device: torch.device) -> float:
    groups, spans = groups_of(_SIZES, device)
    x = random_values((groups.rows, _COLS), torch.bfloat16, device)
    expected = torch.stack([x[span].double().sum(0) for span in spans])
    return oracle.relative_error(sum_groups(x, groups.offsets), expected)
