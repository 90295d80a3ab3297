"""ONNX models for the tests, and what other programs make of them."""
