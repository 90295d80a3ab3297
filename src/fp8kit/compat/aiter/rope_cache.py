"""RoPE with a write to the cache. PyTorch rotates and stores, in several launches.

A token whose slot is negative or past the cache is not stored.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.checks import INDEX_DTYPES, OUTPUT_DTYPES, check_shape, check_tensor, check_tensor_on
from fp8kit.compat.aiter.cache_writes import checked_slots, paged, rounded, static_scale, tiled_pair
from fp8kit.compat.aiter.operands import check_rank
from fp8kit.compat.aiter.outputs import deliver_rows, delivered
from fp8kit.compat.aiter.rope import Rotation, checked_positions, split_tables
from fp8kit.compat.arguments import FP8_OR_WIDER
from fp8kit.compat.quantizing import check_output
from fp8kit.formats import FP8_DTYPES


def fused_qk_rope_reshape_and_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    pos: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    is_neox: bool,
    flash_layout: bool,
    apply_scale: bool = True,
    offs: Tensor | None = None,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    output_zeros: bool = True,
    zeros_out: Tensor | None = None,
    upcast_operand: bool = False,
) -> tuple[Tensor, ...]:
    """Turns `q` and `k` [T, heads, D], and stores `k / k_scale` and `v / v_scale`.

    Returns both, the caches and, if asked, zeros like `q`. The caches are tiled, or with
    `flash_layout` [pages, P, heads, D]. FP4 ones, in `uint8`, raise. RoPE is always in float32.
    """
    _check_heads("q", q, q)
    for name, x in (("k", k), ("v", v)):
        _check_heads(name, x, q)
        check_shape(name, x, (len(q), k.shape[1], q.shape[2]), "with the tokens and width of q")
    for name, out, like in (("q_out", q_out, q), ("k_out", k_out, k), ("zeros_out", zeros_out, q)):
        if out is not None:
            check_output(name, out, OUTPUT_DTYPES, "its input", like)
    names, device = ("key_cache", "value_cache"), q.device
    if flash_layout:
        keys = paged(names[0], key_cache, "pshd", device)
        values = paged(names[1], value_cache, "pshd", device)
    else:
        keys, values = tiled_pair(names, key_cache, value_cache, device)
    keys, values = keys.check(*k.shape[1:]), values.check(*v.shape[1:])
    slots = checked_slots("slot_mapping", slot_mapping, len(q), device)
    k_scale = static_scale("k_scale", k_scale if apply_scale else None, device)
    v_scale = static_scale("v_scale", v_scale if apply_scale else None, device)
    cos, sin = split_tables(("cos", "sin"), cos, sin, checked_positions("pos", pos, offs, q))
    if q.shape[2] not in (cos.shape[1], 2 * cos.shape[1]):
        raise ValueError(
            f"cos must have D or D / 2 columns, for D = {q.shape[2]}; got {cos.shape[1]}."
        )

    rotate = Rotation(cos, sin, bool(is_neox), cos.shape[1] == q.shape[2])
    new_q, new_k = rotate(q), rotate(k)
    keys.store(new_k, k_scale, slots)
    values.store(v, v_scale, slots)
    new_q = new_q.to(q.dtype) if q_out is None else delivered("q_out", q_out, new_q)
    new_k = new_k.to(k.dtype) if k_out is None else delivered("k_out", k_out, new_k)
    if zeros_out is None and not output_zeros:
        return new_q, new_k, key_cache, value_cache
    zeros = torch.zeros_like(new_q, dtype=q.dtype) if zeros_out is None else zeros_out.zero_()
    return new_q, new_k, key_cache, value_cache, zeros


def fused_qk_rope_concat_and_cache_mla(
    q_nope: Tensor,
    q_pe: Tensor,
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    q_out: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor,
    q_scale: Tensor,
    positions: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    is_neox: bool,
    is_nope_first: bool,
    compute_all_q_rope: bool = False,
) -> None:
    """Joins the turned `q_pe` to `q_nope` in `q_out`, and the turned `k_pe` to `kv_c` in the cache.

    Each is divided by its scale if it goes to FP8. A token with a negative slot keeps its row of
    `q_out`, unless `compute_all_q_rope`. Tokens past the last slot are left out.
    """
    _check_heads("q_nope", q_nope, q_nope)
    _check_heads("q_pe", q_pe, q_nope)
    check_shape("q_pe", q_pe, (*q_nope.shape[:2], q_pe.shape[2]), "with the heads of q_nope")
    device, depth = q_nope.device, q_nope.shape[2] + q_pe.shape[2]
    kv_c, k_pe = [x[:, None] if getattr(x, "ndim", 0) == 2 else x for x in (kv_c, k_pe)]
    for name, x, like in (("kv_c", kv_c, q_nope), ("k_pe", k_pe, q_pe)):
        _check_heads(name, x, q_nope)
        check_shape(name, x, (len(like), kv_c.shape[1], like.shape[2]), "as wide as its queries")
    check_tensor_on("q_out", q_out, FP8_OR_WIDER, "q_nope", device)
    check_shape("q_out", q_out, (*q_nope.shape[:2], depth), "for both parts")
    kv_cache = kv_cache[:, :, None] if getattr(kv_cache, "ndim", 0) == 3 else kv_cache
    cache = paged("kv_cache", kv_cache, "pshd", device).check(kv_c.shape[1], depth)
    check_tensor("slot_mapping", slot_mapping, INDEX_DTYPES)
    count = min(slot_mapping.numel(), len(q_nope))
    slots = checked_slots("slot_mapping", slot_mapping, count, device)
    positions = checked_slots("positions", positions, count, device)
    tables = split_tables(("cos_cache", "sin_cache"), cos_cache, sin_cache, positions)
    check_shape("cos_cache", tables[0], (count, q_pe.shape[2] // 2), "a column for each pair")
    k_scale_, q_scale_ = [
        static_scale(name, scale if out.dtype in FP8_DTYPES else None, device)
        for name, scale, out in (("k_scale", k_scale, kv_cache), ("q_scale", q_scale, q_out))
    ]

    def joined(plain: Tensor, rotary: Tensor) -> Tensor:
        parts = [plain[:count].detach().float(), Rotation(*tables, bool(is_neox))(rotary[:count])]
        return torch.cat(parts if is_nope_first else parts[::-1], -1)

    cache.store(joined(kv_c, k_pe), k_scale_, slots)
    queries = rounded(joined(q_nope, q_pe), q_scale_, q_out.dtype)
    deliver_rows(q_out[:count], queries, (slots >= 0) | bool(compute_all_q_rope))


def _check_heads(name: str, x: Tensor, first: Tensor) -> None:
    check_tensor(name, x, OUTPUT_DTYPES)
    check_tensor_on(name, x, OUTPUT_DTYPES, "the queries", first.device)
    check_rank(name, x, 3)
