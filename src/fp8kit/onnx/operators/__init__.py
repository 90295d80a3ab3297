"""ONNX's operators on PyTorch, one module for each family.

A kernel never changes its inputs, may return views of them, and leaves its result on the device of
its data. Unless its operator `waits`, it neither waits for the device nor copies from the host, so
it can be captured in a graph.

Operators that only move data take FP8 on any device, even where ONNX does not list it. Arithmetic
and comparisons refuse it. With `saturate`, Cast and QuantizeLinear make an infinity the largest
value in the FNUZ formats too. That is the rule from opset 24, and like onnxruntime fp8kit applies
it to earlier ones.
"""

from fp8kit.onnx.operators import (  # noqa: F401  (importing a family registers it)
    activations,
    arithmetic,
    attention,
    casts,
    convolutions,
    creation,
    indexing,
    normalization,
    padding,
    patches,
    pooling,
    products,
    quantization,
    quantized_products,
    recurrent,
    reductions,
    resize,
    sampling,
    selection,
    shapes,
    spectra,
)
from fp8kit.onnx.operators.context import Context
from fp8kit.onnx.operators.registry import OPERATORS, Operator, kernel_for

__all__ = ["OPERATORS", "Context", "Operator", "kernel_for"]
