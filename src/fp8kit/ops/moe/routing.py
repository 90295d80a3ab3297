"""Sorting slots by expert, and taking rows to and from that order. Nothing waits for the device."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from fp8kit.backends import backend_for
from fp8kit.backends.experts import ExpertRows, Order, Routing
from fp8kit.plans.grouped import most_tiles
from fp8kit.plans.plan import Tile
from fp8kit.runtime import operator

_MOST_SLOTS = 2**30  # rows are counted in 32 bits


def routing_of(ids: Tensor, expert_map: Tensor | None, experts: int) -> Routing:
    """Strided ids are copied here once, and not by each launch."""
    return Routing(
        ids.contiguous(), None if expert_map is None else expert_map.contiguous(), experts
    )


def sorted_routing(ids: Tensor, expert_map: Tensor | None, *order: Tensor) -> Routing:
    """From the tensors that a forward pass kept."""
    return Routing(ids, expert_map, order[0].shape[0], Order(*order))


def new_order(routing: Routing) -> Order:
    sizes = routing.experts, routing.slot_count, routing.slot_count
    return Order(*[routing.expert_ids.new_empty((size,), dtype=torch.int32) for size in sizes])


def sort_into(out: Order, routing: Routing, tile: Tile | None = None) -> Routing:
    """With a product's `tile`, the sort lists the tiles of that height."""
    if routing.slot_count > _MOST_SLOTS:
        raise ValueError(f"expert_ids must have at most 2^30 elements; got {routing.slot_count}.")
    routing = routing._replace(order=out)
    if tile is not None:
        entries = most_tiles(routing.slot_count, routing.experts, tile.m)
        routing = routing._replace(table=out.offsets.new_empty((1 + entries, 4)), tile_rows=tile.m)
    if routing.slot_count:
        backend_for(out.slots.device).sort_slots(routing)
    else:
        out.offsets.fill_(0)
    return routing


@operator
def sort_slots(routing: Routing) -> Iterator[Order]:
    yield (order := new_order(routing))
    sort_into(order, routing)


@operator
def dispatch(x: Tensor, routing: Routing) -> Iterator[Tensor]:
    """Each slot's token, in its row; zeros for a slot with no expert."""
    yield (out := x.new_empty((routing.slot_count, x.shape[1])))
    if out.numel():
        backend_for(x.device).dispatch(x, None, routing, ExpertRows(out))


@operator
def combine(
    rows: Tensor, weights: Tensor | None, routing: Routing, dtype: torch.dtype
) -> Iterator[Tensor]:
    """For each token, the sum of those of its rows that have an expert, times their weights."""
    yield (out := rows.new_empty((routing.expert_ids.shape[0], rows.shape[1]), dtype=dtype))
    if rows.numel():
        backend_for(rows.device).combine(rows, weights, routing, out)
    else:
        out.fill_(0)


@operator
def combine_gradients(
    grad: Tensor,
    rows: Tensor | None,
    weights: Tensor | None,
    routing: Routing,
    rows_dtype: torch.dtype | None,
    by_expert: bool = False,
) -> Iterator[tuple[Tensor | None, Tensor | None]]:
    """That of the rows if it has a type, and that of the weights, in float32, if `rows` are given.

    With `by_expert`, `rows` has one for each expert, which its slots share.
    """
    shape = routing.slot_count, grad.shape[1]
    of_rows = None if rows_dtype is None else grad.new_empty(shape, dtype=rows_dtype)
    of_weights = (
        None if rows is None else grad.new_empty(routing.expert_ids.shape, dtype=torch.float32)
    )
    yield of_rows, of_weights
    if shape[0] and shape[1]:
        out = of_rows, of_weights
        backend_for(grad.device).combine_gradients(grad, rows, by_expert, weights, routing, out)
    elif of_weights is not None:
        of_weights.fill_(0)
