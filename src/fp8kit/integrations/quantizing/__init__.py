"""What `fp8kit quantize` does to a checkpoint, a pipeline or a single file, a tensor at a time.

The command's help says what is converted, copied and refused. Weights that the model does not use
are left too, and so are those that transformers cuts up or permutes on loading. `--to bf16` rounds
each FP8 weight once, and leaves other tensors in their type. Copied text arrives as UTF-8 without
a BOM, and keeps its line endings.
"""
