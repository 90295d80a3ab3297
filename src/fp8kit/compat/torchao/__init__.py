"""torchao's FP8 training calls, with its numerics, for any shape and device."""

from fp8kit.compat.torchao.config import (
    CastConfig,
    Float8GemmConfig,
    Float8LinearConfig,
    Float8LinearRecipeName,
    ScalingGranularity,
    ScalingType,
)
from fp8kit.compat.torchao.grouped import _scaled_grouped_mm, _to_fp8_rowwise_then_scaled_grouped_mm
from fp8kit.compat.torchao.linear import (
    Float8Linear,
    convert_to_float8_training,
    precompute_float8_dynamic_scale_for_fsdp,
)

__all__ = [
    "CastConfig",
    "Float8GemmConfig",
    "Float8Linear",
    "Float8LinearConfig",
    "Float8LinearRecipeName",
    "ScalingGranularity",
    "ScalingType",
    "_scaled_grouped_mm",
    "_to_fp8_rowwise_then_scaled_grouped_mm",
    "convert_to_float8_training",
    "precompute_float8_dynamic_scale_for_fsdp",
]
