"""Plans for attention over a prompt and over a paged cache. Only Hopper's have been timed."""

from __future__ import annotations

import functools

import torch

from fp8kit.blocks import ceil_div, next_power_of_two
from fp8kit.devices import Architecture
from fp8kit.formats import find_format
from fp8kit.plans.gemm import plan_reference
from fp8kit.plans.plan import OperandLayout, Plan, Problem, Tile
from fp8kit.plans.portable import units_reason, why_not_fp8_units
from fp8kit.plans.selection import Preference, select_backend
from fp8kit.plans.tiles import TILE_SETS

MOST_HEAD_SIZE = 256
FEWEST_KEYS_IN_A_SPLIT, FEW_SPLITS = 128, 8

_WARPS_AT_ONCE = 16  # on a processor
_LONG_SPLIT, _MOST_LONG_SPLITS = 8192, 8
_HOPPER_SIZES = (64, 128)
_WIDE_QUANTIZERS = (("ampere", "k"), ("blackwell", "v"))  # which spill with fewer threads


def padded_size(head_size: int) -> int:
    return max(32, next_power_of_two(head_size))


@functools.lru_cache(maxsize=1024)
def plan_attention(
    depth: int, width: int, is_capped: bool, architecture: Architecture, preference: Preference
) -> Plan:
    """For keys of `depth` and values of `width`. A tile is queries by keys by columns of values."""
    backend = _backend(architecture, preference)
    if backend == "reference":
        return plan_reference(preference)
    side = OperandLayout(find_format("e4m3", architecture.fnuz).dtype, None, None, True)
    why_not = why_not_fp8_units(Problem(0, 0, 0, side, side), architecture, preference.fp8_units)
    dtype = None if why_not is None else torch.float16
    reason = units_reason(architecture, why_not, dtype, "once, in copies")
    depth, width = padded_size(depth), padded_size(width)
    has_registers = depth in _HOPPER_SIZES and width in _HOPPER_SIZES and not is_capped
    if backend == "hopper" and dtype is None and has_registers:
        return Plan("hopper", True, reason, "prompt", Tile(128, 128, width, 8, 4))
    tile = _prompt_tile(architecture, depth, width, dtype is None)
    return Plan("portable", dtype is None, reason, "prompt", tile, operand_dtype=dtype)


def _prompt_tile(architecture: Architecture, depth: int, width: int, fp8_units: bool) -> Tile:
    family = architecture.family
    if not architecture.gpu:
        return Tile(128, 128, width, 4, 1)
    if family == "blackwell":
        return Tile(128, 64, min(width, 128), 8, 2)
    if family in ("rdna3", "unknown"):  # which hold each operand twice over in their registers
        return Tile(64 if depth <= 128 else 32, 16, min(width, 128), 4, 1)
    if family == "hopper" and fp8_units and depth > 128:
        return Tile(64, 64, min(width, 128), 4, 3)
    keys = 64 if fp8_units and depth <= 128 else 32
    keys //= 2 if family == "rdna4" else 1
    return Tile(64, keys, min(width, 128), 4, 2)


def preparing_warps(architecture: Architecture, row_bytes: int, operand: str) -> int:
    """For the quantiser of "q", "k" or "v". With more, NVIDIA's threads would lack registers."""
    is_wide = architecture.is_amd or (architecture.family, operand) in _WIDE_QUANTIZERS
    threads = min(max(128, row_bytes), 512 if is_wide else 256)
    return threads // TILE_SETS[architecture.family].lanes


@functools.lru_cache(maxsize=1024)
def plan_paged_attention(
    rows: int, size: int, is_light: bool, architecture: Architecture, preference: Preference
) -> Plan:
    """`rows` queries read each head of the cache, whose keys and values are at most `size` wide.

    The call `is_light` on registers if it has one token, and all its loads are whole runs.
    """
    if _backend(architecture, preference) == "reference":
        return plan_reference(preference)
    reason = "its time goes into reading the cache, so queries and weights keep 16 bits"
    tile = _paged_tile(architecture, rows, padded_size(size), is_light)
    return Plan("portable", False, reason, "paged", tile, operand_dtype=torch.float16)


def _paged_tile(architecture: Architecture, rows: int, size: int, is_light: bool) -> Tile:
    if not architecture.gpu:
        return Tile(16, 128, size, 4, 1)
    if architecture.family in ("rdna3", "unknown") and size > 128:
        return Tile(4, 16, size, 8, 1)  # on the vector units: the matrix instruction would spill
    if architecture.family in ("rdna3", "rdna4", "unknown"):
        return Tile(16, 16, size, 4 if size <= 128 else 8, 1, swapped=True)
    if architecture.is_amd:
        return Tile(16, 64 if size <= 128 else 32, size, 4, 2, swapped=True)
    height = 8 if rows <= 8 or size > 128 else 16 if rows <= 16 else 32
    keys = 64 if is_light and size <= 128 and height < 32 else 32
    are_four = (height, keys) == (8, 64) and architecture.exact_convert  # programs on a processor
    return Tile(height, keys, size, 4, 3, registers=128 if are_four else 255)


@functools.lru_cache(maxsize=4096)
def key_splits(programs: int, most_keys: int, warps: int, processors: int) -> int:
    """Into how many parts each sequence's keys go, where `programs` would each read them all."""
    filling = _WARPS_AT_ONCE * processors // warps // programs
    # Lengths stay on the device, and one long sequence must not hold up a batch of short ones.
    wanted = max(filling, min(ceil_div(most_keys, _LONG_SPLIT), _MOST_LONG_SPLITS))
    return max(1, min(wanted, ceil_div(most_keys, FEWEST_KEYS_IN_A_SPLIT)))


def plan_join(are_few: bool) -> Tile:
    """Splits by columns. Few splits come with many rows, so there one warp takes a whole row."""
    return Tile(FEW_SPLITS, 128, 0, 1, 1) if are_few else Tile(64, 32, 0, 4, 1)


def _backend(architecture: Architecture, preference: Preference) -> str:
    backend = select_backend(architecture, preference)
    if preference.backend == "vendor":
        raise ValueError("backend 'vendor' cannot serve attention: it has dense products only.")
    return backend
