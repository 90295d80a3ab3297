"""What `fp8kit quantize` does to a checkpoint, a pipeline or a single file, a tensor at a time.

It converts the layers that `quantize_model` would, but for weights that the model does not use, and
those that transformers cuts up or permutes on loading. A source that is FP8 already keeps its
codes, its scales and its KV-cache scales. `--to bf16` rounds each FP8 weight once, drops input and
KV-cache scales, and leaves other tensors in their type.

It copies the tokenizer, configs, licence, code and extra weight files, and subfolders that hold a
config or weights, such as `1_Pooling`. Text arrives as UTF-8 without a BOM, and keeps its line
endings. It names what it leaves: the model card, the weights in other forms (`onnx/`, `original/`),
records of training, hidden files, other folders and kinds of file, and links that lead out of the
folder.

It refuses a weight that holds NaN or infinity, and, as `fp8kit verify` does, a config that
transformers cannot build or whose model has other layers or shapes than the weights. Besides what
`write_checkpoint` refuses to replace, it refuses a tokenizer or generation config that the user put
in the output folder, since that may not suit the new model, and a folder that holds files but no
model.
"""
