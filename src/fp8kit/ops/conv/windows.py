"""A convolution's stride, padding, dilation and groups: their checks, and the size they give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fp8kit.backends.epilogues import Pair, Window
from fp8kit.checks import is_integer

_MOST_PIXELS_ALONG_AN_AXIS = 2**31 - 1
_AXIS_NAMES = {1: ("L", "KL"), 2: ("H, W", "KH, KW")}


def checked_window(
    x_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: int | Sequence[int],
    padding: int | Sequence[int] | str,
    dilation: int | Sequence[int],
    groups: int,
    axes: int,
) -> Window:
    """One spatial axis counts as the width."""
    check_channels(x_shape, weight_shape, groups, axes)
    steps = _checked_pair("stride", stride, 1, axes)
    gaps = _checked_pair("dilation", dilation, 1, axes)
    if not isinstance(padding, str):
        before = after = _checked_pair("padding", padding, 0, axes)
    elif padding == "valid":
        before = after = (0, 0)
    elif padding != "same":
        raise ValueError(f"padding must be given in numbers, 'valid' or 'same'; got {padding!r}.")
    elif steps != (1, 1):
        raise ValueError(f"stride must be 1 with padding='same'; got {stride}.")
    else:
        rows, cols = (gaps[axis] * (_plane(weight_shape)[axis] - 1) for axis in (0, 1))
        before, after = (rows // 2, cols // 2), (rows - rows // 2, cols - cols // 2)
    window = Window(steps, before, after, gaps, groups)
    check_fit(x_shape, weight_shape, window)
    return window


def check_channels(
    x_shape: Sequence[int], weight_shape: Sequence[int], groups: int, axes: int
) -> None:
    if not is_integer(groups) or groups < 1:
        raise ValueError(f"groups must be a positive integer; got {groups!r}.")
    is_pair = len(x_shape) == len(weight_shape) == 2 + axes
    if not is_pair or x_shape[1] != weight_shape[1] * groups or weight_shape[0] % groups:
        image, kernel = _AXIS_NAMES[axes]
        raise ValueError(
            f"x must have shape (N, C, {image}) and weight (O, C / groups, {kernel}), with O a "
            f"multiple of groups; got {tuple(x_shape)} and {tuple(weight_shape)} with "
            f"groups={groups}."
        )


def check_fit(x_shape: Sequence[int], weight_shape: Sequence[int], window: Window) -> None:
    first = 4 - len(x_shape)
    padded = _padded_size(x_shape, window)[first:]
    if min(weight_shape[2:]) < 1 or min(output_size(x_shape, weight_shape, window)) < 1:
        raise ValueError(
            f"weight's kernel must have a tap, and fit into the padded x, {padded}; "
            f"got {tuple(weight_shape[2:])} with dilation {window.dilation[first:]}."
        )
    if max(padded) > _MOST_PIXELS_ALONG_AN_AXIS:
        raise ValueError(f"x must be under 2^31 along each axis, padded; got {padded}.")


def output_size(x_shape: Sequence[int], weight_shape: Sequence[int], window: Window) -> Pair:
    sizes, padded, kernel = [], _padded_size(x_shape, window), _plane(weight_shape)
    for axis in (0, 1):
        reach = window.dilation[axis] * (kernel[axis] - 1) + 1
        sizes.append((padded[axis] - reach) // window.stride[axis] + 1)
    return sizes[0], sizes[1]


def _plane(shape: Sequence[int]) -> Pair:
    return shape[2] if len(shape) == 4 else 1, shape[-1]


def _padded_size(x_shape: Sequence[int], window: Window) -> Pair:
    (height, width), (top, left), (bottom, right) = _plane(x_shape), window.before, window.after
    return top + height + bottom, left + width + right


def _checked_pair(name: str, value: int | Sequence[int], least: int, axes: int) -> Pair:
    items: list[Any] = list(value) if isinstance(value, (tuple, list)) else [value]
    if len(items) not in (1, axes) or not all([is_integer(item) for item in items]):  # noqa: C419
        needed = "an integer or a pair of them" if axes == 2 else "one integer"
        raise TypeError(f"{name} must be {needed}; got {value!r}.")
    if min(items) < least:
        raise ValueError(f"{name} must be at least {least}; got {value!r}.")
    return int(items[0]) if axes == 2 else least, int(items[-1])
