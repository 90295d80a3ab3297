"""The convolution, as a product whose rows are the result's pixels and whose K is taps by channels.

Each tile of the left operand is gathered from the image, so that matrix is never written.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.epilogues import Epilogue, Results, Scaled, Window
from fp8kit.backends.portable.codec import decode
from fp8kit.backends.portable.dependent_launch import wait_for_inputs
from fp8kit.backends.portable.epilogue import (
    activated,
    epilogue_arguments,
    result_pointers,
    store_results,
)
from fp8kit.backends.portable.floats import INTERPRETED, to_float32
from fp8kit.backends.portable.matrix_units import product_options, sum_limit
from fp8kit.backends.portable.operands import load_bias, offset, program_by_chiplet, vector_argument
from fp8kit.backends.recording import launcher
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.formats import FORMATS, Format
from fp8kit.plans.plan import Plan


@dataclass(frozen=True)
class _Config:
    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    kernel_height: int
    kernel_width: int
    padded: bool
    image_scales: bool
    direct: bool  # groups are too narrow for the matrix units, so a tile spans many
    x_format: Format | None  # of codes that the kernel decodes
    weight_format: Format | None
    promote: bool
    sum_limit: int | None
    chiplets: int
    dependent: bool


class _Images(NamedTuple):
    ptr: Tensor
    image_stride: int
    channel_stride: int
    row_stride: int
    col_stride: int


@triton.jit
def _gather(x, corners, tops, lefts, taps, channels, wanted, geometry, CONFIG: tl.constexpr):
    """For each pixel, the elements at these taps and channels, with zeros in the padding."""
    height, width, row_dilation, col_dilation = geometry
    places, inside = offset(channels, x.channel_stride), wanted[None, :]
    down, across = 0, 0
    if CONFIG.kernel_height * CONFIG.kernel_width > 1:
        down = taps // CONFIG.kernel_width * row_dilation
        across = taps % CONFIG.kernel_width * col_dilation
        places += offset(down, x.row_stride) + offset(across, x.col_stride)
    if CONFIG.padded:
        # Unsigned, so that one comparison tests both ends.
        inside &= (tops[:, None] + down).to(tl.uint32) < height
        inside &= (lefts[:, None] + across).to(tl.uint32) < width
    return tl.load(x.ptr + corners[:, None] + places[None, :], inside, 0.0)


@triton.jit
def _sum_on_matrix_units(x, weight_ptr, pixels, cols, depth, geometry, CONFIG: tl.constexpr):
    corners, tops, lefts = pixels
    TAPS: tl.constexpr = CONFIG.kernel_height * CONFIG.kernel_width
    K = TAPS * depth
    weight_rows = weight_ptr + offset(cols, K)
    tl.assume(K > 0)
    total = tl.zeros((corners.shape[0], cols.shape[0]), tl.float32)
    for step in tl.range(0, (K - 1) // CONFIG.tile_k + 1, num_stages=CONFIG.stages):
        k = step * CONFIG.tile_k + tl.arange(0, CONFIG.tile_k)
        taps, channels = k // depth, k if TAPS == 1 else k % depth
        left = _gather(x, corners, tops, lefts, taps, channels, k < K, geometry, CONFIG)
        right = tl.load(weight_rows[:, None] + k[None, :], (k < K)[None, :], 0.0)
        if INTERPRETED:  # whose 16-bit products are not summed in float32
            left, right = to_float32(left), to_float32(right)
        if CONFIG.promote:
            total += tl.dot(left, right.T, max_num_imprecise_acc=CONFIG.sum_limit)
        else:
            total = tl.dot(left, right.T, total, input_precision="ieee")
    return total


@triton.jit
def _values(loaded, FORMAT: tl.constexpr):
    return to_float32(loaded if FORMAT is None else decode(loaded, FORMAT))


@triton.jit
def _sum_directly(x, weight_ptr, pixels, cols, N, depth, width, geometry, CONFIG: tl.constexpr):
    corners, tops, lefts = pixels
    X_FORMAT: tl.constexpr = CONFIG.x_format
    WEIGHT_FORMAT: tl.constexpr = CONFIG.weight_format
    K = CONFIG.kernel_height * CONFIG.kernel_width * depth
    total = tl.zeros((corners.shape[0], cols.shape[0]), tl.float32)
    for k in range(K):
        channels = cols // width * depth + k % depth
        left = _gather(x, corners, tops, lefts, k // depth, channels, cols < N, geometry, CONFIG)
        right = tl.load(weight_ptr + offset(cols, K) + k, cols < N, 0.0)
        total += _values(left, X_FORMAT) * _values(right, WEIGHT_FORMAT)[None, :]
    return total


@triton.jit(
    do_not_specialize=[
        *("M", "out_height", "out_width", "height", "width", "row_step", "col_step"),
        *("top", "left", "row_dilation", "col_dilation", "groups"),
    ]
)
def _convolve(
    x,
    weight_ptr,
    x_scales,
    weight_scales,
    bias,
    residual_ptr,
    values_ptr,
    codes_ptr,
    M,
    N,
    group_inputs,
    group_outputs,
    groups,
    out_height,
    out_width,
    height,
    width,
    row_step,
    col_step,
    top,
    left,
    row_dilation,
    col_dilation,
    numbers,
    ENDING: tl.constexpr,
    CONFIG: tl.constexpr,
):
    program = program_by_chiplet(tl.num_programs(0), CONFIG.chiplets)
    # Tiles of the same pixels follow one another, so that they find the image in L2.
    if CONFIG.direct:
        group, span, across = 0, N, (N - 1) // CONFIG.tile_n + 1
        tile_row = program // across
    else:
        span, across = group_outputs, (group_outputs - 1) // CONFIG.tile_n + 1
        group, tile_row = program // across % groups, program // across // groups
    rows = tile_row.to(M.dtype) * CONFIG.tile_m + tl.arange(0, CONFIG.tile_m)
    within = program % across * CONFIG.tile_n + tl.arange(0, CONFIG.tile_n)
    cols, real_cols = group * span + within, group * span + tl.minimum(within, span - 1)
    places = offset(rows, N)[:, None] + cols[None, :]
    inside = (rows < M)[:, None] & (within < span)[None, :]

    real_rows = tl.minimum(rows, M - 1)
    line, image = real_rows // out_width, real_rows // out_width // out_height
    tops = (line - image * out_height).to(tl.int32) * row_step - top
    lefts = (real_rows - line * out_width).to(tl.int32) * col_step - left
    corners = offset(image, x.image_stride) + offset(tops, x.row_stride)
    corners += offset(lefts, x.col_stride)
    geometry = (height, width, row_dilation, col_dilation)

    wait_for_inputs(CONFIG.dependent)
    if CONFIG.direct:
        pixels = (corners, tops, lefts)
        total = _sum_directly(
            x, weight_ptr, pixels, cols, N, group_inputs, group_outputs, geometry, CONFIG
        )
    else:
        pixels = (corners + offset(group * group_inputs, x.channel_stride), tops, lefts)
        total = _sum_on_matrix_units(
            x, weight_ptr, pixels, real_cols, group_inputs, geometry, CONFIG
        )

    scales = tl.load(weight_scales.ptr + offset(real_cols, weight_scales.stride))[None, :]
    if CONFIG.image_scales:
        scales *= tl.load(x_scales.ptr + offset(image, x_scales.stride))[:, None]
    else:
        scales *= tl.load(x_scales.ptr)
    total *= scales
    if bias is not None:
        total += load_bias(bias, cols, N)[None, :]
    residual = None
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + places, inside, 0.0)
    total = activated(total, residual, numbers, ENDING)
    store_results(total, values_ptr, codes_ptr, places, inside, numbers, ENDING)


def convolve(
    x: Scaled,
    weight: Scaled,
    bias: Tensor | None,
    window: Window,
    epilogue: Epilogue,
    out: Results,
    plan: Plan,
) -> None:
    assert plan.tile is not None
    tile, architecture = plan.tile, architecture_of(x.data.device)
    images, channels, *out_size = out.either.shape
    direct, groups = plan.kernel == "direct", window.groups
    config = _Config(
        tile.m,
        tile.n,
        tile.k,
        tile.stages,
        kernel_height=weight.data.shape[2],
        kernel_width=weight.data.shape[3],
        padded=any(window.before + window.after),
        image_scales=images > 1 and x.scale.stride(0) != 0,
        direct=direct,
        x_format=FORMATS.get(x.data.dtype) if direct else None,
        weight_format=FORMATS.get(weight.data.dtype) if direct else None,
        promote=plan.fp8_units and architecture.short_accumulator,
        sum_limit=sum_limit(architecture, tile.k),
        chiplets=architecture.chiplets,
        dependent=architecture.dependent_launch,
    )
    pixels, group_outputs = images * out_size[0] * out_size[1], channels // groups
    across = ceil_div(channels, tile.n) if direct else groups * ceil_div(group_outputs, tile.n)
    data = _readable(x.data, plan)
    # The stride of an axis of length 1 is arbitrary, and could hide that the others are aligned.
    strides = [stride * (size > 1) for size, stride in zip(data.shape, data.stride(), strict=True)]
    launcher(_convolve, ceil_div(pixels, tile.m) * across)(
        _Images(data, *strides),
        _readable(weight.data, plan),
        vector_argument(x.scale),
        vector_argument(weight.scale),
        vector_argument(bias),
        epilogue.residual,
        *result_pointers(out),
        pixels,
        channels,
        weight.data.shape[1],
        group_outputs,
        groups,
        *out_size,
        *data.shape[2:],
        *window.stride,
        *window.before,
        *window.dilation,
        *epilogue_arguments(epilogue, architecture),
        CONFIG=config,
        **product_options(tile, architecture),
    )


def _readable(data: Tensor, plan: Plan) -> Tensor:
    if data.dtype not in FORMATS or plan.fp8_units:
        return data
    # Each element is read once for every tap and tile, so it pays to decode it beforehand.
    return data.view(torch.uint8) if plan.operand_dtype is None else data.to(plan.operand_dtype)
