"""vLLM's FP8 quantisers and its cast of a KV cache, for any format and device."""

from fp8kit.compat.vllm.kv_cache import convert_fp8
from fp8kit.compat.vllm.quant import per_token_group_quant_fp8, scaled_fp8_quant

__all__ = ["convert_fp8", "per_token_group_quant_fp8", "scaled_fp8_quant"]
