"""The geometry of sliding windows, shared by convolutions and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]


class Window(NamedTuple):
    """Each field has one number for each spatial axis."""

    kernel: list[int]
    strides: list[int]
    dilations: list[int]
    before: list[int]
    after: list[int]

    @property
    def spans(self) -> list[int]:
        return [(size - 1) * gap + 1 for size, gap in zip(self.kernel, self.dilations, strict=True)]


def window_over(
    sizes: Sequence[int],
    kernel: Sequence[int],
    auto_pad: str = "NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
) -> Window:
    """The window that a node's attributes describe, on an input of these spatial sizes."""
    rank = len(sizes)
    pads = list(pads) if pads and auto_pad == "NOTSET" else [0] * 2 * rank
    ones = [1] * rank
    window = Window(
        list(kernel), list(strides or ones), list(dilations or ones), pads[:rank], pads[rank:]
    )
    if any(len(each) != rank for each in window) or min(window.kernel + window.strides) < 1:
        raise ValueError(f"{window} does not fit an input with {rank} spatial axes.")
    if auto_pad.startswith("SAME"):
        for axis, (size, span) in enumerate(zip(sizes, window.spans, strict=True)):
            stride = window.strides[axis]
            total = max(0, (-(-size // stride) - 1) * stride + span - size)
            window.before[axis], window.after[axis] = halves(total, auto_pad)
    return window


def halves(total: int, auto_pad: str) -> tuple[int, int]:
    """Padding before and after. Only SAME_UPPER puts the odd one after."""
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before


def unfolded(x: Tensor, window: Window) -> Tensor:
    """A view of a padded image, with each window's elements on new last axes."""
    for axis, span in enumerate(window.spans):
        x = x.unfold(2 + axis, span, window.strides[axis])[..., :: window.dilations[axis]]
    return x


def padded(x: Tensor, before: Sequence[int], after: Sequence[int], value: float = 0) -> Tensor:
    """Pads the last axes. A negative amount cuts."""
    amounts = [each for pair in zip(before[::-1], after[::-1], strict=True) for each in pair]
    return torch.constant_pad_nd(x, amounts, value) if any(amounts) else x
