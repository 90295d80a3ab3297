"""A tile of the grouped product that ends in the experts' activation, and can quantise it."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.experts import Activated
from fp8kit.backends.portable.gemms.tiled import scaled_sums, sum_steps
from fp8kit.backends.portable.parts.activations import expert_activation
from fp8kit.backends.portable.parts.expert_rows import Target, Writing, store_rows, target_arguments
from fp8kit.backends.portable.parts.floats import round_to, to_float32
from fp8kit.backends.portable.parts.operands import room
from fp8kit.backends.portable.parts.reading import DOT_TYPES
from fp8kit.runtime import constant


@dataclass(frozen=True)
class Ending:
    activation: Any  # an `Activation`, as a constant
    dtype: Any  # Triton's, to which the product and its activation are rounded
    writing: Writing


def result_arguments(out: Tensor | Activated) -> tuple[Target | None, Ending | None, Tensor]:
    """The first two are None for a product that is written as it is."""
    if not isinstance(out, Activated):
        return None, None, out
    target, writing = target_arguments(out.out)
    return target, Ending(constant(out.activation), DOT_TYPES[out.dtype], writing), target.ptr


@triton.jit
def multiply_gated_tile(
    a,
    b,
    a_scales,
    b_scales,
    bias,
    target,
    routes,
    expert,
    place,
    M,
    N,
    K,
    CONFIG: tl.constexpr,
    ENDING: tl.constexpr,
):
    """As `multiply_tile`, for a `b` whose gates are followed by its ups."""
    ACTIVATION: tl.constexpr = ENDING.activation
    DTYPE: tl.constexpr = ENDING.dtype
    HOW: tl.constexpr = ENDING.writing
    ROWS: tl.constexpr = CONFIG.tile_m
    COLS: tl.constexpr = CONFIG.tile_n // 2
    row, tile_col, first, last = place
    col = tile_col.to(tl.int64) * COLS
    starts = (col, col + target.cols)
    sums = sum_steps(a, b, a_scales, b_scales, routes, row, starts, first, last, M, N, K, CONFIG)
    halves = ()
    for i in tl.static_range(2):
        half = scaled_sums(
            sums[i], None, a_scales, b_scales, bias, routes, row, starts[i], M, N, CONFIG
        )
        halves += (to_float32(round_to(half, DTYPE)),)
    values = expert_activation(halves[0], halves[1], DTYPE, ACTIVATION)
    rows, cols = tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
    row_inside, col_inside = rows < room(row, M, ROWS), cols < room(col, target.cols, COLS)
    experts = expert + tl.zeros_like(rows)
    store_rows(
        target, values, row + rows, experts, row_inside, col + cols, col_inside, tile_col, HOW
    )
