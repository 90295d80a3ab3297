"""A gated activation or its gradients, with the maxima for which `both_ways` would read them."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from fp8kit.activations import Activation
from fp8kit.backends.arguments import Measured
from fp8kit.backends.portable.parts.activations import expert_activation, expert_slopes
from fp8kit.backends.portable.parts.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.parts.floats import round_to, to_float32
from fp8kit.backends.portable.parts.operands import (
    Matrix,
    from_corner,
    matrix_argument,
    offset,
    room,
    tile_pointers,
)
from fp8kit.backends.portable.parts.zeros import zeroed
from fp8kit.backends.portable.quantizers.scale_rule import finite_amax, raise_amax
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.plans.quantize import plan_gating
from fp8kit.runtime import launcher


@triton.jit
def _tile_of(matrix, row, col, M, C, ROWS: tl.constexpr, COLS: tl.constexpr):
    rows, cols = tl.arange(0, ROWS), tl.arange(0, COLS)
    inside = (rows < room(row, M, ROWS))[:, None] & (cols < room(col, C, COLS))[None, :]
    return tile_pointers(from_corner(matrix, row, col), rows, cols), inside


@triton.jit
def _load(matrix, row, col, M, C, ROWS: tl.constexpr, COLS: tl.constexpr):
    pointers, inside = _tile_of(matrix, row, col, M, C, ROWS, COLS)
    return to_float32(tl.load(pointers, inside, other=0.0))


@triton.jit
def _load_factors(factors_ptr, col, C, COLS: tl.constexpr):
    factors = 1.0
    if factors_ptr is not None:
        cols = tl.arange(0, COLS)[None, :]
        factors = tl.load(factors_ptr + col + cols, cols < room(col, C, COLS), other=0.0)
    return factors


@triton.jit
def _measure(stored, out, factors, row, col, M, C):
    ROWS: tl.constexpr = stored.shape[0]
    COLS: tl.constexpr = stored.shape[1]
    _, row_amax_ptr, col_amax_ptr = out
    values, rows, cols = to_float32(stored), tl.arange(0, ROWS), tl.arange(0, COLS)
    row_amax = finite_amax(values * factors, False, True).reshape(ROWS)
    col_amax = finite_amax(values, True, False).reshape(COLS)
    raise_amax(row_amax_ptr + row + rows, row_amax, rows < room(row, M, ROWS))
    raise_amax(col_amax_ptr + col + cols, col_amax, cols < room(col, C, COLS))


@triton.jit(do_not_specialize=["M"])
def _measure_gating(
    inputs,
    outs,
    first_factors_ptr,
    last_factors_ptr,
    M,
    C,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    col_tiles = (C - 1) // COLS + 1
    row = offset(tl.program_id(0) // col_tiles, ROWS)
    col = offset(tl.program_id(0) % col_tiles, COLS)
    wait_for_inputs(DEPENDENT)
    first_factors = _load_factors(first_factors_ptr, col, C, COLS)
    last_factors = _load_factors(last_factors_ptr, col, C, COLS)
    gate = _load(inputs[0], row, col, M, C, ROWS, COLS)
    up = _load(inputs[1], row, col, M, C, ROWS, COLS)
    if len(inputs) == 2:
        results = (expert_activation(gate, up, tl.float32, ACTIVATION),)
    else:
        results = expert_slopes(gate, up, _load(inputs[2], row, col, M, C, ROWS, COLS), ACTIVATION)
    stored = ()
    for i in tl.static_range(len(outs)):
        stored += (round_to(results[i], outs[i][0].dtype.element_ty),)
        pointers, inside = _tile_of(Matrix(outs[i][0], C, 1), row, col, M, C, ROWS, COLS)
        tl.store(pointers, stored[i], inside)
    for i in tl.static_range(len(outs)):
        _measure(stored[i], outs[i], last_factors if i else first_factors, row, col, M, C)


def measure_gating(
    inputs: Sequence[Tensor], activation: Activation, outs: Sequence[Measured]
) -> None:
    (m, c), architecture = inputs[0].shape, architecture_of(inputs[0].device)
    tile, dependent = plan_gating(architecture), architecture.dependent_launch
    factors = [None if out.factors is None else out.factors.contiguous() for out in outs]
    launcher(_measure_gating, ceil_div(m, tile.rows) * ceil_div(c, tile.cols))(
        tuple(map(matrix_argument, inputs)),
        tuple((out.values, zeroed(out.rows), zeroed(out.columns)) for out in outs),
        factors[0],
        factors[-1],
        m,
        c,
        ACTIVATION=activation,
        ROWS=tile.rows,
        COLS=tile.cols,
        DEPENDENT=dependent,
        num_warps=tile.warps,
        enable_fp_fusion=True,
        **launch_options(dependent),
    )
