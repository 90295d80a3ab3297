"""Plans for the portable product, which takes every call."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import torch

from fp8kit.blocks import ceil_div
from fp8kit.devices import Architecture, triton_release
from fp8kit.formats import FORMATS, dtype_name, find_format
from fp8kit.plans import tma_tiles
from fp8kit.plans.hopper_tiles import TOO_LONG_FOR_TMA
from fp8kit.plans.plan import Plan, Problem, ScaleStage, Tile
from fp8kit.plans.portable_cost import estimate_us
from fp8kit.plans.tiles import TILE_SETS, needs_more_registers
from fp8kit.plans.tuning import choice_of

LARGE_M, TALL_TILE = 1024, 128

# A short accumulator errs in proportion to the terms. In a result of very few elements the terms
# may happen to cancel in all of them, which leaves the error large beside the result.
_FEWEST_OUTPUTS = 16
MOST_ROWS_WITHOUT_COPIES, MOST_COPIED_BYTES = 64, 1 << 30
_MOST_SPLITS, _LEAST_K_IN_A_SPLIT = 16, 512


def plan_portable(problem: Problem, architecture: Architecture, allow_fp8_units: bool) -> Plan:
    plans = list(portable_plans(problem, architecture, allow_fp8_units))
    if any(map(_decodes_by_tma, plans)):
        plans = [plan for plan in plans if plan.tile and plan.tile.by_tma]  # the rest are slower
    return min(plans, key=lambda plan: estimate_us(problem, architecture, plan))


def portable_plans(
    problem: Problem, architecture: Architecture, allow_fp8_units: bool
) -> Iterator[Plan]:
    """Every plan worth weighing for a product of this size."""
    designs = dense_designs(problem, architecture, allow_fp8_units)
    plans = [plan for plan in designs if not plan.copied or _may_copy(problem, plan.copied)]
    tallest = max(2 * problem.m - 1, min(map(_height, plans)))
    plans = [plan for plan in plans if _height(plan) <= tallest]
    if problem.m >= LARGE_M and problem.n >= TALL_TILE:
        # Short tiles spend more instructions on loads than on products.
        tall = [plan for plan in plans if _height(plan) >= TALL_TILE]
        # Where only those that decode by TMA are tall, tuning files may name a short one.
        plans = plans if all(map(_decodes_by_tma, tall)) else tall
    for plan in plans:
        yield from _with_splits(plan, problem, architecture.processors)


def dense_designs(
    problem: Problem, architecture: Architecture, allow_fp8_units: bool
) -> list[Plan]:
    """`portable_designs`, with those that load by TMA in the place of any of the same size."""
    designs = portable_designs(problem, architecture, allow_fp8_units)
    first, lanes = designs[0], TILE_SETS[architecture.family].lanes
    is_16_bit = first.operand_dtype in (torch.float16, torch.bfloat16)
    if architecture.family != "hopper" or not is_16_bit or max(problem[:3]) >= TOO_LONG_FOR_TMA:
        return designs
    why_not = why_not_fp8_units(problem, architecture, allow_fp8_units)
    by_tma = [
        replace(
            first,
            reason=_reason(problem, architecture, why_not, first.operand_dtype, copied),
            tile=tile,
            copied=copied,
        )
        for tile, copied in _tma_choices(problem, first.scale_stage)
        if _can_take(problem, tile, False, lanes)
    ]
    replaced = set(map(choice_of, by_tma))
    return [plan for plan in designs if choice_of(plan) not in replaced] + by_tma


def _tma_choices(problem: Problem, scale_stage: ScaleStage) -> Iterator[tuple[Tile, str]]:
    """Each tile, with the operands that are copied for it."""
    a, b = problem.a, problem.b
    has_codes = a.dtype in FORMATS
    if b.dtype not in FORMATS or not (has_codes or a.aligned):
        return
    kinds = {FORMATS[side.dtype].kind for side in (a, b) if side.dtype in FORMATS}
    if a.aligned and b.aligned and kinds == {"e4m3"}:
        for tile in list(tma_tiles.DECODING[scale_stage])[: -1 if has_codes else None]:
            # Triton cannot lay out a preshuffled `a` for both TMA and the product.
            if not (has_codes and (a.preshuffled or tile.m > MOST_ROWS_WITHOUT_COPIES)):
                yield tile, ""
            if has_codes and tile.m >= MOST_ROWS_WITHOUT_COPIES:
                yield tile, "a"
    for tile in tma_tiles.SIXTEEN_BIT[scale_stage]:
        yield tile, "ab" if has_codes else "b"


def portable_designs(
    problem: Problem, architecture: Architecture, allow_fp8_units: bool
) -> list[Plan]:
    """A plan for each tile that can take operands of this kind, whatever M is."""
    tiles, depths = TILE_SETS[architecture.family], problem.block_depths
    if any(depth % tiles.shallow.k for depth in depths):
        reason = (
            f"scales change every {min(depths)} elements of K, off the 32-element steps of "
            "the matrix units, so operands are dequantised to float32, which is much slower"
        )
        tile = tiles.float32
        if architecture.family in ("ampere", "ada"):
            tile = tile._replace(registers=255)  # with no limit named, ptxas may spill at 128
        elif architecture.family in ("rdna3", "rdna4") and needs_more_registers():
            tile = tile._replace(stages=1)
        return [Plan("portable", False, reason, "tiled", tile, 1, "element", torch.float32)]

    scale_stage: ScaleStage = "step" if depths else "epilogue"
    why_not = why_not_fp8_units(problem, architecture, allow_fp8_units)
    dtype = None if why_not is None else decoded_dtype(problem, architecture)

    aligned = problem.a.aligned and problem.b.aligned
    are_mx = problem.a.microscaled and problem.b.microscaled
    if are_mx and aligned and architecture.scaled_mma and dtype is None:
        reason = f"{architecture.name} multiplies MXFP8 with its scaled matrix instructions"
        return [
            Plan("portable", True, reason, "tiled", tile, 1, "instruction") for tile in tiles.scaled
        ]

    def plan(tile: Tile, copied: str = "") -> Plan:
        reason = _reason(problem, architecture, why_not, dtype, copied)
        if copied and depths and architecture.family == "cdna2" and needs_more_registers():
            tile = tile._replace(warps=8)
        return Plan("portable", dtype is None, reason, "tiled", tile, 1, scale_stage, dtype, copied)

    def plans(choices: tuple[Tile, ...], copied: str = "") -> list[Plan]:
        decodes = dtype is not None and not copied
        return [
            plan(tile, copied) for tile in choices if _can_take(problem, tile, decodes, tiles.lanes)
        ]

    if dtype == torch.float32:
        return [plan(tiles.float32)]
    if problem.b.dtype not in FORMATS:  # the gradient of a weight whose input was not quantised
        return plans(tiles.sixteen_bit[:1]) or [plan(tiles.shallow)]
    direct = plans(tiles.fp8 if dtype is None else tiles.decoding) if aligned else []
    shallow = tiles.shallow
    if architecture.family == "cdna4" and aligned and dtype is None:
        shallow = shallow._replace(stages=1)  # Triton 3.9's pipeline loads it 4 bytes at a time
    designs = direct or [plan(shallow)]
    if dtype is not None and problem.a.dtype in FORMATS:
        designs += plans(tiles.sixteen_bit, "ab")
        if aligned:
            designs += plans(tiles.copying_a, "a") + plans(tiles.copying_b, "b")
    elif dtype is not None and problem.a.aligned:
        designs += plans(tiles.sixteen_bit, "b")
    return designs


def why_not_fp8_units(
    problem: Problem, architecture: Architecture, allow_fp8_units: bool
) -> str | None:
    """Why fp8kit's kernels cannot give these operands to the FP8 units, or None if they can."""
    why_not = why_not_fp8_operands(problem, architecture, allow_fp8_units)
    since = architecture.fp8_since_triton
    if why_not is None and since is not None and triton_release() < since:
        return f"Triton before {since[0]}.{since[1]} does not use {architecture.name}'s FP8 units"
    return why_not


def why_not_fp8_operands(
    problem: Problem, architecture: Architecture, allow_fp8_units: bool
) -> str | None:
    """Why the FP8 units are not given these operands, by fp8kit or by the vendor's library."""
    if problem.a.dtype not in FORMATS:
        return f"the activations stay in {dtype_name(problem.a.dtype)}"
    if not allow_fp8_units:
        return "FP8 units are switched off"
    if not architecture.fp8_units:
        return f"{architecture.name} has no FP8 units that fp8kit knows of"
    for side in (problem.a, problem.b):
        fmt = FORMATS[side.dtype]
        if fmt.fnuz != architecture.fnuz:
            own = find_format(fmt.kind, architecture.fnuz).dtype
            return (
                f"the FP8 units of {architecture.name} do not read {dtype_name(side.dtype)} "
                f"(16-bit ones have half their peak rate; to_format({own}) converts it once)"
            )
    if problem.a.dtype != problem.b.dtype and architecture.is_amd:
        # On CDNA it exchanges the two types, which gives wrong numbers; on RDNA it fails.
        return "Triton 3.6 miscompiles E4M3 by E5M2 for AMD's FP8 units"
    if architecture.short_accumulator and 0 < problem.m * problem.n < _FEWEST_OUTPUTS:
        return f"the FP8 units could miss the error bound on fewer than {_FEWEST_OUTPUTS} outputs"
    return None


def _can_take(problem: Problem, tile: Tile, decodes: bool, lanes: int) -> bool:
    if any(depth % tile.k for depth in problem.block_depths):
        return False
    return tile.m * tile.n <= _most_sums(problem, tile, decodes) * tile.warps * lanes


def _most_sums(problem: Problem, tile: Tile, decodes: bool) -> int:
    """How many totals a thread can hold without spilling registers."""
    if problem.block_depths:  # a step's own sums lie beside them
        scale_for_each_column = (problem.b.block_rows or tile.n) % tile.n != 0
        return 32 if decodes or scale_for_each_column else 64
    return 64 if problem.n % 16 else 128  # in unaligned rows each result needs its own address


def decoded_dtype(problem: Problem, architecture: Architecture) -> torch.dtype:
    formats = [FORMATS[side.dtype] for side in (problem.a, problem.b) if side.dtype in FORMATS]
    # The smallest E5M2 values are subnormal in float16, and normal in the wider types.
    unsafe = architecture.flushes_subnormals and any(fmt.kind == "e5m2" for fmt in formats)
    if problem.a.dtype in FORMATS:
        return torch.bfloat16 if unsafe else torch.float16
    return torch.float32 if unsafe and problem.a.dtype == torch.float16 else problem.a.dtype


def units_reason(
    architecture: Architecture, why_not: str | None, dtype: torch.dtype | None, place: str
) -> str:
    """Which units multiply. `dtype` is what codes are decoded to, and `place` is where."""
    if dtype is None:
        return f"{architecture.name} multiplies these formats on its FP8 units"
    return f"{why_not}, so FP8 codes are decoded to {dtype_name(dtype)} {place}"


def _reason(
    problem: Problem,
    architecture: Architecture,
    why_not: str | None,
    dtype: torch.dtype | None,
    copied: str,
) -> str:
    place = f"once, in a copy of {' and of '.join(copied)}" if copied else "in registers"
    reason = units_reason(architecture, why_not, dtype, place)
    if not (copied or (problem.a.aligned and problem.b.aligned)):
        reason += "; unaligned operands are read an element at a time, which is slower"
    return reason


def _height(plan: Plan) -> int:
    assert plan.tile is not None
    return plan.tile.m


def _decodes_by_tma(plan: Plan) -> bool:
    return plan.tile is not None and plan.tile.by_tma and "b" not in plan.copied


def _may_copy(problem: Problem, copied: str) -> bool:
    rows = problem.m * ("a" in copied) + problem.n * ("b" in copied)
    return problem.m > MOST_ROWS_WITHOUT_COPIES and 2 * rows * problem.k <= MOST_COPIED_BYTES


def _with_splits(plan: Plan, problem: Problem, processors: int) -> Iterator[Plan]:
    """K is split only to fill processors that would be idle: in all tiles, or in the last wave."""
    assert plan.tile is not None
    tile, most = plan.tile, min(_MOST_SPLITS, problem.k // _LEAST_K_IN_A_SPLIT)
    across = max(1, ceil_div(problem.n, tile.n))
    tiles = max(1, ceil_div(problem.m, tile.m)) * across
    counts = {max(1, min(waves * processors // tiles, most)) for waves in (0, 1, 2, 4)}
    for splits in sorted(counts):
        yield replace(plan, splits=splits)

    whole_rows = tiles // processors * processors // across
    tiles_left = tiles - whole_rows * across
    if whole_rows and tiles_left and whole_rows * tile.m % (problem.a.block_rows or 1) == 0:
        splits = min(processors // tiles_left, most)
        if splits > 1:
            yield replace(plan, splits=splits, unsplit_rows=whole_rows * tile.m)
