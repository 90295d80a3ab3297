"""AITER's attention on FP8 queries, keys and values. They are decoded for `fp8kit.attention`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8kit.compat.aiter.operands import check_rank
from fp8kit.compat.aiter.outputs import delivered
from fp8kit.compat.aiter.sequences import check_bounds, owners, padded, unpadded
from fp8kit.compat.arguments import check_operand, check_scale
from fp8kit.formats import FP8_DTYPES
from fp8kit.ops.attention.prompt import attention
from fp8kit.plans.attention import MOST_HEAD_SIZE


def flash_attn_fp8_pertensor_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_descale: Tensor,
    k_descale: Tensor,
    v_descale: Tensor,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1, 0),
    softmax_scale: float | None = None,
    sink_ptr: Tensor | None = None,
) -> Tensor:
    """Bfloat16 [B, S, H, D], for operands in that order. Each scale has one element.

    The operands are decoded and rounded to FP8 again. A window must be causal.
    """
    named = ("q", q, q_descale), ("k", k, k_descale), ("v", v, v_descale)
    q, k, v = [decoded(*each, 4).transpose(1, 2) for each in named]
    causal, window = causality(causal, window_size)
    result = attention(q, k, v, causal=causal, scale=softmax_scale, window=window, sinks=sink_ptr)
    return result.transpose(1, 2).to(torch.bfloat16, memory_format=torch.contiguous_format)


def flash_attn_varlen_fp8_pertensor_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_descale: Tensor,
    k_descale: Tensor,
    v_descale: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    min_seqlen_q: int = 0,
    logits_soft_cap: float = 0.0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1, 0),
    softmax_scale: float | None = None,
    sink_ptr: Tensor | None = None,
) -> Tensor:
    """The same for sequences end to end, [T, H, D]. Each is padded to the longest.

    One that is longer than you said gives NaN. `min_seqlen_q` raises.
    """
    named = ("q", q, q_descale), ("k", k, k_descale), ("v", v, v_descale)
    q, k, v = [decoded(*each, 3) for each in named]
    check_bounds("cu_seqlens_q", cu_seqlens_q, None, q.device)
    check_bounds("cu_seqlens_k", cu_seqlens_k, len(cu_seqlens_q) - 1, q.device)
    if min_seqlen_q:
        raise ValueError(f"min_seqlen_q must be 0: no sequence is left out; got {min_seqlen_q}.")
    if q.shape[0] == 0 or k.shape[0] == 0:
        return q.new_zeros((*q.shape[:2], v.shape[2]), dtype=torch.bfloat16)
    causal, window = causality(causal, window_size)
    starts = (max_seqlen_k - cu_seqlens_k.diff()).int()
    result = attention(
        padded(q, cu_seqlens_q, max_seqlen_q).transpose(1, 2),
        padded(k, cu_seqlens_k, max_seqlen_k).transpose(1, 2),
        padded(v, cu_seqlens_k, max_seqlen_k).transpose(1, 2),
        causal=causal,
        scale=softmax_scale,
        window=window,
        softcap=logits_soft_cap or None,
        sinks=sink_ptr,
        key_starts=starts,
    )
    rows, is_used = unpadded(result.transpose(1, 2), cu_seqlens_q, q.shape[0])
    lost_keys = starts[owners(cu_seqlens_q, q.shape[0])[0]] < 0  # max_seqlen_k was too small
    rows = rows.masked_fill(lost_keys[:, None, None], math.nan)
    return rows.masked_fill(~is_used[:, None, None], 0).bfloat16()


def flydsl_flash_attn_fp8_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    q_descale: Tensor,
    k_descale: Tensor,
    v_descale: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_q: int,
    max_seqlen_kv: int,
    causal: bool,
    cross_seqlen: bool = True,
    softmax_scale: float | None = None,
    out: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor:
    """The same under vLLM's keywords. `cross_seqlen` chooses among AITER's kernels.

    `return_lse` raises.
    """
    if return_lse:
        raise ValueError("return_lse must be False: fp8kit.attention does not keep those sums.")
    result = flash_attn_varlen_fp8_pertensor_func(
        q, k, v, q_descale, k_descale, v_descale, cu_seqlens_q, cu_seqlens_kv, max_seqlen_q,
        max_seqlen_kv, causal=causal, softmax_scale=softmax_scale,
    )  # fmt: skip
    return delivered("out", out, result)


def flydsl_flash_attn_fp8_supported(
    device: torch.device,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    head_dim_v: int,
    dtype: torch.dtype = torch.float8_e4m3fn,
) -> bool:
    """Whether `flydsl_flash_attn_fp8_func` takes such heads. The device makes no difference."""
    sizes_fit = min(head_dim, head_dim_v) > 0 and max(head_dim, head_dim_v) <= MOST_HEAD_SIZE
    return dtype in FP8_DTYPES and sizes_fit and num_kv_heads > 0 and num_heads % num_kv_heads == 0


def decoded(name: str, codes: Tensor, scale: Tensor, ndim: int) -> Tensor:
    check_operand(name, codes)
    check_rank(name, codes, ndim)
    return (codes.float() * repeated_scale(f"{name}_descale", scale, codes.device)).bfloat16()


def repeated_scale(name: str, scale: Tensor | None, device: torch.device) -> Tensor:
    """One value, which vLLM expands to each sequence and head. None is 1."""
    if scale is None:
        return torch.ones((), device=device)
    check_scale(name, scale, device)
    axes = zip(scale.shape, scale.stride(), strict=True)
    if not all([size == 1 or (size and not step) for size, step in axes]):  # noqa: C419 (for Dynamo)
        raise ValueError(f"{name} must have one element, or repeat it; got {tuple(scale.shape)}.")
    return scale[(0,) * scale.ndim]


def causality(causal: bool, window_size: Sequence[int]) -> tuple[bool, int | None]:
    """From FlashAttention's keys to the left and right, of which a negative count is all."""
    left, right, *sink_keys = window_size
    causal = bool(causal) or right == 0
    if any(sink_keys) or (not causal and (left >= 0 or right > 0)):
        raise ValueError(
            "window_size must see no key to the right or all keys on both sides, and have no sink "
            f"keys; got {tuple(window_size)}."
        )
    return causal, left + 1 if left >= 0 else None
