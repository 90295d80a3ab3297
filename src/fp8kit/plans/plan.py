"""What a planner is told about a product, and what it answers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from fp8kit.blocks import Extent

# Where a kernel applies scales: once after the sum, to each step's partial sum, inside the matrix
# instruction, or, when blocks are narrower than any step, to each element before it is multiplied.
ScaleStage = Literal["epilogue", "step", "instruction", "element"]


class OperandLayout(NamedTuple):
    dtype: torch.dtype  # a format, or the type of unquantised activations
    block_rows: Extent
    block_cols: Extent
    aligned: bool  # K is contiguous, and K and every row's address are multiples of 16
    preshuffled: bool = False
    microscaled: bool = False  # E8M0 scales in blocks of (1, 32)


class Problem(NamedTuple):
    """`[m, k] @ [n, k].T`."""

    m: int
    n: int
    k: int
    a: OperandLayout
    b: OperandLayout
    out_dtype: torch.dtype = torch.bfloat16
    bias_dtype: torch.dtype | None = None
    dense: bool = True  # both operands' rows follow one another without gaps

    @property
    def block_depths(self) -> list[int]:
        """For each operand whose scale changes along K, how often it does."""
        return [side.block_cols for side in (self.a, self.b) if side.block_cols is not None]


class Tile(NamedTuple):
    """One program's share of the output, and how much of K it takes in a step."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    swapped: bool = False  # the weights fill the rows of the matrix instruction
    # K is reordered so that a decoded word is just what a thread of Hopper's instruction needs.
    interleaved: bool = False
    persistent: bool = False  # one program on each processor, where it writes 16-bit results
    registers: int | None = None  # at most, for each thread; without it ptxas chooses
    by_tma: bool = False  # it loads whole tiles through descriptors


@dataclass(frozen=True)
class Plan:
    """How a product runs. `backend`, `fp8_units` and `reason` are stable; the rest may change."""

    backend: str
    fp8_units: bool
    reason: str
    kernel: str
    tile: Tile | None = None
    splits: int = 1  # parts of K that are summed separately
    scale_stage: ScaleStage = "epilogue"
    operand_dtype: torch.dtype | None = None  # what operands are decoded to, if they are
    copied: str = ""  # which of "a" and "b" are first aligned, or decoded, in a copy
    unsplit_rows: int = 0  # leading rows whose tiles fill whole waves, and so need no split
    gathers: bool = False  # an experts' product reads its rows from the tokens, and needs no copy
    occupancy: int = 0  # the warps on a processor that paged attention splits its keys to reach

    def __str__(self) -> str:
        return f"{self.summary}: {self.reason}"

    def element_bytes(self, problem: Problem) -> tuple[int, int]:
        """Of `a` and of `b`, as the product's kernel reads them."""
        decoded = "" if self.fp8_units else self.copied
        return 2 if "a" in decoded else problem.a.dtype.itemsize, 2 if "b" in decoded else 1

    def step_bytes(self, problem: Problem) -> int:
        """What one program loads in a step."""
        assert self.tile is not None
        a_bytes, b_bytes = self.element_bytes(problem)
        return (self.tile.m * a_bytes + self.tile.n * b_bytes) * self.tile.k

    @property
    def summary(self) -> str:
        text = f"{self.backend} backend, {self.kernel} kernel"
        if self.tile is not None:
            text += f", tile {self.tile.m}x{self.tile.n}x{self.tile.k}"
        if self.copied:
            text += f", {' and '.join(self.copied)} copied"
        if self.gathers:
            text += ", gathering"
        if self.occupancy:
            text += f", {self.occupancy} warps a processor"
        if self.splits > 1:
            text += f", K split {self.splits} ways"
        if self.unsplit_rows:
            text += f" from row {self.unsplit_rows}"
        return text
