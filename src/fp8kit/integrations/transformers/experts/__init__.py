"""transformers' stacked experts, frozen or training in FP8."""
