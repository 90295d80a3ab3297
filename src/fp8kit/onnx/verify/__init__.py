"""What a quantised ONNX model has lost."""
