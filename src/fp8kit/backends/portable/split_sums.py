"""Adding up a product whose K was split.

Each part is written as float32, and a second kernel sums them in a fixed order. That needs no
counters, so nothing is shared between calls, streams or graphs, and the bits never vary.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.portable.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.operands import (
    Matrix,
    load_bias,
    matrix_argument,
    offset,
    store_tile,
    vector_argument,
)
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of

_TILE = 512
_PARTS_IN_FLIGHT = 8


def allocate_parts(out: Tensor, splits: int) -> Tensor:
    """The parts, one below the other, as a [splits * M, N] matrix."""
    return out.new_empty((splits * out.shape[0], out.shape[1]), dtype=torch.float32)


@triton.jit
def range_of_part(split, splits, K, STEP: tl.constexpr):
    """Whole steps, shared out as evenly as they can be. The last may pass the end of K."""
    steps = (K + STEP - 1) // STEP
    return split * steps // splits * STEP, (split + 1) * steps // splits * STEP


@triton.jit
def part_of(parts, split, M):
    return Matrix(
        parts.ptr + offset(split * M, parts.row_stride), parts.row_stride, parts.col_stride
    )


@triton.jit(do_not_specialize=["M", "splits"])
def _sum_parts(
    parts_ptr,
    bias,
    out,
    M,
    N,
    splits,
    TILE: tl.constexpr,
    IN_FLIGHT: tl.constexpr,
    DEPENDENT: tl.constexpr,
):
    row = tl.program_id(0) % M
    cols = tl.program_id(0) // M * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE,), tl.float32)
    wait_for_inputs(DEPENDENT)
    if bias is not None:
        bias_values = load_bias(bias, cols, N)
    for first in range(0, splits, IN_FLIGHT):
        for i in tl.static_range(IN_FLIGHT):
            pointers = parts_ptr + offset((first + i) * M + row, N) + cols
            total += tl.load(pointers, mask=(cols < N) & (first + i < splits), other=0.0)
    if bias is not None:
        total += bias_values
    store_tile(out, total, row, cols, M, N)


def sum_parts(parts: Tensor, bias: Tensor | None, out: Tensor) -> None:
    m, n = out.shape
    dependent = architecture_of(out.device).dependent_launch
    _sum_parts[(m * ceil_div(n, _TILE),)](
        parts,
        vector_argument(bias),
        matrix_argument(out),
        m,
        n,
        parts.shape[0] // m,
        TILE=_TILE,
        IN_FLIGHT=_PARTS_IN_FLIGHT,
        DEPENDENT=dependent,
        enable_fp_fusion=False,
        **launch_options(dependent),
    )
