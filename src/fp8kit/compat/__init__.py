"""Other libraries' FP8 calls under their own names and signatures, one module a library.

These cases of AITER's and torchao's own tests differ:

- 37 of experts only log a difference, of 26 to 41 dB, because values round in other places. With
  float32 tokens and references that quantise where `fused_moe` does, all pass, at 77 dB or more.
- 12 of attention have a reference that replays AITER's plan of splits, which is empty here.
- 9 of attention log 27 to 41 dB against a reference that does not round its operands to FP8, or
  that also rounds its softmax. In one more, the reference itself holds NaN.
- 4 of RoPE give a bfloat16 `k_out` for FP8 codes, which raises. In 4 more, up to 3 of the 24,576
  elements of a bfloat16 cache miss the tolerance. Those pass in float32.
- 2 of AITER's and 3 of torchao's are refused as expected, but with another type of error or other
  words.
- 7 of torchao's expect a refusal of what works here, such as a K that is no multiple of 16. One
  more calls `quantize_` on a converted layer, which raises.

The counts leave out int8, FP4, tuning tables, calls that are not offered and a shuffled cache in
`gather_kv_b_proj`. The harness stood in for five helpers of the tests. The `flash_attn` calls,
`pa_fwd_asm`, `paged_attention_common`, `reshape_and_cache` and calls newer than AITER's tested
revision, such as `sparse_mla_fwd`, are checked only against fp8kit's own oracles.
"""
