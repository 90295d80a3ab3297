"""The convolution, as a product whose rows are the result's pixels and whose K is taps by channels.

Each tile of the left operand is gathered from the image, so that matrix is never written.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.arguments import converted
from fp8kit.backends.epilogues import Epilogue, Results, Scaled, Window
from fp8kit.backends.portable.conv.gathering import (
    Geometry,
    gather,
    geometry_argument,
    images_argument,
    locate_pixels,
    needs_long_offsets,
    result_places,
    times,
)
from fp8kit.backends.portable.parts.codec import decode
from fp8kit.backends.portable.parts.dependent_launch import prefetch, wait_for_inputs
from fp8kit.backends.portable.parts.epilogue import (
    activated,
    as_bytes,
    epilogue_arguments,
    result_pointers,
    store_results,
)
from fp8kit.backends.portable.parts.floats import INTERPRETED, to_float32
from fp8kit.backends.portable.parts.matrix_units import gemm_options, sum_limit
from fp8kit.backends.portable.parts.operands import (
    load_bias,
    offset,
    program_by_chiplet,
    vector_argument,
)
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.formats import FORMATS, Format
from fp8kit.plans.plan import Plan
from fp8kit.runtime import launcher


@dataclass(frozen=True)
class _Config:
    tile_m: int
    tile_n: int
    tile_k: int
    stages: int
    kernel_height: int
    kernel_width: int
    padded: bool
    early_residual: bool  # it is fetched before the sum, to hide its latency
    long_offsets: bool
    image_scales: bool
    direct: bool  # groups are too narrow for the matrix units, so a tile spans many
    x_format: Format | None  # of codes that the kernel decodes
    weight_format: Format | None
    promote: bool
    sum_limit: int | None
    chiplets: int
    dependent: bool


@triton.jit
def _sum_on_matrix_units(x, weight_ptr, pixels, cols, depth, geometry, CONFIG: tl.constexpr):
    TAPS: tl.constexpr = CONFIG.kernel_height * CONFIG.kernel_width
    K = TAPS * depth
    weight_rows = times(cols, K, CONFIG)
    tl.assume(K > 0)
    total = tl.zeros((pixels[0].shape[0], cols.shape[0]), tl.float32)
    for step in tl.range(0, (K - 1) // CONFIG.tile_k + 1, num_stages=CONFIG.stages):
        k = step * CONFIG.tile_k + tl.arange(0, CONFIG.tile_k)
        taps, channels = k // depth, k if TAPS == 1 else k % depth
        left = gather(x, pixels, taps, channels, k < K, 0.0, geometry, CONFIG)
        right = tl.load(weight_ptr + (weight_rows[:, None] + k[None, :]), (k < K)[None, :], 0.0)
        if INTERPRETED:  # whose 16-bit products are wrong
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
    X_FORMAT: tl.constexpr = CONFIG.x_format
    WEIGHT_FORMAT: tl.constexpr = CONFIG.weight_format
    K = CONFIG.kernel_height * CONFIG.kernel_width * depth
    total = tl.zeros((pixels[0].shape[0], cols.shape[0]), tl.float32)
    for k in range(K):
        channels = cols // width * depth + k % depth
        left = gather(x, pixels, k // depth, channels, cols < N, 0.0, geometry, CONFIG)
        right = tl.load(weight_ptr + offset(cols, K) + k, cols < N, 0.0)
        total += _values(left, X_FORMAT) * _values(right, WEIGHT_FORMAT)[None, :]
    return total


@triton.jit(do_not_specialize=["M", "groups", *Geometry._fields])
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
    if residual_ptr is None:
        # A block's first layer then starts on what the last one wrote last, which is still in L2.
        program = tl.num_programs(0) - 1 - program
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

    # Given one by one, since Triton compiles anew for the values in a tuple.
    geometry = Geometry(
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
    )
    image, pixels = locate_pixels(x, rows, M, geometry, CONFIG)

    if CONFIG.dependent:
        prefetch(weight_ptr, CONFIG.kernel_height * CONFIG.kernel_width * group_inputs, N)
    wait_for_inputs(CONFIG.dependent)
    residual = None
    if CONFIG.early_residual:
        places, inside = result_places(rows, cols, M, N, within < span, CONFIG)
        residual = tl.load(residual_ptr + places, inside, 0)
    if CONFIG.direct:
        total = _sum_directly(
            x, weight_ptr, pixels, cols, N, group_inputs, group_outputs, geometry, CONFIG
        )
    else:
        pixels = (
            pixels[0] + times(group * group_inputs, x.channel_stride, CONFIG),
            pixels[1],
            pixels[2],
        )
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
    places, inside = result_places(rows, cols, M, N, within < span, CONFIG)
    if residual_ptr is not None and not CONFIG.early_residual:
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
    residual, has_registers = epilogue.residual, architecture.measured and not tile.registers
    config = _Config(
        tile.m,
        tile.n,
        tile.k,
        tile.stages,
        kernel_height=int(weight.data.shape[2]),
        kernel_width=int(weight.data.shape[3]),
        padded=any(window.before + window.after),
        long_offsets=needs_long_offsets(x.data, weight.data, out.either),
        early_residual=has_registers and residual is not None and residual.element_size() <= 2,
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
    launcher(_convolve, ceil_div(pixels, tile.m) * across)(
        images_argument(_readable(x.data, plan)),
        _readable(weight.data, plan),
        vector_argument(x.scale),
        vector_argument(weight.scale),
        vector_argument(bias),
        as_bytes(residual),
        *result_pointers(out),
        pixels,
        channels,
        weight.data.shape[1],
        group_outputs,
        groups,
        *geometry_argument(x.data, out.either, window),
        *epilogue_arguments(epilogue, x.data.device),
        CONFIG=config,
        **gemm_options(tile, architecture),
    )


def _readable(data: Tensor, plan: Plan) -> Tensor:
    if data.dtype not in FORMATS or plan.fp8_units:
        return data
    # Each element is read once for every tap and tile, so it pays to decode it beforehand.
    return (
        data.view(torch.uint8)
        if plan.operand_dtype is None
        else converted(data, plan.operand_dtype)
    )
