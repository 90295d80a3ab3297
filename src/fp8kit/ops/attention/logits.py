"""mqa_logits and paged_mqa_logits: the scores of a sparse-attention indexer."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit import preshuffle
from fp8kit.backends import load_backend
from fp8kit.backends.keys import LARGEST_GRAIN, Keys, Windows, grain_of, keys_in_cache
from fp8kit.blocks import block_extents, spread
from fp8kit.devices import architecture_of
from fp8kit.ops.attention.indexer_checks import Names, check_contiguous_call, check_paged_call
from fp8kit.ops.dispatch import detached, is_traced, on_device, preference_for
from fp8kit.ops.gemm.checks import check_quantized
from fp8kit.plans.hopper_tiles import SLAB
from fp8kit.plans.logits import Scoring, plan_logits
from fp8kit.plans.plan import Plan
from fp8kit.tensor import QTensor

_OWN_NAMES = Names()


def mqa_logits(q: Tensor, k: QTensor, weights: Tensor, starts: Tensor, ends: Tensor) -> Tensor:
    """`out[i, j] = sum over h of weights[i, h] * relu(q[i, h] . k[j])`, as float32 [S, T].

    `q` is FP8 [S, H, D], and its scales are folded into `weights`, [S, H]. `k` is [T, D], with one
    scale for each key. Row i is -inf outside `starts[i] <= j < ends[i]`. There is no gradient.
    """
    check_quantized("k", k)
    check_contiguous_call(q, k, weights, starts, ends, _OWN_NAMES)
    block_rows, block_cols = block_extents(k.block, k.shape)
    if block_cols is not None and not 0 < k.shape[1] <= block_cols:
        raise ValueError(
            f"k must have one scale for each key, as block='row' gives; got block {k.block!r}."
        )
    scales = spread(detached(k.scale).reshape(-1), (block_rows,), k.shape).expand(k.shape[0])
    tensors = detached(q), detached(k.data), scales, detached(weights), starts, ends
    result: Tensor = (_traced_logits if is_traced(*tensors) else _logits)(*tensors, k.preshuffled)
    return result


def paged_mqa_logits(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    max_length: int,
    *,
    preshuffled: bool = False,
) -> Tensor:
    """`mqa_logits` over the keys that `store_paged_keys` wrote, as float32 [B * n, max_length].

    `q` is FP8 [B, n, H, D], and the cache is read in its format. `weights` is [B * n, H]. Key j of
    sequence b lies in page `block_table[b, j // P]`, and its query t sees the keys
    `j <= lengths[b] - n + t`. All other cells are -inf, as are keys whose page is not in the cache.
    """
    check_paged_call(q, cache, weights, lengths, block_table, max_length, preshuffled, _OWN_NAMES)
    return score_pages(q, cache, weights, lengths, block_table, max_length, preshuffled)


def score_pages(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    block_table: Tensor,
    max_length: int,
    preshuffled: bool,
    out: Tensor | None = None,
) -> Tensor:
    """`paged_mqa_logits` on checked arguments."""
    arguments = detached(q), cache, detached(weights), lengths, block_table
    if is_traced(*arguments, out):
        result: Tensor = _traced_paged_logits(*arguments, max_length, preshuffled)
    elif out is None or out.stride(1) != 1:
        result = _paged_logits(*arguments, max_length, preshuffled)
    else:
        _write_paged_logits(*arguments, preshuffled, out)
        torch.autograd.graph.increment_version(out)
        return out
    return result if out is None else out.copy_(result)


def _plan_for(q: Tensor, keys: Keys, width: int) -> Plan:
    sequences, queries, heads, depth = q.shape
    byte_loads = 1 in (grain_of(q), grain_of(keys.codes))
    paged = keys.table is not None
    suits_tma = grain_of(q) == LARGEST_GRAIN and keys.suit_tma(SLAB)
    dtypes = q.dtype, keys.codes.dtype
    scoring = Scoring(
        sequences, queries, heads, depth, width, *dtypes, paged, byte_loads, suits_tma
    )
    return plan_logits(scoring, architecture_of(q.device), preference_for(q.device))


def _plan_and_launch(q: Tensor, keys: Keys, weights: Tensor, windows: Windows, out: Tensor) -> None:
    plan = _plan_for(q, keys, out.shape[1])
    backend = load_backend(plan.backend, out.device)
    if out.numel():
        with on_device(out.device):
            backend.mqa_logits(q, keys, weights, windows, out, plan)


def _allocate(q: Tensor, codes: Tensor, scales: Tensor, *_: object) -> Tensor:
    return q.new_empty((q.shape[0], scales.shape[0]), dtype=torch.float32)


def _logits(
    q: Tensor,
    codes: Tensor,
    scales: Tensor,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    preshuffled: bool,
) -> Tensor:
    if preshuffled:  # here, since Inductor cannot copy a format that the card lacks
        codes = preshuffle.unshuffle(codes, (len(scales), q.shape[2]))
    out = _allocate(q, codes, scales)
    _plan_and_launch(
        q[None], Keys(codes[None], scales[None]), weights[None], Windows(starts, ends), out
    )
    return out


def _allocate_paged(
    q: Tensor, cache: Tensor, weights: Tensor, lengths: Tensor, table: Tensor, width: int, *_: bool
) -> Tensor:
    return q.new_empty((q.shape[0] * q.shape[1], width), dtype=torch.float32)


def _paged_logits(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    table: Tensor,
    width: int,
    preshuffled: bool,
) -> Tensor:
    out = _allocate_paged(q, cache, weights, lengths, table, width)
    _write_paged_logits(q, cache, weights, lengths, table, preshuffled, out)
    return out


def _write_paged_logits(
    q: Tensor,
    cache: Tensor,
    weights: Tensor,
    lengths: Tensor,
    table: Tensor,
    preshuffled: bool,
    out: Tensor,
) -> None:
    keys = keys_in_cache(cache, q.dtype, preshuffled, table)
    _plan_and_launch(q, keys, weights.view(q.shape[:3]), Windows(None, lengths), out)


_traced_logits = torch.library.custom_op("fp8kit::mqa_logits", _logits, mutates_args=())
_traced_logits.register_fake(_allocate)
_traced_paged_logits = torch.library.custom_op(
    "fp8kit::paged_mqa_logits", _paged_logits, mutates_args=()
)
_traced_paged_logits.register_fake(_allocate_paged)
