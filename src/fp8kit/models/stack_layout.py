"""How experts' matrices lie in one QTensor of [E, N, K], and keep their own scales."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.blocks import Block, block_extents
from fp8kit.devices import format_on
from fp8kit.ops.quantize.plain import quantize
from fp8kit.tensor import QTensor, empty_quantized


class StackLayout(NamedTuple):
    """Each expert has `parts` matrices along N, such as gate and up, scaled apart in `block`.

    Where no such block fits the stack, scales are repeated over a finer one, which loses nothing.
    """

    block: Block
    parts: int = 1

    def stack_block(self, shape: Sequence[int]) -> Block:
        part_rows = shape[1] // self.parts
        if self.block == "tensor":
            return "outer" if self.parts == 1 else "row"
        if self.block in ("row", "outer"):
            return "row"
        if self.parts == 1:
            return self.block
        rows, cols = self.block if isinstance(self.block, tuple) else (part_rows, 1)
        return math.gcd(rows, part_rows), cols

    def empty(
        self, shape: Sequence[int], dtype: torch.dtype, device: torch.device | str
    ) -> QTensor:
        return empty_quantized(shape, self.stack_block(shape), dtype, device)

    def write(self, stack: QTensor, expert: int, part: int, matrix: QTensor) -> None:
        data, scale = self._slices(stack, expert, part)
        if (matrix.shape, matrix.block, matrix.dtype) != (data.shape, self.block, data.dtype):
            raise ValueError(
                f"matrix must have shape {tuple(data.shape)}, block {self.block!r} and format "
                f"{data.dtype}; got {matrix}."
            )
        data.copy_(matrix.unshuffle().data)
        repeated = torch.atleast_2d(matrix.scale.float()).repeat_interleave(self._repeats(stack), 0)
        scale.copy_(repeated[: len(scale)])

    def read(self, stack: QTensor, expert: int, part: int) -> QTensor:
        """A view of what `write` was given."""
        data, scale = self._slices(stack, expert, part)
        return QTensor(data, scale[:: self._repeats(stack)], self.block)

    def quantize(
        self,
        weights: Tensor,
        dtype: torch.dtype | None,
        pow2: bool = False,
        device: torch.device | None = None,
    ) -> QTensor:
        """One matrix at a time, so that a large stack needs no large temporaries."""
        device = device or weights.device
        stack = self.empty(weights.shape, format_on(device, dtype).dtype, device)
        for expert, weight in enumerate([] if weights.is_meta else weights.detach()):
            for part, matrix in enumerate(weight.chunk(self.parts)):
                matrix = matrix.to(device).contiguous()
                codes = quantize(matrix, stack.dtype, block=self.block, pow2=pow2)
                self.write(stack, expert, part, codes)
        return stack

    def _slices(self, stack: QTensor, expert: int, part: int) -> tuple[Tensor, Tensor]:
        if stack.block != self.stack_block(stack.shape):
            raise ValueError(
                f"stack must have block {self.stack_block(stack.shape)!r} to hold {self.parts} "
                f"matrices of block {self.block!r} for each expert; got {stack}."
            )
        data, scale = stack.data.detach()[expert], stack.scale[expert]
        return data.chunk(self.parts)[part], scale.chunk(self.parts)[part]

    def _repeats(self, stack: QTensor) -> int:
        """How many rows of the stack's scales stand for one row of a matrix's."""
        part_rows = stack.shape[1] // self.parts
        own = block_extents(self.block, stack.shape[1:])[0] or part_rows
        return own // (block_extents(stack.block, stack.shape)[1] or part_rows)
