"""The kernels of convolution and pooling."""
