"""Cases for the GEMVs, which quantise their own input: a layer's, and the two of few tokens."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.activations import ACTIVATIONS, Activation
from fp8kit.backends import load_portable
from fp8kit.backends.arguments import QuantizingProduct, problem_of
from fp8kit.backends.experts import Routing
from fp8kit.blocks import MX_BLOCK, Block
from fp8kit.check.cases.case import (
    PRODUCT_BOUND,
    Case,
    card_dtypes,
    random_operand,
    random_values,
    worst_of,
)
from fp8kit.check.cases.moe import EXPERTS, ROUNDING_BOUND, some_ids
from fp8kit.check.oracles import moe_oracle, oracle
from fp8kit.devices import Architecture, architecture_of
from fp8kit.formats import E8M0, dtype_name
from fp8kit.ops.gemm.operands import as_operand, as_stack
from fp8kit.plans.gemv import GemvTile, plan_gemv
from fp8kit.scales import Scaling

_LONG_K, _SHORT_K = 4240, 400  # aligned, and ending inside a later step


class _Kind(NamedTuple):
    name: str
    dtype: torch.dtype
    x_block: Block | None = "row"
    b_block: Block = "row"
    is_static: bool = False
    preshuffled: bool = False
    activation: Activation = ACTIVATIONS["silu"]
    top_k: int = 8
    scale_dtype: torch.dtype = torch.float32


def gemv_cases(architecture: Architecture) -> Iterator[Case]:
    own, foreign, _ = card_dtypes(architecture)
    for kind in (
        _Kind("row scales", own, top_k=2),
        _Kind("block scales", own, (1, 128), (128, 128)),
        _Kind("MXFP8", own, MX_BLOCK, MX_BLOCK, top_k=4, scale_dtype=E8M0),
        _Kind("row scales, input in blocks", own, (1, 128), top_k=2),
        _Kind("weight only", own, None, (3, 32), activation=ACTIVATIONS["gpt_oss"], top_k=4),
        _Kind("static scales", own, is_static=True, activation=Activation(gated=False), top_k=1),
        _Kind(f"{dtype_name(foreign)}, preshuffled", foreign, preshuffled=True, top_k=9),
    ):
        run = functools.partial(_few_tokens_error, kind)
        yield Case("fused_moe", f"{kind.name}, few tokens", run, ROUNDING_BOUND)
        if architecture.measured:
            run = functools.partial(_one_row_error, kind)
            yield Case("linear", f"{kind.name}, one row", run, PRODUCT_BOUND)


def _product(
    kind: _Kind, n: int, k: int, groups: int | None, device: torch.device
) -> tuple[QuantizingProduct, Tensor]:
    """And the weight's values, which are so small that its results are near 1."""
    b = random_operand(n, k, kind.dtype, kind.b_block, device, 1, groups)
    b.scale = (b.scale * k**-0.5).to(kind.scale_dtype)
    stored = b.preshuffle() if kind.preshuffled else b
    static = torch.tensor([2.0, 1.0, 3.0], device=device) / oracle.top_of(kind.dtype)
    product = QuantizingProduct(
        as_stack(stored) if groups else as_operand(stored),
        random_values(b.shape[:-1], torch.bfloat16, device),
        None
        if kind.x_block is None
        else Scaling(kind.dtype, kind.x_block, kind.scale_dtype == E8M0),
        None if not kind.is_static else static if groups else static[0],
    )
    return product, oracle.values(b).cpu()


def _tile(product: QuantizingProduct, inputs: int) -> GemvTile:
    b, block = product.b, None if product.scaling is None else product.scaling.block
    problem = problem_of(b._replace(data=b.data.flatten(0, -2)), b, None, torch.bfloat16)
    tile = plan_gemv(architecture_of(b.data.device), problem, block, inputs)
    assert tile is not None
    return tile


def _exact(row: Tensor, product: QuantizingProduct, weights: Tensor, expert: int | None) -> Tensor:
    """For one row, as the product quantises it."""
    row, (_, bias, scaling, static) = row.cpu().float()[None], product
    assert bias is not None
    if scaling is not None and static is not None:
        scale = static.cpu().flatten()[expert or 0]
        row = oracle.nearest_values(row / scale, scaling.dtype) * scale.double()
    elif scaling is not None and scaling.pow2:
        row = oracle.microscaled_values(row, scaling.dtype)
    elif scaling is not None:
        extents = scaling.block if isinstance(scaling.block, tuple) else row.shape
        row = oracle.quantized_values(row, scaling.dtype, *extents)
    if expert is not None:
        weights, bias = weights[expert], bias[expert]
    return row.double() @ weights.T + bias.cpu().double()


def _one_row_error(kind: _Kind, device: torch.device) -> float:
    product, weights = _product(kind, 139, _LONG_K, None, device)
    x = random_values((1, _LONG_K), torch.bfloat16, device)
    out = torch.full((1, 139), torch.nan, device=device)
    load_portable(device).gemv(x, product, out, _tile(product, 1))
    return oracle.relative_error(out.cpu(), _exact(x[0], product, weights, None))


def _few_tokens_error(kind: _Kind, device: torch.device) -> float:
    """Each GEMV on random rows of its own, so that the first's rounding cannot tip a code."""
    backend, ids, n = load_portable(device), some_ids(2, kind.top_k), 12
    routing, slots = Routing(ids.to(device), None, EXPERTS), ids.numel()
    routed = [(slot, expert) for slot, expert in enumerate(ids.flatten().tolist()) if expert >= 0]

    product, weights = _product(kind, n * kind.activation.parts, _LONG_K, EXPERTS, device)
    x = random_values((2, _LONG_K), torch.bfloat16, device)
    out = x.new_full((slots, n), torch.nan)
    backend.activating_gemv(x, product, kind.activation, routing, out, _tile(product, 1))
    sums = [_exact(x[slot // kind.top_k], product, weights, expert) for slot, expert in routed]
    expected = moe_oracle.activated(torch.cat(sums).bfloat16(), kind.activation)
    errors = [oracle.relative_error(out.cpu()[ids.flatten() >= 0], expected)]

    product, weights = _product(kind, n, _SHORT_K, EXPERTS, device)
    rows = random_values((slots, _SHORT_K), torch.bfloat16, device)
    shares = random_values((2, kind.top_k), torch.float32, device)
    rows[ids.flatten() < 0], shares[ids < 0] = torch.nan, torch.nan
    out, expected = x.new_full((2, n), torch.nan), torch.zeros(2, n, dtype=torch.float64)
    backend.combining_gemv(rows, product, shares, routing, out, _tile(product, kind.top_k))
    for slot, expert in routed:
        term = _exact(rows[slot], product, weights, expert)[0]
        expected[slot // kind.top_k] += term * float(shares.flatten()[slot])
    return worst_of([*errors, oracle.relative_error(out.cpu(), expected)])
