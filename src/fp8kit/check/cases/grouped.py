"""A case for every plan that a grouped product can get on an architecture."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.backends.arguments import Groups, Operand
from fp8kit.blocks import MX_BLOCK, Block, block_extents, ceil_div
from fp8kit.check.cases.case import (
    PRODUCT_BOUND,
    Case,
    card_dtypes,
    ragged_width,
    random_operand,
    random_values,
)
from fp8kit.check.oracles import oracle
from fp8kit.devices import Architecture
from fp8kit.formats import E8M0, FP8_DTYPES, dtype_name
from fp8kit.ops.gemm.grouped import as_grouped_rows, grouped_problem_of, launch_grouped_gemm
from fp8kit.ops.gemm.groups import pad_groups
from fp8kit.ops.gemm.operands import as_stack
from fp8kit.plans.gemm import PlanContext
from fp8kit.plans.grouped import BLOCK, grouped_plans, padded_rows
from fp8kit.plans.plan import Plan, Tile
from fp8kit.tensor import QTensor

_EVERY, _SMALLEST, _LARGEST = slice(None), slice(1), slice(-1, None)
_GROUPS, _UNUSED_ROWS = 3, 2
_DEPTHS = (131, 0, 16)  # of the groups along K
_STARTS = (0, 2 * BLOCK, 3 * BLOCK)  # of those groups, once they are padded
_CPU = torch.device("cpu")


class _Kind(NamedTuple):
    name: str
    a_dtype: torch.dtype
    b_dtype: torch.dtype
    a_block: Block = "row"
    b_block: Block = "row"
    along_k: bool = False
    k: int = 144
    planned_n: int = 16
    odd_n: bool = False
    preshuffled: bool = False
    out_dtype: torch.dtype = torch.bfloat16
    tiles: slice = _EVERY  # the rest are covered by another kind
    scale_dtype: torch.dtype = torch.float32


def grouped_cases(architecture: Architecture) -> Iterator[Case]:
    for kind in _kinds(architecture):
        a, b = _description(kind)
        grouped = grouped_problem_of(a, b, _GROUPS, kind.out_dtype)
        for plan in grouped_plans(grouped, PlanContext(architecture))[kind.tiles]:
            run = functools.partial(_error_along_k if kind.along_k else _error_along_m, kind, plan)
            yield Case("grouped_gemm", kind.name, run, PRODUCT_BOUND, plan, grouped.problem)


def _kinds(architecture: Architecture) -> Iterator[_Kind]:
    own, foreign, e5m2 = card_dtypes(architecture)
    yield _Kind("row scales", own, own)
    if architecture.family == "hopper":
        yield _Kind("row scales, wide", own, own, planned_n=192, tiles=_LARGEST)
    yield _Kind("block scales", own, own, (1, 128), (128, 128))
    yield _Kind("along K, row scales", own, own, along_k=True)
    yield _Kind("along K, 1x128 scales", own, own, (1, 128), (1, 128), along_k=True)
    yield _Kind("along K, every 32", own, own, (1, 32), (1, 32), along_k=True, tiles=_SMALLEST)
    if architecture.scaled_mma:
        for name, along_k in (("MXFP8", False), ("along K, MXFP8", True)):
            yield _Kind(name, own, own, MX_BLOCK, MX_BLOCK, along_k, scale_dtype=E8M0)
    if architecture.fp8_units:
        yield _Kind(dtype_name(foreign), foreign, foreign)
        yield _Kind(
            f"along K, {dtype_name(foreign)}", foreign, foreign, along_k=True, tiles=_LARGEST
        )
    yield _Kind(
        "along K, float32 out", own, own, along_k=True, out_dtype=torch.float32, tiles=_LARGEST
    )
    yield _Kind("e5m2 by e4m3, preshuffled", e5m2, own, preshuffled=True, tiles=_SMALLEST)
    yield _Kind("weight only", torch.bfloat16, own, tiles=_LARGEST)
    yield _Kind("along K, bfloat16", torch.bfloat16, torch.bfloat16, along_k=True)
    yield _Kind("odd K", own, own, k=143)
    yield _Kind("odd N", own, own, odd_n=True, tiles=_LARGEST)


def _description(kind: _Kind) -> tuple[Operand, Operand]:
    """Operands with the layout of those that the case makes."""
    if kind.along_k:
        codes = torch.empty(16, BLOCK, dtype=kind.a_dtype)
        operand = Operand(
            codes,
            codes.new_empty(0, dtype=kind.scale_dtype),
            1,
            block_extents(kind.a_block, codes.shape)[1],
        )
        return operand, operand
    a, b = _operands_along_m(kind, 16, kind.planned_n, _CPU)
    return as_grouped_rows(a), as_stack(b)


def _operands_along_m(
    kind: _Kind, m: int, n: int, device: torch.device
) -> tuple[QTensor | Tensor, QTensor]:
    b = random_operand(
        n + kind.odd_n, kind.k, kind.b_dtype, kind.b_block, device, 1, _GROUPS, kind.scale_dtype
    )
    b = b.preshuffle() if kind.preshuffled else b
    if kind.a_dtype in FP8_DTYPES:
        return random_operand(
            m, kind.k, kind.a_dtype, kind.a_block, device, 0, None, kind.scale_dtype
        ), b
    return random_values((m, kind.k), kind.a_dtype, device), b


def _tile_of(plan: Plan) -> Tile:
    assert plan.tile is not None
    return plan.tile


def groups_of(sizes: tuple[int, ...], device: torch.device) -> tuple[Groups, list[slice]]:
    """Groups of these sizes and a few rows in none, and each group's rows."""
    ends = list(itertools.accumulate(sizes))
    spans = [slice(end - size, end) for size, end in zip(sizes, ends, strict=True)]
    offsets = torch.tensor(ends, dtype=torch.int32, device=device)
    return Groups(offsets, ends[-1] + _UNUSED_ROWS), spans


def _error_along_m(kind: _Kind, plan: Plan, device: torch.device) -> float:
    groups, spans = groups_of((_tile_of(plan).m + 3, 0, 5), device)
    a, b = _operands_along_m(kind, groups.rows, ragged_width(_tile_of(plan)), device)
    bias = random_values(tuple(b.shape[:2]), torch.bfloat16, device)
    out = torch.full((groups.rows, b.shape[1]), torch.nan, dtype=kind.out_dtype, device=device)
    launch_grouped_gemm(plan, as_grouped_rows(a), as_stack(b), groups, bias, out)
    rows, weights = oracle.values(a), oracle.values(b)
    errors = [
        oracle.worst_error(out[span], rows[span], weights[group], bias[group])
        for group, span in enumerate(spans)
        if span.stop > span.start
    ]
    return max(*errors, float((out[spans[-1].stop :] != 0).any()))


def _error_along_k(kind: _Kind, plan: Plan, device: torch.device) -> float:
    groups, spans = groups_of(_DEPTHS, device)
    m, n = _tile_of(plan).m + 16, _tile_of(plan).n + 16
    (a, a_values), (b, b_values) = (
        _operand_along_k(kind, rows, seed, groups, spans) for seed, rows in enumerate((m, n))
    )
    out = torch.full((_GROUPS, m, n), torch.nan, dtype=kind.out_dtype, device=device)
    launch_grouped_gemm(plan, a, b, groups, None, out)
    return max(map(oracle.worst_error, out, a_values, b_values))


def _operand_along_k(
    kind: _Kind, rows: int, seed: int, groups: Groups, spans: list[slice]
) -> tuple[Operand, list[Tensor]]:
    """An operand in the padded layout, and each group's values."""
    device, (_, depth) = groups.offsets.device, block_extents(kind.a_block, (rows, groups.rows))
    if kind.a_dtype not in FP8_DTYPES:
        floats = random_values((groups.rows, rows + 16 * seed), kind.a_dtype, device).T[:rows]
        ones = torch.ones((), device=device).expand(_GROUPS, 1, 1)
        operand = Operand(pad_groups(floats, groups.offsets), ones, None, None)
        return operand, [floats[:, span].double() for span in spans]
    codes = random_operand(rows, groups.rows, kind.a_dtype, "row", device, seed).data
    length = padded_rows(groups.rows, _GROUPS)
    scale = random_operand(
        rows, length, kind.a_dtype, kind.a_block, device, seed, _GROUPS, kind.scale_dtype
    ).scale
    if depth is not None:
        scale = scale[0].T.contiguous().T.expand(_GROUPS, -1, -1)
    values = []
    for own, span, start in zip(scale, spans, _STARTS, strict=True):
        if depth is not None:
            own = own.narrow(1, start // depth, ceil_div(span.stop - span.start, depth))
        values.append(oracle.values(QTensor(codes[:, span], own, kind.a_block)))
    return Operand(pad_groups(codes, groups.offsets), scale, 1, depth), values
