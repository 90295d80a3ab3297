"""`fp8kit bench gemm`: our product beside bf16 and PyTorch's three FP8 products.

The operands are already quantised. The `torch` entrants are `torch._scaled_mm` with accurate sums,
and with row scales, one scale (which is cuBLASLt), or 1x128 by 128x128 block scales. Up to 256 rows
of each timed result are checked against float64.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.bench.harness.gemm_race import (
    BF16,
    TORCH_ROW,
    Entrant,
    race_products,
    scaled_mm,
    with_row_scales,
)
from fp8kit.bench.harness.results import Pair, ShapeResult
from fp8kit.bench.harness.shapes import Shape
from fp8kit.ops.gemm.dense import gemm
from fp8kit.ops.quantize.plain import quantize
from fp8kit.tensor import QTensor


def _with_tensor_scales(x: Tensor, weight: Tensor) -> tuple[QTensor, QTensor]:
    return quantize(x, block="tensor"), quantize(weight, block="tensor")


def _with_block_scales(x: Tensor, weight: Tensor) -> tuple[QTensor, QTensor]:
    a = quantize(x, block=(1, 128))
    # PyTorch wants these scales by column and without gaps; both entrants get them so.
    return QTensor(a.data, a.scale.T.contiguous().T, a.block), quantize(weight, block=(128, 128))


_ENTRANTS = {
    "fp8kit row": Entrant(with_row_scales, gemm),
    "fp8kit block": Entrant(_with_block_scales, gemm),
    "bf16": BF16,
    "torch row": TORCH_ROW,
    "torch tensor": Entrant(_with_tensor_scales, scaled_mm),
    "torch block": Entrant(_with_block_scales, scaled_mm),
}
PAIRS = (
    Pair("fp8kit row", "torch row"),
    Pair("fp8kit row", "bf16"),
    Pair("fp8kit row", "torch tensor"),
    Pair("fp8kit block", "torch block"),
    Pair("fp8kit block", "bf16"),
)


def measure(shape: Shape, device: torch.device) -> ShapeResult:
    return race_products(_ENTRANTS, shape, device)
