"""What may follow a product in its kernel, and the other arguments of kernels that allow it."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

Pair = tuple[int, int]


class Encoding(NamedTuple):
    """Quantising as ONNX does it: with one known scale, and infinity saturates too."""

    dtype: torch.dtype
    scale: float
    largest: float  # the quotient at which it saturates


class Epilogue(NamedTuple):
    """`activation(x + residual)`, or `activation(x) + residual`, in float32."""

    residual: Tensor | None = None  # floats or codes, of the result's shape and strides
    activation: str = "identity"  # or "clip", "silu", "sigmoid", "gelu" or "gelu_tanh"
    bounds: tuple[float, float] = (0.0, math.inf)  # of "clip"
    residual_last: bool = False
    encoding: Encoding | None = None
    residual_scale: float = 1.0  # of codes


class Results(NamedTuple):
    """Where an epilogue writes: either or both, with the same strides."""

    values: Tensor | None
    codes: Tensor | None = None

    @property
    def either(self) -> Tensor:
        result = self.codes if self.values is None else self.values
        assert result is not None
        return result


class Window(NamedTuple):
    """How a convolution's kernel moves. Each pair is for the height and the width."""

    stride: Pair = (1, 1)
    before: Pair = (0, 0)  # padding
    after: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1


class Scaled(NamedTuple):
    """A convolution's operand, with a scale for each index of its first axis."""

    data: Tensor
    scale: Tensor


class Attention(NamedTuple):
    """`softmax(q @ k.T * score_scale + mask) @ v * result_scale`, on codes of one format.

    All are [batch, heads, rows, cols]. The softmax is encoded before it is multiplied.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    score_scale: float
    probabilities: Encoding
    result_scale: float


NO_EPILOGUE = Epilogue()
