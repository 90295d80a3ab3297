"""The portable backend, plus faster products and logits for sm90."""

from fp8kit.backends.hopper.logits import mqa_logits
from fp8kit.backends.hopper.persistent import grouped_gemm
from fp8kit.backends.hopper.product import gemm
from fp8kit.backends.portable import (
    cast,
    pad_groups,
    quantize,
    quantize_both_ways,
    store_keys,
    sum_groups,
    transpose_codes,
)

__all__ = [
    "cast",
    "gemm",
    "grouped_gemm",
    "mqa_logits",
    "pad_groups",
    "quantize",
    "quantize_both_ways",
    "store_keys",
    "sum_groups",
    "transpose_codes",
]
