"""A layer of experts for so few tokens that each slot reads its own expert: two GEMVs.

The first ends in the activation. In the second a program takes some rows of all of a token's
experts, so it can weigh and add up their results.
"""

import triton
import triton.language as tl
from torch import Tensor

from fp8kit.activations import Activation
from fp8kit.backends.arguments import QuantizingProduct
from fp8kit.backends.experts import Routing
from fp8kit.backends.portable.gemms.gemv import (
    gemv_arguments,
    row_products,
)
from fp8kit.backends.portable.parts.activations import expert_activation
from fp8kit.backends.portable.parts.dependent_launch import wait_for_inputs
from fp8kit.backends.portable.parts.floats import round_to, to_float32
from fp8kit.backends.portable.parts.operands import offset
from fp8kit.backends.portable.parts.routes import (
    expert_of,
    routes_argument,
    weights_argument,
    weights_of,
)
from fp8kit.blocks import ceil_div
from fp8kit.plans.gemv import GemvTile
from fp8kit.runtime import launcher


@triton.jit
def _activating_gemv(
    x_ptr,
    b,
    b_scales,
    bounds,
    routes,
    out_ptr,
    C,
    K,
    ACTIVATION: tl.constexpr,
    CONFIG: tl.constexpr,
):
    DTYPE: tl.constexpr = out_ptr.dtype.element_ty
    PARTS: tl.constexpr = ACTIVATION.parts
    COLS: tl.constexpr = CONFIG.rows // PARTS
    THREADS: tl.constexpr = CONFIG.threads
    tiles = (C - 1) // COLS + 1
    slot, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    wait_for_inputs(CONFIG.dependent)
    expert = expert_of(routes, slot, slot >= 0)
    if expert < routes.experts:
        zeros = tl.zeros((THREADS,), tl.int32)
        x, groups = x_ptr + offset(slot // routes.top_k, K) + zeros, expert + zeros
        sums = row_products(x, b, b_scales, bounds, groups, zeros == 0, tile, C * PARTS, K, CONFIG)
        sums = to_float32(round_to(sums, DTYPE))
        if ACTIVATION.gated:
            gate, up = sums.reshape(COLS, 2).split()
        else:
            gate = sums.reshape(COLS)
            up = gate
        values = expert_activation(gate, up, DTYPE, ACTIVATION)
        cols = tile * COLS + tl.arange(0, COLS)
        tl.store(out_ptr + offset(slot, C) + cols, round_to(values, DTYPE), cols < C)


def activating_gemv(
    x: Tensor,
    product: QuantizingProduct,
    activation: Activation,
    routing: Routing,
    out: Tensor,
    tile: GemvTile,
) -> None:
    (slots, cols), strips = out.shape, 1 if activation.interleaved else activation.parts
    arguments, options = gemv_arguments(product, tile, strips)
    launcher(_activating_gemv, slots * ceil_div(cols * activation.parts, tile.rows))(
        x, *arguments, routes_argument(routing), out, cols, x.shape[1], activation, **options
    )


@triton.jit
def _combining_gemv(
    x_ptr, b, b_scales, bounds, routes, weights_ptr, out_ptr, N, K, CONFIG: tl.constexpr
):
    ROWS: tl.constexpr = CONFIG.rows
    tiles = (N - 1) // CONFIG.rows + 1
    token, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
    rows, total = tile * ROWS + tl.arange(0, ROWS), tl.zeros((ROWS,), tl.float32)
    segments = tl.arange(0, CONFIG.segments * CONFIG.threads) // CONFIG.threads
    wait_for_inputs(CONFIG.dependent)
    for first in range(0, routes.top_k, CONFIG.segments):
        own = token * routes.top_k + first + segments
        experts = expert_of(routes, own, first + segments < routes.top_k)
        choices = first + tl.arange(0, CONFIG.segments)[:, None]
        slots = token * routes.top_k + choices
        routed = expert_of(routes, slots, choices < routes.top_k) < routes.experts
        weights = weights_of(weights_ptr, slots, routed)
        x, groups = x_ptr + offset(own, K), tl.minimum(experts, routes.experts - 1)
        active = experts < routes.experts
        sums = row_products(x, b, b_scales, bounds, groups, active, tile, N, K, CONFIG)
        sums = to_float32(round_to(sums, x_ptr.dtype.element_ty))
        total += tl.sum(tl.where(routed, sums * weights, 0.0), 0)
    tl.store(out_ptr + offset(token, N) + rows, round_to(total, out_ptr.dtype.element_ty), rows < N)


def combining_gemv(
    x: Tensor,
    product: QuantizingProduct,
    weights: Tensor | None,
    routing: Routing,
    out: Tensor,
    tile: GemvTile,
) -> None:
    (tokens, n), (arguments, options) = out.shape, gemv_arguments(product, tile)
    routes = routes_argument(routing)
    launcher(_combining_gemv, tokens * ceil_div(n, tile.rows))(
        x, *arguments, routes, weights_argument(weights), out, n, x.shape[1], **options
    )
