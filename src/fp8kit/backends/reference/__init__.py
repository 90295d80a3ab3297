"""Plain PyTorch on any device. It defines the answer that the other backends must give."""

from fp8kit.backends.reference.attention import (
    embed_positions,
    paged_attention,
    prompt_attention,
    store_kv,
)
from fp8kit.backends.reference.convolution import convolve, max_pool
from fp8kit.backends.reference.dense import gemm
from fp8kit.backends.reference.encoded_attention import attend
from fp8kit.backends.reference.epilogue import finish
from fp8kit.backends.reference.grouped import grouped_gemm, pad_groups, sum_groups
from fp8kit.backends.reference.logits import mqa_logits, store_keys
from fp8kit.backends.reference.moe import (
    activate,
    activation_gradients,
    combine,
    combine_gradients,
    dispatch,
    sort_slots,
)
from fp8kit.backends.reference.quantizer import cast, dequantize, quantize, quantize_activated
from fp8kit.backends.reference.transposing import (
    quantize_both_ways,
    quantize_gated,
    transpose_codes,
)

__all__ = [
    "activate",
    "activation_gradients",
    "attend",
    "cast",
    "combine",
    "combine_gradients",
    "convolve",
    "dequantize",
    "dispatch",
    "embed_positions",
    "finish",
    "gemm",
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
