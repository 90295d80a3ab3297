"""Latent attention on a table of pages, or on a list of slots for each token.

These are slow: PyTorch computes them in float32, in a time that follows the size of the table or
list, used or not. A negative page or slot is not seen.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp8kit.blocks import ceil_div
from fp8kit.checks import OUTPUT_DTYPES, check_shape, check_tensor, check_tensor_on, checked_number
from fp8kit.compat.aiter import latent_caches as caches
from fp8kit.compat.aiter.cache_writes import rounded
from fp8kit.compat.aiter.latent_softmax import LatentCache, attend, causal_counts
from fp8kit.compat.aiter.operands import check_rank
from fp8kit.compat.aiter.outputs import deliver_rows, delivered, delivered_scales
from fp8kit.compat.aiter.quant import per_1x32_mx_quant_hip
from fp8kit.compat.aiter.rope import Rotation, checked_positions, joined_table
from fp8kit.compat.aiter.sequences import check_bounds, padded, rows_of, unpadded
from fp8kit.compat.arguments import FP8_OR_WIDER, check_matrix, check_operand, single_scale
from fp8kit.devices import fp8_dtype
from fp8kit.formats import E8M0, FP8_DTYPES

_ROPE_DIM = 64  # of DeepSeek-V4


def mla_decode_fwd(
    q: Tensor,
    kv_buffer: Tensor,
    out: Tensor | None,
    cu_seqlens_q: Tensor,
    seqused_k: Tensor,
    max_seqlen_kv: int,
    block_tables: Tensor,
    softmax_scale: float,
    kv_lora_rank: int,
    qk_rope_head_dim: int,
    causal: bool,
    q_descale: Tensor | None,
    kv_descale: Tensor | None,
    q_scales: Tensor | None = None,
    out_scale: Tensor | None = None,
    shuffled_kv_cache: bool = False,
    skip_reduce: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Writes to `out` the attention of `q` [T, H, D] on [pages, P, 1, D], divided by `out_scale`.

    It is slow. All sequences have as many queries. FP4 operands, with their `q_scales`, raise.
    `skip_reduce` returns one segment instead: its sums, its top score in base 2, and its total.
    """
    if q_scales is not None:
        raise ValueError("q_scales must be None: they belong to FP4 queries.")
    q = caches.scaled_queries(q, "q_descale", q_descale, softmax_scale)
    _check_widths(q, kv_lora_rank, qk_rope_head_dim)
    if shuffled_kv_cache and isinstance(kv_buffer, Tensor) and kv_buffer.ndim == 4:
        pages = caches.single_head("kv_buffer", kv_buffer.transpose(1, 2), q)
        cache = caches.shuffled_cache(pages, kv_descale, kv_lora_rank)
    else:
        pages = caches.single_head("kv_buffer", kv_buffer, q)
        cache = caches.plain_cache(pages, "kv_descale", kv_descale)
    check_bounds("cu_seqlens_q", cu_seqlens_q, None, q.device)
    longest = ceil_div(len(q), len(cu_seqlens_q) - 1)
    batch = padded(q, cu_seqlens_q, longest)
    keys = caches.tabled_keys(cache, ("block_tables", "seqused_k"), block_tables, seqused_k, batch)
    parts = attend(batch, keys, causal_counts(seqused_k, longest) if causal else None, kv_lora_rank)
    if skip_reduce:
        sums, top, total = [
            unpadded(each, cu_seqlens_q, len(q))[0]
            for each in (parts.sums, parts.top[..., None] / math.log(2), parts.total[..., None])
        ]
        return sums[:, :, None], top, total
    if out is None:
        raise ValueError("out must be given unless skip_reduce is True; got None.")
    check_tensor_on("out", out, FP8_OR_WIDER, "q", q.device)
    check_shape("out", out, (*q.shape[:2], kv_lora_rank), "with kv_lora_rank columns")
    rows, is_used = unpadded(parts.result(), cu_seqlens_q, len(q))
    scale = single_scale("out_scale", out_scale, q.device)
    return deliver_rows(out, rounded(rows, scale, out.dtype), is_used)


def mla_gluon(
    q_nope: Tensor,
    q_pe: Tensor | None,
    kv_c: Tensor,
    o: Tensor,
    page_table: Tensor,
    seq_info: Tensor,
    sm_scale: float,
    k_pe: Tensor | None = None,
    kv_pe_offset: int = 512,
    use_2d_view: bool = True,
    kv_scale: float = 1.0,
    min_kv_seq_len: int = 1,
    return_lse: bool = False,
    has_pe: bool = True,
    attn_sink: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Writes to `o` the causal attention of queries [B, H, ...] or [B, n, H, ...] on `kv_c`.

    It is slow. `page_table` is a row of slots for each sequence and `seq_info` their lengths, or
    without `use_2d_view` or `has_pe`, one list and its bounds. Returns `o` and the LSE, [B, n, H].
    """
    check_tensor("q_nope", q_nope, OUTPUT_DTYPES)
    check_rank("q_nope", q_nope, 3 if q_nope.ndim < 4 else 4)
    check_matrix("kv_c", kv_c, FP8_OR_WIDER)
    q, width = q_nope.detach().float(), q_nope.shape[-1]
    parts = [kv_c[:, :width]]
    if has_pe:
        check_tensor_on("q_pe", q_pe, OUTPUT_DTYPES, "q_nope", q.device)  # type: ignore[arg-type]
        assert q_pe is not None
        check_shape("q_pe", q_pe, (*q.shape[:-1], q_pe.shape[-1]), "with the heads of q_nope")
        check_matrix("k_pe", rope := kv_c if k_pe is None else k_pe, (kv_c.dtype,))
        parts.append(rope[:, kv_pe_offset : kv_pe_offset + q_pe.shape[-1]])
        check_shape("k_pe", parts[1], (len(kv_c), q_pe.shape[-1]), "from kv_pe_offset on")
        q = torch.cat([q, q_pe.detach().float()], -1)
    check_tensor_on("kv_c", kv_c, FP8_OR_WIDER, "q_nope", q.device)
    check_shape("kv_c", parts[0], (len(kv_c), width), "or more columns")
    factor = checked_number("kv_scale", kv_scale)

    def read(slots: Tensor, _: Tensor) -> Tensor:
        return torch.cat([rows_of(part, slots).float() for part in parts], -1) * factor

    q, cache = (q if q.ndim == 4 else q[:, None]) * sm_scale, LatentCache(len(kv_c), 1, read)
    if use_2d_view and has_pe:
        keys = caches.tabled_keys(cache, ("page_table", "seq_info"), page_table, seq_info, q)
    else:
        keys = caches.listed_keys(cache, ("seq_info", "page_table"), seq_info, page_table, q)
    whole = attend(q, keys, causal_counts(keys.lengths, q.shape[1]), width)
    whole = whole.with_sinks(caches.checked_sinks(attn_sink, q))
    return delivered("o", o, whole.result().view(q_nope.shape)), whole.lse() if return_lse else None


def sparse_mla_fwd(
    q: Tensor,
    kv_buffer: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    softmax_scale: float,
    *,
    kv_scale: Tensor | None = None,
    kv_lora_rank: int = 512,
    qk_rope_head_dim: int = 64,
    kv_splits: int | None = None,
    skip_reduce: bool = False,
    has_invalid: bool = False,
    dot_precision: str = "bf16",
    q_scale: Tensor | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
    attn_sink: Tensor | None = None,
    extra_kv: Tensor | None = None,
    extra_indptr: Tensor | None = None,
    extra_indices: Tensor | None = None,
    extra_kv_scale: Tensor | None = None,
    inv_rope_positions: Tensor | None = None,
    inv_rope_cos_sin_cache: Tensor | None = None,
    out_mxfp8: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor | None]:
    """The attention of each token of `q` [T, H, D] on its own list of slots, and its LSE if asked.

    It is slow. A cache has a row of D for each slot, with one scale or one for each 64, or has
    DeepSeek-V3.2's 656 bytes or V4's 584. The `extra` arguments are a second cache and its lists.
    Products are float32 whatever `dot_precision` says, and `skip_reduce` raises.
    """
    if skip_reduce or dot_precision not in ("bf16", "fp8"):
        raise ValueError("skip_reduce must be False, and dot_precision 'bf16' or 'fp8'.")
    if getattr(q, "dtype", None) in FP8_DTYPES and q_scale is None:
        raise ValueError("q_scale must be given with an FP8 q; got None.")
    q = caches.scaled_queries(q, "q_scale", q_scale, softmax_scale)
    widths = kv_lora_rank, qk_rope_head_dim
    cache, width = _sparse_cache("kv_buffer", kv_buffer, kv_scale, q, *widths)
    keys = caches.listed_keys(cache, ("kv_indptr", "kv_indices"), kv_indptr, kv_indices, q)
    whole = attend(q[:, None], keys, None, width)
    if extra_kv is not None or extra_indptr is not None or extra_indices is not None:
        if extra_kv is None or extra_indptr is None or extra_indices is None:
            raise ValueError("extra_kv, extra_indptr and extra_indices must all be given, or none.")
        scale = kv_scale if extra_kv_scale is None else extra_kv_scale
        cache, _ = _sparse_cache("extra_kv", extra_kv, scale, q, width, q.shape[2] - width)
        names = "extra_indptr", "extra_indices"
        keys = caches.listed_keys(cache, names, extra_indptr, extra_indices, q)
        whole = whole.joined(attend(q[:, None], keys, None, width))
    whole = whole.with_sinks(caches.checked_sinks(attn_sink, q))
    rows = _turned_back(whole.result()[:, 0], inv_rope_positions, inv_rope_cos_sin_cache)
    return _delivered(rows, out, out_mxfp8), whole.lse()[:, 0] if return_lse else None


def _sparse_cache(
    name: str, cache: Tensor, scale: Tensor | None, q: Tensor, value_dim: int, rope_dim: int
) -> tuple[LatentCache, int]:
    """The shapes tell the form. Returns it with the width of a value."""
    check_tensor_on(name, cache, (*FP8_OR_WIDER, torch.uint8), "q", q.device)
    depth, is_bytes = q.shape[2], cache.element_size() == 1
    if cache.ndim == 3 and is_bytes and cache.shape[2] != depth and scale is None:
        if (cache.shape[2], depth) == (caches.V4_BYTES, caches.V4_DEPTH):
            return caches.packed_v4_cache(cache), depth
        if cache.shape[2] == caches.v3_bytes(value_dim, rope_dim) and value_dim % 128 == 0:
            _check_widths(q, value_dim, rope_dim)
            return caches.packed_v3_cache(cache, value_dim), value_dim
    if cache.ndim not in (2, 3, 4) or cache.shape[-1] != depth or (is_bytes and scale is None):
        raise ValueError(
            f"{name} must have rows of {depth}, with kv_scale if it is FP8, or be packed and have "
            f"no kv_scale; got {cache.dtype} of shape {tuple(cache.shape)}."
        )
    cache = cache.view(fp8_dtype(q.device)) if cache.dtype == torch.uint8 else cache
    if is_bytes and cache.ndim == 2 and isinstance(scale, Tensor) and scale.numel() != 1:
        return caches.grouped_cache(cache, scale), depth
    _check_widths(q, value_dim, rope_dim)
    if cache.ndim != 3:
        cache = cache[:, None] if cache.ndim == 2 else caches.single_head(name, cache, q)
    return caches.plain_cache(cache, "kv_scale", scale), value_dim


def _turned_back(rows: Tensor, positions: Tensor | None, table: Tensor | None) -> Tensor:
    if positions is None and table is None:
        return rows
    if positions is None or table is None:
        raise ValueError("inv_rope_positions and inv_rope_cos_sin_cache must come together.")
    positions = checked_positions("inv_rope_positions", positions, None, rows)
    cos, sin = joined_table("inv_rope_cos_sin_cache", table, positions, _ROPE_DIM)
    turned = Rotation(cos, -sin, False)(rows[..., -_ROPE_DIM:])
    return torch.cat([rows[..., :-_ROPE_DIM], turned], -1)


def _delivered(rows: Tensor, out: Tensor | None, mx: tuple[Tensor, Tensor] | None) -> Tensor:
    if mx is None:
        if out is None:
            return rows.bfloat16()
        check_tensor("out", out, OUTPUT_DTYPES)
        delivered("out", out[..., : rows.shape[2]], rows)
        return out
    if out is not None:
        raise ValueError("out must be None with out_mxfp8, which takes its place.")
    check_operand("out_mxfp8[0]", mx[0])
    codes, scales = per_1x32_mx_quant_hip(rows.flatten(1), None, mx[0].dtype, scale_type=E8M0)
    delivered_scales("out_mxfp8[1]", mx[1], scales, "plain")
    return delivered("out_mxfp8[0]", mx[0], codes).view(rows.shape)


def _check_widths(q: Tensor, value_dim: int, rope_dim: int) -> None:
    if value_dim < 1 or rope_dim < 0 or value_dim + rope_dim != q.shape[2]:
        raise ValueError(
            f"kv_lora_rank and qk_rope_head_dim must add up to a head of q, {q.shape[2]}; "
            f"got {value_dim} and {rope_dim}."
        )
