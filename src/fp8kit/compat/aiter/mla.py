"""Latent attention. This module's name is that of AITER's own."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp8kit.checks import OUTPUT_DTYPES, check_shape, check_tensor_on, is_integer
from fp8kit.compat.aiter.latent_caches import plain_cache, scaled_queries, single_head
from fp8kit.compat.aiter.latent_softmax import Keys, attend, causal_counts
from fp8kit.compat.aiter.mla_plans import get_meta_param as get_meta_param
from fp8kit.compat.aiter.mla_plans import planned_topk
from fp8kit.compat.aiter.operands import check_rank
from fp8kit.compat.aiter.outputs import deliver_rows
from fp8kit.compat.aiter.prompt_attention import repeated_scale
from fp8kit.compat.aiter.sequences import check_bounds, check_indices, owners, padded, unpadded
from fp8kit.compat.arguments import FP8_OR_WIDER, check_operand
from fp8kit.ops.attention.kv_cache import KVCache
from fp8kit.ops.attention.paged import paged_attention


def mla_decode_fwd(
    q: Tensor,
    kv_buffer: Tensor,
    o: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_last_page_lens: Tensor,
    max_seqlen_q: int,
    page_size: int = 1,
    nhead_kv: int = 1,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    num_kv_splits: int | None = None,
    num_kv_splits_indptr: Tensor | None = None,
    work_meta_data: Tensor | None = None,
    work_indptr: Tensor | None = None,
    work_info_set: Tensor | None = None,
    reduce_indptr: Tensor | None = None,
    reduce_final_map: Tensor | None = None,
    reduce_partial_map: Tensor | None = None,
    q_scale: Tensor | None = None,
    kv_scale: Tensor | None = None,
    intra_batch_mode: bool = False,
    return_logits: bool = False,
    return_lse: bool = False,
    g_kv_indptr: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    causal: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """Writes to `o` [T, H, V] the attention of `q` [T, H, D] on `kv_buffer` [pages, P, 1, D].

    It is slow: PyTorch computes it in float32, in a time that follows the size of `kv_indices`,
    used or not. A cache in `uint8` raises. A sequence longer than `max_seqlen_q` gives NaN.

    Returns `o` as a single split, [T, 1, H, V], and the log of each softmax's sum if `return_lse`.
    The arguments that split the work change nothing, but for the `topk` in `work_info_set`.
    """
    check_operand("q", q, FP8_OR_WIDER)
    check_rank("q", q, 3)
    cache = single_head("kv_buffer", kv_buffer, q)
    _check_decode_options(cache, max_seqlen_q, page_size, nhead_kv, logit_cap)
    _check_result("o", o, q, q.shape[2])
    factor = q.shape[2] ** -0.5 if sm_scale is None else sm_scale
    q = scaled_queries(q, "q_scale", q_scale, factor)
    check_bounds("qo_indptr", qo_indptr, None, q.device)
    count = len(qo_indptr) - 1
    check_bounds("kv_indptr", kv_indptr, count, q.device)
    check_indices("kv_indices", kv_indices, None, q.device)
    if len(q) == 0:
        return o[:, None], q.new_empty(q.shape[:2]) if return_lse else None

    lengths = kv_indptr.diff()
    if page_size > 1:
        check_indices("kv_last_page_lens", kv_last_page_lens, count, q.device)
        lengths = ((lengths - 1) * page_size + kv_last_page_lens) * (lengths > 0)
    keys = Keys(plain_cache(cache, "kv_scale", kv_scale), kv_indices, kv_indptr[:-1], lengths)
    seen = _seen(lengths, max_seqlen_q, page_size, g_kv_indptr, cp_world_size, cp_rank)
    topk = planned_topk(None if work_meta_data is None else work_info_set, q.device)
    if max_seqlen_q == 1:
        rows, lse, is_used = _by_token(q, keys, seen if causal else None, qo_indptr, topk, o)
    else:
        batch = padded(q, qo_indptr, max_seqlen_q)
        parts = attend(batch, keys, seen if causal else None, o.shape[2])
        rows, is_used = unpadded(parts.result().masked_fill(topk > 0, math.nan), qo_indptr, len(q))
        lse = unpadded(parts.lse()[..., None], qo_indptr, len(q))[0][..., 0]
    deliver_rows(o, rows, is_used)
    return o[:, None], lse.masked_fill(~is_used[:, None], -math.inf) if return_lse else None


def mla_prefill_ps_asm_fwd(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_page_indices: Tensor,
    work_indptr: Tensor | None,
    work_info_set: Tensor | None,
    max_seqlen_q: int,
    softmax_scale: float,
    is_causal: bool,
    splitData: Tensor | None,
    splitLse: Tensor | None,
    output: Tensor,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> None:
    """Writes to `output` the attention of FP8 `Q` on the listed tokens of `K` and `V`, [T, H, D].

    It runs on `fp8kit.paged_attention`, with each sequence padded to `max_seqlen_q`. No sequence is
    split, so `splitData` and `splitLse` stay as they are, and `mla_reduce_v1` has nothing to add.
    """
    for name, x in (("Q", Q), ("K", K), ("V", V)):
        check_operand(name, x)
        check_rank(name, x, 3)
    _check_result("output", output, Q, V.shape[2])
    check_shape("output", output, (*Q.shape[:2], V.shape[2]), "with the width of V")
    check_bounds("qo_indptr", qo_indptr, None, Q.device)
    check_bounds("kv_indptr", kv_indptr, len(qo_indptr) - 1, Q.device)
    check_indices("kv_page_indices", kv_page_indices, None, Q.device)
    scales = [
        repeated_scale(f"{x}_scale", s, Q.device) for x, s in (("k", k_scale), ("v", v_scale))
    ]
    cache = KVCache.wrap(K[:, None], V[:, None], *scales)
    if len(Q) == 0:
        return
    entries = kv_indptr[:-1, None] + torch.arange(len(kv_page_indices), device=Q.device)
    table = kv_page_indices[entries.clamp(max=len(kv_page_indices) - 1)]
    batch = padded(scaled_queries(Q, "q_scale", q_scale, 1.0), qo_indptr, max_seqlen_q)
    if not is_causal:  # as further heads of the last token, all queries see all keys
        batch = batch.unflatten(2, (K.shape[1], -1)).transpose(1, 2).flatten(1, 3)[:, None]
    result = paged_attention(batch, cache, kv_indptr.diff(), table, scale=softmax_scale)
    if not is_causal:
        result = result[:, 0].unflatten(1, (K.shape[1], max_seqlen_q, -1))
        result = result.transpose(1, 2).flatten(2, 3)
    deliver_rows(output, *unpadded(result, qo_indptr, len(Q)))


def mla_prefill_ps_fwd(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    output: Tensor,
    qo_indptr: Tensor,
    kv_indptr: Tensor,
    kv_page_indices: Tensor,
    work_indptr: Tensor | None,
    work_info_set: Tensor | None,
    max_seqlen_q: int,
    is_causal: bool,
    reduce_indptr: Tensor | None = None,
    reduce_final_map: Tensor | None = None,
    reduce_partial_map: Tensor | None = None,
    softmax_scale: float | None = None,
    q_scale: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The same, and returns `output` with the LSE of each split, of which there are none.

    As in AITER, the default `softmax_scale` comes from the width of `V`.
    """
    check_operand("V", V)
    scale = V.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    mla_prefill_ps_asm_fwd(
        Q, K, V, qo_indptr, kv_indptr, kv_page_indices, None, None, max_seqlen_q, scale, is_causal,
        None, None, output, q_scale, k_scale, v_scale,
    )  # fmt: skip
    return output, output.new_empty((0, output.shape[1]), dtype=torch.float32)


def _by_token(
    q: Tensor, keys: Keys, seen: Tensor | None, bounds: Tensor, topk: Tensor, o: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """With `topk`, each token of a sequence has a list of its own, in a row of that many."""
    sequence, _, is_used = owners(bounds, len(q))
    is_sparse, lengths = topk > 0, keys.lengths[sequence]
    is_whole = is_sparse | (bounds.diff()[sequence] <= 1)
    keys = keys._replace(
        starts=(torch.arange(len(q), device=q.device) * topk).where(
            is_sparse, keys.starts[sequence]
        ),
        lengths=lengths.minimum(topk).where(is_sparse, lengths) * (is_used & is_whole),
    )
    parts = attend(q[:, None], keys, None if seen is None else seen[sequence], o.shape[2])
    parts = parts._replace(total=parts.total.masked_fill(~is_whole[:, None, None], math.nan))
    return parts.result()[:, 0], parts.lse()[:, 0], is_used


def _seen(
    lengths: Tensor, queries: int, page_size: int, bounds: Tensor | None, ranks: int, rank: int
) -> Tensor:
    """Among several ranks, this one's key j is the sequence's key `j * ranks + rank`."""
    if not 0 <= rank < ranks:
        raise ValueError(f"cp_rank must be from 0 to cp_world_size - 1, {ranks - 1}; got {rank}.")
    if ranks == 1:
        return causal_counts(lengths, queries)
    if bounds is None or page_size != 1:
        raise ValueError("g_kv_indptr must be given, and page_size be 1, with cp_world_size > 1.")
    check_bounds("g_kv_indptr", bounds, len(lengths), lengths.device)
    return (causal_counts(bounds.diff(), queries) - rank + ranks - 1) // ranks


def _check_decode_options(
    cache: Tensor, longest: int, page_size: int, heads: int, logit_cap: float
) -> None:
    if not is_integer(longest) or longest < 1:
        raise ValueError(f"max_seqlen_q must be a positive integer; got {longest!r}.")
    if page_size != cache.shape[1]:
        raise ValueError(f"page_size must be kv_buffer's, {cache.shape[1]}; got {page_size!r}.")
    if heads != 1:
        raise ValueError(f"nhead_kv must be 1; got {heads!r}.")
    if logit_cap > 0:
        raise ValueError(f"logit_cap must be 0, as in AITER; got {logit_cap!r}.")


def _check_result(name: str, out: Tensor, q: Tensor, widest: int) -> None:
    check_tensor_on(name, out, OUTPUT_DTYPES, "the queries", q.device)
    if out.ndim != 3 or out.shape[:2] != q.shape[:2] or out.shape[2] > widest:
        raise ValueError(
            f"{name} must have shape ({q.shape[0]}, {q.shape[1]}, V), with V at most {widest}; "
            f"got {tuple(out.shape)}."
        )
