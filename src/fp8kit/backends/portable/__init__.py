"""Triton kernels that run on every GPU, and on Triton's interpreter."""

from fp8kit.backends.portable.attention import attend
from fp8kit.backends.portable.both_ways import quantize_both_ways
from fp8kit.backends.portable.convolution import convolve
from fp8kit.backends.portable.epilogue import finish
from fp8kit.backends.portable.group_rows import pad_groups, sum_groups
from fp8kit.backends.portable.grouped import grouped_gemm
from fp8kit.backends.portable.key_store import store_keys
from fp8kit.backends.portable.logits import mqa_logits
from fp8kit.backends.portable.pooling import max_pool
from fp8kit.backends.portable.product import gemm
from fp8kit.backends.portable.quantizer import cast, quantize
from fp8kit.backends.portable.transposer import transpose_codes

__all__ = [
    "attend",
    "cast",
    "convolve",
    "finish",
    "gemm",
    "grouped_gemm",
    "max_pool",
    "mqa_logits",
    "pad_groups",
    "quantize",
    "quantize_both_ways",
    "store_keys",
    "sum_groups",
    "transpose_codes",
]
