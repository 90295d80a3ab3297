"""Tokens to their experts and back, and the activation between, in plain PyTorch."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp8kit.activations import Activation
from fp8kit.backends.arguments import NO_PROLOGUE, Given, Quantized
from fp8kit.backends.experts import ActivationGradients, ExpertRows, Order, Routing
from fp8kit.backends.reference.prologue import ACTIVATIONS, slope_of
from fp8kit.backends.reference.quantizer import copy_codes, quantize


def sort_slots(routing: Routing) -> None:
    out, (experts, slots) = _order(routing), _experts(routing).sort(stable=True)
    out.slots.copy_(slots)
    out.rows.copy_(slots.argsort())
    every_id = torch.arange(routing.experts, device=slots.device)
    out.offsets.copy_(torch.searchsorted(experts, every_id, right=True))


def dispatch(x: Tensor, scale: Tensor | None, routing: Routing, out: ExpertRows) -> None:
    tokens = tokens_of_rows(routing)
    if scale is not None and out.scale is not None:
        copy_codes(out.data, x.view(torch.uint8)[tokens])
        out.scale.copy_(scale.float()[tokens])
    else:
        _write(x[tokens].where(is_routed(routing)[_order(routing).slots], 0), routing, out)


def combine(rows: Tensor, weights: Tensor | None, routing: Routing, out: Tensor) -> None:
    terms = rows[_order(routing).rows].float()
    if weights is not None:
        terms = terms * weights.reshape(-1, 1)
    out.copy_(terms.where(is_routed(routing), 0).unflatten(0, routing.expert_ids.shape).sum(1))


def combine_gradients(
    grad: Tensor,
    rows: Tensor | None,
    by_expert: bool,
    weights: Tensor | None,
    routing: Routing,
    out: tuple[Tensor | None, Tensor | None],
) -> None:
    order, routed = _order(routing), is_routed(routing)
    own = grad.float().repeat_interleave(routing.expert_ids.shape[1], 0)
    if out[0] is not None:
        weighed = own if weights is None else own * weights.reshape(-1, 1)
        out[0].copy_(weighed.where(routed, 0)[order.slots])
    if out[1] is not None and rows is not None:
        other = rows[_experts(routing).clamp(max=routing.experts - 1) if by_expert else order.rows]
        out[1].copy_((own * other).where(routed, 0).sum(1).view_as(out[1]))


def activate(product: Tensor, activation: Activation, routing: Routing, out: ExpertRows) -> None:
    _write(activated(product, activation), routing, out)


def activation_gradients(
    product: Tensor,
    grad: Tensor,
    activation: Activation,
    weights: Tensor | None,
    bias_dots: Tensor | None,
    factors: Tensor | None,
    routing: Routing,
    out: ActivationGradients,
) -> None:
    order, values = _order(routing), activated(product, activation).float()
    own = 1.0 if weights is None else weights.reshape(-1, 1)[order.slots].float()
    gate, up = _halves(product.float(), activation)
    limit, weighed = activation.limit or math.inf, grad.float() * own
    clamped = gate.clamp(max=limit)
    by_gate = weighed * slope_of(clamped * activation.alpha, activation.function)
    if activation.gated:
        by_gate = by_gate * (up.clamp(-limit, limit) + activation.shift)
        by_up = (weighed * _function(clamped, activation)).masked_fill(up.abs() > limit, 0)
        _halves(out.product, activation)[1].copy_(by_up)
    _halves(out.product, activation)[0].copy_(by_gate.masked_fill(gate > limit, 0))
    if out.weighed is not None:
        out.weighed.copy_(values * own)
    if out.weights is not None:
        dots = (grad * values).sum(1, keepdim=True)[order.rows].where(is_routed(routing), 0)
        out.weights.copy_(dots.view_as(out.weights) + (0 if bias_dots is None else bias_dots))


def tokens_of_rows(routing: Routing) -> Tensor:
    return _order(routing).slots // routing.expert_ids.shape[1]


def _order(routing: Routing) -> Order:
    assert routing.order is not None
    return routing.order


def _experts(routing: Routing) -> Tensor:
    """Of each slot; the number of experts for none."""
    ids, table = routing.expert_ids.flatten().long(), routing.expert_map
    if table is not None:
        known = ids.masked_fill((ids < 0) | (ids >= len(table)), len(table))
        ids = torch.cat([table, table.new_full((1,), -1)])[known].long()
    return ids.masked_fill((ids < 0) | (ids >= routing.experts), routing.experts)


def is_routed(routing: Routing) -> Tensor:
    return _experts(routing)[:, None] < routing.experts


def _write(values: Tensor, routing: Routing, out: ExpertRows) -> None:
    if out.scale is None or out.scaling is None:
        out.data.copy_(values)
        return
    given = None
    if out.static_scale is not None:
        experts = _experts(routing)[_order(routing).slots].clamp(max=routing.experts - 1)
        given = out.static_scale[experts][None, :, None]
    into = Quantized(out.data[None], out.scale[None])
    quantize(values[None], into, out.scaling, Given(given), NO_PROLOGUE)


def _halves(product: Tensor, activation: Activation) -> tuple[Tensor, Tensor]:
    if activation.interleaved:
        return product[:, ::2], product[:, 1::2]
    inner = product.shape[1] // activation.parts
    return product[:, :inner], product[:, inner:]


def activated(product: Tensor, activation: Activation) -> Tensor:
    (gate, up), limit = _halves(product.float(), activation), activation.limit or math.inf
    values = _function(gate.clamp(max=limit), activation)
    if activation.gated:
        values = values * (up.clamp(-limit, limit) + activation.shift)
    return values.to(product.dtype)


def _function(x: Tensor, activation: Activation) -> Tensor:
    if activation.alpha != 1:
        return x * (x * activation.alpha).sigmoid()
    return ACTIVATIONS[activation.function](x)
