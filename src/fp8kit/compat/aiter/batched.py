"""Products with a weight for each of several batches, as one grouped product."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.blocks import MX_BLOCK
from fp8kit.checks import INDEX_DTYPES, OUTPUT_DTYPES, check_shape, check_tensor, check_tensor_on
from fp8kit.compat.aiter.microscaled import MX_WEIGHT_BLOCKS
from fp8kit.compat.aiter.operands import INPUT_BLOCK, as_e8m0, block_among, operand, plain_operand
from fp8kit.compat.aiter.outputs import delivered
from fp8kit.ops.gemm.grouped import grouped_gemm
from fp8kit.tensor import QTensor


def deepgemm(
    XQ: Tensor,
    WQ: Tensor,
    Y: Tensor,
    group_layout: Tensor,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
) -> Tensor:
    """Writes the first `group_layout[g]` rows of `XQ[g] @ WQ[g].T` to `Y[g]`, and no others.

    `WQ` is from `shuffle_weight`. The scales are [G, M, 1] and [G, N, 1]. The unused rows are
    multiplied too.
    """
    if x_scale is None or w_scale is None:
        raise ValueError("x_scale and w_scale must be given, for FP8 operands; got None.")
    x = plain_operand("XQ", XQ, "x_scale", x_scale, "row", 3)
    weight = operand("WQ", WQ, "w_scale", w_scale, "row", True, 3)
    check_tensor_on("group_layout", group_layout, INDEX_DTYPES, "XQ", XQ.device)
    check_shape("group_layout", group_layout, XQ.shape[:1], "a count of rows for each group")
    check_tensor_on("Y", Y, OUTPUT_DTYPES, "XQ", XQ.device)
    check_shape("Y", Y, (*XQ.shape[:2], WQ.shape[1]), "that of the product")
    is_used = torch.arange(XQ.shape[1], device=XQ.device) < group_layout[:, None]
    return Y.copy_(batched_product(x, weight, Y.dtype).where(is_used[..., None], Y))


def batched_gemm_a8w8_mxscale(
    x: Tensor, wo_a: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """[M, G, N] for `x` [M, G, K] and `wo_a` [G, N, K], with E8M0 scales for blocks.

    The blocks are of 128 or 32. The input and the result are copied, to put G first.
    """
    return _by_token(x, wo_a, x_scale, w_scale, dtype, False).contiguous()


def batched_gemm_a8w8_mxscale_bpreshuffle(
    x: Tensor, wo_a: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype = torch.bfloat16
) -> Tensor:
    """The same for a `wo_a` from `shuffle_weight`."""
    return _by_token(x, wo_a, x_scale, w_scale, dtype, True).contiguous()


def bmm_a8w8_mxscale_opus(
    x: Tensor,
    wo_a: Tensor,
    x_scale: Tensor,
    w_scale: Tensor,
    out: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
    kernelId: int | None = None,
    splitK: int | None = None,
) -> Tensor:
    """`batched_gemm_a8w8_mxscale`, into an `out` of any strides."""
    if out is None:
        return batched_gemm_a8w8_mxscale(x, wo_a, x_scale, w_scale, dtype)
    check_tensor("out", out, OUTPUT_DTYPES)
    return delivered("out", out, _by_token(x, wo_a, x_scale, w_scale, out.dtype, False))


def batched_product(
    x: QTensor, weight: QTensor, dtype: torch.dtype, bias: Tensor | None = None
) -> Tensor:
    """For `x` [B, M, K], whose blocks lie within rows, and `weight` [B, N, K]."""
    batches, rows, depth = x.shape
    if (batches, depth) != (weight.shape[0], weight.shape[2]):
        raise ValueError(
            f"The input must have the batches and the K of the weight, {tuple(weight.shape)}; "
            f"got {batches} and {depth}."
        )
    ends = torch.arange(1, batches + 1, dtype=torch.int32, device=x.device) * rows
    stacked = QTensor(x.data.flatten(0, 1), x.scale.flatten(0, 1), x.block)
    result = grouped_gemm(stacked, weight, ends, bias=bias, out_dtype=dtype)
    return result.view(batches, rows, weight.shape[1])


def _by_token(
    x: Tensor, wo_a: Tensor, x_scale: Tensor, w_scale: Tensor, dtype: torch.dtype, shuffled: bool
) -> Tensor:
    block = block_among((INPUT_BLOCK, MX_BLOCK), x, x_scale)
    tokens = plain_operand("x", x, "x_scale", as_e8m0("x_scale", x_scale), block, 3)
    w_block = block_among(MX_WEIGHT_BLOCKS[::-1], wo_a, w_scale)
    weight = operand("wo_a", wo_a, "w_scale", as_e8m0("w_scale", w_scale), w_block, shuffled, 3)
    by_batch = QTensor(x.transpose(0, 1), tokens.scale.transpose(0, 1), block)
    return batched_product(by_batch, weight, dtype).transpose(0, 1)
