"""vLLM's quantisers. In FNUZ they scale to, and saturate at, half of OCP's largest value."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.backends.arguments import Given
from fp8kit.blocks import Block, ceil_div
from fp8kit.checks import OUTPUT_DTYPES
from fp8kit.compat.arguments import check_matrix, check_scale, single_scale
from fp8kit.compat.quantizing import check_output, checked_format, group_block, quantize_to
from fp8kit.formats import FP8_DTYPES, Format
from fp8kit.ops.quantize.fused_checks import check_rows, checked_eps
from fp8kit.ops.quantize.plain import given_scale
from fp8kit.scales import Scaling

_TMA_ALIGNMENT = 4  # 16 bytes of scales


def scaled_fp8_quant(
    input: Tensor,
    scale: Tensor | None = None,
    num_token_padding: int | None = None,
    scale_ub: Tensor | None = None,
    use_per_token_if_dynamic: bool = False,
    output: Tensor | None = None,
    group_shape: tuple[int, int] | None = None,
    *,
    dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Codes of a matrix, and `scale` or the scales that were found: [1], or [rows, 1] per token.

    `scale_ub` caps a token's amax. Rows that `num_token_padding` adds are not initialised. The
    format is `dtype`, which vLLM lacks, or that of `output`, or the device's own E4M3. The tensor's
    scale is `amax / MAX`, or 1 for zeros, and a token's is `max(min(amax, scale_ub), 1 / 512) /
    MAX`. Values saturate at `MAX`.
    """
    check_matrix("input", input, OUTPUT_DTYPES)
    fmt = _format_for(dtype, "output", output, "input", input)
    rows, padded_rows = input.shape[0], _padded_rows(input, num_token_padding, output)
    block: Block = "tensor"
    given, floor = Given(), None
    if scale is not None:
        block, static = _static_scales(scale, group_shape, input)
        given = Given(static)
    elif use_per_token_if_dynamic:
        given = Given(amax_limit=single_scale("scale_ub", scale_ub, input.device))
        block, floor = "row", 1 / (512 * fmt.top)

    out = output
    if padded_rows > rows:
        output = input.new_empty((padded_rows, input.shape[1]), dtype=fmt.dtype)
        out = output[:rows]
    result = quantize_to(
        out, input, Scaling(fmt.dtype, block, top=fmt.top, scale_floor=floor), given
    )
    if scale is None:
        scale = result.scale if block == "row" else result.scale.view(1)
        if block == "row" and padded_rows > rows:
            scale = torch.nn.functional.pad(scale, (0, 0, 0, padded_rows - rows), value=1.0)
    return result.data if output is None else output, scale


def per_token_group_quant_fp8(
    x: Tensor,
    group_size: int,
    eps: float = 1e-10,
    dtype: torch.dtype | None = None,
    column_major_scales: bool = False,
    tma_aligned_scales: bool = False,
    out_q: Tensor | None = None,
    use_ue8m0: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """Codes, and scales [..., K / group_size] from an amax of at least `eps`.

    `use_ue8m0` rounds them up to powers of two; None does not. The last group may be short.
    """
    check_rows("x", x)
    if x.ndim < 2:
        raise ValueError(f"x must have 2 or more dimensions; got shape {tuple(x.shape)}.")
    fmt = _format_for(dtype, "out_q", out_q, "x", x)
    alignment = _TMA_ALIGNMENT if tma_aligned_scales else 1
    scaling = Scaling(
        fmt.dtype,
        group_block(group_size),
        bool(use_ue8m0),
        amax_floor=checked_eps("eps", eps),
        top=fmt.top,
        alignment=alignment if column_major_scales else None,
    )
    result = quantize_to(out_q, x, scaling)
    if column_major_scales and x.ndim > 2:
        return result.data, _by_column_in_each_matrix(result.scale, alignment)
    return result.data, result.scale


def _format_for(
    dtype: torch.dtype | None, name: str, out: Tensor | None, x_name: str, x: Tensor
) -> Format:
    fmt = checked_format("dtype", dtype, x.device)
    if out is None:
        return fmt
    check_output(name, out, FP8_DTYPES if dtype is None else (dtype,), x_name, x)
    return checked_format("dtype", out.dtype, x.device)


def _padded_rows(input: Tensor, padding: int | None, output: Tensor | None) -> int:
    if padding is None:
        return input.shape[0]
    if isinstance(padding, bool) or not isinstance(padding, int):
        raise TypeError(f"num_token_padding must be an integer; got {type(padding).__name__}.")
    if output is not None:
        raise ValueError("num_token_padding must be None when output is given.")
    return max(padding, input.shape[0])


def _static_scales(
    scale: Tensor, group_shape: tuple[int, int] | None, input: Tensor
) -> tuple[Block, Tensor]:
    check_scale("scale", scale, input.device)
    if scale.numel() == 1:
        return "tensor", given_scale("scale", scale, input, "tensor", False)
    rows, cols = input.shape
    grid = scale.shape if group_shape is None else _grid_of(group_shape, rows, cols)
    is_vector = scale.ndim == 1 and len(grid) == 2 and (grid[0] == 1 or grid[1] == 1)
    fits = scale.numel() == grid[0] * grid[1] if is_vector else scale.shape == grid
    if not fits or len(grid) != 2 or not (_divides(grid[0], rows) and _divides(grid[1], cols)):
        raise ValueError(
            f"scale must have one element, or be a grid that divides input, {(rows, cols)}, into "
            "groups of group_shape. A vector needs group_shape: (1, -1) for rows, (-1, 1) for "
            f"columns. Got shape {tuple(scale.shape)} and group_shape={group_shape}."
        )
    if input.numel() == 0:
        return "tensor", scale.new_ones(())
    block: Block = (rows // grid[0], cols // grid[1])
    if grid[0] == rows and grid[1] == 1:
        block = "row"
    elif grid[0] == 1 and grid[1] == cols:
        block = "column"
    return block, given_scale("scale", scale.reshape(grid), input, block, False)


def _grid_of(group_shape: tuple[int, int], rows: int, cols: int) -> tuple[int, ...]:
    if isinstance(group_shape, (tuple, list)) and len(group_shape) == 2:
        pairs = zip(group_shape, (rows, cols), strict=True)
        grid = [
            1 if extent == -1 else size // extent
            for extent, size in pairs
            if isinstance(extent, int) and (extent == -1 or (extent > 0 and size % extent == 0))
        ]
        if len(grid) == 2:
            return tuple(grid)
    raise ValueError(
        f"group_shape must be two integers that divide the shape of input, {(rows, cols)}, with -1 "
        f"for a whole axis; got {group_shape!r}."
    )


def _divides(count: int, size: int) -> bool:
    return size == 0 or (count > 0 and size % count == 0)


def _by_column_in_each_matrix(scales: Tensor, alignment: int) -> Tensor:
    *batch, rows, groups = scales.shape
    padded = scales.new_empty((*batch, groups, ceil_div(rows, alignment) * alignment))
    return padded[..., :rows].mT.copy_(scales)
