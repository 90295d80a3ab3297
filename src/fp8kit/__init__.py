"""One FP8 stack for every GPU."""

import importlib
from types import ModuleType

import torch

from fp8kit.checks import check_version

check_version("PyTorch", torch.__version__, (2, 11))

# ruff: noqa: E402 (an old PyTorch should meet the check above, not an error in these)
from fp8kit import nn
from fp8kit.activations import Activation
from fp8kit.devices import fp8_dtype
from fp8kit.integrations.peft.merging import merge_adapters
from fp8kit.integrations.pretrained import from_pretrained, save_pretrained
from fp8kit.integrations.transformers.generation.prepare import prepare_generation
from fp8kit.models.attention import convert_attention
from fp8kit.models.convert import quantize_model
from fp8kit.models.dequantize import dequantize_model
from fp8kit.models.report import ConversionReport, FeatureReport, WeightReport, conversion_report
from fp8kit.models.training import prepare_training
from fp8kit.nn.functional import grouped_linear, linear
from fp8kit.nn.moe.layer import fused_moe
from fp8kit.ops.attention.kv_cache import KVCache
from fp8kit.ops.attention.paged import paged_attention
from fp8kit.ops.attention.prompt import attention
from fp8kit.ops.conv.conv2d import conv1d, conv2d
from fp8kit.ops.gemm.dense import gemm
from fp8kit.ops.gemm.explain import explain
from fp8kit.ops.gemm.grouped import grouped_gemm
from fp8kit.ops.indexer.logits import mqa_logits, paged_mqa_logits
from fp8kit.ops.indexer.paged_cache import store_paged_keys
from fp8kit.ops.quantize.cast import cast
from fp8kit.ops.quantize.fused import (
    add_rms_norm_quantize,
    gated_rms_norm_quantize,
    rms_norm_quantize,
    silu_mul_quantize,
)
from fp8kit.ops.quantize.plain import quantize
from fp8kit.plans.plan import Plan
from fp8kit.plans.selection import use_backend
from fp8kit.recipes import Recipe
from fp8kit.tensor import QTensor

__version__ = "0.1.0"

__all__ = [
    "Activation",
    "ConversionReport",
    "FeatureReport",
    "KVCache",
    "Plan",
    "QTensor",
    "Recipe",
    "WeightReport",
    "add_rms_norm_quantize",
    "attention",
    "cast",
    "conv1d",
    "conv2d",
    "conversion_report",
    "convert_attention",
    "dequantize_model",
    "explain",
    "fp8_dtype",
    "from_pretrained",
    "fused_moe",
    "gated_rms_norm_quantize",
    "gemm",
    "grouped_gemm",
    "grouped_linear",
    "linear",
    "merge_adapters",
    "mqa_logits",
    "nn",
    "paged_attention",
    "paged_mqa_logits",
    "prepare_generation",
    "prepare_training",
    "quantize",
    "quantize_model",
    "rms_norm_quantize",
    "save_pretrained",
    "silu_mul_quantize",
    "store_paged_keys",
    "use_backend",
]


def __getattr__(name: str) -> ModuleType:
    if name == "onnx":  # which needs the package of that name
        return importlib.import_module("fp8kit.onnx")
    raise AttributeError(f"module 'fp8kit' has no attribute {name!r}")
