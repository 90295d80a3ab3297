"""ONNX in FP8: a quantiser, a runner and the backend interface."""

import importlib
from typing import Any

try:
    importlib.import_module("onnx")
except ModuleNotFoundError as error:
    if error.name != "onnx":
        raise
    raise ImportError("fp8kit.onnx needs the onnx package: pip install 'fp8kit[onnx]'") from None

from fp8kit.onnx.session import Session

__all__ = ["Session"]


def __getattr__(name: str) -> Any:
    if name == "backend":
        return importlib.import_module("fp8kit.onnx.backend")
    if name in ("quantize", "quantization_report"):
        return getattr(importlib.import_module("fp8kit.onnx.quantizer"), name)
    raise AttributeError(f"module 'fp8kit.onnx' has no attribute {name!r}")
