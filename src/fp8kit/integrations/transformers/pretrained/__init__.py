"""The parts of `from_pretrained` and `save_pretrained`. These modules import transformers."""
