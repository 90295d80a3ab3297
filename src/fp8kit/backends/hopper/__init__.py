"""The portable backend, plus faster products, attention and logits for sm90.

Its products and the quantiser use dependent launch. Programs that start early go wherever there is
room, so tiles are sized to keep them from sharing an SM while another idles. `fp8kit bench gemm`
does not show that, so after changing a tile time `fp8kit bench linear` too.

M is a run-time argument, and each N and K keeps to the nine kernels that it would miss most. A
narrow layer with a long K can lose by that at some M; `fp8kit tune` weighs them all.
"""

from fp8kit.backends.hopper.attention import prompt_attention
from fp8kit.backends.hopper.dense import gemm, joined_gemm
from fp8kit.backends.hopper.grouped import expert_gemm, grouped_gemm
from fp8kit.backends.hopper.logits import mqa_logits
from fp8kit.backends.hopper.persistent import encoding_gemm
from fp8kit.backends.portable import (
    activate,
    activation_gradients,
    attend,
    cast,
    combine,
    combine_gradients,
    convolve,
    dequantize,
    dispatch,
    embed_positions,
    finish,
    max_pool,
    pad_groups,
    paged_attention,
    quantize,
    quantize_activated,
    quantize_both_ways,
    quantize_gated,
    sort_slots,
    store_keys,
    store_kv,
    sum_groups,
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
    "encoding_gemm",
    "expert_gemm",
    "finish",
    "gemm",
    "grouped_gemm",
    "joined_gemm",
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
