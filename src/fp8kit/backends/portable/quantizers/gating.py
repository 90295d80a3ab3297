"""The quantiser of training for a gated activation, or for the gradients of its gate and up.

Both launches compute the values and never store them. That moves 10 bytes for each element in
place of 12, and for the gradients 16 in place of 22.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.activations import Activation
from fp8kit.backends.arguments import BothWays
from fp8kit.backends.portable.parts.activations import expert_activation, expert_slopes
from fp8kit.backends.portable.parts.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.parts.floats import round_to, to_float32
from fp8kit.backends.portable.parts.operands import (
    from_corner,
    matrix_argument,
    offset,
    room,
    tile_pointers,
)
from fp8kit.backends.portable.parts.zeros import zeroed
from fp8kit.backends.portable.quantizers.both_ways_tile import (
    config_of,
    load_inputs,
    output_argument,
    quantize_tile,
)
from fp8kit.backends.portable.quantizers.scale_rule import bounds_argument
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.plans.quantize import plan_gating
from fp8kit.runtime import launcher


@triton.jit(do_not_specialize=["M"])
def _quantize_gated(
    gate,
    up,
    grad,
    by_row,
    by_column,
    factors_ptr,
    up_by_row,
    up_by_column,
    up_factors_ptr,
    bounds,
    M,
    C,
    ACTIVATION: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    CONFIG: tl.constexpr,
):
    TILE_COLS: tl.constexpr = CONFIG.tile_cols
    DTYPE: tl.constexpr = gate.ptr.dtype.element_ty
    col_tiles, program = (C - 1) // TILE_COLS + 1, tl.program_id(0)
    if not CONFIG.measures:  # what was measured last is still in the cache
        program = tl.num_programs(0) - 1 - program
    row, col_tile = offset(program // col_tiles, TILE_ROWS), program % col_tiles
    col, rows, cols = offset(col_tile, TILE_COLS), tl.arange(0, TILE_ROWS), tl.arange(0, TILE_COLS)
    row_inside, col_inside = rows < room(row, M, TILE_ROWS), cols < room(col, C, TILE_COLS)
    inside = row_inside[:, None] & col_inside[None, :]
    place = (tl.zeros((), tl.int32), row, row_inside, row, row == 0, col_tile, col_inside, C)

    wait_for_inputs(CONFIG.dependent)
    known = load_inputs(by_row, by_column, factors_ptr, place, CONFIG)
    up_known = load_inputs(up_by_row, up_by_column, up_factors_ptr, place, CONFIG)
    gates, ups = _load(gate, row, col, inside), _load(up, row, col, inside)
    if grad is None:
        x = expert_activation(gates, ups, DTYPE, ACTIVATION)
    else:
        x, by_up = expert_slopes(gates, ups, _load(grad, row, col, inside), ACTIVATION)
        # As if they had been stored. Triton then transposes 16 bits, which is faster than 8.
        x, by_up = to_float32(round_to(x, DTYPE)), to_float32(round_to(by_up, DTYPE))
        quantize_tile(by_up, up_known, up_by_row, up_by_column, bounds, place, CONFIG)
    quantize_tile(x, known, by_row, by_column, bounds, place, CONFIG)


@triton.jit
def _load(matrix, row, col, inside):
    rows, cols = tl.arange(0, inside.shape[0]), tl.arange(0, inside.shape[1])
    pointers = tile_pointers(from_corner(matrix, row, col), rows, cols)
    return to_float32(tl.load(pointers, inside, other=0.0))


def quantize_gated(
    inputs: Sequence[Tensor], activation: Activation, wanted: Sequence[BothWays]
) -> None:
    (m, c), device, scaling = inputs[0].shape, inputs[0].device, wanted[0].scaling
    architecture, matrices = architecture_of(device), [*map(matrix_argument, inputs), None]
    sizes = [ceil_div(size, 16) * 16 for size in (m, c)]  # so that every part is aligned
    amax = zeroed(inputs[0].new_empty((len(wanted) * sum(sizes),), dtype=torch.float32))
    outs: list[object] = []
    for i, each in enumerate(wanted):
        own = amax[i * sum(sizes) :]
        outs += (
            output_argument(each.by_row, own, 1),
            output_argument(each.by_column, own[sizes[0] :], 0),
            None if each.factors is None else each.factors.contiguous(),
        )
    for measures in (True, False):
        tile = plan_gating(architecture, measures)
        config = config_of(measures, scaling, tile, device, approximate=True)
        launcher(_quantize_gated, ceil_div(m, tile.rows) * ceil_div(c, tile.cols))(
            *matrices[:3],
            *[*outs, None, None, None][:6],
            bounds_argument(scaling),
            m,
            c,
            ACTIVATION=activation,
            TILE_ROWS=tile.rows,
            CONFIG=config,
            num_warps=tile.warps,
            enable_fp_fusion=config.approximate,  # the division is exact only without it
            **launch_options(architecture.dependent_launch),
        )
