"""Device functions and arguments that kernels of several kinds share."""
