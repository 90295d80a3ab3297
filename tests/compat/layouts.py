"""AITER's layouts of scales, from the offset of each element."""

import torch

from fp8kit import QTensor
from tests.support import random_operand

E8M0 = torch.float8_e8m0fnu


def moved(matrix, offset, height=1, width=1):
    """Each byte at `offset(row, column, padded columns)` of a matrix padded to whole tiles."""
    rows, cols = matrix.shape
    shape = -(-rows // height) * height, -(-cols // width) * width
    out = torch.full(shape, 127, dtype=torch.uint8)
    places = offset(torch.arange(rows)[:, None], torch.arange(cols), shape[1])
    out.view(-1)[places] = matrix.view(torch.uint8).cpu()
    return out.to(matrix.device).view(matrix.dtype)


def swizzled(scales, height=256):
    def offset(m, k, cols):
        tile = m // 32 * 32 * cols + k // 8 * 256
        return tile + k % 4 * 64 + m % 16 * 4 + k % 8 // 4 * 2 + m % 32 // 16

    return moved(scales, offset, height, 8)


def tiled(matrix, height, width):
    def offset(m, k, cols):
        return (m // height * cols + k // width * width) * height + m % height * width + k % width

    return moved(matrix, offset, height, width)


def by_column(scales):
    """Under the strides of a contiguous tensor."""
    return torch.cat(scales.unbind(1)).view(scales.shape)


def microscaled(shape, block, device):
    wide = random_operand(shape, block, device=device)
    exponents = torch.randint(119, 124, wide.scale.shape, dtype=torch.uint8, device=device)
    return QTensor(wide.data, exponents.view(E8M0), block)
