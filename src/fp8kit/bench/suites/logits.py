"""`fp8kit bench logits`: causal MQA logits beside the same steps in eager PyTorch, in bf16.

TFLOP/s counts only the cells inside the windows, and bandwidth only the keys and their scales.
Sixteen rows of each result are checked. Prompts take an H100 to its power limit, so a long run of
them is a little slower. At 64x2x32768, Nsight Compute shows its memory at 78% of the peak and the
tensor cores at 33%; a kernel that only reads the same pages and writes as many results takes 103
microseconds.

The sequences have one length and the calls follow one another, so time a change on uneven lengths
and after another library's kernel too.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.backends.keys import SCALE_BYTES
from fp8kit.bench.harness.memory import spare_bytes
from fp8kit.bench.harness.results import Measurement, Pair, ShapeResult, is_ours
from fp8kit.bench.harness.samples import normal_values, shuffled_pages, spread_over
from fp8kit.bench.harness.shapes import Shape
from fp8kit.bench.harness.timing import Call, input_copies, race
from fp8kit.check.cases.logits import LOGITS_BOUND
from fp8kit.check.oracles import logits_oracle, oracle
from fp8kit.ops.indexer.logits import mqa_logits, paged_mqa_logits
from fp8kit.ops.indexer.paged_cache import store_paged_keys
from fp8kit.ops.quantize.plain import quantize
from fp8kit.tensor import QTensor

# (B, S, T): sequences, and the queries and keys of each.
STANDARD_SHAPES: tuple[Shape, ...] = (
    (1, 2048, 8192),
    (1, 4096, 32768),
    (64, 1, 8192),
    (64, 2, 32768),
)
SMALL_SHAPES: tuple[Shape, ...] = ((1, 32, 256), (4, 2, 512))
PAIRS = tuple(Pair(f"fp8kit {name}", "bf16") for name in ("contiguous", "paged", "preshuffled"))

_HEADS, _DEPTH, _PAGE_SIZE = 64, 128, 64  # DeepSeek's
_BF16_BOUND = 2e-2
_CHECKED_ROWS = 16
_MOST_DOTS = 1 << 28  # that the peer holds at one time


class _Inputs(NamedTuple):
    q: Tensor  # [B, S, H, D]
    weights: Tensor  # [B * S, H]
    wide_keys: Tensor  # [B * T, D]
    keys: QTensor
    ends: Tensor  # [S]


def measure(shape: Shape, device: torch.device) -> ShapeResult:
    sequences, queries, keys = shape
    key_bytes = sequences * keys * (_DEPTH + SCALE_BYTES)
    copies = input_copies(key_bytes + sequences * queries * _HEADS * _DEPTH, device)
    inputs = [_inputs(shape, device, 3 * copy) for copy in range(copies)]
    entrants: dict[str, Callable[[_Inputs], Call]] = {
        **({"fp8kit contiguous": _contiguous} if sequences == 1 else {}),
        "fp8kit paged": functools.partial(_paged, preshuffled=False),
        "fp8kit preshuffled": functools.partial(_paged, preshuffled=True),
        "bf16": _in_bf16,
    }
    calls = {name: [prepare(each) for each in inputs] for name, prepare in entrants.items()}
    cells = sequences * int(inputs[0].ends.clamp(min=0).sum())
    found = {}
    for name, (microseconds, result) in race(calls, device).items():
        ours, error = is_ours(name), _error(result, inputs[-1])
        found[name] = Measurement(
            microseconds,
            error,
            error <= (LOGITS_BOUND if ours else _BF16_BOUND),
            operations=2 * cells * _HEADS * _DEPTH,
            moved_bytes=key_bytes if ours and sequences > 1 else None,
            spare_bytes=spare_bytes(calls[name][0], device) if ours else None,
        )
    return ShapeResult(shape, found)


def _inputs(shape: Shape, device: torch.device, seed: int) -> _Inputs:
    sequences, queries, keys = shape
    q = quantize(normal_values((sequences, queries, _HEADS, _DEPTH), device, seed))
    weights = normal_values((sequences * queries, _HEADS), device, seed + 1)
    wide_keys = normal_values((sequences * keys, _DEPTH), device, seed + 2)
    ends = torch.arange(keys - queries + 1, keys + 1, dtype=torch.int32, device=device)
    return _Inputs(q.data, weights * q.scale.view_as(weights), wide_keys, quantize(wide_keys), ends)


def _contiguous(inputs: _Inputs) -> Call:
    q, weights, _, keys, ends = inputs
    return functools.partial(mqa_logits, q[0], keys, weights, torch.zeros_like(ends), ends)


def _paged(inputs: _Inputs, preshuffled: bool) -> Call:
    q, weights, wide_keys, _, _ = inputs
    sequences, keys = len(q), len(wide_keys) // len(q)
    table, slots = shuffled_pages(sequences, keys, _PAGE_SIZE, q.device)
    cache = q.new_zeros((table.numel(), _PAGE_SIZE, 1, _DEPTH + SCALE_BYTES), dtype=torch.uint8)
    store_paged_keys(wide_keys, cache, slots, q.dtype, preshuffled=preshuffled)
    lengths = table.new_full((sequences,), keys)
    return functools.partial(
        paged_mqa_logits, q, cache, weights, lengths, table, keys, preshuffled=preshuffled
    )


def _in_bf16(inputs: _Inputs) -> Call:
    """On contiguous keys that are dequantised beforehand."""
    q, keys = inputs.q.bfloat16(), inputs.keys.dequantize(torch.bfloat16)
    weights = inputs.weights.bfloat16().view(*q.shape[:2], 1, _HEADS)
    return functools.partial(_eager_logits, q, keys.view(len(q), -1, _DEPTH), weights, inputs.ends)


def _eager_logits(q: Tensor, keys: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    (sequences, queries), count = q.shape[:2], keys.shape[1]
    out = q.new_empty((sequences, queries, count), dtype=torch.float32)
    at_once = max(1, _MOST_DOTS // (sequences * _HEADS * count))
    for first in range(0, queries, at_once):
        rows = slice(None), slice(first, first + at_once)
        dots = (q[rows].flatten(1, 2) @ keys.mT).relu_().unflatten(1, (-1, _HEADS))
        out[rows] = (weights[rows] @ dots)[:, :, 0]
    outside = torch.arange(count, device=q.device) >= ends[:, None]
    return out.masked_fill_(outside, -math.inf).flatten(0, 1)


def _error(result: Tensor, inputs: _Inputs) -> float:
    """Against float64, on rows from the first to the last."""
    (sequences, queries), keys = inputs.q.shape[:2], inputs.keys
    rows, count = spread_over(0, len(result), _CHECKED_ROWS), len(keys.data) // sequences
    expected = []
    for row in rows.tolist():
        sequence, query = divmod(row, queries)
        own = slice(sequence * count, (sequence + 1) * count)
        q = inputs.q[sequence, query, None].float().double()
        k = oracle.values(QTensor(keys.data[own], keys.scale[own], "row"))
        end = inputs.ends[query, None]
        expected.append(logits_oracle.logits(q, k, inputs.weights[row, None], 0 * end, end))
    return logits_oracle.error(result[rows], torch.cat(expected))
