"""The arithmetic of a mixture of experts, for any layer that holds them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8kit.nn.functional import grouped_linear
from fp8kit.recipes import Recipe
from fp8kit.tensor import QTensor

# Rows sorted by expert, each expert's end row and each row's expert, to a result for each row.
ApplyExperts = Callable[[Tensor, Tensor, Tensor], Tensor]


class Projection(NamedTuple):
    """One frozen weight of all experts. Each tensor has the experts along its first axis."""

    weight: QTensor
    recipe: Recipe
    input_scale: Tensor | None = None
    bias: Tensor | None = None

    def multiply(self, rows: Tensor, offsets: Tensor, ids: Tensor) -> Tensor:
        recipe, scale = self.recipe, self.input_scale
        if scale is not None:  # each row takes the scale of its expert
            scale = scale[ids.clamp(max=scale.shape[0] - 1), None]
            recipe = replace(recipe, input_block="row")
        return grouped_linear(
            rows, self.weight, offsets, self.bias, recipe=recipe, dtype=self.weight.dtype,
            input_scale=scale,
        )  # fmt: skip


def mix_experts(
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    count: int,
    apply: ApplyExperts,
) -> Tensor:
    """Sort the tokens by expert, apply each of `count` experts to its own, and mix the results."""
    tokens, top_k = top_k_index.shape
    ids, order = top_k_index.flatten().sort(stable=True)
    positions = order.argsort()
    # Other ranks' experts have ids of `count` or more, so their rows lie past the last offset.
    every_id = torch.arange(count, dtype=ids.dtype, device=ids.device)
    offsets = torch.searchsorted(ids, every_id, right=True, out_int32=True)

    rows = apply(_Reorder.apply(hidden_states, order, positions, top_k), offsets, ids)
    rows = _Reorder.apply(rows, positions, order, 1).unflatten(0, (tokens, top_k))
    weights = top_k_weights.masked_fill(top_k_index >= count, 0)
    mixed: Tensor = (rows * weights[..., None]).sum(1)
    return mixed.to(hidden_states.dtype)


class _Reorder(torch.autograd.Function):
    """`rows.repeat_interleave(copies, 0)[order]`, for a permutation whose inverse is known.

    Its gradient is a gather too. Indexing's own is a scatter, whose atomic sums vary between runs.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(inverse)
        ctx.copies = copies
        return rows.index_select(0, order if copies == 1 else order // copies)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inverse,) = ctx.saved_tensors
        grad = grad.index_select(0, inverse)
        if ctx.copies != 1:
            grad = grad.unflatten(0, (grad.shape[0] // ctx.copies, ctx.copies)).sum(1)
        return grad, None, None, None
