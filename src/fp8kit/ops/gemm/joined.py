"""The products of one input with several weights, side by side. Only compiled graphs call it.

At small M one launch streams all the weights faster than several do, each of which has to start.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from fp8kit.backends import load_hopper
from fp8kit.backends.arguments import Operand
from fp8kit.ops.dispatch import on_device, plan_context
from fp8kit.ops.gemm.dense import plan_and_launch
from fp8kit.ops.gemm.operands import describe
from fp8kit.plans.gemm import plan_gemm
from fp8kit.plans.hopper_tiles import SLAB


def _allocate(a: Tensor, codes: Sequence[Tensor], out_dtype: torch.dtype) -> Tensor:
    return a.new_empty((a.shape[0], sum(each.shape[0] for each in codes)), dtype=out_dtype)


@torch.library.custom_op("fp8kit::joined_gemm", mutates_args=())
def joined_gemm(
    a: Tensor,
    a_scale: Tensor,
    a_block_rows: int | None,
    a_block_cols: int | None,
    codes: Sequence[Tensor],
    scales: Sequence[Tensor],
    b_block_rows: int | None,
    b_block_cols: int | None,
    out_dtype: torch.dtype,
) -> Tensor:
    left, context = Operand(a, a_scale, a_block_rows, a_block_cols), plan_context(a.device)
    weights = [
        Operand(*each, b_block_rows, b_block_cols) for each in zip(codes, scales, strict=True)
    ]
    out = _allocate(a, codes, out_dtype)
    plan = plan_gemm(describe(left, weights[0], None, out_dtype)._replace(n=out.shape[1]), context)
    if plan.kernel == "skinny" and out.numel() and _are_alike(weights):
        with on_device(out.device):
            load_hopper(out.device).joined_gemm(left, weights, out, plan)
    else:
        parts = out.split([len(each) for each in codes], 1)
        for weight, part in zip(weights, parts, strict=True):
            plan_and_launch(left, weight, None, part)
    return out


def _are_alike(weights: Sequence[Operand]) -> bool:
    layouts = {
        (data.dtype, data.stride(), scale is not None and scale.stride())
        for data, scale, *_ in weights
    }
    return len(layouts) == 1 and all(
        each.aligned and len(each.data) % SLAB == 0 for each in weights
    )


@joined_gemm.register_fake
def _(a, a_scale, a_rows, a_cols, codes, scales, b_rows, b_cols, out_dtype):  # type: ignore[no-untyped-def]
    return _allocate(a, codes, out_dtype)
