"""Choosing experts, and the sorted slots that AITER's assembly kernels take.

All of it is plain PyTorch.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.blocks import ceil_div
from fp8kit.checks import (
    INDEX_DTYPES,
    OUTPUT_DTYPES,
    check_shape,
    check_tensor,
    check_tensor_on,
    is_integer,
)
from fp8kit.compat.aiter.operands import check_rank
from fp8kit.compat.aiter.outputs import delivered
from fp8kit.compat.arguments import check_matrix

_TOKEN_BITS = 24  # a sorted id is the token, and above these bits which of its choices it is


class SortedSlots(NamedTuple):
    ids: Tensor
    weights: Tensor
    experts: Tensor  # of each block of slots
    counts: Tensor  # of the slots, with their padding, and of the tokens
    zeros: Tensor  # for the result


def fused_topk(
    hidden_states: Tensor,
    gating_output: Tensor,
    topk: int,
    renormalize: bool,
    topk_ids: Tensor | None = None,
    topk_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The `topk` largest of each token's softmax, and their int32 ids."""
    weights, ids = top_experts("gating_output", gating_output, topk, renormalize)
    if len(hidden_states) != len(ids):
        raise ValueError(
            f"gating_output must have {len(hidden_states)} rows, one for each of hidden_states; "
            f"got {len(ids)}."
        )
    return _first_rows("topk_weights", topk_weights, weights), _first_rows(
        "topk_ids", topk_ids, ids.int()
    )


def _first_rows(name: str, out: Tensor | None, value: Tensor) -> Tensor:
    """A caller's tensor may have rows for more tokens."""
    if out is None:
        return value
    delivered(name, out[: len(value)], value)
    return out


def moe_sorting(
    topk_ids: Tensor,
    topk_weights: Tensor,
    num_experts: int,
    model_dim: int,
    moebuf_dtype: torch.dtype,
    block_size: int = 32,
    expert_mask: Tensor | None = None,
    num_local_tokens: Tensor | None = None,
    dispatch_policy: int = 0,
) -> SortedSlots:
    """The slots by expert, each expert's padded to whole blocks. `dispatch_policy` only tunes."""
    check_tensor("topk_ids", topk_ids, INDEX_DTYPES)
    check_rank("topk_ids", topk_ids, 2)
    check_routing(topk_ids, topk_weights, topk_ids)
    (tokens, topk), device = topk_ids.shape, topk_ids.device
    if tokens >> _TOKEN_BITS or topk > 127:
        raise ValueError(f"topk_ids must be under 2^24 by 128; got shape {(tokens, topk)}.")
    ids = topk_ids if num_local_tokens is None else without_spare_rows(topk_ids, num_local_tokens)
    ids = local_ids(ids, expert_mask, num_experts).flatten()

    ids, order = ids.sort(stable=True)
    bounds = torch.searchsorted(ids, torch.arange(num_experts + 1, device=device))
    padded = (bounds.diff() + block_size - 1) // block_size * block_size
    ends, size = padded.cumsum(0), tokens * topk + num_experts * block_size - topk
    starts = torch.nn.functional.pad(ends, (1, 0))
    places = starts[ids] + torch.arange(len(ids), device=device) - bounds[ids]
    places = places.masked_fill(ids == num_experts, size)  # a spare place, which is cut off

    sorted_ids = torch.full((size + 1,), topk << _TOKEN_BITS | tokens, device=device)
    sorted_ids[places] = (order % topk << _TOKEN_BITS) | order // topk
    weights = torch.zeros(size + 1, device=device)
    weights[places] = topk_weights.flatten()[order].float()
    blocks = torch.arange(ceil_div(size, block_size), device=device) * block_size
    counts = torch.nn.functional.pad(ends[-1:], (0, 1), value=tokens)
    if num_local_tokens is not None:
        counts[1:] = num_local_tokens.reshape(1)
    return SortedSlots(
        sorted_ids[:-1].int(),
        weights[:-1],
        torch.searchsorted(ends, blocks, right=True).int(),
        counts.int(),
        torch.zeros(tokens, model_dim, dtype=moebuf_dtype, device=device),
    )


def unsorted(slots: SortedSlots, topk: int, block_size: int) -> tuple[Tensor, Tensor]:
    """Each token's weights and ids again. A choice that has no slot gets the id -1."""
    tokens, device = slots.zeros.shape[0], slots.zeros.device
    names = "sorted_token_ids", "sorted_weights", "sorted_expert_ids", "num_valid_ids"
    for name, part in zip(names, slots, strict=False):
        dtypes = OUTPUT_DTYPES if name == "sorted_weights" else INDEX_DTYPES
        check_tensor_on(name, part, dtypes, "out", device)
        check_rank(name, part, 1)
    size = slots.ids.shape[0]
    check_shape(names[1], slots.weights, (size,), "as sorted_token_ids has")
    check_shape(names[2], slots.experts, (ceil_div(size, block_size),), "one for each block_size_M")
    at = torch.arange(size, device=device)
    token, choice = slots.ids.long() & (1 << _TOKEN_BITS) - 1, slots.ids.long() >> _TOKEN_BITS
    is_used = (at < slots.counts[0]) & (token < tokens) & (choice >= 0) & (choice < topk)
    places = (token * topk + choice).masked_fill(~is_used, tokens * topk)
    weights = slots.weights.new_zeros(tokens * topk + 1)
    ids = slots.experts.new_full((tokens * topk + 1,), -1)
    weights[places], ids[places] = slots.weights, slots.experts[at // block_size]
    return weights[:-1].view(tokens, topk), ids[:-1].view(tokens, topk)


def top_experts(name: str, logits: Tensor, count: int, renormalize: bool) -> tuple[Tensor, Tensor]:
    check_matrix(name, logits, OUTPUT_DTYPES)
    if not is_integer(count) or not 1 <= count <= logits.shape[1]:
        raise ValueError(
            f"Each token must choose from 1 to {logits.shape[1]} experts; got {count}."
        )
    best, ids = logits.float().topk(count)
    return best.softmax(1) if renormalize else logits.float().softmax(1).gather(1, ids), ids


def local_ids(ids: Tensor, mask: Tensor | None, experts: int) -> Tensor:
    """This rank's ids, with `experts` for none."""
    ids = ids.long()
    if mask is not None:
        table = expert_map(mask, ids.device)
        is_known = (ids >= 0) & (ids < len(table))
        ids = table[ids * is_known].masked_fill(~is_known, -1)
    return ids.masked_fill((ids < 0) | (ids > experts), experts)


def check_routing(x: Tensor, weights: Tensor, ids: Tensor) -> None:
    check_tensor_on("topk_ids", ids, INDEX_DTYPES, "hidden_states", x.device)
    check_tensor_on("topk_weight", weights, OUTPUT_DTYPES, "hidden_states", x.device)
    if ids.ndim != 2 or ids.shape[0] != x.shape[0]:
        raise ValueError(
            f"topk_ids must have shape ({x.shape[0]}, topk), a row for each of hidden_states; "
            f"got {tuple(ids.shape)}."
        )
    check_shape("topk_weight", weights, ids.shape, "as topk_ids has")


def without_spare_rows(ids: Tensor, count: Tensor) -> Tensor:
    check_tensor_on("num_local_tokens", count, INDEX_DTYPES, "hidden_states", ids.device)
    if count.numel() != 1:
        raise ValueError(f"num_local_tokens must have one element; got shape {tuple(count.shape)}.")
    rows = torch.arange(ids.shape[0], device=ids.device)
    return ids.masked_fill(rows[:, None] >= count.reshape(()), -1)


def expert_map(mask: Tensor, device: torch.device) -> Tensor:
    """This rank's experts lie in the order of their ids."""
    check_tensor_on("expert_mask", mask, (*INDEX_DTYPES, torch.bool), "hidden_states", device)
    if mask.ndim != 1:
        raise ValueError(
            "expert_mask must have one dimension, with 1 for each expert of this rank and 0 for "
            f"the others; got shape {tuple(mask.shape)}."
        )
    is_local = mask != 0
    return is_local.cumsum(0) * is_local - 1
