"""The activation between the experts' two products, and its gradients. Rows with no expert are
neither read nor written.

The result's gradient is multiplied by `down` before the router's weights, so its dot product with
the activation is their gradient. One kernel finds that, the activation's gradient, and the weighted
activation that `down`'s gradient needs. It also finds the maxima for their quantisers, which spares
a read of each.
"""

import triton
import triton.language as tl
from torch import Tensor

from fp8kit.activations import Activation
from fp8kit.backends.experts import ActivationGradients, ExpertRows, Routing
from fp8kit.backends.portable.parts.activations import expert_activation, expert_slopes
from fp8kit.backends.portable.parts.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.parts.expert_rows import store_rows, target_arguments
from fp8kit.backends.portable.parts.floats import round_to, to_float32
from fp8kit.backends.portable.parts.group_table import (
    entry_count,
    table_entry,
    table_for_experts,
    tile_count,
)
from fp8kit.backends.portable.parts.operands import offset, room
from fp8kit.backends.portable.parts.routes import (
    expert_of,
    routes_argument,
    slot_of,
    weights_argument,
    weights_of,
)
from fp8kit.backends.portable.parts.zeros import zeroed
from fp8kit.backends.portable.quantizers.scale_rule import finite_amax, raise_amax
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.plans.moe import plan_activation, plan_measuring_gradients
from fp8kit.runtime import launcher, planned


@triton.jit
def _own_rows(routes, tile, M, ROWS: tl.constexpr):
    """As columns: the rows, whether each exists, and their slots and experts."""
    lanes, first = tl.arange(0, ROWS)[:, None], offset(tile, ROWS)
    rows, exists = first + lanes, lanes < room(first, M, ROWS)
    slots = slot_of(routes, rows, exists)
    return rows, exists, slots, expert_of(routes, slots, exists)


@triton.jit
def _gate_places(rows, routed, first, C, COLS: tl.constexpr, ACTIVATION: tl.constexpr):
    """Of the gates for COLS columns, and a mask. Interleaved ups are among them."""
    PER_COLUMN: tl.constexpr = 2 if ACTIVATION.interleaved else 1
    lanes = tl.arange(0, COLS * PER_COLUMN)[None, :]
    places = offset(rows, C) * ACTIVATION.parts + first * PER_COLUMN + lanes
    return places, routed & (lanes < room(first, C, COLS) * PER_COLUMN)


@triton.jit
def _load_halves(ptr, places, inside, C, ACTIVATION: tl.constexpr):
    gate = to_float32(tl.load(ptr + places, inside, other=0.0))
    if ACTIVATION.interleaved:
        gate, up = gate.reshape(gate.shape[0], gate.shape[1] // 2, 2).split()
    elif ACTIVATION.gated:
        up = to_float32(tl.load(ptr + places + C, inside, other=0.0))
    else:
        up = gate
    return gate, up


@triton.jit(do_not_specialize=["M"])
def _activate(
    product_ptr,
    routes,
    target,
    M,
    ACTIVATION: tl.constexpr,
    HOW: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    tiles = (target.cols - 1) // COLS + 1
    tile, lanes = tl.program_id(0) % tiles, tl.arange(0, COLS)[None, :]
    first = offset(tile, COLS)
    wait_for_inputs(DEPENDENT)
    rows, _exists, _slots, experts = _own_rows(routes, tl.program_id(0) // tiles, M, ROWS)
    routed = experts < routes.experts
    places, inside = _gate_places(rows, routed, first, target.cols, COLS, ACTIVATION)
    gate, up = _load_halves(product_ptr, places, inside, target.cols, ACTIVATION)
    values = expert_activation(gate, up, product_ptr.dtype.element_ty, ACTIVATION)
    col_inside = lanes < room(first, target.cols, COLS)
    store_rows(target, values, rows, experts, routed, first + lanes, col_inside, tile, HOW)


def activate(product: Tensor, activation: Activation, routing: Routing, out: ExpertRows) -> None:
    (m, cols), architecture = out.data.shape, architecture_of(product.device)
    is_dynamic = out.scaling is not None and out.static_scale is None
    tile = planned(plan_activation, cols, out.scaling.block if out.scaling and is_dynamic else None)
    assert tile is not None
    target, writing = target_arguments(out)
    launcher(_activate, ceil_div(m, tile.rows) * ceil_div(cols, tile.cols))(
        product,
        routes_argument(routing),
        target,
        m,
        ACTIVATION=activation,
        HOW=writing,
        ROWS=tile.rows,
        COLS=tile.cols,
        DEPENDENT=architecture.dependent_launch,
        num_warps=tile.warps,
        enable_fp_fusion=False,  # the division is exact only without it
        **launch_options(architecture.dependent_launch),
    )


@triton.jit
def _as_stored(gate, up, DTYPE: tl.constexpr, ACTIVATION: tl.constexpr):
    """The strips of columns, each of which lies the activation's width after the last."""
    gate, up = round_to(gate, DTYPE), round_to(up, DTYPE)
    if ACTIVATION.interleaved:
        strips = (tl.join(gate, up).reshape(gate.shape[0], 2 * gate.shape[1]),)
    elif ACTIVATION.gated:
        strips = (gate, up)
    else:
        strips = (gate,)
    return strips


@triton.jit(do_not_specialize=["M"])
def _activation_gradients(
    product_ptr,
    grad_ptr,
    weights_ptr,
    bias_dots_ptr,
    factors_ptr,
    table_ptr,  # with factors, since a tile's columns must then be one expert's
    routes,
    product_grad_ptr,
    weighed_ptr,
    dots_ptr,
    row_amax_ptr,
    col_amax_ptr,
    weighed_amax_ptr,
    M,
    C,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STAGES: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    DTYPE: tl.constexpr = product_ptr.dtype.element_ty
    RUN: tl.constexpr = min(8, COLS)  # columns in a thread, whose sum needs no other thread
    lanes, tile = tl.arange(0, COLS)[None, :], tl.program_id(0)
    wait_for_inputs(DEPENDENT)
    if table_ptr is None:
        rows, exists, slots, experts = _own_rows(routes, tile, M, ROWS)
        routed = experts < routes.experts
    else:
        if tile >= tile_count(table_ptr):
            return
        expert, start, end, first_tile = table_entry(table_ptr, tile)
        rows = start + (tile - first_tile) * ROWS + tl.arange(0, ROWS)[:, None]
        exists = rows < end
        slots, routed = slot_of(routes, rows, exists), exists
    weights = weights_of(weights_ptr, slots, routed)
    dots, row_amax = tl.zeros((ROWS, COLS // RUN), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    for step in tl.range((C - 1) // COLS + 1, num_stages=STAGES):
        first = tl.cast(step, tl.int64) * COLS
        col_inside = lanes < room(first, C, COLS)
        own, own_inside = offset(rows, C) + first + lanes, routed & col_inside
        places, inside = _gate_places(rows, routed, first, C, COLS, ACTIVATION)
        gate, up = _load_halves(product_ptr, places, inside, C, ACTIVATION)
        grad = to_float32(tl.load(grad_ptr + own, own_inside, other=0.0))
        values = expert_activation(gate, up, DTYPE, ACTIVATION)
        dots += tl.sum((grad * values).reshape(ROWS, COLS // RUN, RUN), 2)
        by_gate, by_up = expert_slopes(gate, up, grad * weights, ACTIVATION)
        strips = _as_stored(by_gate, by_up, DTYPE, ACTIVATION)
        for i in tl.static_range(len(strips)):
            tl.store(product_grad_ptr + places + i * C, strips[i], inside)
            if table_ptr is not None:
                cols, in_row = _gate_places(expert, True, first, C, COLS, ACTIVATION)
                stored = to_float32(strips[i])
                factors = tl.load(factors_ptr + cols + i * C, in_row, other=0.0)
                row_amax = tl.maximum(row_amax, finite_amax(stored * factors, False, True))
                raise_amax(col_amax_ptr + cols + i * C, finite_amax(stored, True, False), in_row)
        if weighed_ptr is not None:
            weighed = round_to(values * weights, DTYPE)
            tl.store(weighed_ptr + own, weighed, own_inside)
            if table_ptr is not None:
                amax = finite_amax(to_float32(weighed), True, False)
                raise_amax(weighed_amax_ptr + offset(expert, C) + first + lanes, amax, col_inside)
    if table_ptr is not None:
        tl.store(row_amax_ptr + rows, row_amax, exists)
    if dots_ptr is not None:
        total = tl.sum(dots, 1, keep_dims=True)
        if bias_dots_ptr is not None:
            total += tl.load(bias_dots_ptr + slots, exists, other=0.0)
        tl.store(dots_ptr + slots, total, exists)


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
    (m, cols), architecture = grad.shape, architecture_of(grad.device)
    dependent, table = architecture.dependent_launch, None
    if factors is None:
        tile = planned(plan_activation, cols, None)
        assert tile is not None
    else:
        tile = plan_measuring_gradients(architecture, activation)
        table = table_for_experts(routing, tile.rows)
        for each in (out.weights, out.product_columns, out.weighed_columns):
            if each is not None:  # the first for the slots with no expert, which are in no tile
                zeroed(each)
    launcher(
        _activation_gradients, ceil_div(m, tile.rows) if table is None else entry_count(table)
    )(
        product,
        grad,
        weights_argument(weights),
        bias_dots,
        factors,
        table,
        routes_argument(routing),
        *out,
        m,
        cols,
        ACTIVATION=activation,
        ROWS=tile.rows,
        COLS=tile.cols,
        STAGES=tile.stages,
        DEPENDENT=dependent,
        num_warps=tile.warps,
        enable_fp_fusion=False,
        **launch_options(dependent),
    )
