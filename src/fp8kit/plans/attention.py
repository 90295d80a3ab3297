"""Plans for attention over a prompt and over a paged cache. Only Hopper's have been timed."""

from __future__ import annotations

import functools
from collections.abc import Iterable

import torch

from fp8kit.blocks import ceil_div, next_power_of_two
from fp8kit.devices import Architecture
from fp8kit.formats import find_format
from fp8kit.plans.gemm import PlanContext, plan_reference
from fp8kit.plans.plan import OperandLayout, Plan, Problem, Tile
from fp8kit.plans.portable import units_reason, why_not_fp8_units
from fp8kit.plans.selection import Preference, select_backend
from fp8kit.plans.tiles import TILE_SETS, needs_more_registers
from fp8kit.plans.tuning import Subject

MOST_HEAD_SIZE = 256
FEWEST_KEYS_IN_A_SPLIT, FEW_SPLITS = 128, 8

_OCCUPANCIES = (16, 8, 32)
_LONG_SPLIT, _MOST_LONG_SPLITS = 8192, 8
_COMMON_SIZES = (64, 128)
# Queries, keys and warps of the tiles that tuning may choose for such heads. None of them spills.
_OTHER_PROMPT_TILES = {
    "ampere": ((128, 32, 8),),
    "ada": ((128, 64, 8),),
    "blackwell": ((128, 128, 8),),
    "cdna2": ((128, 32, 4),),
    "cdna3": ((128, 32, 4), (128, 64, 8)),
    "cdna4": ((128, 32, 8), (128, 64, 8)),
    "rdna3": ((128, 16, 8),),
    "rdna4": ((128, 16, 8), (128, 32, 8)),
}
_OTHER_PAGED_TILES = dict.fromkeys(("cdna2", "cdna3", "cdna4"), ((16, 32, 2), (16, 128, 4)))
_WIDE_QUANTIZERS = (("ampere", "k"), ("blackwell", "v"))  # which spill with fewer threads


def attention_backend(architecture: Architecture, preference: Preference) -> str:
    backend = select_backend(architecture, preference)
    if preference.backend == "vendor":
        raise ValueError("backend 'vendor' cannot serve attention: it has dense products only.")
    return backend


def padded_size(head_size: int) -> int:
    return max(32, next_power_of_two(head_size))


@functools.lru_cache(maxsize=1024)
def plan_attention(depth: int, width: int, is_capped: bool, context: PlanContext) -> Plan:
    """For keys of `depth` and values of `width`. A tile is queries by keys by columns of values."""
    if attention_backend(*context[:2]) == "reference":
        return plan_reference(context.preference)
    sizes = padded_size(depth), padded_size(width)
    plans = attention_candidates(*sizes, is_capped, context)
    return context.tuning.choose(Subject("attention", sizes), plans[0], plans)


def attention_candidates(
    depth: int, width: int, is_capped: bool, context: PlanContext
) -> list[Plan]:
    """For padded sizes. The first is the usual one."""
    architecture, preference = context[:2]
    side = OperandLayout(find_format("e4m3", architecture.fnuz).dtype, None, None, True)
    why_not = why_not_fp8_units(Problem(0, 0, 0, side, side), architecture, preference.fp8_units)
    dtype = None if why_not is None else torch.float16
    reason = units_reason(architecture, why_not, dtype, "once, in copies")
    tiles = [_prompt_tile(architecture, depth, width, dtype is None)]
    has_registers = depth in _COMMON_SIZES and width in _COMMON_SIZES and not is_capped
    if has_registers and (dtype is None) == architecture.fp8_units:
        tiles += _reshaped(tiles[0], _OTHER_PROMPT_TILES.get(architecture.family, ()))
    plans = [
        Plan("portable", dtype is None, reason, "prompt", tile, operand_dtype=dtype)
        for tile in tiles
    ]
    if attention_backend(architecture, preference) == "hopper" and dtype is None and has_registers:
        return [Plan("hopper", True, reason, "prompt", Tile(128, 128, width, 8, 4)), *plans]
    return plans


def _reshaped(tile: Tile, shapes: Iterable[tuple[int, int, int]]) -> list[Tile]:
    return [tile._replace(m=m, n=n, warps=warps) for m, n, warps in shapes]


def _prompt_tile(architecture: Architecture, depth: int, width: int, fp8_units: bool) -> Tile:
    family, is_cramped = architecture.family, depth > 128 and needs_more_registers()
    if not architecture.gpu:
        return Tile(128, 128, width, 4, 1)
    if family == "blackwell":
        return Tile(128, 64, min(width, 128), 8, 2)
    if family in ("rdna3", "unknown"):  # which hold each operand twice over in their registers
        return Tile(64 if depth <= 128 else 32, 16, min(width, 128), 8 if is_cramped else 4, 1)
    if family == "hopper" and fp8_units and depth > 128:
        return Tile(64, 64, min(width, 128), 4, 3)
    keys = 64 if fp8_units and depth <= 128 else 32
    keys //= 2 if family == "rdna4" else 1
    return Tile(64, keys, min(width, 128), 4, 1 if family == "cdna4" and is_cramped else 2)


def preparing_warps(architecture: Architecture, row_bytes: int, operand: str) -> int:
    """For the quantiser of "q", "k" or "v". With more, NVIDIA's threads would lack registers."""
    is_wide = architecture.is_amd or (architecture.family, operand) in _WIDE_QUANTIZERS
    threads = min(max(128, row_bytes), 512 if is_wide else 256)
    return threads // TILE_SETS[architecture.family].lanes


@functools.lru_cache(maxsize=1024)
def plan_paged_attention(rows: int, size: int, is_light: bool, context: PlanContext) -> Plan:
    """`rows` queries read each head of the cache, whose keys and values are at most `size` wide.

    The call `is_light` on registers if it has one token, and all its loads are whole runs.
    """
    if attention_backend(*context[:2]) == "reference":
        return plan_reference(context.preference)
    sizes = rows, padded_size(size)
    plans = paged_candidates(*sizes, is_light, context.architecture)
    return context.tuning.choose(Subject("paged_attention", sizes), plans[0], plans)


def paged_candidates(
    rows: int, size: int, is_light: bool, architecture: Architecture
) -> list[Plan]:
    """For a padded size. The first is the usual one."""
    reason = "its time goes into reading the cache, so queries and weights keep 16 bits"
    tiles = [_paged_tile(architecture, rows, size, is_light)]
    if is_light and size in _COMMON_SIZES:
        tiles += _reshaped(tiles[0], _OTHER_PAGED_TILES.get(architecture.family, ()))
    return [
        Plan("portable", False, reason, "paged", tile, operand_dtype=torch.float16, occupancy=warps)
        for tile in tiles
        for warps in _OCCUPANCIES
    ]


def _paged_tile(architecture: Architecture, rows: int, size: int, is_light: bool) -> Tile:
    if not architecture.gpu:
        return Tile(16, 128, size, 4, 1)
    if architecture.family in ("rdna3", "unknown") and size > 128:
        return Tile(4, 16, size, 16, 1)  # on the vector units: the matrix instruction would spill
    if architecture.family in ("rdna3", "unknown") and needs_more_registers():
        return Tile(16, 16, size, 4, 1)
    if architecture.family in ("rdna3", "rdna4", "unknown"):
        return Tile(16, 16, size, 4 if size <= 128 else 8, 1, swapped=True)
    if architecture.is_amd:
        return Tile(16, 64 if size <= 128 else 32, size, 4, 2, swapped=True)
    height = 8 if rows <= 8 or size > 128 else 16 if rows <= 16 else 32
    keys = 64 if is_light and size <= 128 and height < 32 else 32
    are_four = (height, keys) == (8, 64) and architecture.exact_convert  # programs on a processor
    are_four &= not (architecture.family == "blackwell" and needs_more_registers())
    return Tile(height, keys, size, 4, 3, registers=128 if are_four else 255)


@functools.lru_cache(maxsize=4096)
def key_splits(programs: int, most_keys: int, plan: Plan, processors: int) -> int:
    """Into how many parts each sequence's keys go, where `programs` would each read them all."""
    assert plan.tile is not None
    filling = plan.occupancy * processors // plan.tile.warps // programs
    # Lengths stay on the device, and one long sequence must not hold up a batch of short ones.
    wanted = max(filling, min(ceil_div(most_keys, _LONG_SPLIT), _MOST_LONG_SPLITS))
    return max(1, min(wanted, ceil_div(most_keys, FEWEST_KEYS_IN_A_SPLIT)))


def plan_join(are_few: bool) -> Tile:
    """Splits by columns. Few splits come with many rows, so there one warp takes a whole row."""
    return Tile(FEW_SPLITS, 128, 0, 1, 1) if are_few else Tile(64, 32, 0, 4, 1)
