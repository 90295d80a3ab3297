"""The forward pass of a layer of experts.

It is one operator because its launches depend on the number of tokens, which a compiled graph must
not. Each step is part of a product's kernel where the plan allows that, and a launch otherwise.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.activations import Activation
from fp8kit.backends import backend_for, load_kernels, load_portable, plan_context
from fp8kit.backends.arguments import Groups, QuantizingProduct
from fp8kit.backends.experts import Activated, ExpertRows, Routing
from fp8kit.formats import E8M0
from fp8kit.ops.gemm.grouped import grouped_problem_of, launch_grouped_gemm
from fp8kit.ops.gemm.operands import as_operand, as_stack
from fp8kit.ops.moe.routing import new_order, sort_into
from fp8kit.ops.quantize.both_ways import quantize_both_ways
from fp8kit.ops.quantize.plain import quantize_as
from fp8kit.plans.grouped import GroupedProblem, plan_grouped
from fp8kit.plans.moe import plan_activation, plan_few_tokens, plan_gate_up
from fp8kit.plans.plan import OperandLayout, Plan
from fp8kit.runtime import operator, planned
from fp8kit.scales import Scaling
from fp8kit.tensor import QTensor, from_parts


class ExpertProduct(NamedTuple):
    """As `QuantizingProduct`. The block may also be "tensor", which is all of an expert's rows."""

    weight: QTensor
    bias: Tensor | None
    scaling: Scaling | None
    static_scale: Tensor | None = None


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

    if not x.shape[0]:
        sort_into(order or new_order(routing), routing)
        return
    first, second = _for_kernels(gate_up, x.shape[0]), _for_kernels(down, x.shape[0])
    problems = _problem(first, x.dtype, routing, dtype), _problem(second, dtype, routing, dtype)
    context = plan_context(x.device)
    blocks = tuple(
        [None if each.scaling is None else each.scaling.block for each in (first, second)]
    )
    tiles = None if keeps else planned(plan_few_tokens, problems, blocks, x.shape[0], context)
    if tiles is not None:
        backend, inner = load_portable(x.device), second.b.data.shape[2]
        rows = x.new_empty((routing.slot_count, inner), dtype=dtype)
        backend.activating_gemv(x.contiguous(), first, activation, routing, rows, tiles[0])
        backend.combining_gemv(rows, second, weights, routing, result, tiles[1])
        return

    may_fuse = not keeps and activation.gated and not activation.interleaved
    plan = planned(plan_gate_up, problems[0], may_fuse, blocks[1], context)
    routing = sort_into(order or new_order(routing), routing, plan.tile)
    values = _activations(plan, x, first, second, routing, activation, dtype, product)
    rows = x.new_empty((routing.slot_count, x.shape[1]), dtype=dtype)
    multiply_rows(planned(plan_grouped, problems[1], context), values, second, routing, rows)
    backend_for(x.device).combine(rows, weights, routing, result)


def multiply_rows(
    plan: Plan,
    a: QTensor | Tensor,
    product: QuantizingProduct,
    routing: Routing,
    out: Tensor | Activated,
    gathers: bool = False,
) -> None:
    """With `gathers`, `a` has a row for each token. Rows with no expert may be left unwritten."""
    if gathers and not plan.gathers:
        a, gathers = _dispatched(a, product, routing), False
    if plan.backend == "reference":
        assert isinstance(out, Tensor)
        groups = Groups(routing.offsets, routing.slot_count)
        launch_grouped_gemm(plan, as_operand(a), product.b, groups, product.bias, out)
    else:
        backend = load_kernels(plan.backend, a.device)
        backend.expert_gemm(as_operand(a), product.b, product.bias, routing, gathers, out, plan)


def _for_kernels(product: ExpertProduct, tokens: int) -> QuantizingProduct:
    weight, bias, scaling, static_scale = product
    if scaling is not None and scaling.block == "tensor" and tokens == 1:
        scaling = scaling._replace(block="row")  # all of an expert's rows are the same
    return QuantizingProduct(as_stack(weight), bias, scaling, static_scale)


def _spans_rows(product: QuantizingProduct) -> bool:
    return product.scaling is not None and product.scaling.block == "tensor"


def _problem(
    product: QuantizingProduct, floats: torch.dtype, routing: Routing, dtype: torch.dtype
) -> GroupedProblem:
    """Before its input exists, since the sort lists the tiles."""
    (b, _, scaling, _), k = product, product.b.data.shape[2]
    left = OperandLayout(floats, None, None, bool(k % 16 == 0))
    if scaling is not None:
        depth = scaling.block[1] if isinstance(scaling.block, tuple) else k
        is_mx = scaling.scale_dtype == E8M0 and depth < k
        left = OperandLayout(
            scaling.dtype, 1, depth if depth < k else None, left.aligned, False, is_mx
        )
    grouped = grouped_problem_of(b._replace(data=b.data[0]), b, routing.experts, dtype)
    return grouped._replace(problem=grouped.problem._replace(m=routing.slot_count, a=left))


def _new_rows(
    like: Tensor, cols: int, dtype: torch.dtype | None, product: QuantizingProduct, routing: Routing
) -> ExpertRows:
    """For the input of `product`: as floats of `dtype`, or without one as it is multiplied."""
    shape, scaling, static = (routing.slot_count, cols), product.scaling, product.static_scale
    if dtype is not None or scaling is None:
        return ExpertRows(like.new_empty(shape, dtype=dtype))
    codes = like.new_empty(shape, dtype=scaling.dtype)
    static = None if static is None else static.expand(routing.experts)
    return ExpertRows(codes, scaling.new_scales(codes), scaling, static)


def _as_input(rows: ExpertRows, product: QuantizingProduct, routing: Routing) -> QTensor | Tensor:
    """Quantised now, if that was not done as they were written."""
    if product.scaling is None:
        return rows.data
    if rows.scale is not None:
        return from_parts(rows.data, rows.scale, (product.scaling.block, None))
    if _spans_rows(product):
        return _by_expert(rows.data, product.scaling, routing, gathers=False)
    return quantize_as(rows.data, product.scaling)


def _activations(
    plan: Plan,
    x: Tensor,
    gate_up: QuantizingProduct,
    down: QuantizingProduct,
    routing: Routing,
    activation: Activation,
    dtype: torch.dtype,
    product: Tensor | None,
) -> QTensor | Tensor:
    """The input of `down`. The first product is written to `product`, if there is one."""
    a, gathers = _quantized_tokens(x, gate_up, routing)
    block, inner = None if down.scaling is None else down.scaling.block, down.b.data.shape[2]
    if block is None or _spans_rows(down) or down.static_scale is not None:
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
            product = x.new_empty((routing.slot_count, gate_up.b.data.shape[1]), dtype=dtype)
        multiply_rows(plan, a, gate_up, routing, product, gathers)
        rows = _new_rows(x, *layout)  # only now that a copy of the tokens is freed
        backend_for(x.device).activate(product, activation, routing, rows)
    return _as_input(rows, down, routing)


def _quantized_tokens(
    x: Tensor, product: QuantizingProduct, routing: Routing
) -> tuple[QTensor | Tensor, bool]:
    """And whether they still lie by token, as they do unless a scale depends on the expert."""
    scaling, static = product.scaling, product.static_scale
    if scaling is None:
        return x.contiguous(), True
    if _spans_rows(product):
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


def _dispatched(
    a: QTensor | Tensor, product: QuantizingProduct, routing: Routing
) -> QTensor | Tensor:
    data, scale = (a.data, a.scale) if isinstance(a, QTensor) else (a, None)
    rows = _new_rows(data, data.shape[1], None, product._replace(static_scale=None), routing)
    backend_for(data.device).dispatch(data, scale, routing, rows)
    return _as_input(rows, product, routing)
