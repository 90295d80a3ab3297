"""`fp8kit check --speed`: a card's default product and its alternatives, on a few shapes."""

from __future__ import annotations

import functools

import torch

from fp8kit.bench.harness.gemm_race import BF16, TORCH_ROW, Entrant, race_products, with_row_scales
from fp8kit.bench.harness.results import Pair, ShapeResult
from fp8kit.bench.harness.shapes import SMALL_PRODUCTS
from fp8kit.ops.gemm.dense import gemm
from fp8kit.plans.selection import use_backend

_SHAPES = ((16, 7424, 8192), (512, 8192, 1024), (4096, 7424, 8192))
_ENTRANTS = {
    "fp8kit default": Entrant(with_row_scales, gemm),
    "fp8kit portable": Entrant(with_row_scales, gemm, functools.partial(use_backend, "portable")),
    "torch row": TORCH_ROW,  # hipBLASLt on AMD
    "bf16": BF16,
}
PAIRS = tuple(Pair(ours, peer) for ours in list(_ENTRANTS)[:2] for peer in ("torch row", "bf16"))


def measure(device: torch.device) -> list[ShapeResult]:
    if device.type != "cuda":
        entrants = {name: each for name, each in _ENTRANTS.items() if name != "fp8kit portable"}
        return [race_products(entrants, SMALL_PRODUCTS[0], device)]
    with torch.cuda.device(device):
        return [race_products(_ENTRANTS, shape, device) for shape in _SHAPES]
