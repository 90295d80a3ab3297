"""The arithmetic of a routed mixture of gated experts. It reads nothing back from the device."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from torch import Tensor
from torch.nn import functional

from fp8kit.nn.functional import grouped_linear
from fp8kit.nn.mixture import Projection, mix_experts
from fp8kit.ops.quantize.fused import silu_mul_quantize

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def routed_experts(
    x: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up: Projection,
    down: Projection,
    activation: str,
    local_ids: Tensor | None = None,
) -> Tensor:
    """`local_ids` maps the router's ids to this rank's. In both, -1 is no expert."""
    count, index = down.weight.shape[0], top_k_index.long()
    if local_ids is not None:
        index = local_ids[index].long().masked_fill(index < 0, -1)
    index = index.masked_fill(index < 0, count)

    def apply(rows: Tensor, offsets: Tensor, ids: Tensor) -> Tensor:
        rows, recipe = gate_up.multiply(rows, offsets, ids), down.recipe
        is_plain = down.input_scale is None and recipe.amax_limit is None
        if activation == "silu" and is_plain and recipe.input_block is not None:
            codes = silu_mul_quantize(
                rows, dtype=down.weight.dtype, block=recipe.input_block, pow2=recipe.pow2
            )
            return grouped_linear(codes, down.weight, offsets, down.bias, out_dtype=rows.dtype)
        gate, up = rows.chunk(2, dim=-1)
        return down.multiply(ACTIVATIONS[activation](gate) * up, offsets, ids)

    return mix_experts(x, index, top_k_weights, count, apply)
