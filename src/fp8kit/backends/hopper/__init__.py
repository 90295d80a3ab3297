"""The portable backend, plus two faster products for sm90."""

from fp8kit.backends.hopper.product import gemm
from fp8kit.backends.portable import cast, quantize

__all__ = ["cast", "gemm", "quantize"]
