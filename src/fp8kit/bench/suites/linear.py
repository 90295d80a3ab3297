"""`fp8kit bench linear`: a frozen layer from bf16 input, quantising included, beside bf16."""

from __future__ import annotations

import functools

import torch

from fp8kit.bench.harness.gemm_race import BF16, Entrant, race_products
from fp8kit.bench.harness.results import Pair, ShapeResult
from fp8kit.bench.harness.shapes import Shape
from fp8kit.nn.functional import linear
from fp8kit.ops.quantize.plain import quantize
from fp8kit.recipes import RECIPES


def _layer(name: str) -> Entrant:
    recipe = RECIPES[name]
    return Entrant(
        lambda x, weight: (x, quantize(weight, block=recipe.weight_block)),
        functools.partial(linear, recipe=recipe),
        input_block=recipe.input_block,
    )


_OURS = {f"fp8kit {name}": _layer(name) for name in ("rowwise", "blockwise", "weight_only")}
PAIRS = tuple(Pair(name, "bf16") for name in _OURS)


def measure(shape: Shape, device: torch.device) -> ShapeResult:
    return race_products(_OURS | {"bf16": BF16}, shape, device)
