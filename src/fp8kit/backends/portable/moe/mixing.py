"""From tokens to their experts' rows and back.

A program takes one token, so it reads or writes that once, and adds its rows in a fixed order.

A sum over a token's experts needs atomics or a launch of its own. So that launch also applies the
router's weights, and the second product scatters nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.experts import ExpertRows, Routing
from fp8kit.backends.portable.parts.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.parts.expert_rows import store_rows, target_arguments
from fp8kit.backends.portable.parts.floats import round_to, to_float32
from fp8kit.backends.portable.parts.operands import matrix_argument, offset, room
from fp8kit.backends.portable.parts.routes import (
    expert_of,
    routes_argument,
    row_of,
    weights_argument,
    weights_of,
)
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.encoding import plain_scale
from fp8kit.plans.moe import plan_mixing
from fp8kit.runtime import launcher, planned


@triton.jit
def _token_and_columns(C, COLS: tl.constexpr):
    tiles = (C - 1) // COLS + 1
    token, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    lanes, first = tl.arange(0, COLS)[None, :], offset(tile, COLS)
    return token, tile, first + lanes, lanes < room(first, C, COLS)


@triton.jit
def _choices(routes, token, first, CHOICES: tl.constexpr):
    """Some slots of a token, as columns: whether each exists, and its number, expert and row."""
    choices = first + tl.arange(0, CHOICES)[:, None]
    exists, slots = choices < routes.top_k, token * routes.top_k + choices
    return exists, slots, expert_of(routes, slots, exists), row_of(routes, slots, exists)


@triton.jit
def _load_token(x, token, cols, inside):
    return tl.load(x.ptr + offset(token, x.row_stride) + cols * x.col_stride, inside, other=0)


@triton.jit
def _dispatch(
    x,
    scales,  # of codes that are copied as they are
    routes,
    target,
    blocks,
    HOW: tl.constexpr,
    CHOICES: tl.constexpr,
    COLS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    token, tile, cols, col_inside = _token_and_columns(target.cols, COLS)
    wait_for_inputs(DEPENDENT)
    values = _load_token(x, token, cols, col_inside)
    for first in range(0, routes.top_k, CHOICES):
        exists, _, experts, rows = _choices(routes, token, first, CHOICES)
        routed = experts < routes.experts
        if scales is not None:
            pointers = target.ptr + offset(rows, target.cols) + cols
            tl.store(pointers, values, routed & col_inside)
            if tile == 0:
                for start in range(0, blocks, 64):
                    block = (start + tl.arange(0, 64)[None, :]).to(tl.int64)
                    scale = _load_token(scales, token, block, block < blocks)
                    places = block * target.block_stride + rows
                    tl.store(target.scales_ptr + places, scale, routed & (block < blocks))
        else:
            floats = tl.where(routed, to_float32(values), 0.0)
            written = exists if HOW.format is None else routed
            store_rows(target, floats, rows, experts, written, cols, col_inside, tile, HOW)


def dispatch(x: Tensor, scale: Tensor | None, routing: Routing, out: ExpertRows) -> None:
    architecture, copies = architecture_of(x.device), scale is not None
    encodes = out.scale is not None and not copies
    tile = planned(
        plan_mixing, architecture, routing.expert_ids.shape[1], x.element_size(), encodes
    )
    target, writing = target_arguments(out)
    launcher(_dispatch, x.shape[0] * ceil_div(x.shape[1], tile.cols))(
        matrix_argument(x.view(torch.uint8) if copies else x),
        None if scale is None else matrix_argument(plain_scale(scale)),
        routes_argument(routing),
        target,
        0 if scale is None else scale.shape[1],
        HOW=writing,
        CHOICES=tile.rows,
        COLS=tile.cols,
        DEPENDENT=architecture.dependent_launch,
        num_warps=tile.warps,
        enable_fp_fusion=False,  # the division is exact only without it
        **launch_options(architecture.dependent_launch),
    )


@triton.jit
def _combine(
    source,
    weights_ptr,
    routes,
    out_ptr,
    C,
    CHOICES: tl.constexpr,
    COLS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    token, _tile, cols, col_inside = _token_and_columns(C, COLS)
    total = tl.zeros((1, COLS), tl.float32)
    wait_for_inputs(DEPENDENT)
    for first in range(0, routes.top_k, CHOICES):
        # As scalars, which take fewer registers, and in stages, so that the loads overlap.
        rows, routed, weights, terms = (), (), (), ()
        for i in tl.static_range(CHOICES):
            slot, exists = token * routes.top_k + first + i, first + i < routes.top_k
            rows += (row_of(routes, slot, exists),)
            weights += (weights_of(weights_ptr, slot, exists),)
            routed += (expert_of(routes, slot, exists) < routes.experts,)
        for i in tl.static_range(CHOICES):
            terms += (_load_token(source, rows[i], cols, tl.where(routed[i], col_inside, False)),)
        for i in tl.static_range(CHOICES):
            total += to_float32(terms[i]) * tl.where(routed[i], weights[i], 0.0)
    result = round_to(total, out_ptr.dtype.element_ty)
    tl.store(out_ptr + offset(token, C) + cols, result, col_inside)


def combine(rows: Tensor, weights: Tensor | None, routing: Routing, out: Tensor) -> None:
    architecture = architecture_of(out.device)
    tile = planned(
        plan_mixing, architecture, routing.expert_ids.shape[1], rows.element_size(), False
    )
    launcher(_combine, out.shape[0] * ceil_div(out.shape[1], tile.cols))(
        matrix_argument(rows),
        weights_argument(weights),
        routes_argument(routing),
        out,
        out.shape[1],
        CHOICES=tile.rows,
        COLS=tile.cols,
        DEPENDENT=architecture.dependent_launch,
        num_warps=tile.warps,
        enable_fp_fusion=False,
        **launch_options(architecture.dependent_launch),
    )


@triton.jit
def _combine_gradients(
    grad,
    source,
    weights_ptr,
    routes,
    rows_ptr,
    dots_ptr,
    C,
    BY_EXPERT: tl.constexpr,
    CHOICES: tl.constexpr,
    COLS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    token, lanes = tl.program_id(0), tl.arange(0, COLS)[None, :]
    wait_for_inputs(DEPENDENT)
    for first in range(0, routes.top_k, CHOICES):
        exists, slots, experts, rows = _choices(routes, token, first, CHOICES)
        routed = experts < routes.experts
        weights = weights_of(weights_ptr, slots, routed)
        dots = tl.zeros((CHOICES, 1), tl.float32)
        for step in range((C - 1) // COLS + 1):
            start = tl.cast(step, tl.int64) * COLS
            cols, col_inside = start + lanes, lanes < room(start, C, COLS)
            own = tl.where(routed, to_float32(_load_token(grad, token, cols, col_inside)), 0.0)
            if dots_ptr is not None:
                other = _load_token(
                    source, experts if BY_EXPERT else rows, cols, routed & col_inside
                )
                dots += tl.sum(own * to_float32(other), 1, keep_dims=True)
            if rows_ptr is not None:
                weighed = round_to(own * weights, rows_ptr.dtype.element_ty)
                tl.store(rows_ptr + offset(rows, C) + cols, weighed, exists & col_inside)
        if dots_ptr is not None:
            tl.store(dots_ptr + slots, dots, exists)


def combine_gradients(
    grad: Tensor,
    rows: Tensor | None,
    by_expert: bool,
    weights: Tensor | None,
    routing: Routing,
    out: tuple[Tensor | None, Tensor | None],
) -> None:
    architecture = architecture_of(grad.device)
    tile = planned(
        plan_mixing, architecture, routing.expert_ids.shape[1], grad.element_size(), True
    )
    launcher(_combine_gradients, grad.shape[0])(
        matrix_argument(grad),
        None if rows is None else matrix_argument(rows),
        weights_argument(weights),
        routes_argument(routing),
        *out,
        grad.shape[1],
        BY_EXPERT=by_expert,
        CHOICES=tile.rows,
        COLS=tile.cols,
        DEPENDENT=architecture.dependent_launch,
        num_warps=tile.warps,
        enable_fp_fusion=False,
        **launch_options(architecture.dependent_launch),
    )
