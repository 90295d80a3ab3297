"""What the quantising kernel does to a tile first: a sum, a norm and a gate, in float32."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.arguments import Prologue, Quantized
from fp8kit.backends.portable.parts.activations import activate
from fp8kit.backends.portable.parts.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.parts.floats import LARGEST, nan, round_to, to_float32
from fp8kit.backends.portable.parts.operands import offset, room
from fp8kit.backends.portable.quantizers.batches import (
    Batch,
    batch_argument,
    load_floats,
    pointers,
    store_floats,
)
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.plans.quantize import plan_inverse_rms
from fp8kit.runtime import launcher


class Steps(NamedTuple):
    activation: str
    gates_first: bool
    rounds: bool
    approximate: bool  # the result's last bits are noise, which an exact division cannot help


def steps_of(prologue: Prologue) -> Steps | None:
    if prologue.gate is None and prologue.weight is None:
        return None
    exact = prologue.rounds or prologue.activation == "identity"
    return Steps(prologue.activation, not prologue.norm_before_gate, prologue.rounds, not exact)


def prologue_arguments(
    prologue: Prologue, out: Quantized, inverse_rms: Tensor | None
) -> tuple[Batch | float | None, ...]:
    """Those of `apply_prologue`, from `residual` to `eps`."""
    return (
        batch_argument(prologue.residual),
        batch_argument(prologue.gate),
        _for_every_row(prologue.weight),
        _for_every_row(prologue.bias),
        batch_argument(out.sums),
        batch_argument(out.values),
        batch_argument(inverse_rms),
        None if prologue.weight is None else prologue.eps,
    )


def _for_every_row(vector: Tensor | None) -> Batch | None:
    return None if vector is None else Batch(vector, 0, 0, vector.stride(0))


@triton.jit
def apply_prologue(
    source,
    residual,
    gate,
    weight,
    bias,
    sums,
    values,
    inverse_rms,  # of each row; None if the tile holds whole rows
    eps,
    batch,
    row,
    col,
    row_inside,
    inside,
    cols,
    STEPS: tl.constexpr,
):
    """The tile to quantise. Outside the tensor it is zero or NaN, so it sets no scale."""
    ACTIVATION: tl.constexpr = STEPS.activation
    # Every load comes first, since the compiler moves none across a store or the norm's barrier.
    x = _load_sum(source, residual, batch, row, col, inside)
    if gate is not None:
        gates = load_floats(gate, batch, row, col, inside)
    if weight is not None:
        weights = load_floats(weight, batch, row, col, inside)
    if bias is not None:
        biases = load_floats(bias, batch, row, col, inside)
    if inverse_rms is not None:
        factors = load_floats(inverse_rms, batch, row, tl.arange(0, 1), row_inside[:, None])

    if sums is not None:
        store_floats(sums, batch, row, col, inside, x)
    if gate is not None and STEPS.gates_first:
        x *= activate(gates, ACTIVATION)
    # A factor that is applied before the norm's barrier needs no registers during the wait.
    y = x if weight is None else x * weights
    if gate is not None and not STEPS.gates_first:
        gates = activate(gates, ACTIVATION)
        y *= gates
        if bias is not None:
            biases *= gates
    if weight is not None:
        if inverse_rms is None:
            factors = _inverse_root_of_mean(tl.sum(x * x, 1, keep_dims=True), cols, eps)
        y *= factors
    if bias is not None:
        y += biases
    if values is not None:
        store_floats(values, batch, row, col, inside, y)
    if STEPS.rounds:
        y = to_float32(round_to(y, source.ptr.dtype.element_ty))
    return y


@triton.jit
def _load_sum(source, residual, batch, row, col, inside):
    x = load_floats(source, batch, row, col, inside)
    if residual is not None:
        x += load_floats(residual, batch, row, col, inside)
    return x


@triton.jit
def _inverse_root_of_mean(squares, count, eps):
    mean = tl.div_rn(squares, tl.full(squares.shape, count, tl.float32))
    # An infinite sum would otherwise turn the row into zeros.
    return tl.where(squares <= LARGEST, tl.rsqrt(mean + eps), nan())


@triton.jit(do_not_specialize=["rows", "row_tiles"])
def _inverse_rms(
    source,
    residual,
    gate,  # None unless it comes before the norm
    out,
    eps,
    rows,
    row_tiles,
    cols,
    ACTIVATION: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLS: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    batch = tl.program_id(0) // row_tiles
    first_row = offset(tl.program_id(0) % row_tiles, TILE_ROWS)
    row = first_row + tl.arange(0, TILE_ROWS)
    row_inside = (tl.arange(0, TILE_ROWS) < room(first_row, rows, TILE_ROWS))[:, None]
    lanes = tl.arange(0, TILE_COLS)
    squares = tl.zeros((TILE_ROWS, TILE_COLS), tl.float32)
    wait_for_inputs(DEPENDENT)
    for step in range((cols - 1) // TILE_COLS + 1):
        first_col = tl.cast(step, tl.int64) * TILE_COLS
        col, inside = first_col + lanes, row_inside & (lanes < room(first_col, cols, TILE_COLS))
        x = _load_sum(source, residual, batch, row, col, inside)
        if gate is not None:
            x *= activate(load_floats(gate, batch, row, col, inside), ACTIVATION)
        squares = tl.fma(x, x, squares)
    factors = _inverse_root_of_mean(tl.sum(squares, 1, keep_dims=True), cols, eps)
    tl.store(pointers(out, batch, row, tl.arange(0, 1)), factors, mask=row_inside)


def find_inverse_rms(x: Tensor, prologue: Prologue) -> Tensor:
    """The norm's factor for each row, for a quantiser whose tile cannot hold whole rows."""
    batches, rows, cols = x.shape
    tile, dependent = plan_inverse_rms(cols), architecture_of(x.device).dependent_launch
    row_tiles = ceil_div(rows, tile.rows)
    out = x.new_empty((batches, rows, 1), dtype=torch.float32)
    launcher(_inverse_rms, batches * row_tiles)(
        batch_argument(x),
        batch_argument(prologue.residual),
        None if prologue.norm_before_gate else batch_argument(prologue.gate),
        batch_argument(out),
        prologue.eps,
        rows,
        row_tiles,
        cols,
        ACTIVATION=prologue.activation,
        TILE_ROWS=tile.rows,
        TILE_COLS=tile.cols,
        DEPENDENT=dependent,
        num_warps=tile.warps,
        enable_fp_fusion=False,
        **launch_options(dependent),
    )
    return out
