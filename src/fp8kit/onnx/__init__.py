"""ONNX in FP8: a quantiser, a runner and the backend interface."""
