"""DeepSeek-V4's step between attention and its grouped output projection."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.checks import (
    INDEX_DTYPES,
    OUTPUT_DTYPES,
    check_shape,
    check_tensor,
    check_tensor_on,
    is_integer,
)
from fp8kit.compat.aiter.layouts import MFMA_SCALES, MFMA_SCALES_OF_128, WMMA_SCALES
from fp8kit.compat.aiter.operands import check_rank
from fp8kit.compat.aiter.outputs import delivered
from fp8kit.compat.aiter.quant import group_scaling
from fp8kit.compat.quantizing import checked_format
from fp8kit.compat.scale_marks import mark_layout, mark_written
from fp8kit.formats import E8M0
from fp8kit.ops.quantize.plain import quantizer

_LAYOUTS = ("row", "mfma_tile", "n32k4")
_AMAX_FLOOR = 1e-8


def inverse_rope_group_quant(
    o: Tensor,
    positions: Tensor,
    cos_cache: Tensor,
    sin_cache: Tensor,
    num_groups: int,
    quant_group_size: int = 128,
    scale_layout: str = "row",
    x_fp8: Tensor | None = None,
    x_scale: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Turns back the last pairs of each head of `o` [S, H, D], and quantises [S, G, H * D / G].

    The caches are [positions, pairs]. Scales are E8M0: [S, G, runs], or tiled for a card. A scale
    is `amax / MAX`, rounded up.
    """
    _check_rotation(o, positions, cos_cache, sin_cache)
    if not is_integer(num_groups) or num_groups < 1 or (o.shape[1] * o.shape[2]) % num_groups:
        raise ValueError(f"num_groups must divide the heads of o, {o.shape[1]}; got {num_groups}.")
    if scale_layout not in _LAYOUTS or (scale_layout == "n32k4" and quant_group_size != 32):
        raise ValueError(
            "scale_layout must be 'row', 'mfma_tile' or, with quant_group_size=32, 'n32k4'; "
            f"got {scale_layout!r} and {quant_group_size!r}."
        )
    fmt = checked_format("x_fp8.dtype", getattr(x_fp8, "dtype", None), o.device)
    scaling = group_scaling(fmt, quant_group_size, E8M0)._replace(amax_floor=_AMAX_FLOOR)

    kept = o.shape[2] - 2 * cos_cache.shape[1]
    cos, sin = [cache[positions, None].float() for cache in (cos_cache, sin_cache)]
    even, odd = o[..., kept::2].float(), o[..., kept + 1 :: 2].float()
    turned = torch.stack([even * cos + odd * sin, odd * cos - even * sin], -1).flatten(2)
    rows = torch.cat([o[..., :kept], turned], -1).flatten(1).unflatten(1, (num_groups, -1))
    codes, scales, _, _ = quantizer(rows, scaling)

    if scale_layout == "mfma_tile":
        tiling = MFMA_SCALES_OF_128 if quant_group_size == 128 else MFMA_SCALES
        scales = tiling.apply(scales.transpose(0, 1))
    elif scale_layout == "n32k4":
        tiles = WMMA_SCALES.apply(scales.transpose(0, 1)).unflatten(1, (-1, 32))
        scales = tiles.flatten(2).transpose(0, 1).contiguous()
    if isinstance(x_scale, Tensor) and x_scale.dtype == torch.uint8:
        scales = scales.view(torch.uint8)
    mark = mark_layout if x_scale is None else mark_written
    scales = delivered("x_scale", x_scale, scales)
    scales = mark(scales, "plain" if scale_layout == "row" else "swizzled")
    return delivered("x_fp8", x_fp8, codes), scales


def _check_rotation(o: Tensor, positions: Tensor, cos: Tensor, sin: Tensor) -> None:
    check_tensor("o", o, OUTPUT_DTYPES)
    check_rank("o", o, 3)
    check_tensor_on("positions", positions, INDEX_DTYPES, "o", o.device)
    check_shape("positions", positions, o.shape[:1], "one for each token")
    for name, cache in (("cos_cache", cos), ("sin_cache", sin)):
        check_tensor_on(name, cache, OUTPUT_DTYPES, "o", o.device)
        check_rank(name, cache, 2)
    if cos.shape != sin.shape or 2 * cos.shape[1] > o.shape[2]:
        raise ValueError(
            f"cos_cache and sin_cache must have one shape, with at most {o.shape[2] // 2} columns; "
            f"got {tuple(cos.shape)} and {tuple(sin.shape)}."
        )
