"""The logits and the cache of a sparse-attention indexer."""
