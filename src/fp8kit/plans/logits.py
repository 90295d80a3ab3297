"""Plans for MQA logits. Only Hopper's tiles have been timed; the rest are chosen from their code.

A tile's M counts heads, of as many queries as fit, and its N counts keys. The keys fill the rows of
the matrix instruction, so that the sum over heads stays within a few threads.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import torch

from fp8kit.blocks import ceil_div, next_power_of_two
from fp8kit.devices import Architecture
from fp8kit.plans.gemm import plan_reference
from fp8kit.plans.hopper_tiles import SLAB, STEP
from fp8kit.plans.plan import OperandLayout, Plan, Problem, Tile
from fp8kit.plans.portable import decoded_dtype, units_reason, why_not_fp8_units
from fp8kit.plans.selection import Preference, select_backend
from fp8kit.plans.tiles import needs_more_registers

_FEWEST_HEADS, _LEAST_DEPTH = 16, 32  # of any card's matrix instruction
_MOST_QUERIES, _MOST_KEPT_STEPS = 4, 2
# Page numbers need registers too, and a tile that lies in one of the usual pages needs just one.
_PAGED_HEADS, _PAGED_KEYS = 128, 64
_LEAST_SPAN, _MOST_SPAN = 256, 2048
_PROGRAMS_FOR_A_PROCESSOR = 8
# What a consumer of the Hopper kernel has the registers for.
_CONSUMER_HEADS, _CONSUMER_QUERIES, _MOST_HOPPER_HEADS = 256, 8, 128
_MOST_STREAMED_SPAN = {1: 4096, 2: 16384}  # by consumers; a prompt's windows differ less
_START_COST = 320  # keys that a program could score in the time that it takes to start
_WAVES_TRIED = 4
MOST_WEIGHED = 128  # sequences, whose lengths each program reads


class Scoring(NamedTuple):
    """`[sequences, queries, heads, depth]` against as many as `keys` for each sequence."""

    sequences: int
    queries: int
    heads: int
    depth: int
    keys: int
    query_dtype: torch.dtype
    key_dtype: torch.dtype
    paged: bool
    byte_loads: bool  # the queries or the keys are not aligned to words
    suits_tma: bool  # all are aligned to 16 bytes, and each tile of keys lies in one plain page


class _Tiles(NamedTuple):
    """The largest for each way of reading keys."""

    fp8: Tile
    decoding: Tile
    narrow: Tile  # for byte loads, which need registers


def _tile(heads: int, keys: int, depth: int, warps: int, stages: int) -> Tile:
    return Tile(heads, keys, depth, warps, stages, swapped=True)


_NVIDIA = _Tiles(_tile(128, 64, 128, 8, 3), _tile(128, 64, 128, 8, 3), _tile(64, 64, 32, 4, 2))
_CDNA = _Tiles(_tile(128, 128, 128, 4, 2), _tile(64, 64, 128, 4, 2), _tile(64, 64, 32, 4, 2))
_RDNA = _Tiles(_tile(128, 64, 128, 8, 2), _tile(128, 32, 128, 8, 2), _tile(64, 64, 32, 8, 2))
# Triton's interpreter, whose time goes by the step and hardly by its size.
_INTERPRETED = _tile(256, 256, 128, 4, 2)
_TILES = {
    "ampere": _NVIDIA,
    "ada": _NVIDIA,
    "hopper": _NVIDIA._replace(fp8=_tile(256, 64, 128, 4, 4)),
    "blackwell": _NVIDIA._replace(fp8=_tile(128, 128, 128, 8, 3)),
    "cdna2": _CDNA,
    "cdna3": _CDNA,
    "cdna4": _CDNA._replace(fp8=_tile(128, 64, 128, 4, 2)),
    "rdna3": _RDNA,
    "rdna4": _RDNA,
    "unknown": _RDNA,
    "cpu": _Tiles(_INTERPRETED, _INTERPRETED, _INTERPRETED),
}


def plan_logits(scoring: Scoring, architecture: Architecture, preference: Preference) -> Plan:
    backend = select_backend(architecture, preference)
    if backend == "reference":
        return plan_reference(preference)
    queries, keys = (
        OperandLayout(dtype, 1, None, True) for dtype in (scoring.query_dtype, scoring.key_dtype)
    )
    problem = Problem(
        scoring.sequences * scoring.queries, scoring.keys, scoring.depth, queries, keys
    )
    why_not = why_not_fp8_units(problem, architecture, preference.fp8_units)
    dtype = None if why_not is None else decoded_dtype(problem, architecture)
    # A sequence has the same few queries in every call, while a prompt may have any number.
    sharing = scoring.queries if scoring.paged else None
    fits_hopper = 0 < scoring.heads <= _MOST_HOPPER_HEADS and 0 < scoring.depth <= STEP
    if backend == "hopper" and why_not is None and scoring.suits_tma and fits_hopper:
        return _plan_hopper(scoring.heads, scoring.depth, sharing)
    return _plan(
        scoring.heads, scoring.depth, sharing, scoring.byte_loads, why_not, dtype, architecture
    )


@functools.lru_cache(maxsize=1024)
def _plan_hopper(heads: int, depth: int, queries: int | None) -> Plan:
    """For a prompt two consumers share each tile of keys, which halves the reads from L2."""
    together = min(next_power_of_two(queries or _CONSUMER_QUERIES), _CONSUMER_QUERIES)
    columns = min(_CONSUMER_HEADS, _padded_heads(heads) * together)
    consumers, stages = (2, 6) if queries is None else (1, 4 if columns == _CONSUMER_HEADS else 3)
    tile = _tile(consumers * columns, SLAB, _padded_depth(depth), 4 * consumers, stages)
    return Plan("hopper", True, "sm90 multiplies these formats on its FP8 units", "streamed", tile)


@functools.lru_cache(maxsize=1024)
def _plan(
    heads: int,
    depth: int,
    queries: int | None,
    byte_loads: bool,
    why_not: str | None,
    dtype: torch.dtype | None,
    architecture: Architecture,
) -> Plan:
    tiles = _TILES[architecture.family]
    tile = tiles.narrow if byte_loads else tiles.fp8 if dtype is None else tiles.decoding
    if depth > tile.k:  # a second step's sums or queries lie beside the first's
        tile = tile._replace(m=tile.m // 2, stages=min(tile.stages, 3))
        if architecture.family in ("rdna3", "unknown"):
            # It holds each operand twice over, so two kept steps would spill. These are not kept.
            tile = tile._replace(k=min(tile.k, 64))
    together = min(next_power_of_two(queries or _MOST_QUERIES), _MOST_QUERIES)
    tile = tile._replace(m=min(tile.m, _padded_heads(heads) * together))
    if queries is not None and architecture.gpu:
        # NVIDIA's pipeline gives half of its stages to the page numbers, which must come first.
        stages = tile.stages if architecture.is_amd else 2 * tile.stages - 1
        tile = tile._replace(m=min(tile.m, _PAGED_HEADS), n=min(tile.n, _PAGED_KEYS), stages=stages)
    tile = tile._replace(k=min(tile.k, _padded_depth(depth)))
    if architecture.family == "ampere" and needs_more_registers():
        tile = tile._replace(registers=255)  # with no limit named, ptxas spills at 128
    reason = units_reason(architecture, why_not, dtype, "in registers")
    return Plan("portable", dtype is None, reason, "logits", tile, operand_dtype=dtype)


def heads_in_tile(heads: int, tile: Tile) -> int:
    """Of one query. A query with more takes a launch for each such share."""
    return min(tile.m, _padded_heads(heads))


def kept_steps(depth: int, tile: Tile) -> int:
    """The tiles in which a program keeps its queries; none if they would be too many."""
    steps = ceil_div(depth, tile.k)
    return steps if steps <= _MOST_KEPT_STEPS else 0


def parts_of_window(blocks: int, keys: int, architecture: Architecture) -> int:
    """Among how many programs each block of queries shares its keys.

    Lengths stay on the device, so the bound on a share is what keeps a long sequence from
    outlasting the rest.
    """
    span = blocks * keys // (_PROGRAMS_FOR_A_PROCESSOR * architecture.processors)
    return max(1, ceil_div(keys, min(max(span, _LEAST_SPAN), _MOST_SPAN)))


def resident_programs(tile: Tile) -> int:
    """How many programs of the Hopper kernel an SM has the registers for."""
    return 1 if tile.warps > 4 else 2 if tile.m == _CONSUMER_HEADS else 3


@functools.lru_cache(maxsize=1024)
def parts_in_waves(blocks: int, keys: int, tile: Tile, architecture: Architecture) -> int:
    """`parts_of_window` for the Hopper kernel, whose few programs should fill their last wave."""
    wave = resident_programs(tile) * architecture.processors
    fewest = ceil_div(keys, _MOST_STREAMED_SPAN[tile.warps // 4])
    most, waves = ceil_div(keys, _LEAST_SPAN), ceil_div(blocks * fewest, wave)
    filling = (min(most, (waves + more) * wave // blocks) for more in range(_WAVES_TRIED))
    return min(
        (fewest, *filling),
        key=lambda parts: ceil_div(blocks * parts, wave) * (keys / parts + _START_COST),
    )


def programs_to_deal(sequences: int, keys: int, tile: Tile, architecture: Architecture) -> int:
    """One wave, which the Hopper kernel deals out by the sequences' lengths. 0 if it should not."""
    wave = resident_programs(tile) * architecture.processors
    has_room = sequences * ceil_div(keys, _LEAST_SPAN) <= wave  # for every share that is worth one
    return 0 if has_room or not 1 < sequences <= min(MOST_WEIGHED, wave // 2) else wave


def _padded_heads(heads: int) -> int:
    return max(_FEWEST_HEADS, next_power_of_two(heads))


def _padded_depth(depth: int) -> int:
    return max(_LEAST_DEPTH, next_power_of_two(depth))
