"""`fp8kit bench portable`: each path of the portable backend, forced, with row scales.

"decoded" has `fp8_units=False`, and "FNUZ preshuffled" is the same on E4M3FNUZ with preshuffled
weights. "weight only" is `linear` on bf16 activations. The times include any decoded copy. Outliers
are AITER's measure: the share of outputs outside rtol = atol = 0.01 of float64 rounded to bf16.
"""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from fp8kit.bench.harness.gemm_race import BF16, TORCH_ROW, Entrant, race_products, with_row_scales
from fp8kit.bench.harness.results import Pair, ShapeResult
from fp8kit.bench.harness.shapes import Shape
from fp8kit.nn.functional import linear
from fp8kit.ops.gemm.dense import gemm
from fp8kit.ops.quantize.plain import quantize
from fp8kit.plans.selection import use_backend
from fp8kit.tensor import QTensor


def _as_aiter_stores_them(x: Tensor, weight: Tensor) -> tuple[QTensor, QTensor]:
    return quantize(x, torch.float8_e4m3fnuz), quantize(weight, torch.float8_e4m3fnuz).preshuffle()


_PORTABLE = functools.partial(use_backend, "portable")
_DECODED = functools.partial(use_backend, "portable", fp8_units=False)
_ENTRANTS = {
    "fp8kit native": Entrant(with_row_scales, gemm, _PORTABLE),
    "fp8kit decoded": Entrant(with_row_scales, gemm, _DECODED),
    "fp8kit FNUZ preshuffled": Entrant(_as_aiter_stores_them, gemm, _DECODED),
    "fp8kit weight only": Entrant(
        lambda x, weight: (x, quantize(weight)),
        functools.partial(linear, recipe="weight_only"),
        _PORTABLE,
    ),
    "bf16": BF16,
    "torch row": TORCH_ROW,
}
_RANGES_OF_M = ({"most_m": 16}, {"least_m": 17, "most_m": 1023}, {"least_m": 1024})
PAIRS = (
    Pair("fp8kit native", "torch row"),
    Pair("fp8kit native", "torch row", least_m=1024),
    *(
        Pair(f"fp8kit {path}", "bf16", **rows)
        for path in ("decoded", "FNUZ preshuffled", "weight only")
        for rows in _RANGES_OF_M
    ),
)


def measure(shape: Shape, device: torch.device) -> ShapeResult:
    return race_products(_ENTRANTS, shape, device, count_outliers=True)
