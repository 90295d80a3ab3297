"""Layers that compute in FP8."""

from fp8kit.nn.frozen_linear import Linear

__all__ = ["Linear"]
