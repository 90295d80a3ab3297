"""AITER's FP8 calls, for any format and device. Those of `aiter.ops.triton` are in `triton`."""

from fp8kit.compat.aiter import dtypes
from fp8kit.compat.aiter.a8w8 import gemm_a8w8, gemm_a8w8_bpreshuffle, gemm_a8w8_CK, wvSplitKQ
from fp8kit.compat.aiter.asm_experts import (
    asm_moe,
    asm_moe_tkw1,
    fmoe_fp8_blockscale_g1u1,
    fused_moe_dp_share_expert,
)
from fp8kit.compat.aiter.batched import (
    batched_gemm_a8w8_mxscale,
    batched_gemm_a8w8_mxscale_bpreshuffle,
    bmm_a8w8_mxscale_opus,
    deepgemm,
)
from fp8kit.compat.aiter.block_scores import (
    pa_sparse_block_score_decode,
    pa_sparse_block_score_prefill,
)
from fp8kit.compat.aiter.blockscale import (
    gemm_a8w8_blockscale,
    gemm_a8w8_blockscale_bpreshuffle,
    gemm_a8w8_blockscale_bpreshuffle_asm,
    gemm_a8w8_blockscale_ck,
    gemm_a8w8_blockscale_cktile,
    gemm_a8w8_blockscale_cktile_tune,
)
from fp8kit.compat.aiter.enums import ActivationType, GateMode, QuantType
from fp8kit.compat.aiter.fused_moe import fused_moe
from fp8kit.compat.aiter.fused_quant import (
    act_mul_and_fp8_group_quant,
    fused_rms_fp8_group_quant,
    fused_rms_fp8_per_tensor_static_quant,
    fused_rms_gated_fp8_group_quant,
    fused_silu_mul_fp8_per_tensor_static_quant,
)
from fp8kit.compat.aiter.hipblaslt import (
    hipb_create_extension,
    hipb_destroy_extension,
    hipb_findallsols,
    hipb_mm,
)
from fp8kit.compat.aiter.indexed_qkv_cache import fused_qknorm_idxrqknorm
from fp8kit.compat.aiter.indexer_cache import (
    cp_gather_indexer_k_quant_cache,
    indexer_k_quant_and_cache,
)
from fp8kit.compat.aiter.logits import (
    deepgemm_fp8_paged_mqa_logits,
    flydsl_fp8_mqa_logits,
    fp8_mqa_logits,
)
from fp8kit.compat.aiter.microscaled import (
    gemm_a8w8_mxfp8,
    gemm_a8w8_mxfp8_bpreshuffle,
    shuffle_mxfp8fp4_a,
    shuffle_mxfp8fp4_b,
    shuffle_mxfp8fp4_scale,
)
from fp8kit.compat.aiter.mla import mla_decode_fwd, mla_prefill_ps_asm_fwd, mla_prefill_ps_fwd
from fp8kit.compat.aiter.mla_plans import (
    get_meta_param,
    get_mla_decode_shape_support,
    get_mla_metadata_info_v1,
    get_mla_metadata_v1,
    get_ps_metadata_info_v1,
    get_ps_metadata_v1,
    mla_reduce_v1,
)
from fp8kit.compat.aiter.norms import (
    add_rmsnorm,
    add_rmsnorm_quant,
    fused_qk_rmsnorm,
    fused_qk_rmsnorm_group_quant,
    fused_qk_rmsnorm_per_token_quant,
    gated_rmsnorm_fp8_group_quant,
    gated_rmsnorm_fp8_per_token_quant,
    rmsnorm,
    rmsnorm2d_fwd_with_add_dynamicquant,
    rmsnorm2d_fwd_with_add_smoothquant,
    rmsnorm2d_fwd_with_dynamicquant,
    rmsnorm2d_fwd_with_smoothquant,
    rmsnorm_quant,
)
from fp8kit.compat.aiter.paged_attention import (
    pa_fwd_asm,
    paged_attention_common,
    reshape_and_cache,
)
from fp8kit.compat.aiter.prompt_attention import (
    flash_attn_fp8_pertensor_func,
    flash_attn_varlen_fp8_pertensor_func,
    flydsl_flash_attn_fp8_func,
    flydsl_flash_attn_fp8_supported,
)
from fp8kit.compat.aiter.qkv_cache import (
    fused_qk_norm_mrope_3d_cache_pts_quant_shuffle,
    fused_qk_norm_rope_cache_pts_quant_shuffle,
)
from fp8kit.compat.aiter.quant import (
    get_hip_quant,
    get_torch_quant,
    get_triton_quant,
    per_1x32_f8_scale_f8_quant,
    per_1x32_mx_quant_hip,
    per_group_quant_hip,
    per_tensor_quant,
    per_tensor_quant_hip,
    per_token_quant_hip,
    pertoken_quant,
)
from fp8kit.compat.aiter.quant_into import (
    dynamic_per_group_scaled_quant,
    dynamic_per_tensor_quant,
    dynamic_per_token_scaled_quant,
    scaled_silu_and_mul,
    silu_and_mul_quant,
    smooth_per_token_scaled_quant,
    smoothquant_fwd,
    static_per_tensor_quant,
)
from fp8kit.compat.aiter.rope_cache import fused_qk_rope_concat_and_cache_mla
from fp8kit.compat.aiter.rope_quant import inverse_rope_group_quant
from fp8kit.compat.aiter.routing import fused_topk, moe_sorting
from fp8kit.compat.aiter.shuffle import (
    e8m0_shuffle,
    shuffle_scale,
    shuffle_scale_a16w4,
    shuffle_weight,
    shuffle_weight_a16w4,
)
from fp8kit.compat.aiter.tuned_gemm import tgemm

__all__ = [
    "ActivationType",
    "GateMode",
    "QuantType",
    "act_mul_and_fp8_group_quant",
    "add_rmsnorm",
    "add_rmsnorm_quant",
    "asm_moe",
    "asm_moe_tkw1",
    "batched_gemm_a8w8_mxscale",
    "batched_gemm_a8w8_mxscale_bpreshuffle",
    "bmm_a8w8_mxscale_opus",
    "cp_gather_indexer_k_quant_cache",
    "deepgemm",
    "deepgemm_fp8_paged_mqa_logits",
    "dtypes",
    "dynamic_per_group_scaled_quant",
    "dynamic_per_tensor_quant",
    "dynamic_per_token_scaled_quant",
    "e8m0_shuffle",
    "flash_attn_fp8_pertensor_func",
    "flash_attn_varlen_fp8_pertensor_func",
    "flydsl_flash_attn_fp8_func",
    "flydsl_flash_attn_fp8_supported",
    "flydsl_fp8_mqa_logits",
    "fmoe_fp8_blockscale_g1u1",
    "fp8_mqa_logits",
    "fused_moe",
    "fused_moe_dp_share_expert",
    "fused_qk_norm_mrope_3d_cache_pts_quant_shuffle",
    "fused_qk_norm_rope_cache_pts_quant_shuffle",
    "fused_qk_rmsnorm",
    "fused_qk_rmsnorm_group_quant",
    "fused_qk_rmsnorm_per_token_quant",
    "fused_qk_rope_concat_and_cache_mla",
    "fused_qknorm_idxrqknorm",
    "fused_rms_fp8_group_quant",
    "fused_rms_fp8_per_tensor_static_quant",
    "fused_rms_gated_fp8_group_quant",
    "fused_silu_mul_fp8_per_tensor_static_quant",
    "fused_topk",
    "gated_rmsnorm_fp8_group_quant",
    "gated_rmsnorm_fp8_per_token_quant",
    "gemm_a8w8",
    "gemm_a8w8_CK",
    "gemm_a8w8_blockscale",
    "gemm_a8w8_blockscale_bpreshuffle",
    "gemm_a8w8_blockscale_bpreshuffle_asm",
    "gemm_a8w8_blockscale_ck",
    "gemm_a8w8_blockscale_cktile",
    "gemm_a8w8_blockscale_cktile_tune",
    "gemm_a8w8_bpreshuffle",
    "gemm_a8w8_mxfp8",
    "gemm_a8w8_mxfp8_bpreshuffle",
    "get_hip_quant",
    "get_meta_param",
    "get_mla_decode_shape_support",
    "get_mla_metadata_info_v1",
    "get_mla_metadata_v1",
    "get_ps_metadata_info_v1",
    "get_ps_metadata_v1",
    "get_torch_quant",
    "get_triton_quant",
    "hipb_create_extension",
    "hipb_destroy_extension",
    "hipb_findallsols",
    "hipb_mm",
    "indexer_k_quant_and_cache",
    "inverse_rope_group_quant",
    "mla_decode_fwd",
    "mla_prefill_ps_asm_fwd",
    "mla_prefill_ps_fwd",
    "mla_reduce_v1",
    "moe_sorting",
    "pa_fwd_asm",
    "pa_sparse_block_score_decode",
    "pa_sparse_block_score_prefill",
    "paged_attention_common",
    "per_1x32_f8_scale_f8_quant",
    "per_1x32_mx_quant_hip",
    "per_group_quant_hip",
    "per_tensor_quant",
    "per_tensor_quant_hip",
    "per_token_quant_hip",
    "pertoken_quant",
    "reshape_and_cache",
    "rmsnorm",
    "rmsnorm2d_fwd_with_add_dynamicquant",
    "rmsnorm2d_fwd_with_add_smoothquant",
    "rmsnorm2d_fwd_with_dynamicquant",
    "rmsnorm2d_fwd_with_smoothquant",
    "rmsnorm_quant",
    "scaled_silu_and_mul",
    "shuffle_mxfp8fp4_a",
    "shuffle_mxfp8fp4_b",
    "shuffle_mxfp8fp4_scale",
    "shuffle_scale",
    "shuffle_scale_a16w4",
    "shuffle_weight",
    "shuffle_weight_a16w4",
    "silu_and_mul_quant",
    "smooth_per_token_scaled_quant",
    "smoothquant_fwd",
    "static_per_tensor_quant",
    "tgemm",
    "wvSplitKQ",
]
