"""AITER's plans, which split long sequences among a card's units, and the sum of such splits.

Latent attention here splits nothing that its caller sees. So a plan is small and empty, all zeros,
but for the one setting that changes a result: `topk`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.checks import OUTPUT_DTYPES, check_shape, check_tensor, check_tensor_on, is_integer
from fp8kit.compat.aiter.cache_writes import store
from fp8kit.compat.aiter.latent_softmax import Partial
from fp8kit.compat.aiter.operands import check_rank
from fp8kit.compat.aiter.sequences import check_bounds, check_indices, owners
from fp8kit.compat.arguments import FP8_OR_WIDER

_Buffers = tuple[tuple[int | tuple[int, int], torch.dtype], ...]

_BUFFERS: _Buffers = (
    (2, torch.uint64),
    (2, torch.int32),
    ((1, 8), torch.int32),
    (2, torch.int32),
    ((1, 2), torch.int32),
    (1, torch.int32),
)
_TOPK_WORD = 7  # of the first piece of work, where AITER has padding


class ShapeSupport(NamedTuple):
    native: bool
    supported: bool


def get_mla_metadata_info_v1(
    batch_size: int,
    max_seqlen_qo: int,
    num_head_qo: int,
    q_dtype: torch.dtype,
    kv_dtype: torch.dtype,
    is_sparse: int,
    fast_mode: bool = True,
    num_kv_splits: int = 32,
    intra_batch_mode: bool = False,
    max_split_per_batch: int = -1,
) -> _Buffers:
    """The shape and type of each of a plan's six buffers. They are the same for every batch."""
    return _BUFFERS


def get_ps_metadata_info_v1(
    batch_size: int, num_head_k: int, max_qlen: int, qlen_granularity: int = 256
) -> _Buffers:
    """The same for `get_ps_metadata_v1`."""
    return _BUFFERS


def get_mla_metadata_v1(
    seqlens_qo_indptr: Tensor,
    seqlens_kv_indptr: Tensor,
    kv_last_page_lens: Tensor,
    num_heads_per_head_k: int,
    num_heads_k: int,
    is_causal: bool,
    work_metadata_ptrs: Tensor,
    work_info_set: Tensor,
    work_indptr: Tensor,
    reduce_indptr: Tensor,
    reduce_final_map: Tensor,
    reduce_partial_map: Tensor,
    page_size: int = 1,
    kv_granularity: int = 16,
    max_seqlen_qo: int = -1,
    uni_seqlen_qo: int = -1,
    fast_mode: bool = True,
    topk: int = -1,
    max_split_per_batch: int = -1,
    intra_batch_mode: bool = False,
    is_cp_round_robin: bool = False,
    mla_version: int = 0,
    dtype_q_nope: torch.dtype | None = None,
    dtype_q_rope: torch.dtype | None = None,
    dtype_kv_nope: torch.dtype | None = None,
    dtype_kv_rope: torch.dtype | None = None,
    dtype_q: torch.dtype | None = None,
    dtype_kv: torch.dtype | None = None,
) -> None:
    """Writes an empty plan for `mla_decode_fwd`, whose own arguments decide the mask.

    With `topk`, token t of that call sees at most that many keys, from `kv_indices[t * topk]` on.
    Its `max_seqlen_q` must then be 1, or it gives NaN.
    """
    if not is_integer(topk) or topk == 0 or (topk > 0 and page_size != 1):
        raise ValueError(f"topk must be -1, or positive with page_size=1; got {topk!r}.")
    _clear(work_indptr, work_info_set, reduce_indptr, reduce_final_map, reduce_partial_map)
    if topk > 0:
        _topk_word(work_info_set).fill_(topk)


def get_ps_metadata_v1(
    seqlens_qo_indptr: Tensor,
    pages_kv_indptr: Tensor,
    context_lens: Tensor,
    gqa_ratio: int,
    num_heads_k: int,
    work_metadata_ptrs: Tensor,
    work_indptr: Tensor,
    work_info: Tensor,
    reduce_indptr: Tensor,
    reduce_final_map: Tensor,
    reduce_partial_map: Tensor,
    qhead_granularity: int = 1,
    qlen_granularity: int = 256,
    kvlen_granularity: int = 16,
    block_size: int = 16,
    is_causal: bool = True,
) -> None:
    """Writes an empty plan for `mla_prefill_ps_asm_fwd`. `block_size` must be 1, as in vLLM."""
    if block_size != 1:
        raise ValueError(f"block_size must be 1, a token for each page; got {block_size!r}.")
    _clear(work_indptr, work_info, reduce_indptr, reduce_final_map, reduce_partial_map)


def get_meta_param(
    num_kv_splits: int | None,
    bs: int,
    total_kv: int,
    nhead: int,
    max_seqlen_q: int,
    dtype: torch.dtype,
    tg_factor: int = 1,
    ignore_total_kv: int = 0,
) -> tuple[int, Tensor]:
    """The splits of each sequence, one by default, and their bounds on the current GPU, if any."""
    splits, device = num_kv_splits or 1, "cuda" if torch.cuda.is_available() else None
    return splits, torch.arange(bs + 1, dtype=torch.int32, device=device) * splits


def get_mla_decode_shape_support(
    num_heads: int,
    max_seqlen_qo: int,
    q_dtype: torch.dtype,
    kv_dtype: torch.dtype,
    *,
    v_head_dim: int = 512,
    return_lse: bool = False,
    causal: bool = True,
) -> ShapeSupport:
    """`mla_decode_fwd` takes any number of heads without padding. It follows vLLM's use of it."""
    is_taken = q_dtype in FP8_OR_WIDER and kv_dtype in FP8_OR_WIDER and max_seqlen_qo >= 1
    return ShapeSupport(is_taken, is_taken)


def mla_reduce_v1(
    partial_output: Tensor,
    partial_lse: Tensor,
    reduce_indptr: Tensor,
    reduce_final_map: Tensor,
    reduce_partial_map: Tensor,
    max_seqlen_q: int,
    num_kv_splits: int,
    final_output: Tensor,
    final_lse: Tensor | None = None,
) -> None:
    """Joins the splits of each tile of queries. The rows of a tile that has none stay as they are.

    `reduce_final_map` must be given.
    """
    check_tensor("final_output", final_output, OUTPUT_DTYPES)
    check_rank("final_output", final_output, 3)
    device, (heads, width) = final_output.device, final_output.shape[1:]
    for name, x, size in (
        ("partial_output", partial_output, width),
        ("partial_lse", partial_lse, 1),
    ):
        check_tensor_on(name, x, (torch.float32,), "final_output", device)
        if x.numel() != len(partial_output) * heads * size:
            raise ValueError(f"{name} must have rows of {heads} x {size}; got {tuple(x.shape)}.")
    check_bounds("reduce_indptr", reduce_indptr, None, device)
    tiles = len(reduce_indptr) - 1
    check_tensor_on("reduce_final_map", reduce_final_map, (torch.int32,), "final_output", device)
    check_shape("reduce_final_map", reduce_final_map, (tiles, 2), "the bounds of each tile")
    check_indices("reduce_partial_map", reduce_partial_map, None, device)
    if final_lse is not None:
        check_tensor_on("final_lse", final_lse, (torch.float32,), "final_output", device)
        check_shape("final_lse", final_lse, final_output.shape[:2], "one for each token and head")
    if not (len(partial_output) and len(reduce_partial_map)):
        return

    tile, _, is_used = owners(reduce_indptr, len(reduce_partial_map))
    steps, is_spare = torch.arange(max_seqlen_q, device=device), ~is_used[:, None, None]
    rows = (reduce_partial_map[:, None] + steps).clamp(0, len(partial_output) - 1)
    top = partial_lse.reshape(-1, heads)[rows].masked_fill(is_spare, -math.inf)
    sums = partial_output.reshape(-1, heads, width)[rows]
    sums = sums.masked_fill((top == -math.inf)[..., None], 0)
    whole = Partial(top, torch.ones_like(top), sums).joined_by(tile, tiles)
    targets = reduce_final_map[:, :1] + steps
    is_target = (targets < reduce_final_map[:, 1:]) & (reduce_indptr.diff() > 0)[:, None]
    targets = targets.masked_fill(~is_target, -1).flatten()
    store(final_output, 1, whole.result().flatten(0, 1).to(final_output.dtype), targets)
    if final_lse is not None:
        store(final_lse, 1, whole.lse().flatten(0, 1), targets)


def planned_topk(work: Tensor | None, device: torch.device) -> Tensor:
    """On the device. It is 0 for none."""
    if work is None:
        return torch.zeros(1, dtype=torch.int32, device=device)
    check_tensor_on("work_info_set", work, (torch.int32,), "q", device)
    return _topk_word(work)


def _topk_word(work: Tensor) -> Tensor:
    if work.ndim != 2 or len(work) < 1 or work.shape[1] != 8:
        raise ValueError(f"work_info_set must have rows of 8; got shape {tuple(work.shape)}.")
    return work[:1, _TOPK_WORD]


def _clear(*buffers: Tensor) -> None:
    names = "work_indptr", "work_info", "reduce_indptr", "reduce_final_map", "reduce_partial_map"
    for name, buffer in zip(names, buffers, strict=True):
        check_tensor(name, buffer, (torch.int32,))
    for buffer in buffers:
        buffer.zero_()
