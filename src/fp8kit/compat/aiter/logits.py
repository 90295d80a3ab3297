"""The logits of DeepSeek's sparse-attention indexer."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.checks import check_tensor_on
from fp8kit.compat.arguments import check_scale
from fp8kit.ops.gemm.checks import check_codes
from fp8kit.ops.indexer.checks import Names, check_contiguous_call, check_paged_call
from fp8kit.ops.indexer.logits import Pages, mqa_logits, paged_logits_into
from fp8kit.tensor import QTensor

_NAMES = Names(q="Q", k="KV", starts="cu_starts", ends="cu_ends")
_PAGED_NAMES = Names(
    q="q_fp8",
    cache="kv_cache",
    lengths="context_lens",
    block_table="kv_indices",
    max_length="max_model_len",
)


def fp8_mqa_logits(
    Q: Tensor,
    KV: Tensor,
    kv_scales: Tensor,
    weights: Tensor,
    cu_starts: Tensor,
    cu_ends: Tensor,
    clean_logits: bool = True,
) -> Tensor:
    """`fp8kit.mqa_logits` for keys `KV`, [T, D], with scales [T].

    Cells outside the windows are -inf whatever `clean_logits` says.
    """
    check_codes("KV", KV)
    check_contiguous_call(Q, KV, weights, cu_starts, cu_ends, _NAMES)
    check_scale("kv_scales", kv_scales, KV.device)
    count = KV.shape[0]
    if kv_scales.shape not in ((count,), (count, 1)) and (count, kv_scales.ndim) != (1, 0):
        raise ValueError(
            f"kv_scales must have shape {(count,)}, one for each key; got {tuple(kv_scales.shape)}."
        )
    keys = QTensor(KV, kv_scales.reshape(count, 1), "row")
    return mqa_logits(Q, keys, weights, cu_starts, cu_ends)


def flydsl_fp8_mqa_logits(
    Q: Tensor,
    KV: Tensor,
    kv_scales: Tensor,
    weights: Tensor,
    cu_starts: Tensor,
    cu_ends: Tensor,
    clean_logits: bool = True,
    stream: torch.cuda.Stream | None = None,
    variant: str | None = None,
) -> Tensor:
    """`fp8_mqa_logits` on `stream`. `variant` chooses among AITER's kernels.

    Cells outside the windows are -inf whatever `clean_logits` says.
    """
    if stream is None:
        return fp8_mqa_logits(Q, KV, kv_scales, weights, cu_starts, cu_ends)
    with torch.cuda.stream(stream):
        return fp8_mqa_logits(Q, KV, kv_scales, weights, cu_starts, cu_ends)


def deepgemm_fp8_paged_mqa_logits(
    q_fp8: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    out_logits: Tensor,
    context_lens: Tensor,
    kv_indices: Tensor,
    max_model_len: int,
    Preshuffle: bool = False,
    KVBlockSize: int = 1,
    ChunkK: int = 256,
    TotalCuCount: int | None = None,
    WavePerEU: int = 2,
    VarCtxSchedule: Tensor | None = None,
) -> None:
    """`fp8kit.paged_mqa_logits`, written to the first `max_model_len` columns of `out_logits`.

    It writes every one of those cells, so they need not hold -inf before. The arguments after
    `KVBlockSize` tune AITER's kernel, and are ignored.
    """
    if isinstance(kv_cache, Tensor) and kv_cache.dtype == getattr(q_fp8, "dtype", None):
        kv_cache = kv_cache.view(torch.uint8)
    arguments = q_fp8, kv_cache, weights, context_lens, kv_indices, max_model_len, Preshuffle
    check_paged_call(*arguments, _PAGED_NAMES)
    if KVBlockSize != kv_cache.shape[1]:
        raise ValueError(
            f"KVBlockSize must be the page size of kv_cache, {kv_cache.shape[1]}; "
            f"got {KVBlockSize}."
        )
    _check_out(out_logits, q_fp8, max_model_len)
    pages = Pages(kv_cache, context_lens, kv_indices, bool(Preshuffle))
    paged_logits_into(out_logits[:, :max_model_len], q_fp8, pages, weights)


def _check_out(out: Tensor, q: Tensor, width: int) -> None:
    check_tensor_on("out_logits", out, (torch.float32,), "q_fp8", q.device)
    rows = q.shape[0] * q.shape[1]
    if out.ndim != 2 or out.shape[0] != rows or out.shape[1] < width:
        raise ValueError(
            f"out_logits must have {rows} rows, one for each query, and at least {width} columns; "
            f"got shape {tuple(out.shape)}."
        )
    if out.requires_grad:
        raise ValueError("out_logits must not require a gradient, since logits have none.")
    row_stride, col_stride = out.stride()
    rows_overlap = rows > 1 and row_stride < (width if col_stride == 1 else 1)
    if rows_overlap or (width > 1 and col_stride == 0):
        raise ValueError(f"out_logits must not repeat its elements; got strides {out.stride()}.")
