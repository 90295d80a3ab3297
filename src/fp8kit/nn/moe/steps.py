"""A layer of experts as separate differentiable steps, for what the fused passes do not know."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fp8kit.activations import Activation, checked_activation
from fp8kit.backends.experts import Order
from fp8kit.checks import OUTPUT_DTYPES, check_dtype
from fp8kit.nn.attaching import on_forward_backend, remember_backend
from fp8kit.nn.functional import grouped_linear
from fp8kit.nn.inputs import needs_gradient
from fp8kit.nn.moe.arguments import (
    Amendment,
    Checked,
    Projection,
    check_routing,
    checked_projections,
)
from fp8kit.ops.gemm.groups import group_of_each_row
from fp8kit.ops.moe.activation import activate, activation_gradients
from fp8kit.ops.moe.routing import (
    combine,
    combine_gradients,
    dispatch,
    routing_of,
    sort_slots,
    sorted_routing,
)


def separate_steps(
    x: Tensor,
    gate_up: Projection,
    down: Projection,
    ids: Tensor,
    weights: Tensor | None,
    activation: Activation | str | Callable[[Tensor], Tensor],
    expert_map: Tensor | None,
) -> Tensor:
    check_routing(x, ids, weights, expert_map)
    activation = activation if callable(activation) else checked_activation(activation)
    parts = activation.parts if isinstance(activation, Activation) else None
    first, second = checked_projections(x, gate_up, down, parts)
    routing = routing_of(ids, expert_map, first.weight.shape[0])
    order = sort_slots(routing)
    routing, saved = routing._replace(order=order), (*routing[:2], *order)

    rows = dispatch(x, routing)
    if needs_gradient(x):
        rows = _AttachDispatch.apply(x, rows, *saved)
    rows = _multiply(rows, first, gate_up.amend, order)
    if isinstance(activation, Activation):
        product, rows = rows, activate(rows, activation, routing)
        if needs_gradient(product):
            rows = _AttachActivation.apply(product, rows, activation, *saved)
        del product
    else:
        rows = _checked_rows(activation(rows), (rows.shape[0], second.weight.shape[2]))
    rows = _multiply(rows, second, down.amend, order)
    result = combine(rows, weights, routing, x.dtype)
    if needs_gradient(rows) or needs_gradient(weights):
        result = _AttachCombine.apply(rows, weights, result, *saved)
    return result


def _multiply(rows: Tensor, projection: Checked, amend: Amendment | None, order: Order) -> Tensor:
    (weight, bias, recipe, dtype, scale), count = projection, order.offsets.shape[0]
    if scale is not None or amend is not None:
        experts = group_of_each_row(order.offsets, rows.shape[0])
    if scale is not None:
        recipe = replace(recipe, input_block="row", microscaling=False)
        if scale.ndim:
            scale = torch.cat([scale, scale.new_ones(1)])[experts, None]
    result = grouped_linear(
        rows, weight, order.offsets, bias, recipe=recipe, dtype=dtype, input_scale=scale
    )
    return result if amend is None or count == 0 else amend(rows, result, experts)


def _checked_rows(rows: Tensor, shape: tuple[int, int]) -> Tensor:
    if not isinstance(rows, Tensor) or rows.shape != shape:
        found = tuple(rows.shape) if isinstance(rows, Tensor) else type(rows).__name__
        raise ValueError(f"activation must give a tensor of shape {shape}, for down; got {found}.")
    check_dtype("The type that activation gives", rows.dtype, OUTPUT_DTYPES)
    return rows


class _AttachDispatch(torch.autograd.Function):
    """Indexing's own gradient is a scatter, whose atomic sums vary between runs."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, rows: Tensor, *routing: Tensor | None) -> Tensor:
        ctx.save_for_backward(*routing)
        return remember_backend(ctx, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return on_forward_backend(_dispatch_gradient, ctx, grad), *[None] * 6


def _dispatch_gradient(ctx: Any, grad: Tensor) -> Tensor:
    return combine(grad, None, sorted_routing(*ctx.saved_tensors), grad.dtype)


class _AttachActivation(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, product: Tensor, rows: Tensor, activation: Activation, *routing: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(product, *routing)
        ctx.activation = activation
        return remember_backend(ctx, rows)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return on_forward_backend(_activation_gradient, ctx, grad), *[None] * 7


def _activation_gradient(ctx: Any, grad: Tensor) -> Tensor:
    product, *saved = ctx.saved_tensors
    arguments = ctx.activation, None, None, sorted_routing(*saved), (False, False)
    return activation_gradients(product, grad, *arguments, True).product


class _AttachCombine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, weights: Tensor | None, result: Tensor, *routing: Tensor | None
    ) -> Tensor:
        ctx.save_for_backward(rows if ctx.needs_input_grad[1] else None, weights, *routing)
        ctx.rows_dtype = rows.dtype if ctx.needs_input_grad[0] else None
        return remember_backend(ctx, result)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return *on_forward_backend(_combine_gradients, ctx, grad), *[None] * 6


def _combine_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    rows, weights, *routing = ctx.saved_tensors
    return combine_gradients(grad, rows, weights, sorted_routing(*routing), ctx.rows_dtype)
