"""The settings that every tiled product needs, to get the most from a card's matrix units."""

from typing import Any

import triton
import triton.language as tl

from fp8kit.backends.portable.parts.dependent_launch import launch_options
from fp8kit.devices import Architecture
from fp8kit.plans.plan import Tile

LARGE_TILE = 128 * 128


def sum_limit(architecture: Architecture, depth: int) -> int | None:
    """A limit keeps Triton from folding a step's float32 addition back into the dot.

    On sm90 its default does that too, and a limit would make it wait after every instruction.
    """
    return None if architecture.family == "hopper" else depth


@triton.jit
def finished(sums):
    """A use of a dot's result that costs nothing, so that Triton waits for the dot in this step.

    Hopper's products read a left operand from its registers while the program runs on. If they are
    still in flight in the next step, ptxas before CUDA 13.3 lets that step overwrite the operand.
    """
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [sums], tl.float32, True, 1)


def register_limit(architecture: Architecture, registers: int) -> dict[str, Any]:
    """Without one, ptxas may spill a few bytes to fit one more program on a processor."""
    return {} if architecture.is_amd or not architecture.gpu else {"maxnreg": registers}


def gemm_options(tile: Tile, architecture: Architecture, crowded: bool = False) -> dict[str, Any]:
    """A `crowded` kernel needs as many registers for any tile as a product does for a large one."""
    options = {"num_warps": tile.warps, "num_stages": tile.stages, "enable_fp_fusion": True}
    if tile.registers:
        options["maxnreg"] = tile.registers
    if architecture.family.startswith("cdna"):
        options["matrix_instr_nonkdim"] = 16  # the shape that AMD's own tuned kernels use
        if crowded or tile.m * tile.n >= LARGE_TILE:
            options["waves_per_eu"] = 2  # or LLVM takes so many registers that one wave runs alone
    return options | launch_options(architecture.dependent_launch)
