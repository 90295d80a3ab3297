"""The FP8 operands of latent attention, from their parts. The steps are separate launches."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp8kit.checks import OUTPUT_DTYPES, check_shape, check_tensor, check_tensor_on, is_integer
from fp8kit.compat.aiter.operands import check_rank
from fp8kit.compat.aiter.outputs import delivered
from fp8kit.compat.aiter.sequences import rows_of
from fp8kit.compat.arguments import single_scale
from fp8kit.compat.quantizing import checked_format, checked_top
from fp8kit.ops.quantize.cast import cast


def fused_mla_prefill_qkv_fp8(
    q: Tensor,
    k_nope: Tensor,
    v: Tensor,
    k_pe: Tensor,
    num_heads_out: int,
    out_dtype: torch.dtype,
    q_out: Tensor | None = None,
    k_out: Tensor | None = None,
    v_out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """`q`, `k_nope` with `k_pe`, and `v`, rounded without a scale. Overflow saturates.

    Each is [T, num_heads_out, ...], and its head h is the input's `h % H`.
    """
    check_tensor("q", q, OUTPUT_DTYPES)
    k_pe = k_pe[:, None] if getattr(k_pe, "ndim", 0) == 2 else k_pe
    for name, x in (("q", q), ("k_nope", k_nope), ("v", v), ("k_pe", k_pe)):
        check_tensor_on(name, x, OUTPUT_DTYPES, "q", q.device)
        check_rank(name, x, 3)
    count, heads, depth = q.shape
    check_shape("k_pe", k_pe, (count, 1, k_pe.shape[2]), "one for all heads of a token")
    check_shape("k_nope", k_nope, (count, heads, depth - k_pe.shape[2]), "that of q less k_pe")
    check_shape("v", v, (count, heads, v.shape[2]), "with the heads of q")
    if not is_integer(num_heads_out) or not 0 < heads <= num_heads_out:
        raise ValueError(f"num_heads_out must be at least {heads}; got {num_heads_out!r}.")
    dtype = checked_format("out_dtype", out_dtype, q.device).dtype
    tokens = torch.arange(count, device=q.device)[:, None]
    chosen = torch.arange(num_heads_out, device=q.device) % heads
    k = torch.cat([k_nope, k_pe.expand(-1, heads, -1)], -1)
    q, k, v = [
        delivered(name, out, rows_of(cast(x, dtype), tokens, chosen))
        for name, out, x in (("q_out", q_out, q), ("k_out", k_out, k), ("v_out", v_out, v))
    ]
    return q, k, v


def fused_bf16_bmm_cat_quant_pad_mla(
    q_nope: Tensor,
    w_uk_t: Tensor,
    q_pe: Tensor,
    q_scale: Tensor,
    num_padded_heads: int | None = None,
    out: Tensor | None = None,
    fp8_max: float | None = None,
    config: dict[str, Any] | None = None,
) -> Tensor:
    """Codes of `q_nope @ w_uk_t`, for each head, joined to `q_pe` and divided by `q_scale`.

    `q_nope` is [H, T, P] and `q_pe` [T, H, R]. The result, [T, num_padded_heads, L + R], repeats
    each head in turn, and saturates at `fp8_max`.
    """
    check_tensor("q_nope", q_nope, OUTPUT_DTYPES)
    for name, x in (("q_nope", q_nope), ("w_uk_t", w_uk_t), ("q_pe", q_pe)):
        check_tensor_on(name, x, (q_nope.dtype,), "q_nope", q_nope.device)
        check_rank(name, x, 3)
    heads, count, depth = q_nope.shape
    check_shape("w_uk_t", w_uk_t, (heads, depth, w_uk_t.shape[2]), "a matrix for each head")
    check_shape("q_pe", q_pe, (count, heads, q_pe.shape[2]), "with the tokens first")
    padded = heads if num_padded_heads is None else num_padded_heads
    if not is_integer(padded) or not 0 < heads <= padded or padded % heads:
        raise ValueError(f"num_padded_heads must be a multiple of {heads}; got {padded!r}.")
    fmt = checked_format("out.dtype", getattr(out, "dtype", None), q_nope.device)
    top = fmt.max_value if fp8_max is None else checked_top("fp8_max", fp8_max, fmt)
    check_tensor("q_scale", q_scale, (torch.float32,))
    single_scale("q_scale", q_scale, q_nope.device)
    q = torch.cat([torch.bmm(q_nope, w_uk_t).transpose(0, 1), q_pe], -1).detach()
    codes = cast((q.float() / q_scale.reshape(())).clamp(-top, top), fmt.dtype).view(torch.uint8)
    return delivered("out", out, codes.repeat_interleave(padded // heads, 1).view(fmt.dtype))
