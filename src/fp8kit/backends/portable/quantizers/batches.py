"""Batches of matrices as the quantising kernel's arguments."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.portable.parts.floats import from_bits, round_to
from fp8kit.backends.portable.parts.operands import offset


class Batch(NamedTuple):
    """A [batch, rows, cols] tensor of any strides."""

    ptr: Tensor
    batch_stride: int
    row_stride: int
    col_stride: int


def batch_argument(tensor: Tensor | None) -> Batch | None:
    if tensor is None:
        return None
    # The stride of an axis of length 1 is arbitrary; zero keeps it from compiling new variants.
    batch_stride, row_stride, col_stride = tensor.stride()
    return Batch(tensor, batch_stride if tensor.shape[0] > 1 else 0, row_stride, col_stride)


@triton.jit
def pointers(tensor, batch, rows, cols):
    return (
        tensor.ptr
        + offset(batch, tensor.batch_stride)
        + offset(rows, tensor.row_stride)[:, None]
        + offset(cols, tensor.col_stride)[None, :]
    )


@triton.jit
def load_floats(tensor, batch, rows, cols, inside):
    x = tl.load(pointers(tensor, batch, rows, cols), mask=inside, other=0.0)
    if x.dtype == tl.bfloat16:  # an instruction less for each pair than Triton's own conversion
        x = from_bits(x.to(tl.uint16, bitcast=True).to(tl.int32) << 16)
    return x.to(tl.float32)


@triton.jit
def store_floats(tensor, batch, rows, cols, inside, values):
    rounded = round_to(values, tensor.ptr.dtype.element_ty)
    tl.store(pointers(tensor, batch, rows, cols), rounded, mask=inside)
