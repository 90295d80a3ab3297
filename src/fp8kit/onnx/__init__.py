"""ONNX in FP8: a quantiser, a runner and the backend interface.

`files` turns a file into a checked `Graph`, and `operators` has each operator as a PyTorch
function. `fusion` rewrites the graph, and `runtime` places and runs it. `quantizer` and `verify`
run the file's own nodes one by one, on `runtime.interpreter`.
"""

try:
    import onnx as _onnx  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "onnx":
        raise
    raise ImportError("fp8kit.onnx needs the onnx package: pip install 'fp8kit[onnx]'") from None

from fp8kit.onnx import backend
from fp8kit.onnx.files.batches import read_batches
from fp8kit.onnx.quantizer import QuantizationReport, quantization_report, quantize
from fp8kit.onnx.quantizer.saving import save_model
from fp8kit.onnx.runtime.session import Session

__all__ = [
    "QuantizationReport",
    "Session",
    "backend",
    "quantization_report",
    "quantize",
    "read_batches",
    "save_model",
]
