"""The kernels that make codes and scales."""
