"""AITER's other entries to a layer of FP8 experts. Their weights are marked as in `fused_moe`."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.activations import Activation
from fp8kit.backends.reference.moe import activated
from fp8kit.blocks import ceil_div
from fp8kit.checks import OUTPUT_DTYPES, check_shape, check_tensor, check_tensor_on, is_integer
from fp8kit.compat.aiter.enums import ActivationType, QuantType, checked_member
from fp8kit.compat.aiter.expert_operands import expert_weights
from fp8kit.compat.aiter.fused_moe import fused_moe
from fp8kit.compat.aiter.layouts import with_true_strides
from fp8kit.compat.aiter.quant import per_tensor_quant
from fp8kit.compat.aiter.routing import SortedSlots, check_routing, local_ids, unsorted
from fp8kit.compat.arguments import check_matrix, check_operand, single_scale
from fp8kit.compat.quantizing import check_output
from fp8kit.nn.functional import grouped_linear
from fp8kit.tensor import QTensor


def asm_moe(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    fc1_scale: Tensor | None = None,
    fc2_scale: Tensor | None = None,
    fc1_smooth_scale: Tensor | None = None,
    fc2_smooth_scale: Tensor | None = None,
    a16: bool = False,
    per_tensor_quant_scale: Tensor | None = None,
    block_shape: tuple[int, int] | None = None,
    expert_mask: Tensor | None = None,
    activation: ActivationType = ActivationType.Silu,
    local_expert_hash: Tensor | None = None,
) -> Tensor:
    """`fused_moe` with scales for rows, or with `block_shape` for blocks.

    The smooth scales, [E, H] and [E, I], multiply each product's input before it is quantised.
    `a16` chooses among AITER's kernels, and `local_expert_hash` repeats `expert_mask`. With smooth
    scales the steps are separate launches.
    """
    if block_shape is not None and tuple(block_shape) != (128, 128):
        raise ValueError(f"block_shape must be None or (128, 128); got {block_shape!r}.")
    if local_expert_hash is not None and expert_mask is None:
        raise ValueError("local_expert_hash must come with the expert_mask that it was made from.")
    return _layer(
        hidden_states, w1, w2, topk_weight, topk_ids, (fc1_scale, fc2_scale),
        (fc1_smooth_scale, fc2_smooth_scale), per_tensor_quant_scale, expert_mask, activation,
        QuantType.per_Token if block_shape is None else QuantType.per_128x128, False,
    )  # fmt: skip


def asm_moe_tkw1(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weight: Tensor,
    topk_ids: Tensor,
    fc1_scale: Tensor | None = None,
    fc2_scale: Tensor | None = None,
    fc1_smooth_scale: Tensor | None = None,
    fc2_smooth_scale: Tensor | None = None,
    a16: bool = False,
    per_tensor_quant_scale: Tensor | None = None,
    expert_mask: Tensor | None = None,
    activation: ActivationType = ActivationType.Silu,
) -> Tensor:
    """`asm_moe`, but the router's weight multiplies the first product."""
    return _layer(
        hidden_states, w1, w2, topk_weight, topk_ids, (fc1_scale, fc2_scale),
        (fc1_smooth_scale, fc2_smooth_scale), per_tensor_quant_scale, expert_mask, activation,
        QuantType.per_Token, True,
    )  # fmt: skip


def fmoe_fp8_blockscale_g1u1(
    out: Tensor,
    input: Tensor,
    gate: Tensor,
    down: Tensor,
    sorted_token_ids: Tensor,
    sorted_weights: Tensor,
    sorted_expert_ids: Tensor,
    num_valid_ids: Tensor,
    topk: int,
    input_scale: Tensor,
    fc1_scale: Tensor,
    fc2_scale: Tensor,
    kernelName: str = "",
    fc_scale_blkn: int = 128,
    fc_scale_blkk: int = 128,
    fc2_smooth_scale: Tensor | None = None,
    activation: ActivationType | int = ActivationType.Silu,
    block_size_M: int = 32,
) -> None:
    """Adds to `out` the layer's result for the slots of `moe_sorting`, and FP8 tokens.

    `input_scale` is [H / 128, M], or a quantiser's with `transpose_scale=True`. `fc2_smooth_scale`
    raises.
    """
    check_matrix("input", input)
    check_output("out", out, OUTPUT_DTYPES, "input", input)
    if (fc_scale_blkn, fc_scale_blkk) != (128, 128) or fc2_smooth_scale is not None:
        raise ValueError("fc_scale_blkn and fc_scale_blkk must be 128, and fc2_smooth_scale None.")
    check_tensor("input_scale", input_scale, (torch.float32,))
    grid = input.shape[0], ceil_div(input.shape[1], 128)
    if input_scale.shape == grid[::-1] and (input_scale.is_contiguous() or grid[0] != grid[1]):
        input_scale = input_scale.view(grid) if grid[0] == grid[1] else input_scale.mT
    elif input_scale.shape == grid[::-1]:
        raise ValueError("input_scale must be contiguous when it is square, to show its order.")
    slots = SortedSlots(sorted_token_ids, sorted_weights, sorted_expert_ids, num_valid_ids, out)
    out += fused_moe(
        input,
        gate,
        down,
        *unsorted(slots, topk, block_size_M),
        activation=ActivationType(activation) if is_integer(activation) else activation,  # type: ignore[arg-type]
        quant_type=QuantType.per_1x128,
        w1_scale=fc1_scale,
        w2_scale=fc2_scale,
        a1_scale=with_true_strides("input_scale", input_scale),
        dtype=out.dtype,
    )


def fused_moe_dp_share_expert(
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    expert_mask: Tensor | None = None,
    activation: ActivationType = ActivationType.Silu,
    quant_type: QuantType = QuantType.No,
    doweight_stage1: bool = False,
    w1_scale: Tensor | None = None,
    w2_scale: Tensor | None = None,
    a1_scale: Tensor | None = None,
    a2_scale: Tensor | None = None,
    block_size_M: int | None = None,
    num_local_tokens: Tensor | None = None,
    moe_sorting_dispatch_policy: int = 0,
    dtype: torch.dtype | None = None,
    dp_size: int = 1,
    dp_rank: int = 0,
    moe_buf: Tensor | None = None,
) -> Tensor:
    """Adds to `moe_buf`, or to zeros, the sum of all experts for this rank's tokens.

    `expert_mask`, `num_local_tokens` and smooth scales raise.
    """
    x = hidden_states
    check_matrix("hidden_states", x, OUTPUT_DTYPES)
    check_operand("w1", w1)
    if expert_mask is not None or num_local_tokens is not None:
        raise ValueError("expert_mask and num_local_tokens must be None: every expert is shared.")
    if not 0 <= dp_rank < dp_size:
        raise ValueError(f"dp_rank must be from 0 to dp_size - 1, {dp_size - 1}; got {dp_rank}.")
    if moe_buf is None:
        moe_buf = torch.zeros_like(x, dtype=dtype)
    check_output("moe_buf", moe_buf, OUTPUT_DTYPES, "hidden_states", x)
    share = ceil_div(x.shape[0], dp_size)
    rows = slice(share * dp_rank, share * (dp_rank + 1))
    ids = torch.arange(w1.shape[0], device=x.device).repeat(x[rows].shape[0], 1)
    moe_buf[rows] += fused_moe(
        x[rows], w1, w2, torch.ones_like(ids, dtype=torch.float32), ids, None, activation,
        quant_type, doweight_stage1, w1_scale, w2_scale, a1_scale, a2_scale, dtype=dtype,
    )  # fmt: skip
    return moe_buf


def _layer(
    x: Tensor,
    w1: Tensor,
    w2: Tensor,
    weights: Tensor,
    ids: Tensor,
    scales: tuple[Tensor | None, Tensor | None],
    smooth: tuple[Tensor | None, Tensor | None],
    static: Tensor | None,
    mask: Tensor | None,
    activation: ActivationType,
    quant_type: QuantType,
    weighs_first: bool,
) -> Tensor:
    check_matrix("hidden_states", x, OUTPUT_DTYPES)
    is_smoothed = smooth[0] is not None or smooth[1] is not None
    if static is not None and (is_smoothed or quant_type != QuantType.per_Token):
        raise ValueError("per_tensor_quant_scale must be None with smooth scales or block_shape.")
    if is_smoothed:
        check_routing(x, weights, ids)
        experts = expert_weights(w1, w2, scales, quant_type, x)
        ids = local_ids(ids, mask, w1.shape[0])
        return _smoothed(x, experts, weights, ids, smooth, activation, weighs_first)
    dtype, static = x.dtype, single_scale("per_tensor_quant_scale", static, x.device)
    if static is not None:
        check_operand("w1", w1)
        x, _ = per_tensor_quant(x, static, quant_dtype=w1.dtype)
    return fused_moe(
        x, w1, w2, weights, ids, mask, activation, quant_type, weighs_first, *scales, static,
        dtype=dtype,
    )  # fmt: skip


@torch.no_grad()
def _smoothed(
    x: Tensor,
    experts: tuple[QTensor, QTensor],
    weights: Tensor,
    ids: Tensor,
    smooth: tuple[Tensor | None, Tensor | None],
    activation: ActivationType,
    weighs_first: bool,
) -> Tensor:
    """Each expert scales a token in its own way, so each slot is quantised on its own."""
    kind = checked_member("activation", activation, (ActivationType.Silu, ActivationType.Gelu))
    count, is_gated = experts[0].shape[0], experts[0].shape[1] != experts[1].shape[2]
    owners, order = ids.flatten().sort(stable=True)
    ends = torch.searchsorted(owners, torch.arange(count, device=x.device), right=True).int()
    shares = weights.flatten()[order, None].masked_fill(owners[:, None] == count, 0)

    def project(rows: Tensor, step: int) -> Tensor:
        weight, factors, name = experts[step], smooth[step], f"fc{step + 1}_smooth_scale"
        if factors is not None:
            check_tensor_on(name, factors, OUTPUT_DTYPES, "hidden_states", x.device)
            factors = factors.squeeze(1) if factors.ndim == 3 else factors
            check_shape(name, factors, (count, weight.shape[2]), "a row for each expert")
            rows = rows * factors[owners.clamp(max=count - 1)]
        return grouped_linear(rows, weight, ends, out_dtype=torch.float32)

    first = project(x[order // ids.shape[1]].float(), 0)
    first = first * shares if weighs_first else first
    second = project(activated(first, Activation(kind.name.lower(), is_gated)), 1)
    slots = (second if weighs_first else second * shares)[order.argsort()]
    return slots.view(*ids.shape, x.shape[1]).sum(1).to(x.dtype)
