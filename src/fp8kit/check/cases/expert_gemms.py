"""A case for every plan that the experts' products can get, and for each of their options."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.activations import ACTIVATIONS
from fp8kit.backends.experts import Activated
from fp8kit.blocks import Block
from fp8kit.check.cases.case import (
    PRODUCT_BOUND,
    Case,
    ragged_width,
    random_operand,
    random_values,
    worst_of,
)
from fp8kit.check.cases.moe import (
    EXPERTS,
    ROUNDING_BOUND,
    empty_rows,
    routed,
    share_of_wrong_codes,
    some_ids,
)
from fp8kit.check.oracles import moe_oracle, oracle
from fp8kit.devices import Architecture
from fp8kit.formats import FP8_DTYPES, dtype_name, find_format
from fp8kit.ops.gemm.grouped import grouped_problem_of
from fp8kit.ops.gemm.operands import as_operand, as_stack
from fp8kit.ops.moe.experts import ExpertProduct, multiply_rows
from fp8kit.plans.gemm import PlanContext
from fp8kit.plans.grouped import grouped_plans
from fp8kit.plans.moe import gated_design, plan_unsorted
from fp8kit.plans.plan import Plan
from fp8kit.scales import Scaling
from fp8kit.tensor import QTensor

_TOP_K, _K = 2, 144


class _Kind(NamedTuple):
    name: str
    a_dtype: torch.dtype
    b_dtype: torch.dtype
    a_block: Block = "row"
    b_block: Block = "row"
    tiles: slice = slice(-1, None)  # the rest are covered by another kind


def expert_gemm_cases(architecture: Architecture) -> Iterator[Case]:
    context = PlanContext(architecture)
    for kind in _kinds(architecture):
        a, product = _operands(kind, 16, 256, torch.device("cpu"))
        grouped = grouped_problem_of(
            as_operand(a), as_stack(product.weight), EXPERTS, torch.bfloat16
        )
        portable = grouped_plans(grouped._replace(stacked=False), context)
        runs = [("gathered", each, True, True) for each in portable[kind.tiles]]
        if (first := grouped_plans(grouped, context)[0]).backend != "portable":
            runs.append(("dispatched", first, True, True))
        unsorted = plan_unsorted(grouped, context)
        runs += [
            ("unsorted", unsorted, False, False),
            ("unsorted, gathered", unsorted, False, True),
        ]
        for name, plan, sorts, gathers in runs:
            run = functools.partial(_product_error, kind, plan, sorts, gathers)
            yield Case(
                "fused_moe", f"{kind.name}, {name}", run, PRODUCT_BOUND, plan, grouped.problem
            )
        if gated := gated_design(grouped, context, portable[0]):
            run, name = functools.partial(_gated_error, kind, gated), f"{kind.name}, gated"
            yield Case("fused_moe", name, run, ROUNDING_BOUND, gated, grouped.problem)


def _kinds(architecture: Architecture) -> Iterator[_Kind]:
    own = find_format("e4m3", architecture.fnuz).dtype
    foreign = find_format("e4m3", not architecture.fnuz).dtype
    yield _Kind("row scales", own, own, tiles=slice(None))
    yield _Kind("block scales", own, own, (1, 128), (128, 128), slice(None))
    yield _Kind("weight only", torch.bfloat16, own)
    if architecture.fp8_units:
        yield _Kind(dtype_name(foreign), foreign, foreign)


def _operands(
    kind: _Kind, rows: int, n: int, device: torch.device
) -> tuple[QTensor | Tensor, ExpertProduct]:
    b = random_operand(n, _K, kind.b_dtype, kind.b_block, device, 1, EXPERTS)
    bias = random_values((EXPERTS, n), torch.bfloat16, device)
    if kind.a_dtype not in FP8_DTYPES:
        return random_values((rows, _K), kind.a_dtype, device), ExpertProduct(b, bias, None)
    a = random_operand(rows, _K, kind.a_dtype, kind.a_block, device, seed=0)
    return a, ExpertProduct(b, bias, Scaling(kind.a_dtype, kind.a_block))


def _tokens_for(plan: Plan) -> int:
    """So many that the first expert's rows end inside its second tile."""
    assert plan.tile is not None
    return plan.tile.m * 3 // 4 + 3


def _product_error(
    kind: _Kind, plan: Plan, sorts: bool, gathers: bool, device: torch.device
) -> float:
    assert plan.tile is not None
    tokens, n = _tokens_for(plan) if sorts else 3, ragged_width(plan.tile)
    routing, slots, experts = routed(some_ids(tokens, _TOP_K), device, sorts)
    a, product = _operands(kind, tokens if gathers else routing.slot_count, n, device)
    out = torch.full((routing.slot_count, n), torch.nan, dtype=torch.bfloat16, device=device)
    multiply_rows(plan, a, product, routing, out, gathers)
    found = out[: len(slots)] if sorts else out[slots]
    rows, weights = (
        oracle.values(a)[slots // _TOP_K if gathers else slots],
        oracle.values(product.weight),
    )
    assert product.bias is not None
    return worst_of(
        oracle.worst_error(found[experts == e], rows[experts == e], weights[e], product.bias[e])
        for e in experts.unique().tolist()
    )


def _gated_error(kind: _Kind, plan: Plan, device: torch.device) -> float:
    """The activations as floats, and then as the codes of just those floats."""
    block, inner = ("static", 144) if kind.a_block == "row" else (kind.a_block, 256)
    tokens, activation = _tokens_for(plan), ACTIVATIONS["silu"]
    routing, slots, experts = routed(some_ids(tokens, _TOP_K), device)
    a, product = _operands(kind, tokens, 2 * inner, device)
    floats, codes = (empty_rows(routing, inner, kind.b_dtype, each) for each in (None, block))
    for out in (floats, codes):
        multiply_rows(plan, a, product, routing, Activated(activation, torch.bfloat16, out), True)
    rows, weights = oracle.values(a)[slots // _TOP_K], oracle.values(product.weight)
    assert product.bias is not None
    sums = [oracle.product(rows[experts == e], weights[e], product.bias[e]) for e in range(EXPERTS)]
    expected = moe_oracle.activated(torch.cat(sums).bfloat16(), activation)
    error = oracle.relative_error(floats.data[: len(slots)], expected)
    return worst_of([error, float(share_of_wrong_codes(codes, floats.data, experts) > 0)])
