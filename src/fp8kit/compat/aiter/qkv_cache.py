"""A packed projection's norms and RoPE, with a write to the cache, in several launches of PyTorch.

A token whose slot is negative or past the cache is not stored.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8kit.checks import (
    INDEX_DTYPES,
    OUTPUT_DTYPES,
    check_shape,
    check_tensor,
    check_tensor_on,
    checked_number,
    is_integer,
)
from fp8kit.compat.aiter.cache_writes import (
    Slots,
    checked_slots,
    paged,
    rounded,
    static_scale,
)
from fp8kit.compat.aiter.outputs import delivered
from fp8kit.compat.aiter.rope import (
    Rotation,
    checked_positions,
    head_norm,
    joined_table,
    split_tables,
)
from fp8kit.compat.arguments import FP8_OR_WIDER, check_operand
from fp8kit.formats import FP8_DTYPES


def fused_qk_norm_rope_cache_pts_quant_shuffle(
    qkv: Tensor,
    qw: Tensor,
    kw: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    num_tokens: int,
    num_heads_q: int,
    num_heads_k: int,
    num_heads_v: int,
    head_size: int,
    is_neox_style: bool,
    eps: float,
    q_out: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    per_tensor_k_scale: Tensor,
    per_tensor_v_scale: Tensor,
    k_out: Tensor | None,
    v_out: Tensor | None,
    return_kv: bool,
    use_shuffle_layout: bool,
    block_size: int,
    x: int,
    rotary_dim: int = 0,
    v_norm: bool = False,
    q_out_fp8: Tensor | None = None,
    per_tensor_q_scale: Tensor | None = None,
    k_out_unquantized: Tensor | None = None,
) -> None:
    """Norms and turns the queries into `q_out`, and the keys into the cache beside the values.

    An FP8 cache takes them divided by their scales. With `return_kv`, so do `k_out` and `v_out`.
    The arguments after `rotary_dim` follow vLLM's use of them, and `v_norm` raises.
    """
    if v_norm:
        raise ValueError("v_norm must be False: the values are stored without a norm.")
    q, k, v = split_heads(qkv, (num_heads_q, num_heads_k, num_heads_v), head_size, num_tokens)
    positions = checked_positions("positions", positions, None, q)
    tables = joined_table("cos_sin", cos_sin, positions, rotary_dim or head_size)
    rotate = Rotation(*tables, bool(is_neox_style))
    q, k = rotate(head_norm("qw", q, qw, eps, False)), rotate(head_norm("kw", k, kw, eps, False))
    if q_out_fp8 is not None:
        check_operand("q_out_fp8", q_out_fp8)
        if per_tensor_q_scale is None:
            raise ValueError("per_tensor_q_scale must be given with q_out_fp8; got None.")
        scale = static_scale("per_tensor_q_scale", per_tensor_q_scale, q.device)
        deliver_heads("q_out_fp8", q_out_fp8, rounded(q.to(qkv.dtype), scale, q_out_fp8.dtype))
    deliver_heads("k_out_unquantized", k_out_unquantized, k)
    deliver_heads("q_out", q_out, q)
    _store(
        (k, v), (k_cache, v_cache), (per_tensor_k_scale, per_tensor_v_scale), slot_mapping,
        (k_out, v_out) if return_kv else (None, None), use_shuffle_layout, block_size, x,
    )  # fmt: skip


def fused_qk_norm_mrope_3d_cache_pts_quant_shuffle(
    qkv: Tensor,
    qw: Tensor,
    kw: Tensor,
    cos_sin: Tensor,
    positions: Tensor,
    num_tokens: int,
    num_heads_q: int,
    num_heads_k: int,
    num_heads_v: int,
    head_size: int,
    is_neox_style: bool,
    mrope_section_: Sequence[int],
    is_interleaved: bool,
    eps: float,
    q_out: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slot_mapping: Tensor,
    per_tensor_k_scale: Tensor,
    per_tensor_v_scale: Tensor,
    k_out: Tensor | None,
    v_out: Tensor | None,
    return_kv: bool,
    use_shuffle_layout: bool,
    block_size: int,
    x: int,
    rotary_dim: int = 0,
    gemma_norm: bool = False,
) -> None:
    """`fused_qk_norm_rope_cache_pts_quant_shuffle` for `positions` [3, T]: time, row and column.

    `mrope_section_` counts the pairs that each of them turns. `gemma_norm` adds 1 to the weights.
    """
    q, k, v = split_heads(qkv, (num_heads_q, num_heads_k, num_heads_v), head_size, num_tokens)
    check_tensor_on("positions", positions, INDEX_DTYPES, "qkv", q.device)
    check_shape("positions", positions, (3, len(q)), "three for each token")
    tables = joined_table("cos_sin", cos_sin, positions, rotary_dim or head_size)
    cos, sin = [_by_section(each, mrope_section_, is_interleaved) for each in tables]
    rotate = Rotation(cos, sin, bool(is_neox_style))
    q = rotate(head_norm("qw", q, qw, eps, gemma_norm))
    k = rotate(head_norm("kw", k, kw, eps, gemma_norm))
    deliver_heads("q_out", q_out, q)
    _store(
        (k, v), (k_cache, v_cache), (per_tensor_k_scale, per_tensor_v_scale), slot_mapping,
        (k_out, v_out) if return_kv else (None, None), use_shuffle_layout, block_size, x,
    )  # fmt: skip


def fused_qkv_split_qk_norm_rope_cache(
    qkv: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    qh: int,
    kvh: int,
    head_dim: int,
    is_neox: bool = True,
    offsets: Tensor | None = None,
    reuse_freqs_front_part: bool = True,
    attn_output_gate: bool = False,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    eps: float = 1e-5,
    gated_qkv_layout: str = "interleaved",
    kv_cache_layout: str = "HND",
    q_scale: float = 1.0,
) -> tuple[Tensor, ...]:
    """`(q, k, v)`, or `(q, gate, k, v)`, and stores `k / k_scale` and `v / v_scale`.

    The norms add 1 to their weights, and are rounded to the type of `qkv`. `q_scale` multiplies
    `q`, as in vLLM's use of it.
    """
    order = {"HND": "phsd", "NHD": "pshd"}.get(str(kv_cache_layout).upper())
    if order is None:
        raise ValueError(f"kv_cache_layout must be 'HND' or 'NHD'; got {kv_cache_layout!r}.")
    if gated_qkv_layout not in ("interleaved", "blocked"):
        raise ValueError(
            f"gated_qkv_layout must be 'interleaved' or 'blocked'; got {gated_qkv_layout!r}."
        )
    q, k, v = split_heads(qkv, (qh * (2 if attn_output_gate else 1), kvh, kvh), head_dim)
    gates, device = [], qkv.device
    if attn_output_gate:
        q, gate = q.chunk(2, 1) if gated_qkv_layout == "blocked" else (q[:, ::2], q[:, 1::2])
        gates.append(gate.clone(memory_format=torch.contiguous_format))
    keys = paged("key_cache", key_cache, order, device).check(kvh, head_dim)
    values = paged("value_cache", value_cache, order, device).check(kvh, head_dim)
    slots = checked_slots("slot_mapping", slot_mapping, len(q), device)
    scales = static_scale("k_scale", k_scale, device), static_scale("v_scale", v_scale, device)
    positions = checked_positions("positions", positions, offsets, q)
    tables = split_tables(("cos", "sin"), cos, sin, positions)
    rotate = Rotation(*tables, bool(is_neox), not reuse_freqs_front_part)
    q = rotate(head_norm("q_weight", q, q_weight, eps, True).to(qkv.dtype))
    q = q * checked_number("q_scale", q_scale)
    k = rotate(head_norm("k_weight", k, k_weight, eps, True).to(qkv.dtype))
    keys.store(k, scales[0], slots)
    values.store(v, scales[1], slots)
    return q.to(qkv.dtype), *gates, k.to(qkv.dtype), v.clone(memory_format=torch.contiguous_format)


def split_heads(
    qkv: Tensor, counts: Sequence[int], depth: int, tokens: int | None = None
) -> Sequence[Tensor]:
    """Views [T, heads, D] of each part."""
    check_tensor("qkv", qkv, OUTPUT_DTYPES)
    if [size for size in (*counts, depth) if not is_integer(size) or size < 0]:
        raise ValueError(
            f"The counts of heads and their size must be integers; got {counts}, {depth}."
        )
    needed = len(qkv) if tokens is None else tokens, sum(counts) * depth
    if qkv.shape != needed and qkv.shape != (needed[0], sum(counts), depth):
        raise ValueError(f"qkv must have shape {needed}, for its heads; got {tuple(qkv.shape)}.")
    heads, parts, first = qkv.detach().view(needed[0], sum(counts), depth), [], 0
    for count in counts:  # the views of split could not be written to
        parts.append(heads[:, first : first + count])
        first += count
    return parts


def deliver_heads(name: str, out: Tensor | None, heads: Tensor) -> None:
    """`out` may have the heads of a token in one row."""
    if out is not None:
        delivered(name, out, heads.flatten(1) if getattr(out, "ndim", 0) == 2 else heads)


def _by_section(rows: Tensor, sections: Sequence[int], is_interleaved: bool) -> Tensor:
    """[T, pairs], from [3, T, pairs]."""
    if len(sections) != 3 or sum(sections) != rows.shape[2]:
        raise ValueError(
            f"mrope_section_ must have 3 counts that add up to {rows.shape[2]}; got {sections}."
        )
    pair = torch.arange(rows.shape[2], device=rows.device)
    if is_interleaved:
        is_row, is_column = [(pair % 3 == i) & (pair < 3 * sections[i]) for i in (1, 2)]
    else:
        is_row, is_column = pair >= sections[0], pair >= sections[0] + sections[1]
    return rows[2].where(is_column, rows[1].where(is_row, rows[0]))


def _store(
    tokens: Sequence[Tensor],
    caches: Sequence[Tensor],
    scales: Sequence[Tensor],
    slot_mapping: Tensor,
    outs: Sequence[Tensor | None],
    is_tiled: bool,
    page_size: int,
    run: int,
) -> None:
    device, steps = tokens[0].device, []
    slots = checked_slots("slot_mapping", slot_mapping, len(tokens[0]), device)
    for kind, x, cache, scale in zip("kv", tokens, caches, scales, strict=True):
        check_operand(name := f"{kind}_cache", cache, FP8_OR_WIDER)
        if is_tiled:
            target = _tiles_of(name, cache, x, page_size, run)
        else:
            target = paged(name, cache, "shd" if cache.ndim == 3 else "pshd", device)
        given = scale if cache.dtype in FP8_DTYPES else None
        steps.append(
            (target.check(*x.shape[1:]), static_scale(f"per_tensor_{kind}_scale", given, device))
        )
    for kind, x, (target, factor), out in zip("kv", tokens, steps, outs, strict=True):
        deliver_heads(f"{kind}_out", out, target.store(x, factor, slots))


def _tiles_of(name: str, cache: Tensor, x: Tensor, page_size: int, run: int) -> Slots:
    """Whatever shape the cache shows, its pages are contiguous and tiled."""
    heads, depth = x.shape[1:]
    is_key, elements = name == "k_cache", page_size * heads * depth
    if run < 1 or page_size < 1 or (depth if is_key else page_size) % run:
        raise ValueError(f"x must divide head_size and block_size, {page_size}; got {run}.")
    is_by_page = cache.numel() == len(cache) * elements and cache[:1].is_contiguous()
    if not is_by_page and (cache.numel() % elements or not cache.is_contiguous()):
        raise ValueError(
            f"{name} must have contiguous pages of {elements} elements; got shape "
            f"{tuple(cache.shape)} with strides {cache.stride()}."
        )
    tile = (depth // run, page_size) if is_key else (page_size // run, depth)
    view = cache.view(cache.numel() // elements, heads, *tile, run)
    return paged(name, view, "phdsx" if is_key else "phtds", x.device)
