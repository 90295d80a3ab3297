"""A case for every plan that the experts' products can get, and for each of their options."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.activations import ACTIVATIONS
from fp8kit.backends import backend_for
from fp8kit.backends.arguments import QuantizingProduct
from fp8kit.backends.experts import Activated
from fp8kit.blocks import MX_BLOCK, Block
from fp8kit.check.cases.case import (
    PRODUCT_BOUND,
    Case,
    card_dtypes,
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
from fp8kit.formats import E8M0, FP8_DTYPES, dtype_name
from fp8kit.ops.gemm.grouped import grouped_problem_of
from fp8kit.ops.gemm.operands import as_operand, as_stack
from fp8kit.ops.moe.experts import multiply_rows
from fp8kit.plans.gemm import PlanContext
from fp8kit.plans.grouped import grouped_plans
from fp8kit.plans.moe import can_gather, gated_design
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
    scale_dtype: torch.dtype = torch.float32


def expert_gemm_cases(architecture: Architecture) -> Iterator[Case]:
    context = PlanContext(architecture)
    for kind in _kinds(architecture):
        a, _, product = _operands(kind, 16, 256, torch.device("cpu"))
        grouped = grouped_problem_of(as_operand(a), product.b, EXPERTS, torch.bfloat16)
        portable = grouped_plans(grouped._replace(stacked=False), context)[kind.tiles]
        faster = [each for each in grouped_plans(grouped, context) if each.backend != "portable"]
        able = [each for each in portable + faster if can_gather(each, grouped.problem)]
        plans = [replace(each, gathers=True) for each in able]
        for plan in plans + [each for each in faster if each not in able]:
            run, name = functools.partial(_product_error, kind, plan), f"{kind.name}, from tokens"
            yield Case("fused_moe", name, run, PRODUCT_BOUND, plan, grouped.problem)
        plain = plans[:1] + [
            replace(each, gathers=it) for each in faster[:1] for it in (True, False)
        ]
        for plan in plain:
            if gated := gated_design(grouped, kind.a_block, context, plan):
                to_floats = gated_design(grouped, None, context, plan) or plan
                run = functools.partial(_gated_error, kind, gated, to_floats)
                yield Case(
                    "fused_moe", f"{kind.name}, gated", run, ROUNDING_BOUND, gated, grouped.problem
                )


def _kinds(architecture: Architecture) -> Iterator[_Kind]:
    own, foreign, _ = card_dtypes(architecture)
    yield _Kind("row scales", own, own, tiles=slice(None))
    yield _Kind("block scales", own, own, (1, 128), (128, 128), slice(None))
    yield _Kind("column scales", own, own, (1, 128), (1, 128))
    yield _Kind("weight only", torch.bfloat16, own)
    if architecture.scaled_mma:
        yield _Kind("MXFP8", own, own, MX_BLOCK, MX_BLOCK, slice(None), E8M0)
    if architecture.fp8_units:
        yield _Kind(dtype_name(foreign), foreign, foreign)


def _operands(
    kind: _Kind, rows: int, n: int, device: torch.device
) -> tuple[QTensor | Tensor, Tensor, QuantizingProduct]:
    """The second is the weights' values."""
    b = random_operand(n, _K, kind.b_dtype, kind.b_block, device, 1, EXPERTS, kind.scale_dtype)
    product = QuantizingProduct(
        as_stack(b), random_values((EXPERTS, n), torch.bfloat16, device), None
    )
    if kind.a_dtype not in FP8_DTYPES:
        return random_values((rows, _K), kind.a_dtype, device), oracle.values(b), product
    a = random_operand(rows, _K, kind.a_dtype, kind.a_block, device, 0, None, kind.scale_dtype)
    return a, oracle.values(b), product._replace(scaling=Scaling(kind.a_dtype, kind.a_block))


def _tokens_for(plan: Plan) -> int:
    """So many that the first expert's rows end inside its second tile."""
    assert plan.tile is not None
    return plan.tile.m * 3 // 4 + 3


def _product_error(kind: _Kind, plan: Plan, device: torch.device) -> float:
    assert plan.tile is not None
    tokens, n = _tokens_for(plan), ragged_width(plan.tile)
    routing, slots, experts = routed(some_ids(tokens, _TOP_K), device)
    a, weights, product = _operands(kind, tokens, n, device)
    out = torch.full((routing.slot_count, n), torch.nan, dtype=torch.bfloat16, device=device)
    multiply_rows(plan, a, product, routing, out, True)
    found, rows = out[: len(slots)], oracle.values(a)[slots // _TOP_K]
    assert product.bias is not None
    return worst_of(
        oracle.worst_error(found[experts == e], rows[experts == e], weights[e], product.bias[e])
        for e in experts.unique().tolist()
    )


def _gated_error(kind: _Kind, plan: Plan, to_floats: Plan, device: torch.device) -> float:
    """The activations as floats, and then as the codes of just those floats."""
    block, inner = ("static", 144) if kind.a_block == "row" else (kind.a_block, 256)
    tokens, activation = _tokens_for(plan), ACTIVATIONS["silu"]
    routing, slots, experts = routed(some_ids(tokens, _TOP_K), device)
    a, weights, product = _operands(kind, tokens, 2 * inner, device)
    floats, codes = (empty_rows(routing, inner, kind.b_dtype, each) for each in (None, block))
    multiply_rows(plan, a, product, routing, Activated(activation, torch.bfloat16, codes), True)
    if to_floats.kernel == "gated":
        multiply_rows(
            plan, a, product, routing, Activated(activation, torch.bfloat16, floats), True
        )
    else:
        multiply_rows(to_floats, a, product, routing, halves := floats.data.repeat(1, 2), True)
        backend_for(device).activate(halves, activation, routing, floats)
    assert product.bias is not None
    rows = oracle.values(a)[slots // _TOP_K]
    sums = [oracle.product(rows[experts == e], weights[e], product.bias[e]) for e in range(EXPERTS)]
    expected = moe_oracle.activated(torch.cat(sums).bfloat16(), activation)
    error = oracle.relative_error(floats.data[: len(slots)], expected)
    return worst_of([error, float(share_of_wrong_codes(codes, floats.data, experts) > 0)])
