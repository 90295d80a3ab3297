"""A case for every kernel and plan that fp8kit ships for an architecture."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.backends.arguments import problem_of
from fp8kit.blocks import MX_BLOCK, Block, ceil_div
from fp8kit.check.cases.attention import attention_cases
from fp8kit.check.cases.case import (
    PRODUCT_BOUND,
    Case,
    card_dtypes,
    quantizer_cases,
    ragged_width,
    random_operand,
    random_values,
)
from fp8kit.check.cases.convolution import convolution_cases
from fp8kit.check.cases.epilogue import epilogue_cases
from fp8kit.check.cases.expert_gemms import expert_gemm_cases
from fp8kit.check.cases.gemv import gemv_cases
from fp8kit.check.cases.grouped import grouped_cases
from fp8kit.check.cases.logits import logits_cases
from fp8kit.check.cases.moe import moe_cases
from fp8kit.check.cases.transposing import transposing_cases
from fp8kit.check.oracles import oracle
from fp8kit.devices import Architecture
from fp8kit.formats import E8M0, FP8_DTYPES, dtype_name
from fp8kit.ops.gemm.dense import dense_gemm, launch_gemm
from fp8kit.ops.gemm.operands import as_operand
from fp8kit.plans.gemm import PlanContext, shipped_plans
from fp8kit.plans.plan import Plan
from fp8kit.plans.selection import use_backend
from fp8kit.tensor import QTensor

_SPLITS = 3
_CRAMPED_TILE = 128 * 256  # so near the card's limits that a wider result could pass them
_CPU = torch.device("cpu")
_EVERY, _SMALLEST, _LARGEST = slice(None), slice(1), slice(-1, None)


class _Kind(NamedTuple):
    """Operands that get plans of their own."""

    name: str
    a_dtype: torch.dtype
    b_dtype: torch.dtype
    a_block: Block = "row"
    b_block: Block = "row"
    k: int = 400  # aligned, but no multiple of any tile
    odd_n: bool = False
    tiles: slice = _EVERY  # the rest are covered by another kind
    scale_dtype: torch.dtype = torch.float32


class _Variant(NamedTuple):
    plan: Plan
    preshuffled: bool = False
    out_dtype: torch.dtype = torch.bfloat16


def kernel_cases(architecture: Architecture) -> Iterator[Case]:
    """Each plan runs plain, and then with K split and weights preshuffled, on ragged edges."""
    own = card_dtypes(architecture).own
    yield from quantizer_cases(own)
    for dtype in FP8_DTYPES:
        run = functools.partial(_every_code_error, dtype, dtype)
        yield Case("gemm", f"every {dtype_name(dtype)} code", run)
        run = functools.partial(_every_code_error, torch.bfloat16, dtype)
        yield Case("gemm", f"every {dtype_name(dtype)} code, weight only", run)
    for kind in _kinds(architecture):
        a, b = _operands(kind, 16, 16, _CPU)
        problem = problem_of(as_operand(a), as_operand(b), None, torch.bfloat16)
        plans = shipped_plans(problem, PlanContext(architecture))
        backends = itertools.groupby(plans, operator.attrgetter("backend"))
        for plan in [each for _, own in backends for each in list(own)[kind.tiles]]:
            with_unsplit_rows = kind.name == "block scales" and plan is plans[-1]
            for variant in _variants(plan, kind, with_unsplit_rows):
                name = kind.name + ", preshuffled" * variant.preshuffled
                name += ", float32 out, no bias" * (variant.out_dtype == torch.float32)
                run = functools.partial(_plan_error, kind, variant)
                yield Case("gemm", name, run, PRODUCT_BOUND, variant.plan, problem)
    yield from grouped_cases(architecture)
    yield from transposing_cases(own)
    yield from moe_cases(own)
    yield from expert_gemm_cases(architecture)
    yield from gemv_cases(architecture)
    yield from logits_cases(architecture)
    yield from attention_cases(architecture)
    yield from convolution_cases(architecture)
    yield from epilogue_cases(architecture)


def _variants(plan: Plan, kind: _Kind, with_unsplit_rows: bool) -> Iterator[_Variant]:
    assert plan.tile is not None
    split = replace(plan, splits=min(_SPLITS, ceil_div(kind.k, plan.tile.k)))
    yield _Variant(plan)
    if kind.tiles != _EVERY:
        return
    yield _Variant(split, preshuffled=plan.backend == "portable")
    if plan.tile.m * plan.tile.n >= _CRAMPED_TILE:
        yield _Variant(plan, out_dtype=torch.float32)
    if with_unsplit_rows:
        yield _Variant(replace(split, unsplit_rows=plan.tile.m))


def _kinds(architecture: Architecture) -> Iterator[_Kind]:
    own, foreign, e5m2 = card_dtypes(architecture)
    yield _Kind("row scales", own, own)
    yield _Kind("block scales", own, own, (1, 128), (128, 128))
    yield _Kind("weight only", torch.bfloat16, own)
    yield _Kind("weight only, block scales", torch.bfloat16, own, b_block=(128, 128))
    if architecture.fp8_units:
        yield _Kind(dtype_name(foreign), foreign, foreign)
        yield _Kind(f"{dtype_name(foreign)}, block scales", foreign, foreign, (1, 128), (128, 128))
    yield _Kind("e5m2 by e4m3", e5m2, own, tiles=_SMALLEST)
    yield _Kind("weight only, float16", torch.float16, own, tiles=_SMALLEST)
    yield _Kind("weight only, float32", torch.float32, own)
    yield _Kind("scales every 32", own, own, (1, 32), (1, 32), tiles=_SMALLEST)
    yield _Kind("weight only, every 32", torch.bfloat16, own, b_block=MX_BLOCK)
    mx_tiles = _EVERY if architecture.scaled_mma else _SMALLEST
    yield _Kind("MXFP8", own, own, MX_BLOCK, MX_BLOCK, tiles=mx_tiles, scale_dtype=E8M0)
    if architecture.scaled_mma:
        for name, dtype in (("e5m2 by e4m3", own), ("e5m2", e5m2)):
            yield _Kind(
                f"MXFP8, {name}", e5m2, dtype, MX_BLOCK, MX_BLOCK, tiles=_SMALLEST, scale_dtype=E8M0
            )
    yield _Kind("column scales", own, own, "column")
    yield _Kind("odd K", own, own, k=399)
    yield _Kind("odd N", own, own, odd_n=True, tiles=_LARGEST)
    yield _Kind("weight only, odd N", torch.bfloat16, own, odd_n=True, tiles=_LARGEST)
    yield _Kind("tensor scales", own, own, "tensor", "tensor", tiles=_LARGEST)
    yield _Kind("1x128 scales on both", own, own, (1, 128), (1, 128), tiles=_LARGEST)


def _operands(
    kind: _Kind, m: int, n: int, device: torch.device
) -> tuple[QTensor | Tensor, QTensor]:
    operand = functools.partial(random_operand, device=device, scale_dtype=kind.scale_dtype)
    b = operand(n + kind.odd_n, kind.k, kind.b_dtype, kind.b_block, seed=1)
    if kind.a_dtype in FP8_DTYPES:
        return operand(m, kind.k, kind.a_dtype, kind.a_block, seed=0), b
    return random_values((m, kind.k), kind.a_dtype, device), b


def _plan_error(kind: _Kind, variant: _Variant, device: torch.device) -> float:
    plan, preshuffled, out_dtype = variant
    assert plan.tile is not None
    a, b = _operands(kind, plan.tile.m + 3, ragged_width(plan.tile, 128), device)
    m, n = a.shape[0], b.shape[0]
    bias = None if out_dtype == torch.float32 else random_values((n,), torch.bfloat16, device)
    out = torch.full((m, n), torch.nan, dtype=out_dtype, device=device)
    launch_gemm(plan, as_operand(a), as_operand(b.preshuffle() if preshuffled else b), bias, out)
    return oracle.worst_error(out, a, b, bias)


def _every_code_error(a_dtype: torch.dtype, dtype: torch.dtype, device: torch.device) -> float:
    """Each code, NaN too, alone in a row, in each byte of a word."""
    codes, rows = torch.zeros(1024, 32, dtype=torch.uint8), torch.arange(1024)
    codes[rows, rows // 256] = (rows % 256).to(torch.uint8)
    ones, scale = torch.ones(1, 32).to(a_dtype).to(device), torch.ones((), device=device)
    a = QTensor(ones, scale, "tensor") if a_dtype in FP8_DTYPES else ones
    b = QTensor(codes.view(dtype).to(device), scale, "tensor")
    with use_backend("portable"):
        return oracle.worst_error(dense_gemm(a, b, None, torch.float32), a, b)
