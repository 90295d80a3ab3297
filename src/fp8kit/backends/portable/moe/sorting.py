"""A stable counting sort of the slots by expert. It can list the products' tiles as well.

A program places one chunk of the slots, and needs each expert's count in the chunks before it and
in all. It counts few slots itself; a first launch counts many.
"""

import triton
import triton.language as tl

from fp8kit.backends.experts import Routing
from fp8kit.backends.portable.parts.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.parts.group_table import store_entries, tiles_in
from fp8kit.backends.portable.parts.matrix_units import register_limit
from fp8kit.backends.portable.parts.routes import expert_of, routes_argument
from fp8kit.blocks import ceil_div, next_power_of_two
from fp8kit.devices import architecture_of
from fp8kit.runtime import launcher

_PLACED, _COUNTED = tl.constexpr(128), tl.constexpr(1024)  # slots in a step
_CHUNKS_AT_ONCE, _MOST_CHUNKS = tl.constexpr(32), 128
_FEWEST_BINS, _MOST_BINS = 64, 256


@triton.jit
def _bins_of(routes, slots, end, first_expert, BINS: tl.constexpr):
    """Each slot's place among the BINS experts from `first_expert` on, and whether it has one."""
    bins = expert_of(routes, slots, slots < end) - first_expert
    inside = (bins >= 0) & (bins < BINS) & (bins < routes.experts - first_expert)
    return tl.where(inside, bins, 0), inside


@triton.jit(do_not_specialize=["slot_count", "chunk_length"])
def _count_slots(
    routes, counts_ptr, slot_count, chunk_length, BINS: tl.constexpr, DEPENDENT: tl.constexpr
):
    first = tl.program_id(0) * chunk_length
    end = first + tl.minimum(chunk_length, slot_count - first)
    wait_for_inputs(DEPENDENT)
    for first_expert in range(0, routes.experts, BINS):
        counts, experts = tl.zeros((BINS,), tl.int32), first_expert + tl.arange(0, BINS)
        for start in range(first, end, _COUNTED):
            bins, inside = _bins_of(routes, start + tl.arange(0, _COUNTED), end, first_expert, BINS)
            counts += tl.histogram(bins, BINS, inside)
        own = counts_ptr + tl.program_id(0).to(tl.int64) * routes.experts
        tl.store(own + experts, counts, experts < routes.experts)


@triton.jit
def _counts(routes, counts_ptr, slot_count, first, first_expert, BINS: tl.constexpr):
    """Of each expert's slots before this program's, and of all."""
    if counts_ptr is None:
        slots = tl.arange(0, _COUNTED)
        bins, inside = _bins_of(routes, slots, slot_count, first_expert, BINS)
        before = tl.histogram(bins, BINS, inside & (slots < first))
        sizes = tl.histogram(bins, BINS, inside)
    else:
        experts = first_expert + tl.arange(0, BINS)[None, :]
        before, sizes = tl.zeros((BINS,), tl.int32), tl.zeros((BINS,), tl.int32)
        for start in range(0, tl.num_programs(0), _CHUNKS_AT_ONCE):
            chunks = start + tl.arange(0, _CHUNKS_AT_ONCE)[:, None]
            inside = (chunks < tl.num_programs(0)) & (experts < routes.experts)
            counts = tl.load(counts_ptr + chunks.to(tl.int64) * routes.experts + experts, inside, 0)
            before += tl.sum(tl.where(chunks < tl.program_id(0), counts, 0), 0)
            sizes += tl.sum(counts, 0)
    return before, sizes


@triton.jit
def _store_order(routes, slots, rows, inside):
    tl.store(routes.rows_ptr + slots, rows, inside)
    tl.store(routes.slots_ptr + rows, slots, inside)


@triton.jit
def _place(routes, free_rows, first, end, first_expert):
    """`free_rows` has each expert's next one."""
    BINS: tl.constexpr = free_rows.shape[0]
    lanes = tl.arange(0, _PLACED)
    for start in range(first, end, _PLACED):
        bins, inside = _bins_of(routes, start + lanes, end, first_expert, BINS)
        keys = tl.where(inside, bins, -1)
        is_ahead = (keys[:, None] == keys[None, :]) & (lanes[:, None] < lanes[None, :])
        rows = tl.gather(free_rows, bins, 0) + tl.sum(is_ahead.to(tl.int32), 0)
        _store_order(routes, start + lanes, rows, inside)
        if end - start > _PLACED:
            free_rows += tl.histogram(bins, BINS, inside)


@triton.jit
def _place_unrouted(routes, free_row, first, end):
    for start in range(first, end, _PLACED):
        slots = start + tl.arange(0, _PLACED)
        unrouted = (slots < end) & (expert_of(routes, slots, slots < end) == routes.experts)
        _store_order(routes, slots, free_row + tl.cumsum(unrouted.to(tl.int32), 0) - 1, unrouted)
        free_row += tl.sum(unrouted.to(tl.int32), 0)


@triton.jit(do_not_specialize=["slot_count", "chunk_length", "tile"])
def _sort_slots(
    routes,
    offsets_ptr,
    counts_ptr,
    table_ptr,
    slot_count,
    chunk_length,
    tile,
    BINS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    chunk = tl.program_id(0)
    first = chunk * chunk_length
    end = first + tl.minimum(chunk_length, slot_count - first)
    routed, routed_before, tiles = chunk * 0, chunk * 0, chunk * 0
    wait_for_inputs(DEPENDENT)
    for first_expert in range(0, routes.experts, BINS):
        experts = first_expert + tl.arange(0, BINS)
        before, sizes = _counts(routes, counts_ptr, slot_count, first, first_expert, BINS)
        ends = routed + tl.cumsum(sizes, 0)
        tl.store(offsets_ptr + experts, ends, tl.where(chunk == 0, experts < routes.experts, False))
        _place(routes, ends - sizes + before, first, end, first_expert)
        if table_ptr is not None:
            counts = tiles_in(sizes, tile)
            firsts = tiles + tl.cumsum(counts, 0) - counts
            for i in range(chunk, tl.max(counts, 0), tl.num_programs(0)):
                store_entries(
                    table_ptr, firsts + i, experts, ends - sizes, ends, firsts, i < counts
                )
            tiles += tl.sum(counts, 0)
        routed, routed_before = tl.max(ends, 0), routed_before + tl.sum(before, 0)
    if table_ptr is not None:
        tl.store(table_ptr, tiles, chunk == 0)
    if routed < slot_count:
        _place_unrouted(routes, routed + first - routed_before, first, end)


def sort_slots(routing: Routing) -> None:
    slots, routes = routing.slot_count, routes_argument(routing)
    architecture = architecture_of(routing.offsets.device)
    dependent = architecture.dependent_launch
    length = ceil_div(slots, _PLACED.value * _MOST_CHUNKS) * _PLACED.value
    chunks, counts = ceil_div(slots, length), None
    bins = min(max(next_power_of_two(int(routing.experts)), _FEWEST_BINS), _MOST_BINS)
    options = {"BINS": bins, "DEPENDENT": dependent, "enable_fp_fusion": False}
    options |= launch_options(dependent) | register_limit(architecture, 255)
    if slots > _COUNTED.value:
        counts = routing.offsets.new_empty((chunks, routing.experts))
        launcher(_count_slots, chunks)(routes, counts, slots, length, **options)
    launcher(_sort_slots, chunks)(
        routes, routing.offsets, counts, routing.table, slots, length, routing.tile_rows, **options
    )
