"""The vLLM plugin behind `--quantization fp8kit`.

A checkpoint's weights and static scales move to the card's own encoding. vLLM fuses q, k and v into
one matrix, and gate and up into another, and tensor parallel cuts them. Neither changes a weight's
value:

- One scale for each matrix becomes that scale on each of its rows.
- Where a fused part or a rank begins inside a block, the layer gets blocks one row high. So it does
  where a block is split because vLLM reorders the rows of q and k, in Falcon, Bloom and Llama 4.
- Where a rank's share of K ends inside a block, the weight and the input get narrower blocks. MX
  weights then get float32 scales, and are not regrouped.
- Fused parts take the largest of their static input scales. Each expert keeps its own.

A dynamic input scale for a whole tensor becomes one for each token, so that requests in a batch
cannot change each other's answers. So does the static scale of `kv_b_proj`, because latent
attention reads that weight by multiplying an identity with it. With FP8 prefill
(`use_prefill_query_quantization`), `kv_b_proj` multiplies the cached FP8 values as they are. If it
is stored in E5M2 with unquantised inputs, a prefill over cached tokens raises, because vLLM rounds
them to E5M2.

A linear layer that is stored in 16 bits with no scale stays so, whether the config lists it or not.
vLLM always runs the indexer's `wk` and `weights_proj` (DeepSeek-V3.2, GLM-5) and
`shared_expert_gate` (Qwen2-MoE, Qwen3-Next) in 16 bits. If they are stored in FP8 they are decoded,
which needs the weight and its scale in one call of `load_weights`.

The experts of gpt-oss may be in MXFP4, 16 bits or FP8. FP8 ones may be stacks, as fp8kit and
ModelOpt save them, or layers for each expert, with gate and up as one or apart. Those of Llama 4
may be stacks in 16 bits or FP8, or layers for each expert. The scales of a stack of [E, K, N] must
be one number, one for each expert, or a grid with three axes. ModelOpt's `FP8_PB_WO` on a stack is
refused.

A warning names an MXFP8 weight that cannot be regrouped. A reload keeps the form of the first load,
and raises if new weights cannot be regrouped as the old ones were.

These stop the load, with the layer's name:

- a missing weight, and a scale that is missing, unused, non-finite, wrongly shaped or there under
  two names;
- an FP8 weight that the config leaves out, or a quantised embedding or `lm_head`;
- fused layers that are not quantised alike;
- a model that bypasses a layer's weight loader.
"""


def register() -> None:
    """Every vLLM process calls this, with or without the flag, so it loads no layer's code."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from fp8kit.integrations.vllm.config import Fp8KitConfig
    from fp8kit.integrations.vllm.layer_plans import METHOD

    register_quantization_config(METHOD)(Fp8KitConfig)
