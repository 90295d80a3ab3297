"""Finds a wrong scale by the size of an operand, which rounding alone hardly changes.

A node's SQNR can miss one: a large bias hides it, and so do a thousand channels that are right.

A scale that a quantise and its dequantise share is another matter. FP8 is floating point, so
changing that is no fault until values are clipped or flushed to zero.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.onnx.graph import Node

_SAMPLES = 2**16
_FAINTEST_CHANNEL = 2**-10  # of the weight's peak; fainter ones may be subnormal, and so coarse


class Gain(NamedTuple):
    factor: float
    operand: str

    @property
    def distance(self) -> float:
        """From 1, so that a half is as far as a double."""
        return max(self.factor, 1 / self.factor) if self.factor > 0 else float("inf")


def activation_gain(found: Tensor, expected: Tensor, position: int) -> Gain | None:
    """The median ratio, leaving out what was clipped or flushed to zero."""
    step = found.numel() // _SAMPLES | 1  # odd, so that it does not keep to a few channels
    found, expected = (each.flatten()[::step].double() for each in (found, expected))
    if not len(found):
        return None
    counts = (found != 0) & (found.abs() < found.abs().amax())
    ratios = found[counts] / expected[counts]
    return Gain(float(ratios.median()), f"input {position}") if len(ratios) else None


def weight_gain(found: Tensor, expected: Tensor, node: Node, position: int) -> Gain | None:
    """The least-squares factor of the output channel in which it is furthest from 1."""
    if not found.numel():
        return None
    found, expected = (_by_channel(each, node, position).float() for each in (found, expected))
    peaks = expected.abs().amax(1)
    found, expected = found / peaks.amax(), expected / peaks.amax()
    factors = torch.linalg.vecdot(found, expected) / torch.linalg.vecdot(expected, expected)
    factors = factors.where(peaks > _FAINTEST_CHANNEL * peaks.amax(), 1)
    channel = int(factors.clamp(min=0).log().abs().argmax())
    return Gain(float(factors[channel]), f"channel {channel} of the weight")


def _by_channel(weight: Tensor, node: Node, position: int) -> Tensor:
    if weight.ndim == 1:
        return weight[None]
    if node.op in ("Conv", "ConvTranspose"):
        return weight.movedim(int(node.op == "ConvTranspose"), 0).flatten(1)
    transposed = bool(node.attributes.get("transB" if position else "transA"))
    return weight.movedim(-1 if bool(position) != transposed else -2, 0).flatten(1)
