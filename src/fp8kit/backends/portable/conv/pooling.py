"""Max pooling with an epilogue. PyTorch's also writes each maximum's index, in 64 bits."""

import math
from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.epilogues import Epilogue, Pair, Results, Window
from fp8kit.backends.portable.conv.gathering import (
    gather,
    geometry_argument,
    images_argument,
    locate_pixels,
    needs_long_offsets,
    result_places,
)
from fp8kit.backends.portable.parts.dependent_launch import launch_options, wait_for_inputs
from fp8kit.backends.portable.parts.epilogue import (
    codes_of_values,
    epilogue_arguments,
    result_pointers,
    store_results,
)
from fp8kit.backends.portable.parts.floats import to_float32
from fp8kit.blocks import ceil_div
from fp8kit.devices import architecture_of
from fp8kit.runtime import launcher

_PIXELS, _CHANNELS = tl.constexpr(32), tl.constexpr(64)
_UNROLLED_TAPS = tl.constexpr(3)


@dataclass(frozen=True)
class _Config:
    kernel_height: int
    kernel_width: int
    padded: bool
    long_offsets: bool
    dependent: bool


@triton.jit(do_not_specialize=["M"])
def _max_pool(
    x, values_ptr, codes_ptr, M, N, geometry, numbers, ENDING: tl.constexpr, CONFIG: tl.constexpr
):
    across = (N - 1) // _CHANNELS + 1
    rows = (tl.program_id(0) // across).to(M.dtype) * _PIXELS + tl.arange(0, _PIXELS)
    cols = tl.program_id(0) % across * _CHANNELS + tl.arange(0, _CHANNELS)
    _, pixels = locate_pixels(x, rows, M, geometry, CONFIG)
    largest = tl.full((_PIXELS, _CHANNELS), -math.inf, tl.float32)
    wait_for_inputs(CONFIG.dependent)
    TAPS: tl.constexpr = CONFIG.kernel_height * CONFIG.kernel_width
    for tap in tl.range(TAPS, num_stages=1, loop_unroll_factor=_UNROLLED_TAPS):
        seen = gather(x, pixels, tap + tl.arange(0, 1), cols, cols < N, -math.inf, geometry, CONFIG)
        largest = tl.maximum(largest, to_float32(seen), tl.PropagateNan.ALL)

    places, inside = result_places(rows, cols, M, N, cols < N, CONFIG)
    store_results(largest, values_ptr, None, places, inside, numbers, ENDING)
    if codes_ptr is not None:
        tl.store(codes_ptr + places, codes_of_values(largest, numbers, ENDING), inside)


def max_pool(x: Tensor, kernel: Pair, window: Window, epilogue: Epilogue, out: Results) -> None:
    architecture, channels = architecture_of(x.device), x.shape[1]
    pixels, dependent = out.either.numel() // channels, architecture.dependent_launch
    launcher(_max_pool, ceil_div(pixels, _PIXELS.value) * ceil_div(channels, _CHANNELS.value))(
        images_argument(x),
        *result_pointers(out),
        pixels,
        channels,
        geometry_argument(x, out.either, window),
        *epilogue_arguments(epilogue, x.device),
        CONFIG=_Config(
            *kernel, any(window.before + window.after), needs_long_offsets(x, out.either), dependent
        ),
        enable_fp_fusion=False,
        **launch_options(dependent),
    )
