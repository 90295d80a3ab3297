"""The plan for attention on codes with known scales, as the ONNX runner fuses it."""

from __future__ import annotations

import functools

from fp8kit.devices import Architecture
from fp8kit.plans.attention import attention_backend, padded_size
from fp8kit.plans.gemm import plan_reference
from fp8kit.plans.plan import Plan, Problem, Tile
from fp8kit.plans.portable import decoded_dtype, units_reason, why_not_fp8_units
from fp8kit.plans.selection import Preference
from fp8kit.plans.tiles import TILE_SETS

# One instruction's sum over a head then stays within the 128 that a short accumulator may take.
MOST_HEAD_SIZE = 128


@functools.lru_cache(maxsize=4096)
def plan_encoded_attention(
    scores: Problem, architecture: Architecture, preference: Preference
) -> Plan:
    """`scores` is one head's product of queries and keys."""
    if attention_backend(architecture, preference) == "reference":
        return plan_reference(preference)
    why_not = why_not_fp8_units(scores, architecture, preference.fp8_units)
    depth, lanes = padded_size(scores.k), TILE_SETS[architecture.family].lanes
    roomy = why_not is None and architecture.family == "hopper" and scores.a.aligned
    queries = 128 if architecture.family == "blackwell" else 64
    # RDNA3 holds each operand twice over in its registers.
    keys = 128 if roomy else 16 if architecture.family in ("rdna3", "unknown") else 32
    tile = Tile(queries, keys, depth, 2 * queries // lanes, 2 if roomy else 1)
    dtype = None if why_not is None else decoded_dtype(scores, architecture)
    reason = units_reason(architecture, why_not, dtype, "once, in copies")
    return Plan("portable", dtype is None, reason, "attention", tile, operand_dtype=dtype)
