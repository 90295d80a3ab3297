"""The operators of a layer of experts."""
