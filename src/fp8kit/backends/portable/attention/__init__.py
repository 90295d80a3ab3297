"""The kernels of attention, and of an indexer's logits and cache."""
