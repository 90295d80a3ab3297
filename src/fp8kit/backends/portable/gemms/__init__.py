"""The tiled GEMM, dense and grouped."""
