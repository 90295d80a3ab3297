"""A convolution's stride, padding, dilation and groups: their checks, and the size they give."""

from __future__ import annotations

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from fp8kit.backends.epilogues import Pair, Window

_MOST_PIXELS_ALONG_AN_AXIS = 2**31 - 1


def checked_window(
    x_shape: Sequence[int],
    weight_shape: Sequence[int],
    stride: int | Sequence[int],
    padding: int | Sequence[int] | str,
    dilation: int | Sequence[int],
    groups: int,
) -> Window:
    check_channels(x_shape, weight_shape, groups)
    steps, gaps = _checked_pair("stride", stride, 1), _checked_pair("dilation", dilation, 1)
    if not isinstance(padding, str):
        before = after = _checked_pair("padding", padding, 0)
    elif padding == "valid":
        before = after = (0, 0)
    elif padding != "same":
        raise ValueError(f"padding must be a number, a pair, 'valid' or 'same'; got {padding!r}.")
    elif steps != (1, 1):
        raise ValueError(f"stride must be 1 with padding='same'; got {stride}.")
    else:
        rows, cols = (gaps[axis] * (weight_shape[2 + axis] - 1) for axis in (0, 1))
        before, after = (rows // 2, cols // 2), (rows - rows // 2, cols - cols // 2)
    window = Window(steps, before, after, gaps, groups)
    check_fit(x_shape, weight_shape, window)
    return window


def check_channels(x_shape: Sequence[int], weight_shape: Sequence[int], groups: int) -> None:
    if not _is_integer(groups) or groups < 1:
        raise ValueError(f"groups must be a positive integer; got {groups!r}.")
    is_pair = len(x_shape) == len(weight_shape) == 4
    if not is_pair or x_shape[1] != weight_shape[1] * groups or weight_shape[0] % groups:
        raise ValueError(
            "x must have shape (N, C, H, W) and weight (O, C / groups, KH, KW), with O a multiple "
            f"of groups; got {tuple(x_shape)} and {tuple(weight_shape)} with groups={groups}."
        )


def check_fit(x_shape: Sequence[int], weight_shape: Sequence[int], window: Window) -> None:
    padded = [x_shape[2 + axis] + window.before[axis] + window.after[axis] for axis in (0, 1)]
    if min(weight_shape[2:]) < 1 or min(output_size(x_shape, weight_shape, window)) < 1:
        raise ValueError(
            f"weight's kernel must have a tap, and fit into the padded x, {tuple(padded)}; "
            f"got {tuple(weight_shape[2:])} with dilation {window.dilation}."
        )
    if max(padded) > _MOST_PIXELS_ALONG_AN_AXIS:
        raise ValueError(f"x must be under 2^31 high and wide, padded; got {tuple(padded)}.")


def output_size(x_shape: Sequence[int], weight_shape: Sequence[int], window: Window) -> Pair:
    sizes = []
    for axis in (0, 1):
        padded = x_shape[2 + axis] + window.before[axis] + window.after[axis]
        reach = window.dilation[axis] * (weight_shape[2 + axis] - 1) + 1
        sizes.append((padded - reach) // window.stride[axis] + 1)
    return sizes[0], sizes[1]


def _checked_pair(name: str, value: int | Sequence[int], least: int) -> Pair:
    items: list[Any] = list(value) if isinstance(value, (tuple, list)) else [value]
    if len(items) not in (1, 2) or not all([_is_integer(item) for item in items]):  # noqa: C419
        raise TypeError(f"{name} must be an integer or a pair of them; got {value!r}.")
    if min(items) < least:
        raise ValueError(f"{name} must be at least {least}; got {value!r}.")
    return int(items[0]), int(items[-1])


def _is_integer(value: object) -> bool:
    return isinstance(value, (int, Integral)) and not isinstance(value, bool)
