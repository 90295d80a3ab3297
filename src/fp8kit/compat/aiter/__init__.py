"""AITER's FP8 calls, for any format and device."""

from fp8kit.compat.aiter import dtypes
from fp8kit.compat.aiter.a8w8 import gemm_a8w8, gemm_a8w8_blockscale, gemm_a8w8_bpreshuffle
from fp8kit.compat.aiter.enums import ActivationType, QuantType
from fp8kit.compat.aiter.fused_moe import fused_moe
from fp8kit.compat.aiter.fused_quant import (
    act_mul_and_fp8_group_quant,
    fused_rms_fp8_group_quant,
    fused_rms_fp8_per_tensor_static_quant,
    fused_rms_gated_fp8_group_quant,
    fused_silu_mul_fp8_per_tensor_static_quant,
)
from fp8kit.compat.aiter.hipblaslt import hipb_create_extension, hipb_destroy_extension, hipb_mm
from fp8kit.compat.aiter.logits import deepgemm_fp8_paged_mqa_logits, fp8_mqa_logits
from fp8kit.compat.aiter.quant import per_group_quant_hip, per_tensor_quant, pertoken_quant
from fp8kit.compat.aiter.shuffle import shuffle_weight
from fp8kit.compat.aiter.tuned_gemm import tgemm

__all__ = [
    "ActivationType",
    "QuantType",
    "act_mul_and_fp8_group_quant",
    "deepgemm_fp8_paged_mqa_logits",
    "dtypes",
    "fp8_mqa_logits",
    "fused_moe",
    "fused_rms_fp8_group_quant",
    "fused_rms_fp8_per_tensor_static_quant",
    "fused_rms_gated_fp8_group_quant",
    "fused_silu_mul_fp8_per_tensor_static_quant",
    "gemm_a8w8",
    "gemm_a8w8_blockscale",
    "gemm_a8w8_bpreshuffle",
    "hipb_create_extension",
    "hipb_destroy_extension",
    "hipb_mm",
    "per_group_quant_hip",
    "per_tensor_quant",
    "pertoken_quant",
    "shuffle_weight",
    "tgemm",
]
