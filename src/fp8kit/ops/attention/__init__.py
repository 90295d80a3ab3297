"""Attention, and a paged cache of keys and values."""
