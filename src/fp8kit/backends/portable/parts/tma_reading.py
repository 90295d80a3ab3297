"""Tiles of an aligned operand through a descriptor, which spares a loop all its addresses.

Codes are read in pairs. A pair becomes one register of Hopper's instruction, so K keeps its order
and the other operand can go straight to shared memory.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from fp8kit.backends.arguments import Operand
from fp8kit.backends.portable.parts.codec import decode_pairs
from fp8kit.backends.portable.parts.converters import converter_of
from fp8kit.backends.portable.parts.floats import convert_exactly
from fp8kit.blocks import ceil_div
from fp8kit.formats import FORMATS, Format

_SQUARE = 16 * 8  # pairs that lie together in preshuffled codes: 8 from each of 16 rows


@dataclass(frozen=True)
class TmaReading:
    format: Format | None  # None for 16-bit values
    preshuffled: bool
    converter: int


def prepare_descriptor(
    operand: Operand, rows: int, depth: int
) -> tuple[TensorDescriptor, TmaReading]:
    data, fmt = operand.data, FORMATS.get(operand.data.dtype)
    (count, k), stride = data.shape, data.stride(0)
    if fmt is not None:
        data, k, stride, depth = data.view(torch.int16), k // 2, stride // 2, depth // 2
    shape, strides, tile = [count, k], [stride, 1], [rows, depth]
    if operand.preshuffled:
        shape, strides = [ceil_div(count, 16), k // 8, _SQUARE], [16 * stride, _SQUARE, 1]
        tile = [rows // 16, depth // 8, _SQUARE]
    reading = TmaReading(fmt, operand.preshuffled, converter_of(data.device))
    return TensorDescriptor(data, shape, strides, tile), reading


@triton.jit
def load_described(descriptor, first_row, k, HOW: tl.constexpr, DTYPE: tl.constexpr):
    """The tile at (`first_row`, `k`) as DTYPE, with zeros past the matrix."""
    FORMAT: tl.constexpr = HOW.format
    row = first_row.to(tl.int32)
    if HOW.preshuffled:
        squares = descriptor.load([row // 16, k // 16, 0])
        STRIPS: tl.constexpr = squares.shape[0]
        RUNS: tl.constexpr = squares.shape[1]
        values = squares.reshape(STRIPS, RUNS, 16, 8).permute(0, 2, 1, 3)
        values = values.reshape(16 * STRIPS, 8 * RUNS)
    else:
        values = descriptor.load([row, k if FORMAT is None else k // 2])
    if FORMAT is not None:
        values = decode_pairs(values, FORMAT, DTYPE, HOW.converter)
    return convert_exactly(values, DTYPE)
