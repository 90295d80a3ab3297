"""Kernels that take tokens to their experts and back, and the activation between."""
