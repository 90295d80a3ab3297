"""Triton kernels that run on every GPU, and on Triton's interpreter."""

from fp8kit.backends.portable.attention.encoded import attend
from fp8kit.backends.portable.attention.kv_store import store_kv
from fp8kit.backends.portable.attention.paged import paged_attention
from fp8kit.backends.portable.attention.prompt import prompt_attention
from fp8kit.backends.portable.attention.rotary import embed_positions
from fp8kit.backends.portable.conv.convolution import convolve
from fp8kit.backends.portable.conv.pooling import max_pool
from fp8kit.backends.portable.gemms.dense import gemm
from fp8kit.backends.portable.gemms.gemv import gemv
from fp8kit.backends.portable.gemms.group_rows import pad_groups, sum_groups
from fp8kit.backends.portable.gemms.grouped import expert_gemm, grouped_gemm
from fp8kit.backends.portable.indexer.key_store import store_keys
from fp8kit.backends.portable.indexer.logits import mqa_logits
from fp8kit.backends.portable.moe.activating import activate, activation_gradients
from fp8kit.backends.portable.moe.few_tokens import activating_gemv, combining_gemv
from fp8kit.backends.portable.moe.mixing import combine, combine_gradients, dispatch
from fp8kit.backends.portable.moe.sorting import sort_slots
from fp8kit.backends.portable.parts.epilogue import finish
from fp8kit.backends.portable.quantizers.activated import quantize_activated
from fp8kit.backends.portable.quantizers.both_ways import quantize_both_ways
from fp8kit.backends.portable.quantizers.dequantizer import dequantize
from fp8kit.backends.portable.quantizers.gating import quantize_gated
from fp8kit.backends.portable.quantizers.quantizer import cast, quantize
from fp8kit.backends.portable.quantizers.transposer import transpose_codes

__all__ = [
    "activate",
    "activating_gemv",
    "activation_gradients",
    "attend",
    "cast",
    "combine",
    "combine_gradients",
    "combining_gemv",
    "convolve",
    "dequantize",
    "dispatch",
    "embed_positions",
    "expert_gemm",
    "finish",
    "gemm",
    "gemv",
    "grouped_gemm",
    "max_pool",
    "mqa_logits",
    "pad_groups",
    "paged_attention",
    "prompt_attention",
    "quantize",
    "quantize_activated",
    "quantize_both_ways",
    "quantize_gated",
    "sort_slots",
    "store_keys",
    "store_kv",
    "sum_groups",
    "transpose_codes",
]
