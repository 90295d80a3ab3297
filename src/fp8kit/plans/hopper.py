"""Plans for the two Hopper kernels."""

from __future__ import annotations

from fp8kit.devices import Architecture
from fp8kit.plans.plan import Plan, Product, Tile

STEP = 128
SLAB = 64


def hopper_obstacle(product: Product) -> str | None:
    """Why neither Hopper kernel takes operands that the FP8 units could, or None if one does."""
    if product.k == 0:
        return "K is 0"
    if not (product.a.aligned and product.b.aligned):
        return "K is not contiguous, or K or a row's address is no multiple of 16"
    if max(product.m, product.n, product.k) >= 2**31 - 2**16:
        return "a dimension is too long for 32-bit tile coordinates"
    if any(depth % STEP for depth in product.block_depths):
        return f"scales change along K at no multiple of {STEP}"
    if product.block_depths and (product.b.block_rows or STEP) % STEP:
        return f"scales change along K, and those of b cover no multiple of {STEP} rows"
    return None


def plan_hopper(product: Product, architecture: Architecture) -> Plan:
    scaling = "step" if product.block_depths else "epilogue"
    if product.m <= 64:
        return Plan("hopper", True, "", "skinny", Tile(16, 64, 256, 4, 4), 2, scaling)
    return Plan("hopper", True, "", "persistent", Tile(128, 128, 128, 8, 5), 1, scaling)
