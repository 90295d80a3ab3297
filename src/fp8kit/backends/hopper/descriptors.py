"""Matrices as TMA sees them."""

from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor


def descriptor(tensor: Tensor, rows: int, cols: int) -> TensorDescriptor:
    size = tensor.element_size()
    swizzle_bytes = min(128, cols * size) if cols * size >= 32 else 0
    layout = gl.NVMMASharedLayout(swizzle_bytes, 8 * size, rank=2)
    return TensorDescriptor.from_tensor(tensor, [rows, cols], layout)
