"""A stable counting sort of the slots by expert. It needs no atomics.

A program takes a few experts and one chunk of the slots. Several chunks are counted first.
"""

import triton
import triton.language as tl

from fp8kit.backends.experts import Order, Routing
from fp8kit.backends.portable.parts.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.parts.routes import expert_of, routes_argument
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.runtime import launcher

_EXPERTS, _SLOTS = tl.constexpr(8), tl.constexpr(512)  # in a step
_MOST_CHUNKS, _LEAST_STEPS = tl.constexpr(32), 2


@triton.jit
def _count(routes, experts, first, end):
    """For each of `experts`, the slots with a lower one, and those with that one."""
    below, equal = tl.zeros((_EXPERTS, _SLOTS), tl.int32), tl.zeros((_EXPERTS, _SLOTS), tl.int32)
    for start in range(first, end, _SLOTS):
        slots = start + tl.arange(0, _SLOTS)
        chosen = tl.where(slots < end, expert_of(routes, slots, slots < end), 2**31 - 1)
        below += (chosen[None, :] < experts[:, None]).to(tl.int32)
        equal += (chosen[None, :] == experts[:, None]).to(tl.int32)
    return tl.sum(below, 1), tl.sum(equal, 1)


@triton.jit
def _place(routes, experts, rows, first, end):
    """`rows` has each expert's next free row."""
    for start in range(first, end, _SLOTS):
        slots = start + tl.arange(0, _SLOTS)
        chosen = tl.where(slots < end, expert_of(routes, slots, slots < end), -1)
        matches = (chosen[None, :] == experts[:, None]).to(tl.int32)
        # Counted from 1, so that 0 is left for the slots of other programs.
        places = tl.sum(matches * (rows[:, None] + tl.cumsum(matches, 1)), 0)
        tl.store(routes.rows_ptr + slots, places - 1, places > 0)
        tl.store(routes.slots_ptr + (places - 1), slots, places > 0)
        rows += tl.sum(matches, 1)


@triton.jit(do_not_specialize=["slot_count", "chunk_length", "chunks"])
def _sort_slots(
    routes,
    offsets_ptr,
    counts_ptr,
    slot_count,
    chunk_length,
    chunks,
    COUNTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    chunk = tl.program_id(0) % chunks
    experts = tl.program_id(0) // chunks * _EXPERTS + tl.arange(0, _EXPERTS)
    first = chunk * chunk_length
    end = first + tl.minimum(chunk_length, slot_count - first)
    wait_for_inputs(DEPENDENT)
    if COUNTS:
        below, equal = _count(routes, experts, first, end)
        tl.store(counts_ptr + 2 * (experts * chunks + chunk), below)
        tl.store(counts_ptr + 2 * (experts * chunks + chunk) + 1, equal)
    else:
        if counts_ptr is None:
            starts, sizes = _count(routes, experts, first, end)
            rows = starts
        else:
            each = tl.arange(0, _MOST_CHUNKS)[None, :]
            counts = counts_ptr + 2 * (experts[:, None] * chunks + each)
            starts = tl.sum(tl.load(counts, each < chunks, other=0), 1)
            equal = tl.load(counts + 1, each < chunks, other=0)
            sizes, rows = tl.sum(equal, 1), starts + tl.sum(tl.where(each < chunk, equal, 0), 1)
        if chunk == 0:
            tl.store(offsets_ptr + experts, starts + sizes, experts < routes.experts)
        _place(routes, experts, rows, first, end)


def sort_slots(routing: Routing, out: Order) -> None:
    slots, dependent = routing.slot_count, architecture_of(out.slots.device).dependent_launch
    length = max(_LEAST_STEPS, ceil_div(slots, _SLOTS.value * _MOST_CHUNKS.value)) * _SLOTS.value
    chunks = ceil_div(slots, length)
    tiles = routing.experts // _EXPERTS.value + 1  # the slots with no expert are sorted too
    counts = None if chunks == 1 else out.slots.new_empty((tiles * _EXPERTS.value, chunks, 2))
    for counting in (False,) if counts is None else (True, False):
        launcher(_sort_slots, tiles * chunks)(
            routes_argument(routing._replace(order=out)),
            out.offsets,
            counts,
            slots,
            length,
            chunks,
            COUNTS=counting,
            DEPENDENT=dependent,
            enable_fp_fusion=False,
            **launch_options(dependent),
        )
