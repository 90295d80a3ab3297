"""Attention, and the logits and cache of a sparse-attention indexer."""
