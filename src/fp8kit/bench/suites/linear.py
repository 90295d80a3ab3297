"""`fp8kit bench linear`: a frozen layer from bf16 input, quantising included, beside bf16.

A single row is quantised inside a GEMV. On an H100 that takes 8.9 microseconds with a 4096x4096
weight, and 24.0 with 14336x4096.
"""

from __future__ import annotations

import torch

from fp8kit.bench.harness.gemm_race import BF16, Entrant, race_products
from fp8kit.bench.harness.results import Pair, ShapeResult, our_name
from fp8kit.bench.harness.shapes import Shape
from fp8kit.nn import Linear
from fp8kit.nn.inputs import quantize_input


def _layer(recipe: str) -> Entrant:
    return Entrant(
        lambda x, weight: (x, Linear.from_weight(weight, recipe=recipe)),
        lambda x, layer: layer(x),
        multiplied=lambda x, layer: (quantize_input(x, layer.recipe, None, None), layer.qweight),
    )


_OURS = {our_name(each): _layer(each) for each in ("rowwise", "blockwise", "mxfp8", "weight_only")}
PAIRS = (*(Pair(name, "bf16") for name in _OURS), Pair(our_name("mxfp8"), our_name("blockwise")))


def measure(shape: Shape, device: torch.device) -> ShapeResult:
    return race_products(_OURS | {"bf16": BF16}, shape, device)
