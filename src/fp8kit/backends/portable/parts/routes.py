"""How a kernel finds a slot's expert and row, and a row's slot and token."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.experts import Routing
from fp8kit.backends.portable.parts.floats import to_float32
from fp8kit.backends.portable.parts.operands import constant_field


class Routes(NamedTuple):
    """The ids stand in for a tensor that is absent, as Triton 3.6 cannot pass on a tuple's None."""

    ids_ptr: Tensor
    top_k: int
    experts: int
    has_map: tl.constexpr
    map_ptr: Tensor
    map_length: int
    slots_ptr: Tensor
    rows_ptr: Tensor


def routes_argument(routing: Routing) -> Routes:
    (_, expert_map, experts, order, *_), ids = routing, routing.expert_ids.contiguous()
    table, length = (
        (ids, 0) if expert_map is None else (expert_map.contiguous(), expert_map.shape[0])
    )
    has_map = constant_field(expert_map is not None)
    _, slots, rows = order or (ids, ids, ids)
    return Routes(ids, ids.shape[1], experts, has_map, table, length, slots, rows)


def weights_argument(weights: Tensor | None) -> Tensor | None:
    return None if weights is None else weights.contiguous()


@triton.jit
def expert_of(routes, slots, inside):
    """The number of experts for a slot that has none. Ids are read nowhere else."""
    ids = tl.load(routes.ids_ptr + slots, inside, other=-1)
    if routes.has_map:
        ids = tl.load(routes.map_ptr + ids, (ids >= 0) & (ids < routes.map_length), other=-1)
    return tl.where((ids >= 0) & (ids < routes.experts), ids, routes.experts).to(tl.int32)


@triton.jit
def weights_of(weights_ptr, slots, routed):
    return (
        1.0 if weights_ptr is None else to_float32(tl.load(weights_ptr + slots, routed, other=0.0))
    )


@triton.jit
def row_of(routes, slots, inside):
    return tl.load(routes.rows_ptr + slots, inside, other=0)


@triton.jit
def slot_of(routes, rows, inside):
    return tl.load(routes.slots_ptr + rows, inside, other=0)


@triton.jit
def tokens_of(routes, first_row, row_count, ROWS: tl.constexpr):
    """Of ROWS rows. Rows from `row_count` on repeat earlier ones, each another if it can."""
    rows = first_row + tl.arange(0, ROWS) % tl.maximum(row_count - first_row, 1).to(tl.int32)
    return slot_of(routes, rows, rows < row_count).to(tl.int32) // routes.top_k
