"""A layer of experts with random weights, tokens routed to it, and its results in float64."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.activations import ACTIVATIONS
from fp8kit.bench.harness.samples import normal_values, spread_over
from fp8kit.bench.harness.timing import input_copies
from fp8kit.check.cases.case import worst_of
from fp8kit.check.oracles import moe_oracle, oracle

FP8_BOUND, BF16_BOUND = 0.1, 0.02  # against the weights before quantising

_BUSY_EXPERTS, _BUSY_SHARE = 0.2, 0.8  # with skewed routing, these take this share of the slots
_CHECKED_ROWS = 64  # of each expert's weight gradients


class Sizes(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    inner: int


class Batch(NamedTuple):
    x: Tensor
    ids: Tensor
    shares: Tensor  # the router's weights


def random_weights(sizes: Sizes, device: torch.device) -> tuple[Tensor, Tensor]:
    experts, _, hidden, inner = sizes
    gate_up = normal_values((experts, 2 * inner, hidden), device, 0).mul_(hidden**-0.5)
    return gate_up, normal_values((experts, hidden, inner), device, 1).mul_(inner**-0.5)


def random_batches(sizes: Sizes, tokens: int, skewed: bool, device: torch.device) -> list[Batch]:
    """Each routing reads other experts, so these are the inputs that must not stay in L2."""
    read_bytes = min(tokens * sizes.top_k, sizes.experts) * 3 * sizes.hidden * sizes.inner
    copies = range(input_copies(read_bytes, device))
    return [random_batch(sizes, tokens, skewed, device, seed=3 + copy) for copy in copies]


def random_batch(sizes: Sizes, tokens: int, skewed: bool, device: torch.device, seed: int) -> Batch:
    generator = torch.Generator(device).manual_seed(seed)
    scores = torch.rand(tokens, sizes.experts, device=device, generator=generator)
    ids = _skewed_ids(scores, sizes.top_k, generator) if skewed else scores.topk(sizes.top_k)[1]
    shares = torch.randn(ids.shape, device=device, generator=generator).softmax(1)
    return Batch(normal_values((tokens, sizes.hidden), device, seed), ids, shares)


def _skewed_ids(scores: Tensor, top_k: int, generator: torch.Generator) -> Tensor:
    """A token names no expert twice, so very few busy experts fall short of their share."""
    (tokens, experts), device = scores.shape, scores.device
    busy = max(1, round(_BUSY_EXPERTS * experts))
    # With the busy experts ranked first, a window across the border takes some of each kind.
    ranking = torch.cat([scores[:, :busy].argsort(), scores[:, busy:].argsort() + busy], 1)
    taken = _BUSY_SHARE * top_k + torch.rand(tokens, 1, device=device, generator=generator)
    start = (busy - taken.long()).clamp(0, experts - top_k)
    ids = ranking.gather(1, start + torch.arange(top_k, device=device))
    # The same experts are busy in every batch, and they are no neighbours.
    return torch.randperm(experts, generator=torch.Generator().manual_seed(0)).to(device)[ids]


def exact_results(
    batch: Batch, weights: Sequence[Tensor], grad: Tensor | None = None
) -> list[Tensor]:
    """The result; with `grad`, then the gradients of the tokens, the shares and both weights.

    One expert is widened at a time, since all of them might not fit the device.
    """
    x, shares = (each.detach().double() for each in (batch.x, batch.shares))
    result, of_x, of_shares = map(torch.zeros_like, (x, x, shares))
    rows = [_checked_rows(each) for each in weights]
    of_weights = [
        x.new_zeros(len(each), len(own), each.shape[2])
        for each, own in zip(weights, rows, strict=True)
    ]
    for expert in batch.ids.unique().tolist():
        (tokens,) = (batch.ids == expert).any(1).nonzero(as_tuple=True)
        matrices = [each[expert, None].detach().double() for each in weights]
        own_x, own_shares, gate_up, down = leaves = [
            each.requires_grad_(grad is not None) for each in (x[tokens], shares[tokens], *matrices)
        ]
        ids = batch.ids[tokens] - expert
        term = moe_oracle.mixture(own_x, (gate_up, down), ids, own_shares, ACTIVATIONS["silu"])
        result[tokens] += term.detach()
        if grad is not None:
            gradients = torch.autograd.grad(term, leaves, grad[tokens].double())
            of_x[tokens] += gradients[0]
            of_shares[tokens] += gradients[1]
            for total, gradient, own in zip(of_weights, gradients[2:], rows, strict=True):
                total[expert] = gradient[0, own]
    return [result] if grad is None else [result, of_x, of_shares, *of_weights]


def worst_error(results: Sequence[Tensor | None], expected: Sequence[Tensor]) -> float:
    """`expected` is from `exact_results`, which has only some rows of a weight's gradient."""

    def error(actual: Tensor | None, exact: Tensor) -> float:
        if actual is None:
            return torch.inf
        return oracle.relative_error(
            actual[:, _checked_rows(actual)] if actual.ndim == 3 else actual, exact
        )

    return worst_of(error(*pair) for pair in zip(results, expected, strict=True))


def _checked_rows(weight: Tensor) -> Tensor:
    return spread_over(0, weight.shape[1], _CHECKED_ROWS).to(weight.device)
