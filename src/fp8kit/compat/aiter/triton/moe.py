"""The products of experts in `aiter.ops.triton`, and the routing that they take."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from fp8kit.activations import Activation, checked_activation
from fp8kit.backends.reference.moe import activated
from fp8kit.blocks import MX_BLOCK, next_power_of_two
from fp8kit.checks import (
    INDEX_DTYPES,
    OUTPUT_DTYPES,
    check_dtype,
    check_shape,
    check_tensor_on,
)
from fp8kit.compat.aiter.layouts import MFMA_SCALES
from fp8kit.compat.aiter.operands import (
    INPUT_BLOCK,
    WEIGHT_BLOCK,
    as_e8m0,
    check_rank,
    plain_operand,
)
from fp8kit.compat.aiter.routing import top_experts
from fp8kit.compat.aiter.sequences import rows_of
from fp8kit.compat.arguments import FP8_OR_WIDER, check_operand, single_scale
from fp8kit.compat.epilogue import finish
from fp8kit.encoding import wide_scale
from fp8kit.ops.gemm.grouped import grouped_gemm
from fp8kit.tensor import QTensor

_ROW_INDICES = (*INDEX_DTYPES, torch.uint16)


@dataclass
class RoutingData:
    """`gate_scal` is each slot's weight, in the order of the experts, and `expt_hist` their counts.

    The products read only `expt_hist` and `n_expts_act`, so AITER's own class serves too.
    """

    block_m: int
    gate_scal: Tensor | None
    expt_hist: Tensor
    n_expts_tot: int
    n_expts_act: int
    expt_data: object = None


def routing(
    logits: Tensor, n_expts_act: int, *, sm_first: bool = False
) -> tuple[RoutingData, Tensor, Tensor]:
    """The routing to each token's best experts, the slots in their order, and its inverse.

    The weights are a softmax over the chosen experts, or with `sm_first` over all. It is plain
    PyTorch, has only the softmax, and gives no `expt_data`.
    """
    weights, ids = top_experts("logits", logits, n_expts_act, not sm_first)
    ids, order = ids.sort(dim=1)
    gather = ids.flatten().argsort(stable=True)
    experts = logits.shape[1]
    counts = ids.new_zeros(experts).index_add_(0, ids.flatten(), torch.ones_like(gather))
    tile = min(max(next_power_of_two(ids.numel() // experts), 16), 128)
    weights = weights.gather(1, order).flatten()[gather].to(logits.dtype)
    data = RoutingData(tile, weights, counts.int(), experts, n_expts_act)
    return data, gather.int(), gather.argsort().int()


def shuffle_scale_moe(
    data: Tensor,
    arch: str | None = None,
    preshuffle_factor: int = 32,
    scale_kwidth: int = 8,
    return_layout: bool = False,
) -> Tensor | tuple[Tensor, str | None]:
    """Scales [E, K/32, N] as `moe_gemm_a8w8` takes them, and with `return_layout` their swizzle.

    Only `arch="gfx950"` swizzles them. Plain ones are the faster here.
    """
    if arch == "gfx1250" or (preshuffle_factor, scale_kwidth) != (32, 8):
        raise ValueError("arch must not be 'gfx1250', and the other sizes must be 32 and 8.")
    if arch != "gfx950":
        return (data, None) if return_layout else data
    check_rank("data", as_e8m0("data", data), 3)
    experts, runs, n = data.shape
    if MFMA_SCALES.padded_shape(n, runs) != (n, runs):
        raise ValueError(
            f"data must be (E, 8 * i, 32 * j) to be swizzled; got {tuple(data.shape)}."
        )
    swizzled = MFMA_SCALES.apply(data.mT).view(experts, n // 32, runs * 32).mT
    return (swizzled, "CDNA4_SCALE") if return_layout else swizzled


def moe_gemm_a8w8(
    x: Tensor,
    w: Tensor,
    x_scales: Tensor | None,
    w_scales: Tensor | None,
    x_static_scale: Tensor | None = None,
    w_static_scale: Tensor | None = None,
    quant_static_scale: Tensor | None = None,
    bias: Tensor | None = None,
    routing_data: RoutingData | None = None,
    gather_indx: Tensor | None = None,
    scatter_indx: Tensor | None = None,
    gammas: Tensor | None = None,
    swizzle_mx_scale: str | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    apply_swiglu: bool = False,
    alpha: float = 1.0,
    limit: float | None = 1.0,
    swiglu_add_residual: bool = True,
    unpadded_N: int | None = None,
    unpadded_K: int | None = None,
) -> Tensor:
    """`swiglu(x[gathered] @ w[e] + bias[e]) * gammas`, summed for each token if it is scattered.

    `w` is [E, K, N], with E8M0 scales [E, K/32, N]. `quant_static_scale` divides the result. Sums
    stay float32 until the end. gfx1250's swizzle raises, and so do sizes without their padding.
    """
    weight = _weight(w, unpadded_N, unpadded_K)
    if w_scales is not None:
        w_scales = _unswizzled(as_e8m0("w_scales", w_scales), swizzle_mx_scale, weight)
    a = _operand("x", x, None if x_scales is None else as_e8m0("x_scales", x_scales), MX_BLOCK,
                 x_static_scale)  # fmt: skip
    b = _operand("w", weight, w_scales, MX_BLOCK, w_static_scale)
    swiglu = _swiglu(apply_swiglu, alpha, limit, swiglu_add_residual)
    indices = gather_indx, scatter_indx
    return _product(
        a, b, bias, routing_data, indices, swiglu, gammas, quant_static_scale, out_dtype
    )


def moe_gemm_a8w8_blockscale(
    x: Tensor,
    w: Tensor,
    x_block_scales: Tensor | None = None,
    w_block_scales: Tensor | None = None,
    x_static_scale: Tensor | None = None,
    w_static_scale: Tensor | None = None,
    quant_static_scale: Tensor | None = None,
    bias: Tensor | None = None,
    routing_data: RoutingData | None = None,
    gather_indx: Tensor | None = None,
    scatter_indx: Tensor | None = None,
    gammas: Tensor | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    apply_swiglu: bool = False,
    alpha: float = 1.0,
    limit: float | None = None,
    swiglu_add_residual: bool = True,
    unpadded_N: int | None = None,
    unpadded_K: int | None = None,
    per_row_x_scale: bool = False,
) -> Tensor:
    """The same with scales [E, K/128, N/128], and [M/128, K/128] or, by row, [M, K/128]."""
    weight = _weight(w, unpadded_N, unpadded_K)
    if isinstance(w_block_scales, Tensor):
        check_rank("w_block_scales", w_block_scales, 3)
        w_block_scales = w_block_scales.mT
    a = _operand("x", x, x_block_scales, INPUT_BLOCK if per_row_x_scale else WEIGHT_BLOCK,
                 x_static_scale)  # fmt: skip
    if a.block == WEIGHT_BLOCK:  # gathering would part the rows of a block
        a = QTensor(x, a.scale.repeat_interleave(WEIGHT_BLOCK[0], 0)[: x.shape[0]], INPUT_BLOCK)
    b = _operand("w", weight, w_block_scales, WEIGHT_BLOCK, w_static_scale)
    swiglu = _swiglu(apply_swiglu, alpha, limit, swiglu_add_residual)
    indices = gather_indx, scatter_indx
    return _product(
        a, b, bias, routing_data, indices, swiglu, gammas, quant_static_scale, out_dtype
    )


def _weight(w: Tensor, unpadded_n: int | None, unpadded_k: int | None) -> Tensor:
    check_operand("w", w)
    check_rank("w", w, 3)
    if unpadded_k not in (None, w.shape[1]) or unpadded_n not in (None, w.shape[2]):
        raise ValueError(
            f"unpadded_K and unpadded_N must be None or those of w, {tuple(w.shape[1:])}; got "
            f"{unpadded_k} and {unpadded_n}. Slice the operands instead."
        )
    return w.mT


def _unswizzled(scales: Tensor, swizzle: str | None, weight: Tensor) -> Tensor:
    """As [E, N, K / 32]."""
    check_rank("w_scales", scales, 3)
    if swizzle is None:
        return scales.mT
    experts, n, k = weight.shape
    if swizzle != "CDNA4_SCALE" or n % 32 or k % 256:
        raise ValueError(
            "swizzle_mx_scale must be None, or 'CDNA4_SCALE' where N is a multiple of 32 and K of "
            f"256; got {swizzle!r}, with N = {n} and K = {k}."
        )
    check_shape("w_scales", scales, (experts, k, n // 32), "from shuffle_scale_moe")
    return MFMA_SCALES.undo(scales.mT.reshape(experts, n, k // 32))


def _operand(
    name: str, codes: Tensor, scales: Tensor | None, block: tuple[int, int], static: Tensor | None
) -> QTensor:
    check_operand(name, codes)
    ndim = 2 if name == "x" else 3
    static = single_scale(f"{name}_static_scale", static, codes.device)
    if scales is None:
        static = torch.ones((), device=codes.device) if static is None else static
        return plain_operand(name, codes, f"{name}_static_scale", static, "tensor", ndim)
    scaled = plain_operand(name, codes, f"The scales of {name}", scales, block, ndim)
    return scaled if static is None else QTensor(codes, wide_scale(scaled.scale) * static, block)


def _product(
    x: QTensor,
    weight: QTensor,
    bias: Tensor | None,
    routes: RoutingData | None,
    indices: tuple[Tensor | None, Tensor | None],
    swiglu: Activation | None,
    gammas: Tensor | None,
    divisor: Tensor | None,
    out_dtype: torch.dtype,
) -> Tensor:
    if routes is None:
        raise ValueError("routing_data must be given; got None.")
    check_dtype("out_dtype", out_dtype, FP8_OR_WIDER)
    check_tensor_on("routing_data.expt_hist", routes.expt_hist, INDEX_DTYPES, "x", x.device)
    check_shape("routing_data.expt_hist", routes.expt_hist, weight.shape[:1], "one for each expert")
    divisor = single_scale("quant_static_scale", divisor, x.device)
    gather, scatter = indices
    if gather is not None:
        rows = _indices("gather_indx", gather, x.device) // routes.n_expts_act
        scale = x.scale if x.block == "tensor" else rows_of(x.scale, rows)
        x = QTensor(rows_of(x.data, rows), scale, x.block)

    ends = routes.expt_hist.cumsum(0, dtype=torch.int32)
    y = grouped_gemm(x, weight, ends, bias=bias, out_dtype=torch.float32)
    if swiglu is not None:
        if y.shape[1] % 2:
            raise ValueError(f"w must have an even N with apply_swiglu; got {y.shape[1]}.")
        y = activated(y, swiglu)
    if gammas is not None:
        check_tensor_on("gammas", gammas, OUTPUT_DTYPES, "x", x.device)
        check_shape("gammas", gammas, y.shape[:1], "one for each slot")
        y = y * gammas[:, None]
    if scatter is not None:
        slots = _indices("scatter_indx", scatter, x.device).view(-1, routes.n_expts_act)
        y = y[slots].masked_fill(slots[..., None] < 0, 0).sum(1)
    return finish(y if divisor is None else y / divisor, out_dtype, None, False)


def _swiglu(applies: bool, alpha: float, limit: float | None, adds_one: bool) -> Activation | None:
    swiglu = Activation("silu", True, True, limit, alpha, float(bool(adds_one)))
    return checked_activation(swiglu) if applies else None


def _indices(name: str, indices: Tensor, device: torch.device) -> Tensor:
    check_tensor_on(name, indices, _ROW_INDICES, "x", device)
    check_rank(name, indices, 1)
    return indices.long()
