"""What `fp8kit quantize` does to a checkpoint, a pipeline or a single file, a tensor at a time."""
