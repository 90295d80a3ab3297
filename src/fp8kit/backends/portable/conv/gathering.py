"""Reading an image through a sliding window, for a tile of the result's pixels."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.epilogues import Window
from fp8kit.runtime.placeholders import span_of


class Images(NamedTuple):
    ptr: Tensor
    image_stride: int
    channel_stride: int
    row_stride: int
    col_stride: int


class Geometry(NamedTuple):
    out_height: int
    out_width: int
    height: int
    width: int
    row_step: int
    col_step: int
    top: int
    left: int
    row_dilation: int
    col_dilation: int


def images_argument(x: Tensor) -> Images:
    # The stride of an axis of length 1 is arbitrary, and could hide that the others are aligned.
    strides = (stride * (size > 1) for size, stride in zip(x.shape, x.stride(), strict=True))
    return Images(x, *strides)


def geometry_argument(x: Tensor, out: Tensor, window: Window) -> Geometry:
    numbers = *out.shape[2:], *x.shape[2:], *window.stride, *window.before, *window.dilation
    return Geometry(*numbers)


def needs_long_offsets(*tensors: Tensor) -> bool:
    """Those of 32 bits take half the registers. They may wrap in the padding, which is not read."""
    return any(span_of(each) >= 2**31 for each in tensors)


@triton.jit
def times(index, stride, CONFIG: tl.constexpr):
    return index.to(tl.int64 if CONFIG.long_offsets else tl.int32) * stride


@triton.jit
def locate_pixels(x, rows, M, geometry, CONFIG: tl.constexpr):
    """Each pixel's image, and its window's corner: as an address, a row and a column."""
    rows = tl.minimum(rows, M - 1)
    line = rows // geometry.out_width
    image = line // geometry.out_height
    tops = (line - image * geometry.out_height).to(tl.int32) * geometry.row_step - geometry.top
    lefts = (rows - line * geometry.out_width).to(tl.int32) * geometry.col_step - geometry.left
    corners = times(image, x.image_stride, CONFIG) + times(tops, x.row_stride, CONFIG)
    return image, (corners + times(lefts, x.col_stride, CONFIG), tops, lefts)


@triton.jit
def gather(x, pixels, taps, channels, wanted, padding, geometry, CONFIG: tl.constexpr):
    """For each pixel, the elements at these taps and channels."""
    corners, tops, lefts = pixels
    places, inside = times(channels, x.channel_stride, CONFIG), wanted[None, :]
    down, across = 0, 0
    if CONFIG.kernel_height * CONFIG.kernel_width > 1:
        down = taps // CONFIG.kernel_width * geometry.row_dilation
        across = taps % CONFIG.kernel_width * geometry.col_dilation
        places += times(down, x.row_stride, CONFIG) + times(across, x.col_stride, CONFIG)
    if CONFIG.padded:
        # Unsigned, so that one comparison tests both ends.
        inside &= (tops[:, None] + down).to(tl.uint32) < geometry.height
        inside &= (lefts[:, None] + across).to(tl.uint32) < geometry.width
    return tl.load(x.ptr + (corners[:, None] + places[None, :]), inside, padding)


@triton.jit
def result_places(rows, cols, M, N, wanted, CONFIG: tl.constexpr):
    return times(rows, N, CONFIG)[:, None] + cols[None, :], (rows < M)[:, None] & wanted[None, :]
