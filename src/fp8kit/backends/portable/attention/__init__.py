"""The kernels of attention and of its cache."""
