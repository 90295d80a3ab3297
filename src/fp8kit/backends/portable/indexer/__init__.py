"""The kernels of an indexer's logits and cache."""
