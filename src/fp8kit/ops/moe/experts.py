"""The forward pass of a layer of experts.

It is one operator because its launches depend on the number of tokens, which a compiled graph must
not. Each step is part of a product's kernel where the plan allows that, and a launch otherwise.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.activations import Activation
from fp8kit.backends import backend_for, load_portable, preference_for
from fp8kit.backends.arguments import Groups
from fp8kit.backends.experts import Activated, ExpertRows, Routing
from fp8kit.devices import architecture_of
from fp8kit.ops.gemm.grouped import grouped_problem_of, launch_grouped_gemm
from fp8kit.ops.gemm.operands import as_operand, as_stack
from fp8kit.ops.moe.routing import new_order, sort_into
from fp8kit.ops.quantize.both_ways import quantize_both_ways
from fp8kit.ops.quantize.plain import quantize_as
from fp8kit.plans.gemm import PlanContext
from fp8kit.plans.grouped import GroupedProblem, plan_grouped
from fp8kit.plans.moe import are_few, plan_activation, plan_gated, plan_unsorted
from fp8kit.plans.plan import Plan
from fp8kit.plans.selection import select_backend
from fp8kit.runtime import operator, planned
from fp8kit.scales import Scaling
from fp8kit.tensor import QTensor, from_parts

_Planner = Callable[[GroupedProblem, PlanContext], Plan]


class ExpertProduct(NamedTuple):
    """One of the two, with how its input is quantised: by "row", (1, c), or not at all.

    The block may also be "tensor", which is all of an expert's rows.
    """

    weight: QTensor
    bias: Tensor | None
    scaling: Scaling | None
    static_scale: Tensor | None = None  # [] or [E], with the block "row"

    @property
    def spans_rows(self) -> bool:
        return self.scaling is not None and self.scaling.block == "tensor"


class Mixed(NamedTuple):
    """The result, and if they are kept, the first product and the `Order` of its rows."""

    result: Tensor
    product: Tensor | None = None
    offsets: Tensor | None = None
    slots: Tensor | None = None
    rows: Tensor | None = None


@operator
def mix_experts(
    x: Tensor,
    gate_up: ExpertProduct,
    down: ExpertProduct,
    routing: Routing,
    weights: Tensor | None,
    activation: Activation,
    dtype: torch.dtype,
    keeps: bool,
) -> Iterator[Mixed]:
    """No size but the number of tokens is 0. Both products and the activation round to `dtype`."""
    result, product, order = x.new_empty(x.shape), None, None
    if keeps:
        product = x.new_empty((routing.slot_count, gate_up.weight.shape[1]), dtype=dtype)
        order = new_order(routing)
    yield Mixed(result, product, *(order or ()))

    if x.shape[0] == 1:  # all of an expert's rows are the same
        gate_up, down = [
            each._replace(scaling=each.scaling._replace(block="row"))
            if each.scaling and each.spans_rows
            else each
            for each in (gate_up, down)
        ]
    if keeps or gate_up.spans_rows or down.spans_rows or not _skips_sorting(routing):
        routing = sort_into(order or new_order(routing), routing)
    if x.shape[0]:
        inner = _activations(x, gate_up, down, routing, activation, dtype, product)
        rows = x.new_empty((routing.slot_count, x.shape[1]), dtype=dtype)
        multiply_rows(_plan(plan_grouped, inner, down, routing, dtype), inner, down, routing, rows)
        backend_for(x.device).combine(rows, weights, routing, result)


def multiply_rows(
    plan: Plan,
    a: QTensor | Tensor,
    product: ExpertProduct,
    routing: Routing,
    out: Tensor | Activated,
    gathers: bool = False,
) -> None:
    """With `gathers`, `a` has a row for each token. Rows with no expert may be left unwritten."""
    b = as_stack(product.weight)
    if plan.backend == "portable":
        backend = load_portable(a.device)
        backend.expert_gemm(as_operand(a), b, product.bias, routing, gathers, out, plan)
        return
    assert isinstance(out, Tensor)
    if gathers:  # Hopper's TMA cannot gather
        a = _dispatched(a, product, routing)
    groups = Groups(routing.offsets, routing.slot_count, zeroes=False)
    launch_grouped_gemm(plan, as_operand(a), b, groups, product.bias, out)


def _new_rows(
    like: Tensor, cols: int, dtype: torch.dtype | None, product: ExpertProduct, routing: Routing
) -> ExpertRows:
    """For the input of `product`: as floats of `dtype`, or without one as it is multiplied."""
    shape, scaling, static = (routing.slot_count, cols), product.scaling, product.static_scale
    if dtype is not None or scaling is None:
        return ExpertRows(like.new_empty(shape, dtype=dtype))
    codes = like.new_empty(shape, dtype=scaling.dtype)
    static = None if static is None else static.expand(routing.experts)
    return ExpertRows(codes, scaling.new_scales(codes), scaling, static)


def _as_input(rows: ExpertRows, product: ExpertProduct, routing: Routing) -> QTensor | Tensor:
    """Quantised now, if that was not done as they were written."""
    if product.scaling is None:
        return rows.data
    if rows.scale is not None:
        return from_parts(rows.data, rows.scale, (product.scaling.block, None))
    if product.spans_rows:
        return _by_expert(rows.data, product.scaling, routing, gathers=False)
    return quantize_as(rows.data, product.scaling)


def _skips_sorting(routing: Routing) -> bool:
    device = routing.expert_ids.device
    has_kernels = select_backend(architecture_of(device), preference_for(device)) != "reference"
    tokens, top_k = routing.expert_ids.shape
    return has_kernels and are_few(tokens, top_k, routing.experts)


def _plan(
    planner: _Planner,
    a: QTensor | Tensor,
    product: ExpertProduct,
    routing: Routing,
    dtype: torch.dtype,
) -> Plan:
    grouped = grouped_problem_of(as_operand(a), as_stack(product.weight), routing.experts, dtype)
    grouped = grouped._replace(problem=grouped.problem._replace(m=routing.slot_count))
    context = PlanContext(architecture_of(a.device), preference_for(a.device))
    return planned(plan_unsorted if routing.order is None else planner, grouped, context)


def _activations(
    x: Tensor,
    gate_up: ExpertProduct,
    down: ExpertProduct,
    routing: Routing,
    activation: Activation,
    dtype: torch.dtype,
    product: Tensor | None,
) -> QTensor | Tensor:
    """The input of `down`. The first product is written to `product`, if there is one."""
    a, gathers = _quantized_tokens(x, gate_up, routing)
    may_fuse = product is None and activation.gated and not activation.interleaved
    plan = _plan(plan_gated if may_fuse else plan_grouped, a, gate_up, routing, dtype)
    block, inner = None if down.scaling is None else down.scaling.block, down.weight.shape[2]
    if block is None or down.spans_rows or down.static_scale is not None:
        quantizes = down.static_scale is not None
    elif plan.kernel == "gated":
        quantizes = plan.tile is not None and block == (1, plan.tile.n // 2)
    else:
        quantizes = planned(plan_activation, inner, block) is not None
    layout = inner, None if quantizes else dtype, down, routing
    if plan.kernel == "gated":
        rows = _new_rows(x, *layout)
        multiply_rows(plan, a, gate_up, routing, Activated(activation, dtype, rows), gathers)
    else:
        if product is None:
            product = x.new_empty((routing.slot_count, gate_up.weight.shape[1]), dtype=dtype)
        multiply_rows(plan, a, gate_up, routing, product, gathers)
        rows = _new_rows(x, *layout)  # only now that a copy of the tokens is freed
        backend_for(x.device).activate(product, activation, routing, rows)
    return _as_input(rows, down, routing)


def _quantized_tokens(
    x: Tensor, product: ExpertProduct, routing: Routing
) -> tuple[QTensor | Tensor, bool]:
    """And whether they still lie by token, as they do unless a scale depends on the expert."""
    scaling, static = product.scaling, product.static_scale
    if scaling is None:
        return x, True
    if product.spans_rows:
        return _by_expert(x, scaling, routing, gathers=True), False
    if static is None or static.ndim == 0:
        return quantize_as(
            x, scaling, None if static is None else static.expand(x.shape[0], 1)
        ), True
    rows = _new_rows(x, x.shape[1], None, product, routing)
    backend_for(x.device).dispatch(x, None, routing, rows)
    return _as_input(rows, product, routing), False


def _by_expert(x: Tensor, scaling: Scaling, routing: Routing, gathers: bool) -> QTensor:
    rows, _ = quantize_both_ways(
        x, routing.offsets, scaling, columns=False, routing=routing if gathers else None
    )
    assert rows is not None
    return rows


def _dispatched(a: QTensor | Tensor, product: ExpertProduct, routing: Routing) -> QTensor | Tensor:
    data, scale = (a.data, a.scale) if isinstance(a, QTensor) else (a, None)
    rows = _new_rows(data, data.shape[1], None, product._replace(static_scale=None), routing)
    backend_for(data.device).dispatch(data, scale, routing, rows)
    return _as_input(rows, product, routing)
