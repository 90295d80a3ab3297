"""The weights and tokens of AITER's `fused_moe`, with their scales, as fp8kit takes them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from fp8kit.blocks import MX_BLOCK, Block, scale_shape
from fp8kit.checks import check_device, check_tensor_on
from fp8kit.compat.aiter.enums import QuantType
from fp8kit.compat.aiter.layouts import BYTE_SCALES, MFMA_SCALES
from fp8kit.compat.aiter.operands import as_e8m0
from fp8kit.compat.aiter.quant import per_tensor_quant
from fp8kit.compat.aiter.shuffle import check_shuffled
from fp8kit.compat.arguments import check_operand, check_scale, single_scale
from fp8kit.compat.marked import unmarked
from fp8kit.compat.scale_marks import check_layout
from fp8kit.compat.shuffle_marks import marked_interleaved
from fp8kit.encoding import wide_scale
from fp8kit.formats import E8M0, FP8_DTYPES
from fp8kit.tensor import QTensor

# The blocks of the weights, and of tokens that come in FP8.
BLOCKS: dict[QuantType, tuple[Block, Block]] = {
    QuantType.per_Tensor: ("outer", "tensor"),
    QuantType.per_Token: ("row", "row"),
    QuantType.per_1x32: (MX_BLOCK, MX_BLOCK),
    QuantType.per_1x128: ((128, 128), (1, 128)),
    QuantType.per_128x128: ((128, 128), (1, 128)),
}


def expert_weights(
    w1: Tensor,
    w2: Tensor,
    scales: Sequence[Tensor | None],
    quant_type: QuantType,
    x: Tensor,
    is_interleaved: bool = False,
) -> tuple[QTensor, QTensor]:
    for name, weight in (("w1", w1), ("w2", w2)):
        check_operand(name, weight)
        check_device(name, weight.device, "hidden_states", x.device)
    if w2.dtype != w1.dtype:
        raise TypeError(f"w2 must have the type of w1, {w1.dtype}; got {w2.dtype}.")
    if (
        (w1.ndim, w2.ndim) != (3, 3)
        or (w1.shape[0], w1.shape[2], w2.shape[1]) != (w2.shape[0], x.shape[1], x.shape[1])
        or (w1.shape[1] != w2.shape[2] and w1.shape[1] != 2 * w2.shape[2])
    ):
        raise ValueError(
            "w1 must have shape (E, 2 * I, H), or (E, I, H) without a gate, and w2 (E, H, I), "
            f"where hidden_states has H = {x.shape[1]}; got {tuple(w1.shape)} and "
            f"{tuple(w2.shape)}."
        )
    if is_interleaved and (quant_type != QuantType.per_1x32 or w1.shape[1] == w2.shape[2]):
        raise ValueError("gate_mode must be 'separated' but for QuantType.per_1x32 with a gate.")
    if marked_interleaved(w1) not in (None, is_interleaved):
        raise ValueError(
            "gate_mode must be 'interleave' if, and only if, w1 was shuffled with both "
            "is_guinterleave and gate_up."
        )
    block = BLOCKS[quant_type][0]
    if isinstance(block, tuple) and w1.shape[1] != w2.shape[2] and w1.shape[1] % block[0]:
        raise ValueError(
            f"w1 must have whole blocks of {block[0]} rows, or w1_scale would not show where those "
            f"of up begin; got shape {tuple(w1.shape)}."
        )
    return _weight("w1", w1, scales[0], block), _weight("w2", w2, scales[1], block)


def _weight(name: str, weight: Tensor, scale: Tensor | None, block: Block) -> QTensor:
    # AITER's FP8 kernels take any weight for shuffled, so one without a mark may be either.
    shuffled = getattr(weight, "is_shuffled", None)
    if shuffled is None:
        raise ValueError(
            f"{name} must be marked is_shuffled, which a view, a Parameter or a copy of "
            f"shuffle_weight's result is not. Set {name}.is_shuffled to True, or to False if it is "
            "in plain order."
        )
    weight = unmarked(weight)
    if shuffled:
        check_shuffled(name, weight)
    grid = scale_shape(block, weight.shape)
    if block == MX_BLOCK:
        scale = _unswizzled(f"{name}_scale", scale, grid, weight.device)
        return QTensor(weight, scale, block, preshuffled=bool(shuffled))
    flat = (grid[0], math.prod(grid[1:]))
    shapes = [grid, (*grid, 1), flat]
    if block == "outer":
        shapes.append(grid[:1])
    scale = _scale_grid(f"{name}_scale", scale, shapes, weight.device)
    return QTensor(weight, scale, block, preshuffled=bool(shuffled))


def expert_tokens(
    x: Tensor,
    scale: Tensor | None,
    quant_type: QuantType,
    fp8: torch.dtype,
    dtype: torch.dtype,
    is_weighed: bool,
) -> tuple[Tensor, Tensor | None, bool]:
    """Floats, their static scale, and whether they are to be quantised.

    Tokens that are rounded to FP8 already must not be rounded again by another scale.
    """
    block = BLOCKS[quant_type][1]
    if x.dtype in FP8_DTYPES:
        if x.dtype != fp8:
            raise TypeError(f"hidden_states must be wider or have w1's type, {fp8}; got {x.dtype}.")
        grid = scale_shape(block, x.shape)
        shapes = [grid, grid[:1]] if block == "row" else [grid]
        if block == MX_BLOCK and scale is not None and scale.dtype in BYTE_SCALES:
            scale = wide_scale(as_e8m0("a1_scale", scale))
        scale = _scale_grid("a1_scale", scale, shapes, x.device)
    else:
        scale = static_scale("a1_scale", scale, quant_type, x.device)
        x = x.to(torch.promote_types(x.dtype, dtype))
        if block != "tensor" or (scale is not None and not is_weighed):
            return x, scale, True
        codes, scale = per_tensor_quant(x, scale, quant_dtype=fp8)
        if not is_weighed:
            return x, scale, True
        x = codes
    # Scaled codes could leave the range of float16.
    values = QTensor(x, scale, block).dequantize(torch.promote_types(dtype, torch.bfloat16))
    if block == "tensor" and not is_weighed:  # that scale gives the same codes again
        return values, scale, True
    return values, None, False


def static_scale(
    name: str, scale: Tensor | None, quant_type: QuantType, device: torch.device
) -> Tensor | None:
    if scale is not None and quant_type != QuantType.per_Tensor:
        raise ValueError(
            f"{name} must be None with QuantType.{quant_type.name}, which finds the scales of the "
            "floats that it quantises. Only per_Tensor takes a static one."
        )
    return single_scale(name, scale, device)


def _unswizzled(
    name: str, scale: Tensor | None, grid: tuple[int, ...], device: torch.device
) -> Tensor:
    if scale is None:
        raise ValueError(f"{name} must be given for an FP8 tensor; got None.")
    check_tensor_on(name, scale, BYTE_SCALES, "hidden_states", device)
    experts, rows, runs = grid
    least, width = MFMA_SCALES.padded_shape(experts * rows, runs)
    if (
        scale.ndim != 2
        or scale.shape[1] != width
        or scale.shape[0] - least not in range(0, 256, 32)
    ):
        raise ValueError(
            f"{name} must come from shuffle_scale, for scales of shape {(experts * rows, runs)}; "
            f"got {tuple(scale.shape)}."
        )
    check_layout(name, scale, "swizzled")
    return MFMA_SCALES.undo(scale)[: experts * rows, :runs].view(E8M0).view(grid)


def _scale_grid(
    name: str, scale: Tensor | None, shapes: Sequence[tuple[int, ...]], device: torch.device
) -> Tensor:
    """In the first of `shapes`, which all have the same order, unless it has one element."""
    if scale is None:
        raise ValueError(f"{name} must be given for an FP8 tensor; got None.")
    check_scale(name, scale, device)
    if scale.numel() == 1:
        return scale
    if not any([scale.shape == shape for shape in shapes]):  # noqa: C419 (for Dynamo)
        raise ValueError(
            f"{name} must have shape {shapes[0]} with this quant_type, or one element; "
            f"got {tuple(scale.shape)}."
        )
    return scale.reshape(shapes[0])
