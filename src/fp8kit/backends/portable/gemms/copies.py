"""An aligned copy of an operand, for a product that would decode each code many times, or read it
a byte at a time. The copy has 16 bits unless the product runs on FP8 units."""

import torch
import triton
import triton.language as tl

from fp8kit.backends.arguments import Operand
from fp8kit.backends.portable.parts.dependent_launch import launch_options, wait_without_successor
from fp8kit.backends.portable.parts.operands import matrix_argument, offset, store_tile
from fp8kit.backends.portable.parts.reading import load_tile, prepare_reading
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.plans.plan import Plan
from fp8kit.runtime import launcher

_ROWS, _DEPTH = tl.constexpr(16), tl.constexpr(256)


@triton.jit(do_not_specialize=["row_count"])
def _copy_operand(codes, out, row_count, K, padded_k, HOW: tl.constexpr, DEPENDENT: tl.constexpr):
    steps = (padded_k - 1) // _DEPTH + 1
    first_row, k = offset(tl.program_id(0) // steps, _ROWS), tl.program_id(0) % steps * _DEPTH
    wait_without_successor(DEPENDENT)
    DTYPE: tl.constexpr = None if HOW.format is None else out.ptr.dtype.element_ty
    values = load_tile(codes, first_row, row_count, k, K, HOW, _ROWS, _DEPTH, True, DTYPE)
    rows, cols = first_row + tl.arange(0, _ROWS), k + tl.arange(0, _DEPTH)
    store_tile(out, values, rows[:, None], cols[None, :], row_count, padded_k)


def with_copies(a: Operand, b: Operand, plan: Plan) -> tuple[Operand, Operand]:
    """Both operands as the plan's kernel reads them."""
    return _copy(a, plan) if "a" in plan.copied else a, _copy(b, plan) if "b" in plan.copied else b


def _copy(operand: Operand, plan: Plan) -> Operand:
    """The scales stay apart, so the copy is exact. Zeros pad K until the rows are aligned."""
    assert plan.tile is not None
    (rows, k), dtype, decodes = operand.data.shape, operand.data.dtype, not plan.fp8_units
    padded_k = ceil_div(k, 16) * 16
    copy = operand.data.new_empty((rows, padded_k), dtype=plan.operand_dtype or torch.uint8)
    source = operand if decodes else operand._replace(data=operand.data.view(torch.uint8))
    codes, reading = prepare_reading(source, decodes, plan.tile.interleaved, _DEPTH.value)
    dependent = architecture_of(copy.device).dependent_launch
    launcher(_copy_operand, ceil_div(rows, _ROWS.value) * ceil_div(padded_k, _DEPTH.value))(
        codes,
        matrix_argument(copy),
        rows,
        k,
        padded_k,
        HOW=reading,
        DEPENDENT=dependent,
        enable_fp_fusion=False,
        **launch_options(dependent),
    )
    return operand._replace(data=copy if decodes else copy.view(dtype), preshuffled=False)
