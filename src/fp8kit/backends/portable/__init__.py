"""Triton kernels that run on every GPU, and on Triton's interpreter."""

from fp8kit.backends.portable.product import gemm
from fp8kit.backends.portable.quantizer import cast, quantize

__all__ = ["cast", "gemm", "quantize"]
