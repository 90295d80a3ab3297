"""Plain PyTorch on any device. It defines the answer that the other backends must give."""

from fp8kit.backends.reference.product import gemm
from fp8kit.backends.reference.quantizer import cast, quantize

__all__ = ["cast", "gemm", "quantize"]
