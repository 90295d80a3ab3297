"""Plans for the portable product, which takes every call."""

from __future__ import annotations

import torch

from fp8kit.blocks import ceil_div
from fp8kit.devices import Architecture
from fp8kit.formats import FORMATS, dtype_name
from fp8kit.plans.plan import Plan, Product, Scaling, Tile

# Deepest first. Sums leave the FP8 units every 128 of K, and their instructions are 32 deep.
_STEP_DEPTHS = (128, 64, 32)
# A short accumulator errs in proportion to the terms. In a result of very few elements the terms
# may happen to cancel in all of them, which leaves the error large beside the result.
_FEWEST_OUTPUTS = 16
_FLOAT32_TILE = Tile(64, 64, 32, warps=8, stages=2)


def plan_portable(product: Product, architecture: Architecture, allow_fp8_units: bool) -> Plan:
    block_depths = product.block_depths
    steps = [step for step in _STEP_DEPTHS if all(depth % step == 0 for depth in block_depths)]
    if not steps:
        reason = (
            f"scales change every {min(block_depths)} elements of K, off the 32-element steps of "
            "the matrix units, so operands are dequantised to float32, which is much slower"
        )
        return Plan("portable", False, reason, "tiled", _FLOAT32_TILE, 1, "element", torch.float32)

    scaling: Scaling = "step" if block_depths else "epilogue"
    obstacle = fp8_units_obstacle(product, architecture, allow_fp8_units)
    if obstacle is None:
        tile = _tile(product, architecture, steps[0])
        reason = f"{architecture.name} multiplies these formats on its FP8 units"
        return Plan("portable", True, reason, "tiled", tile, 1, scaling)

    dtype = torch.float16 if product.a.dtype in FORMATS else product.a.dtype
    tile = _FLOAT32_TILE
    if dtype != torch.float32:
        tile = _tile(product, architecture, min(steps[0], 64))
    reason = f"{obstacle}, so FP8 codes are decoded to {dtype_name(dtype)} in registers"
    return Plan("portable", False, reason, "tiled", tile, 1, scaling, dtype)


def fp8_units_obstacle(
    product: Product, architecture: Architecture, allow_fp8_units: bool
) -> str | None:
    """Why the FP8 units cannot take these operands, or None if they can."""
    if product.a.dtype not in FORMATS:
        return f"the activations stay in {dtype_name(product.a.dtype)}"
    if not allow_fp8_units:
        return "FP8 units are switched off"
    if not architecture.fp8_units:
        return f"{architecture.name} has no FP8 units that fp8kit knows of"
    for side in (product.a, product.b):
        if FORMATS[side.dtype].fnuz != architecture.fnuz:
            return f"the FP8 units of {architecture.name} do not read {dtype_name(side.dtype)}"
    if architecture.short_accumulator and 0 < product.m * product.n < _FEWEST_OUTPUTS:
        return f"the FP8 units could miss the error bound on fewer than {_FEWEST_OUTPUTS} outputs"
    return None


def _tile(product: Product, architecture: Architecture, depth: int) -> Tile:
    # Two stages of the large tile fill the 64 KiB of shared memory that most AMD cards have.
    stages = 3 if architecture.name.startswith("sm") else 2
    if not (product.a.aligned and product.b.aligned):
        # Byte loads need an address each, so a deep tile would run out of registers.
        return Tile(64, 64, 32, warps=4, stages=2)
    if 2 * ceil_div(product.m, 128) * ceil_div(product.n, 128) > architecture.processors:
        return Tile(128, 128, depth, warps=8, stages=stages)
    # Below 64 rows Triton leaves Hopper's FP8 units for 16-bit ones without saying so.
    return Tile(64, 64, depth, warps=4, stages=stages)
