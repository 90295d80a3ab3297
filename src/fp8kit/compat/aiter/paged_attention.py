"""AITER's attention on an FP8 cache of pages, as `fp8kit.paged_attention`.

A plain cache is [pages, P, heads, D], and is read where it is. In a tiled one the keys are
[pages, heads, D / 16, P, 16] and the values [pages, heads, P / 16, D, 16] or [pages, heads, D, P].
No strides give that order, so its pages are copied on each call.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8kit.checks import INDEX_DTYPES, OUTPUT_DTYPES, check_shape, check_tensor, check_tensor_on
from fp8kit.compat.aiter.cache_writes import store, tiled_pair
from fp8kit.compat.aiter.operands import check_rank
from fp8kit.compat.aiter.outputs import deliver_rows, delivered
from fp8kit.compat.aiter.prompt_attention import causality, decoded, repeated_scale
from fp8kit.compat.aiter.quant import per_tensor_quant
from fp8kit.compat.aiter.sequences import check_bounds, padded, unpadded
from fp8kit.compat.arguments import FP8_OR_WIDER, check_operand, check_scale
from fp8kit.compat.quantizing import check_output
from fp8kit.devices import fp8_dtype
from fp8kit.formats import FP8_DTYPES
from fp8kit.ops.attention.kv_cache import KVCache
from fp8kit.ops.attention.paged import paged_attention

_RUN = 16


def unified_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    seqused_k: Tensor,
    max_seqlen_k: int,
    softmax_scale: float,
    causal: bool,
    window_size: Sequence[int],
    block_table: Tensor,
    softcap: float,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    q_scales: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    output_scale: Tensor | None = None,
    qq_bias: Tensor | None = None,
    sinks: Tensor | None = None,
    shuffled_kv_cache: bool = False,
    skip_reduce: bool = False,
) -> Tensor:
    """Writes to `out` the causal attention of `q` [T, H, D], divided by `output_scale`.

    The cache must be FP8, and a shuffled one is copied on each call. Sequences are padded to
    `max_seqlen_q`, and a longer one gives NaN. ALiBi, `qq_bias` and `skip_reduce` raise.
    """
    unsupported = q_scales is not None or alibi_slopes is not None or qq_bias is not None
    if unsupported or skip_reduce or not causal:
        raise ValueError(
            "q_scales, alibi_slopes and qq_bias must be None, skip_reduce False and causal True."
        )
    check_operand("q", q, FP8_OR_WIDER)
    check_output("out", out, FP8_OR_WIDER, "q", q)
    one = repeated_scale("q_descale", q_descale, q.device)
    if q.dtype in FP8_DTYPES:
        q = decoded("q", q, one, 3)
    elif q_descale is not None:
        raise ValueError(f"q_descale must be None unless q is FP8; got a q of {q.dtype}.")
    scales = [
        repeated_scale(name, scale, q.device)
        for name, scale in (("k_descale", k_descale), ("v_descale", v_descale))
    ]
    if shuffled_kv_cache:
        cache, block_table = untiled(k, v, scales, block_table)
    else:
        check_operand("k", k)
        cache = KVCache.wrap(k, v, *scales)
    check_rank("q", q, 3)
    check_bounds("cu_seqlens_q", cu_seqlens_q, len(seqused_k), q.device)
    if q.shape[0] == 0:
        return out
    result = paged_attention(
        padded(q, cu_seqlens_q, max_seqlen_q),
        cache,
        seqused_k,
        block_table,
        scale=softmax_scale,
        window=causality(True, window_size)[1],
        softcap=softcap or None,
        sinks=sinks,
    )
    rows, is_used = unpadded(result, cu_seqlens_q, q.shape[0])
    if output_scale is not None:
        rows = rows.float() / repeated_scale("output_scale", output_scale, q.device)
    return deliver_rows(out, rows, is_used)


def pa_fwd_asm(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    block_tables: Tensor,
    context_lens: Tensor,
    block_tables_stride0: int,
    max_qlen: int = 1,
    K_QScale: Tensor | None = None,
    V_QScale: Tensor | None = None,
    out_: Tensor | None = None,
    qo_indptr: Tensor | None = None,
    high_precision: int | None = 1,
    kernelName: str | None = None,
) -> Tensor:
    """Attention of `Q` [T, H, D] on a tiled cache, whose scales are [pages, heads, P].

    `high_precision` and `kernelName` choose among AITER's kernels. The pages of the block table are
    copied on each call, which is slow.
    """
    cache, table = untiled(K, V, (K_QScale, V_QScale), block_tables, block_tables_stride0)
    return delivered("out_", out_, _decode(Q, cache, context_lens, table, max_qlen, qo_indptr))


def paged_attention_common(
    Q: Tensor,
    K: Tensor,
    V: Tensor,
    exp_sums: Tensor,
    max_logits: Tensor,
    tmp_out: Tensor,
    block_tables: Tensor,
    context_lens: Tensor,
    block_tables_stride0: int,
    scale: float,
    max_qlen: int = 1,
    max_seq_len: int = 1,
    K_QScale_hip: Tensor | None = None,
    V_QScale_hip: Tensor | None = None,
    K_QScale_asm: Tensor | None = None,
    V_QScale_asm: Tensor | None = None,
    out_: Tensor | None = None,
    qo_indptr: Tensor | None = None,
    high_precision: int | None = 1,
    kernelName: str | None = None,
    kv_cache_dtype: str = "auto",
    kv_cache_tensor_dtype: torch.dtype | None = None,
) -> Tensor:
    """`pa_fwd_asm` with a `scale`. The `_hip` scales, of one element, serve if there are no others.

    `exp_sums`, `max_logits` and `tmp_out` are scratch for AITER's kernel, and stay as they are.
    """
    keys, values = [_as_fp8(name, each, kv_cache_dtype) for name, each in (("K", K), ("V", V))]
    scales = (K_QScale_hip, V_QScale_hip) if K_QScale_asm is None else (K_QScale_asm, V_QScale_asm)
    cache, table = untiled(keys, values, scales, block_tables, block_tables_stride0)
    result = _decode(Q, cache, context_lens, table, max_qlen, qo_indptr, scale)
    return delivered("out_", out_, result)


def reshape_and_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    asm_layout: bool = False,
) -> None:
    """Stores `key / k_scale` and `value / v_scale`, [T, heads, D], in a tiled cache.

    A negative slot is none. With `asm_layout`, the values have five dimensions. It quantises, and
    then stores with PyTorch.
    """
    keys = _as_fp8("key_cache", key_cache, kv_cache_dtype)
    values = _as_fp8("value_cache", value_cache, kv_cache_dtype)
    check_rank("value_cache", values, 5 if asm_layout else 4)
    _, heads, _, depth = _tiled_sizes(keys, values)
    check_tensor_on("slot_mapping", slot_mapping, INDEX_DTYPES, "key_cache", keys.device)
    check_rank("slot_mapping", slot_mapping, 1)
    count, codes = len(slot_mapping), []
    for name, x, scale in (("key", key, k_scale), ("value", value, v_scale)):
        check_tensor_on(name, x, OUTPUT_DTYPES, "key_cache", keys.device)
        check_shape(name, x[:count], (count, heads, depth), "a token for each slot")
        scale = repeated_scale(f"{name[0]}_scale", scale, keys.device)
        codes.append(per_tensor_quant(x[:count], scale, quant_dtype=keys.dtype)[0])
    targets = tiled_pair(("key_cache", "value_cache"), keys, values, keys.device)
    for target, new in zip(targets, codes, strict=True):
        store(target.view, target.axes, new, slot_mapping)


def _decode(
    q: Tensor,
    cache: KVCache,
    lengths: Tensor,
    table: Tensor,
    longest: int,
    bounds: Tensor | None,
    scale: float | None = None,
) -> Tensor:
    check_tensor("Q", q, OUTPUT_DTYPES)
    check_rank("Q", q, 3)
    if bounds is None or q.shape[0] == 0:
        check_shape("Q", q, (len(table) * longest, *q.shape[1:]), "max_qlen rows for each sequence")
        batch = q.unflatten(0, (len(table), longest))
        return paged_attention(batch, cache, lengths, table, scale=scale).flatten(0, 1)
    check_bounds("qo_indptr", bounds, len(table), q.device)
    result = paged_attention(padded(q, bounds, longest), cache, lengths, table, scale=scale)
    rows, is_used = unpadded(result, bounds, q.shape[0])
    return rows.masked_fill(~is_used[:, None, None], 0)


def untiled(
    keys: Tensor,
    values: Tensor,
    scales: Sequence[Tensor | None],
    table: Tensor,
    table_stride: int | None = None,
) -> tuple[KVCache, Tensor]:
    """A plain copy of the pages that `table` names, or of all if those are fewer, and its table."""
    pages, heads, size, depth = _tiled_sizes(keys, values)
    check_tensor_on("The block table", table, INDEX_DTYPES, "the cache", keys.device)
    check_rank("The block table", table, 2)
    if table_stride not in (None, table.stride(0)):
        raise ValueError(f"block_tables_stride0 must be {table.stride(0)}; got {table_stride}.")
    chosen: Tensor | slice = slice(None)
    if table.numel() < pages:
        chosen, is_page = table.flatten().clamp(0, pages - 1), (table >= 0) & (table < pages)
        places = torch.arange(table.numel(), dtype=table.dtype, device=table.device)
        table = places.view(table.shape).masked_fill(~is_page, -1)

    k, v = keys.view(torch.uint8)[chosen], values.view(torch.uint8)[chosen]
    k = k.transpose(2, 3).reshape(-1, heads, size, depth).transpose(1, 2)
    v = (v.transpose(2, 3).flatten(3) if v.ndim == 5 else v).permute(0, 3, 1, 2)
    plain = []
    for name, scale in zip(("The keys' scale", "The values' scale"), scales, strict=True):
        if scale is None:
            raise ValueError(f"{name} must be given for an FP8 cache; got None.")
        check_scale(name, scale, keys.device)
        if scale.shape[:3] == (pages, heads, size) and scale.numel() == pages * heads * size:
            plain.append(scale.reshape(pages, heads, size)[chosen].mT)
        elif scale.numel() == 1:
            plain.append(scale.reshape(()))
        else:
            check_shape(name, scale, (pages, heads, size), "or one element")
    return KVCache.wrap(k.view(keys.dtype), v.view(keys.dtype), *plain), table


def _tiled_sizes(keys: Tensor, values: Tensor) -> tuple[int, int, int, int]:
    check_operand("The key cache", keys)
    check_tensor_on("The value cache", values, (keys.dtype,), "the key cache", keys.device)
    check_rank("The key cache", keys, 5)
    pages, heads, runs, size, run = keys.shape
    depth = runs * run
    tile = (size // _RUN, depth, _RUN) if values.ndim == 5 else (depth, size)
    if run != _RUN or values.shape != (pages, heads, *tile) or values.numel() != keys.numel():
        raise ValueError(
            "The keys must be (pages, heads, D / 16, P, 16), and the values (pages, heads, P / 16, "
            f"D, 16) or (pages, heads, D, P); got {tuple(keys.shape)} and {tuple(values.shape)}."
        )
    return pages, heads, size, depth


def _as_fp8(name: str, cache: Tensor, kind: str) -> Tensor:
    """vLLM keeps FP8 as bytes, and names the format beside them."""
    if isinstance(cache, Tensor) and cache.dtype == torch.uint8 and kind in ("fp8", "fp8_e4m3"):
        return cache.view(fp8_dtype(cache.device))
    check_operand(name, cache)
    if kind not in ("auto", "fp8", "fp8_e4m3"):
        raise ValueError(f"kv_cache_dtype must be 'auto', 'fp8' or 'fp8_e4m3'; got {kind!r}.")
    return cache
