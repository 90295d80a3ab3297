"""torchao's FP8 training calls, with its numerics, for any shape and device."""

import torch

from fp8kit.compat.torchao.config import (
    CastConfig,
    Float8GemmConfig,
    Float8LinearConfig,
    Float8LinearRecipeName,
    LinearMMConfig,
    ScaledMMConfig,
    ScalingGranularity,
    ScalingType,
)
from fp8kit.compat.torchao.grouped import _scaled_grouped_mm, _to_fp8_rowwise_then_scaled_grouped_mm
from fp8kit.compat.torchao.linear import (
    Float8Linear,
    convert_to_float8_training,
    precompute_float8_dynamic_scale_for_fsdp,
)
from fp8kit.compat.torchao.scaling import (
    FP8_TYPES,
    addmm_float8_unwrapped,
    compute_error,
    get_maybe_axiswise_dim,
    tensor_to_scale,
)
from fp8kit.compat.torchao.tensor import (
    Float8TrainingTensor,
    GemmInputRole,
    fp8_tensor_statistics,
    hp_tensor_and_scale_to_float8,
    hp_tensor_to_float8_dynamic,
)
from fp8kit.devices import fp8_dtype
from fp8kit.formats import FORMATS, find_format

__all__ = [
    "FP8_TYPES",
    "CastConfig",
    "Float8GemmConfig",
    "Float8Linear",
    "Float8LinearConfig",
    "Float8LinearRecipeName",
    "Float8TrainingTensor",
    "GemmInputRole",
    "LinearMMConfig",
    "ScaledMMConfig",
    "ScalingGranularity",
    "ScalingType",
    "_scaled_grouped_mm",
    "_to_fp8_rowwise_then_scaled_grouped_mm",
    "addmm_float8_unwrapped",
    "compute_error",
    "convert_to_float8_training",
    "fp8_tensor_statistics",
    "get_maybe_axiswise_dim",
    "hp_tensor_and_scale_to_float8",
    "hp_tensor_to_float8_dynamic",
    "precompute_float8_dynamic_scale_for_fsdp",
    "tensor_to_scale",
]


def __getattr__(name: str) -> torch.dtype:
    """`e4m3_dtype` and `e5m2_dtype` are found on use, since asking the GPU initialises CUDA."""
    if name in ("e4m3_dtype", "e5m2_dtype"):
        return find_format(name[:4], FORMATS[fp8_dtype()].fnuz).dtype
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
