"""PyTorch's FP8 products, for any shape, strides, format and device."""

from fp8kit.compat.torch.dense import scaled_mm
from fp8kit.compat.torch.grouped import scaled_grouped_mm

__all__ = ["scaled_grouped_mm", "scaled_mm"]
