"""The FP8 calls of every module under `aiter.ops.triton`."""

from fp8kit.compat.aiter.fused_quant import (
    act_mul_and_fp8_group_quant,
    fused_rms_fp8_group_quant,
    fused_rms_fp8_per_tensor_static_quant,
    fused_rms_gated_fp8_group_quant,
    fused_silu_mul_fp8_per_tensor_static_quant,
    get_fp8_min_max_bounds,
)
from fp8kit.compat.aiter.logits import deepgemm_fp8_paged_mqa_logits, fp8_mqa_logits
from fp8kit.compat.aiter.paged_attention import unified_attention
from fp8kit.compat.aiter.qkv_cache import fused_qkv_split_qk_norm_rope_cache
from fp8kit.compat.aiter.rope_cache import fused_qk_rope_reshape_and_cache
from fp8kit.compat.aiter.triton.decode import (
    flash_attn_with_kvcache,
    get_recommended_splits,
    pa_decode_gluon,
)
from fp8kit.compat.aiter.triton.fused_gemm import (
    fused_gemm_a8w8_blockscale_a16w16,
    fused_gemm_a8w8_blockscale_mul_add,
    fused_gemm_a8w8_blockscale_preshuffle_split_cat,
    fused_gemm_a8w8_blockscale_split_cat,
    fused_gemm_a16w16_quant_x,
)
from fp8kit.compat.aiter.triton.gemm import (
    batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant,
    gemm_a8w8,
    gemm_a8w8_blockscale,
    gemm_a8w8_blockscale_preshuffle,
    gemm_a8w8_per_token_scale,
    gemm_a8w8_preshuffle,
    gemm_a16w8_blockscale,
    gemm_a16w8_blockscale_preshuffle,
    gemm_afp8wfp8,
    gemm_afp8wfp8_preshuffle,
)
from fp8kit.compat.aiter.triton.latent import gather_kv_b_proj
from fp8kit.compat.aiter.triton.mla import mla_decode_fwd, mla_gluon, sparse_mla_fwd
from fp8kit.compat.aiter.triton.mla_inputs import (
    fused_bf16_bmm_cat_quant_pad_mla,
    fused_mla_prefill_qkv_fp8,
)
from fp8kit.compat.aiter.triton.moe import (
    RoutingData,
    moe_gemm_a8w8,
    moe_gemm_a8w8_blockscale,
    routing,
    shuffle_scale_moe,
)
from fp8kit.compat.aiter.triton.mxfp8 import (
    DequantScaleRoundingMode,
    downcast_to_mxfp,
    dynamic_mxfp8_quant,
    fp8_legacy_to_mxfp8,
    fused_dual_rmsnorm_mxfp8_quant,
    fused_flatten_mxfp8_quant,
    fused_rms_mxfp8_quant,
    upcast_from_mxfp,
)
from fp8kit.compat.aiter.triton.quant import (
    downcast_to_static_fp8,
    downcast_to_static_fp8_3d,
    dynamic_per_tensor_quant_fp8_i8,
    dynamic_per_token_quant_fp8_i8,
    fused_clamp_act_mul,
    fused_flatten_fp8_group_quant,
    fused_reduce_act_mul_fp8_group_quant,
    fused_reduce_rms_fp8_group_quant,
    rmsnorm2d_fwd_with_dynamicquant,
    static_per_tensor_quant_fp8_i8,
)

__all__ = [
    "DequantScaleRoundingMode",
    "RoutingData",
    "act_mul_and_fp8_group_quant",
    "batched_gemm_a8w8_a_per_token_group_prequant_w_per_batched_tensor_quant",
    "deepgemm_fp8_paged_mqa_logits",
    "downcast_to_mxfp",
    "downcast_to_static_fp8",
    "downcast_to_static_fp8_3d",
    "dynamic_mxfp8_quant",
    "dynamic_per_tensor_quant_fp8_i8",
    "dynamic_per_token_quant_fp8_i8",
    "flash_attn_with_kvcache",
    "fp8_legacy_to_mxfp8",
    "fp8_mqa_logits",
    "fused_bf16_bmm_cat_quant_pad_mla",
    "fused_clamp_act_mul",
    "fused_dual_rmsnorm_mxfp8_quant",
    "fused_flatten_fp8_group_quant",
    "fused_flatten_mxfp8_quant",
    "fused_gemm_a8w8_blockscale_a16w16",
    "fused_gemm_a8w8_blockscale_mul_add",
    "fused_gemm_a8w8_blockscale_preshuffle_split_cat",
    "fused_gemm_a8w8_blockscale_split_cat",
    "fused_gemm_a16w16_quant_x",
    "fused_mla_prefill_qkv_fp8",
    "fused_qk_rope_reshape_and_cache",
    "fused_qkv_split_qk_norm_rope_cache",
    "fused_reduce_act_mul_fp8_group_quant",
    "fused_reduce_rms_fp8_group_quant",
    "fused_rms_fp8_group_quant",
    "fused_rms_fp8_per_tensor_static_quant",
    "fused_rms_gated_fp8_group_quant",
    "fused_rms_mxfp8_quant",
    "fused_silu_mul_fp8_per_tensor_static_quant",
    "gather_kv_b_proj",
    "gemm_a8w8",
    "gemm_a8w8_blockscale",
    "gemm_a8w8_blockscale_preshuffle",
    "gemm_a8w8_per_token_scale",
    "gemm_a8w8_preshuffle",
    "gemm_a16w8_blockscale",
    "gemm_a16w8_blockscale_preshuffle",
    "gemm_afp8wfp8",
    "gemm_afp8wfp8_preshuffle",
    "get_fp8_min_max_bounds",
    "get_recommended_splits",
    "mla_decode_fwd",
    "mla_gluon",
    "moe_gemm_a8w8",
    "moe_gemm_a8w8_blockscale",
    "pa_decode_gluon",
    "rmsnorm2d_fwd_with_dynamicquant",
    "routing",
    "shuffle_scale_moe",
    "sparse_mla_fwd",
    "static_per_tensor_quant_fp8_i8",
    "unified_attention",
    "upcast_from_mxfp",
]
