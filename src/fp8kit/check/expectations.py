"""What a compiled kernel must look like. These rules catch cliffs; they cannot rank kernels.

A kernel fails if it

1. does not use its family's matrix instruction;
2. spills registers, needs more shared memory than the card has, or on sm90 overwrites registers
   that a product in flight may still be reading, as ptxas can before CUDA 13.3;
3. loads aligned operands fewer than 16 bytes at a time;
4. on gfx942, gfx950 and gfx12, has more than 8 instructions for each matrix instruction in a
   row-scaled loop for M of 1024 or more, or more than 16 vector instructions for each element in
   the rowwise quantiser.

The float32 path for very narrow blocks and convolutions in narrow groups are held to the second
rule only, the logits and attention to the first two, and other convolutions to the first three.

The results are contiguous. With a transposed or unaligned `out=`, the largest NVIDIA tiles spill a
little while they store. So do a few unusual shapes of the logits and of attention.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch

from fp8kit.devices import Architecture
from fp8kit.plans.plan import Plan, Problem
from fp8kit.plans.portable import TALL_TILE
from fp8kit.plans.tiles import TILE_SETS

if TYPE_CHECKING:
    from fp8kit.check.assembly import KernelFacts

MOST_INSTRUCTIONS_FOR_A_PRODUCT = 8
MOST_INSTRUCTIONS_FOR_AN_ELEMENT = 16

_MFMA_16_BIT, _WMMA_16_BIT = r"v_mfma_f32_\w+_?b?f16", r"v_wmma_f32_\w+_b?f16"
# For each family, the matrix instruction for FP8 operands, and for 16-bit ones.
_INSTRUCTIONS = {
    "ampere": (None, r"HMMA"),
    "ada": (r"QMMA", r"HMMA"),
    "hopper": (r"QGMMA", r"HGMMA"),
    "blackwell": (r"UTCQMMA", r"UTCHMMA|HMMA"),
    "cdna2": (None, _MFMA_16_BIT),
    "cdna3": (r"v_mfma_f32_\w+_(fp8|bf8)_(fp8|bf8)", _MFMA_16_BIT),
    "cdna4": (r"v_mfma_\w+_f8f6f4", _MFMA_16_BIT),
    "rdna3": (None, _WMMA_16_BIT),
    "rdna4": (r"v_wmma_f32_\w+_(fp8|bf8)_(fp8|bf8)", _WMMA_16_BIT),
}
_SCALED_INSTRUCTIONS = {
    "ada": r"QMMA\.SF",
    "blackwell": r"UTCQMMA.*block_scale",
    "cdna4": r"v_mfma_scale_",
}
_COUNTED_FAMILIES = ("cdna3", "cdna4", "rdna4")


def resource_faults(facts: KernelFacts, architecture: Architecture) -> Iterator[str]:
    if facts.spilled_bytes:
        yield f"spills {facts.spilled_bytes} bytes"
    if facts.racing_writes:
        yield "overwrites registers that a product may still be reading"
    if facts.shared_bytes > architecture.shared_kib * 1024:  # the compiler does not check this
        yield f"needs more than the card's {architecture.shared_kib} KiB of shared memory"


def quantizer_faults(element_instructions: float, architecture: Architecture) -> Iterator[str]:
    if architecture.fp8_units and element_instructions > MOST_INSTRUCTIONS_FOR_AN_ELEMENT:
        yield f"has more than {MOST_INSTRUCTIONS_FOR_AN_ELEMENT} vector instructions for an element"


def instruction_faults(facts: KernelFacts, architecture: Architecture, plan: Plan) -> Iterator[str]:
    expected = _expected_instruction(architecture, plan)
    found = facts.matrix_instructions
    if not found or not all(re.match(expected, name) for name in found):
        yield f"should multiply with {expected}"


def product_faults(
    facts: KernelFacts, architecture: Architecture, plan: Plan, problem: Problem
) -> Iterator[str]:
    assert plan.tile is not None
    if plan.operand_dtype == torch.float32 or plan.kernel == "direct":
        return  # these paths promise only the right answer
    yield from instruction_faults(facts, architecture, plan)
    aligned = (problem.a.aligned or "a" in plan.copied) and (
        problem.b.aligned or "b" in plan.copied
    )
    by_tma = plan.tile.by_tma or (plan.backend == "hopper" and plan.kernel != "skinny")
    if not aligned or by_tma:  # which fetches whole tiles
        return
    if not _loads_16_bytes(facts, architecture, plan, problem):
        yield "loads operands fewer than 16 bytes at a time"
    counted = plan.fp8_units and plan.scale_stage == "epilogue" and plan.tile.m >= TALL_TILE
    counted &= plan.kernel != "convolution"  # whose addresses take as many again
    most = MOST_INSTRUCTIONS_FOR_A_PRODUCT * facts.loop_products
    if counted and architecture.family in _COUNTED_FAMILIES and facts.loop_length > most:
        yield f"has more than {MOST_INSTRUCTIONS_FOR_A_PRODUCT} instructions for each product"


def _expected_instruction(architecture: Architecture, plan: Plan) -> str:
    assert plan.tile is not None
    family = architecture.family
    if plan.scale_stage == "instruction":
        return _SCALED_INSTRUCTIONS[family]
    if family == "cdna4" and plan.fp8_units and plan.kernel in ("attention", "prompt"):
        return r"v_mfma_\w+_(f8f6f4|fp8|bf8)"  # its two products differ in depth
    if family == "cdna4" and plan.tile.k < 128:
        family = "cdna3"  # the double-rate instruction is 128 deep
    fp8, sixteen_bit = _INSTRUCTIONS[family]
    return fp8 if plan.fp8_units and fp8 else sixteen_bit


def _loads_16_bytes(
    facts: KernelFacts, architecture: Architecture, plan: Plan, problem: Problem
) -> bool:
    """The loop's 16-byte loads must cover both tiles; any narrower ones are for scales or bias."""
    assert plan.tile is not None
    tile, widths = plan.tile, facts.loop_load_widths
    threads = tile.warps * TILE_SETS[architecture.family].lanes
    return 16 * widths.count(16) * threads >= plan.step_bytes(problem)
