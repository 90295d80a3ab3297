"""Turns an ONNX model's products into standard Q/DQ graphs in FP8."""

from fp8kit.onnx.quantizer.pipeline import quantize
from fp8kit.onnx.quantizer.report import QuantizationReport, quantization_report

__all__ = ["QuantizationReport", "quantization_report", "quantize"]
