"""Two more entries to `fp8kit.paged_attention`. Their caches must be FP8."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8kit.checks import INDEX_DTYPES, OUTPUT_DTYPES, check_shape, check_tensor_on, is_integer
from fp8kit.compat.aiter.operands import check_rank
from fp8kit.compat.aiter.outputs import delivered
from fp8kit.compat.aiter.paged_attention import untiled
from fp8kit.compat.aiter.sequences import check_indices
from fp8kit.compat.arguments import FP8_OR_WIDER, check_operand, check_scale
from fp8kit.formats import FP8_DTYPES
from fp8kit.ops.attention.checks import check_grouped_heads
from fp8kit.ops.attention.kv_cache import KVCache
from fp8kit.ops.attention.paged import paged_attention


def pa_decode_gluon(
    output: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    context_lengths: Tensor,
    block_tables: Tensor,
    softmax_scale: float,
    query_length: int,
    max_context_partition_num: int,
    context_partition_size: int = 256,
    compute_type: torch.dtype = torch.bfloat16,
    query_scale: Tensor | None = None,
    key_scale: Tensor | None = None,
    value_scale: Tensor | None = None,
    exp_sums: Tensor | None = None,
    max_logits: Tensor | None = None,
    temporary_output: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    sliding_window: int = 0,
    ps: bool = True,
) -> None:
    """Writes to `output` the causal attention of `query` [B * query_length, H, D] on a tiled cache.

    The pages of `block_tables` are copied on each call, which is slow. As in AITER, a query sees
    `sliding_window - query_length` keys. ALiBi raises. The scratch tensors stay as they are, and
    the partitions, `compute_type` and `ps` choose among AITER's kernels.
    """
    if alibi_slopes is not None:
        raise ValueError("alibi_slopes must be None: fp8kit.paged_attention has no such bias.")
    if not is_integer(query_length) or query_length < 1 or 0 < sliding_window <= query_length:
        raise ValueError(
            "query_length must be positive, and less than any sliding_window; "
            f"got {query_length!r} and {sliding_window!r}."
        )
    check_operand("query", query, FP8_OR_WIDER)
    check_rank("query", query, 3)
    if query_scale is not None:
        check_scale("query_scale", query_scale, query.device)
        if query_scale.numel() != 1:
            check_shape("query_scale", query_scale, (*query.shape[:2], 1), "or one element")
        query = query.float() * query_scale
    elif query.dtype in FP8_DTYPES:
        raise ValueError("query_scale must be given for an FP8 query; got None.")
    cache, table = untiled(key_cache, value_cache, (key_scale, value_scale), block_tables)
    needed = len(table) * query_length, *query.shape[1:]
    check_shape("query", query, needed, "query_length rows for each sequence")
    result = paged_attention(
        query.unflatten(0, (len(table), query_length)),
        cache,
        context_lengths,
        table,
        scale=softmax_scale,
        window=sliding_window - query_length if sliding_window > 0 else None,
        sinks=sinks,
    )
    delivered("output", output, result.flatten(0, 1))


def get_recommended_splits(num_sequences: int, num_kv_heads: int, split_kv_blocks: int = 1) -> int:
    """One, which keeps the scratch of `pa_decode_gluon` small: its plan picks the real splits."""
    return 1


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    softmax_scale: float | None = None,
    causal: bool = True,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    max_seqlen_q: int | None = None,
    return_softmax_lse: bool = False,
    page_table: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
) -> Tensor:
    """Attention of `q` [B, n, H, D] on caches [pages, P, heads, D], or [B, T, heads, D].

    Scales are [B, heads], or have one element. An FP8 `q` gives float32. Without a causal mask,
    each query reads the cache on its own. New keys, RoPE, `qv`, `attention_chunk`, `cu_seqlens_q`
    and `return_softmax_lse` raise. `num_splits`, `pack_gqa` and `sm_margin` choose among kernels.
    The signature is that of AITER's `mha_v3`, which vLLM uses.
    """
    for name, value in (
        ("k", k), ("v", v), ("qv", qv), ("rotary_cos", rotary_cos), ("rotary_sin", rotary_sin),
        ("rotary_seqlens", rotary_seqlens), ("cu_seqlens_q", cu_seqlens_q),
        ("cu_seqlens_k_new", cu_seqlens_k_new),
    ):  # fmt: skip
        if value is not None:
            raise ValueError(f"{name} must be None: this call only reads an FP8 cache.")
    if return_softmax_lse or attention_chunk > 1:
        raise ValueError("return_softmax_lse must be False, and attention_chunk 0.")
    for name, x, dtypes in (("q", q, FP8_OR_WIDER), ("k_cache", k_cache, FP8_DTYPES)):
        check_operand(name, x, dtypes)
        check_rank(name, x, 4)
    (count, queries), heads, device = q.shape[:2], k_cache.shape[2], q.device
    check_grouped_heads(q.shape[2], heads, "k_cache")
    cache = KVCache.wrap(k_cache, v_cache, one := torch.ones((), device=device), one)
    table = _page_table(page_table, cache_batch_idx, count, device)
    if not isinstance(cache_seqlens, Tensor):
        length = table.shape[1] * k_cache.shape[1] if cache_seqlens is None else cache_seqlens
        cache_seqlens = torch.full((count,), length, dtype=torch.int32, device=device)
    check_indices("cache_seqlens", lengths := cache_seqlens, count, device)
    starts = torch.zeros_like(lengths) if cache_leftpad is None else cache_leftpad
    check_indices("cache_leftpad", starts, count, device)

    # A scale that belongs to a sequence can move from its keys to its queries.
    x = _descaled(
        "k_descale", k_descale, _descaled("q_descale", q_descale, q.float(), heads), heads
    )
    left, right = window_size[0], 0 if causal else window_size[1]
    window = left + 1 if left >= 0 else None
    if right != 0:
        places = lengths[:, None] - queries + torch.arange(queries, device=device)
        ends, starts = lengths[:, None].expand_as(places), starts[:, None].expand_as(places)
        lengths = (ends.minimum(places + right + 1) if right > 0 else ends).flatten()
        starts = (starts.maximum(places - left) if left >= 0 else starts).flatten()
        x, table, window = x.flatten(0, 1)[:, None], table.repeat_interleave(queries, 0), None
    result = paged_attention(
        x, cache, lengths, table, scale=softmax_scale, window=window, softcap=softcap or None,
        key_starts=starts,
    )  # fmt: skip
    result = _descaled("v_descale", v_descale, result.view(*q.shape[:3], v_cache.shape[3]), heads)
    return result.to(q.dtype) if q.dtype in OUTPUT_DTYPES else result


def _page_table(
    table: Tensor | None, rows: Tensor | None, count: int, device: torch.device
) -> Tensor:
    """Without one, each sequence is a page."""
    if rows is not None:
        check_indices("cache_batch_idx", rows, count, device)
    if table is None:
        return (torch.arange(count, device=device) if rows is None else rows)[:, None]
    check_tensor_on("page_table", table, INDEX_DTYPES, "q", device)
    check_rank("page_table", table, 2)
    table = table if rows is None else table[rows]
    check_shape("page_table", table, (count, table.shape[1]), "a row for each sequence")
    return table


def _descaled(name: str, scale: Tensor | None, x: Tensor, heads: int) -> Tensor:
    if scale is None:
        return x
    check_scale(name, scale, x.device)
    if scale.numel() == 1:
        return x * scale.reshape(())
    check_shape(name, scale, (len(x), heads), "or one element")
    return (torch.unflatten(x, 2, (heads, -1)) * scale[:, None, :, None, None]).flatten(2, 3)
