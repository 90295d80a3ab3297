"""Layers that compute in FP8."""

from fp8kit.nn.frozen.linear import Linear
from fp8kit.nn.training_linear import TrainingLinear

__all__ = ["Linear", "TrainingLinear"]
