"""Keys and values of latent attention, from its paged cache."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.blocks import Block, block_extents, checked_scale, spread
from fp8kit.checks import INDEX_DTYPES, OUTPUT_DTYPES, check_tensor_on
from fp8kit.compat.aiter.operands import WEIGHT_BLOCK, check_rank, operand, product
from fp8kit.compat.aiter.prompt_attention import repeated_scale
from fp8kit.compat.aiter.sequences import check_bounds, owners, rows_of
from fp8kit.compat.aiter.shuffle import check_shuffled, unshuffled
from fp8kit.compat.arguments import FP8_OR_WIDER, check_matrix, check_operand
from fp8kit.compat.shuffle_marks import check_not_shuffled
from fp8kit.formats import FP8_DTYPES
from fp8kit.nn.functional import linear
from fp8kit.tensor import QTensor


def gather_kv_b_proj(
    k_buffer: Tensor,
    k_scale: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    kv_prefix_sum_context_lens: Tensor,
    kv_proj_weight: Tensor,
    kv_proj_scale: Tensor | None,
    k_prefix: Tensor,
    v_prefix: Tensor,
    weight_preshuffle: bool = False,
    shuffled_kv_cache: bool = False,
) -> None:
    """Projects each sequence's cached latents into `k_prefix` and `v_prefix`, [T, heads, ...].

    `k_buffer` is [pages, P, latent + rope], and its last columns end each key. `k_scale` belongs to
    an FP8 cache only. The weight's scale is for rows or for blocks of 128 x 128, or None for 1.
    `shuffled_kv_cache` and FP4 weights raise.
    """
    if shuffled_kv_cache:
        raise ValueError("shuffled_kv_cache must be False, as its layout is not supported.")
    _check_shapes(k_buffer, kv_proj_weight, k_prefix, v_prefix)
    bounds, device = kv_prefix_sum_context_lens, k_buffer.device
    check_bounds("kv_indptr", kv_indptr, None, device)
    check_bounds("kv_prefix_sum_context_lens", bounds, len(kv_indptr) - 1, device)
    check_tensor_on("kv_indices", kv_indices, INDEX_DTYPES, "k_buffer", device)
    check_rank("kv_indices", kv_indices, 1)
    count, heads, value_dim = v_prefix.shape
    if count == 0 or kv_indices.numel() == 0:
        return

    size, depth = k_buffer.shape[1], kv_proj_weight.shape[1]
    sequence, place, is_used = owners(bounds, count)
    page = kv_indices[(kv_indptr[sequence] + place // size) * is_used] * is_used
    rows = rows_of(k_buffer, page, place % size)
    scale = repeated_scale("k_scale", k_scale if rows.dtype in FP8_DTYPES else None, device)
    sums = _project(rows[:, :depth], scale, kv_proj_weight, kv_proj_scale, weight_preshuffle)
    keys, values = sums.view(count, heads, -1).tensor_split([sums.shape[1] // heads - value_dim], 2)
    rope = (rows[:, None, depth:].float() * scale).expand(-1, heads, -1)
    for out, new in ((k_prefix, torch.cat([keys, rope], 2)), (v_prefix, values)):
        out.copy_(new.where(is_used[:, None, None], out))


def _project(
    x: Tensor, x_scale: Tensor, weight: Tensor, scale: Tensor | None, shuffled: bool
) -> Tensor:
    scale = torch.ones((), device=x.device) if scale is None else scale
    check_tensor_on("kv_proj_scale", scale, OUTPUT_DTYPES, "k_buffer", x.device)
    is_by_row = scale.ndim < 2 or scale.shape == (weight.shape[0], 1)
    block: Block = "row" if is_by_row else WEIGHT_BLOCK
    scale = (scale.reshape(-1, 1) if is_by_row else scale).float()
    if weight.dtype in FP8_DTYPES:
        b = operand("kv_proj_weight", weight, "kv_proj_scale", scale, block, shuffled)
        if x.dtype in FP8_DTYPES:
            return product(QTensor(x, x_scale, "tensor"), b, torch.float32)
        return linear(x, b, recipe="weight_only", out_dtype=torch.float32)
    if shuffled:
        check_shuffled("kv_proj_weight", weight)
        weight = unshuffled(weight)
    else:
        check_not_shuffled("kv_proj_weight", weight, "Pass weight_preshuffle=True.")
    scale = checked_scale(scale, block, weight.shape, x.device, "kv_proj_scale")
    scaled = weight.detach().float() * spread(
        scale, block_extents(block, weight.shape), weight.shape
    )
    return x.float() @ scaled.mT * x_scale


def _check_shapes(cache: Tensor, weight: Tensor, keys: Tensor, values: Tensor) -> None:
    check_operand("k_buffer", cache, FP8_OR_WIDER)
    check_rank("k_buffer", cache, 3)
    check_matrix("kv_proj_weight", weight, FP8_OR_WIDER)
    for name, out in (("k_prefix", keys), ("v_prefix", values)):
        check_tensor_on(name, out, OUTPUT_DTYPES, "k_buffer", cache.device)
        check_rank(name, out, 3)
    rope = cache.shape[2] - weight.shape[1]
    columns = keys.shape[1] * (keys.shape[2] - rope + values.shape[2])
    if (
        keys.shape[:2] != values.shape[:2]
        or not 0 <= rope <= keys.shape[2]
        or columns != len(weight)
    ):
        raise ValueError(
            "k_prefix must be (T, heads, D + rope) and v_prefix (T, heads, V), for a weight of "
            f"(heads * (D + V), latent); got {tuple(keys.shape)}, {tuple(values.shape)} and "
            f"{tuple(weight.shape)}, with rope = {rope}."
        )
