"""MiniMax-M3's step before sparse attention, whose projection also feeds an indexer."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp8kit.checks import OUTPUT_DTYPES, check_shape, check_tensor_on
from fp8kit.compat.aiter.cache_writes import (
    Slots,
    checked_slots,
    paged,
    rounded,
    static_scale,
    store,
    tiled_pair,
)
from fp8kit.compat.aiter.qkv_cache import deliver_heads, split_heads
from fp8kit.compat.aiter.quant import pertoken_quant
from fp8kit.compat.aiter.rope import Rotation, checked_positions, head_norm, joined_table
from fp8kit.compat.arguments import FP8_OR_WIDER
from fp8kit.devices import fp8_dtype
from fp8kit.formats import FP8_DTYPES

_DEPTH = 128
_KINDS = ("auto", "fp8", "fp8_e4m3", "fp8_e4m3_static", "fp8_e4m3_unit")


def fused_qknorm_idxrqknorm(
    qkv: Tensor,
    q_norm_weight: Tensor,
    k_norm_weight: Tensor,
    cos_sin_cache: Tensor,
    positions: Tensor,
    num_heads: int,
    num_kv_heads: int,
    rotary_dim: int,
    eps: float,
    index_q_norm_weight: Tensor | None = None,
    index_k_norm_weight: Tensor | None = None,
    num_index_heads: int = 0,
    slot_mapping: Tensor | None = None,
    kv_cache_k: Tensor | None = None,
    kv_cache_v: Tensor | None = None,
    index_cache: Tensor | None = None,
    block_size: int = 0,
    q_out: Tensor | None = None,
    index_q_out: Tensor | None = None,
    index_slot_mapping: Tensor | None = None,
    kv_cache_dtype: str = "auto",
    index_cache_dtype: str | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    asm_layout: bool = False,
    skip_index_branch: bool = False,
) -> None:
    """Norms and turns the queries and keys in `qkv`, in place unless they have somewhere to go.

    Heads have 128 elements. With `"fp8"` or `"fp8_e4m3"`, `k_scale` and `v_scale` receive a scale
    for each token and head. `"fp8_e4m3_unit"` has no scales, and `"fp8_e4m3_static"` reads one from
    each. That and `skip_index_branch` follow vLLM's use of them. The steps are separate launches.
    """
    counts = num_heads, num_kv_heads, num_kv_heads, num_index_heads, int(num_index_heads > 0)
    q, k, v, index_q, index_k = split_heads(qkv, counts, _DEPTH)
    positions = checked_positions("positions", positions, None, q)
    rotate = Rotation(*joined_table("cos_sin_cache", cos_sin_cache, positions, rotary_dim), True)

    def turned(name: str, x: Tensor, weight: Tensor | None) -> Tensor:
        normed = head_norm(f"{name}_norm_weight", x, weight, eps, True)  # type: ignore[arg-type]
        return rotate(normed).to(qkv.dtype)

    new_q, new_k = turned("q", q, q_norm_weight), turned("k", k, k_norm_weight)
    if num_index_heads and not skip_index_branch:
        new_index_q = turned("index_q", index_q, index_q_norm_weight)
        new_index_k = turned("index_k", index_k, index_k_norm_weight)
        if kv_cache_k is None:
            index_k.copy_(new_index_k)
        else:
            kind = kv_cache_dtype if index_cache_dtype is None else index_cache_dtype
            cache = _typed("index_cache", index_cache, "index_cache_dtype", kind, q.device)
            given = slot_mapping if index_slot_mapping is None else index_slot_mapping
            slots = checked_slots("index_slot_mapping", given, len(q), q.device)  # type: ignore[arg-type]
            target = paged("index_cache", cache.unsqueeze(-2), "pshd"[3 - cache.ndim :], q.device)
            target.check(1, _DEPTH).store(new_index_k, None, slots)
        _deliver("index_q_out", index_q if index_q_out is None else index_q_out, new_index_q)
    if kv_cache_k is None:
        k.copy_(new_k)
    else:
        names = "kv_cache_k", "kv_cache_v"
        keys, values = [
            _typed(name, cache, "kv_cache_dtype", kv_cache_dtype, q.device)
            for name, cache in zip(names, (kv_cache_k, kv_cache_v), strict=True)
        ]
        if asm_layout:
            targets = tiled_pair(names, keys, values, q.device)
        else:
            targets = (
                paged(names[0], keys, "pshd", q.device),
                paged(names[1], values, "pshd", q.device),
            )
        if block_size != targets[0].view.shape[1]:
            raise ValueError(f"block_size must be {targets[0].view.shape[1]}; got {block_size!r}.")
        slots = checked_slots("slot_mapping", slot_mapping, len(q), q.device)  # type: ignore[arg-type]
        _store(targets[0], new_k, "k_scale", k_scale, kv_cache_dtype, slots, asm_layout)
        _store(targets[1], v, "v_scale", v_scale, kv_cache_dtype, slots, asm_layout)
    _deliver("q_out", q if q_out is None else q_out, new_q)


def _typed(
    name: str, cache: Tensor | None, kind_name: str, kind: str, device: torch.device
) -> Tensor:
    if kind not in _KINDS:
        raise ValueError(f"{kind_name} must be one of {_KINDS}; got {kind!r}.")
    if cache is None:
        raise ValueError(f"{name} must be given with kv_cache_k; got None.")
    dtypes = OUTPUT_DTYPES if kind == "auto" else (*FP8_DTYPES, torch.uint8)
    check_tensor_on(name, cache, dtypes, "qkv", device)
    return cache.view(fp8_dtype(device)) if cache.dtype == torch.uint8 else cache


def _store(
    target: Slots,
    x: Tensor,
    name: str,
    scale: Tensor | None,
    kind: str,
    slots: Tensor,
    is_tiled: bool,
) -> None:
    target.check(*x.shape[1:])
    if kind in ("auto", "fp8_e4m3_unit"):
        target.store(x, None, slots)
    elif scale is None:
        raise ValueError(f"{name} must be given with kv_cache_dtype={kind!r}; got None.")
    elif kind == "fp8_e4m3_static":
        target.store(x, static_scale(name, scale, x.device), slots)
    else:
        pages, size = len(target.view), math.prod(target.view.shape[1 : target.axes])
        check_tensor_on(name, scale, (torch.float32,), "qkv", x.device)
        needed = (pages, x.shape[1], size) if is_tiled else (x.shape[1], pages * size)
        check_shape(name, scale, needed, "one for each slot and head")
        codes, scales = pertoken_quant(x, quant_dtype=target.view.dtype)
        store(target.view, target.axes, codes, slots)
        store(scale.mT, scale.ndim - 1, scales[..., 0], slots)


def _deliver(name: str, out: Tensor, heads: Tensor) -> None:
    check_tensor_on(name, out, FP8_OR_WIDER, "qkv", heads.device)
    deliver_heads(name, out, rounded(heads, None, out.dtype))
