"""The activation between the experts' products as a step of its own, and its gradients."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from fp8kit.activations import Activation
from fp8kit.backends import backend_for
from fp8kit.backends.experts import ActivationGradients, ExpertRows, Routing
from fp8kit.runtime import operator


@operator
def activate(product: Tensor, activation: Activation, routing: Routing) -> Iterator[Tensor]:
    """Rows with no expert are finite."""
    yield (out := product.new_zeros((product.shape[0], product.shape[1] // activation.parts)))
    if out.numel():
        backend_for(out.device).activate(product.contiguous(), activation, routing, ExpertRows(out))


@operator
def activation_gradients(
    product: Tensor,
    grad: Tensor,
    activation: Activation,
    weights: Tensor | None,
    bias_dots: Tensor | None,
    routing: Routing,
    wanted: tuple[bool, bool],
    zeroes: bool = False,
    factors: Tensor | None = None,
) -> Iterator[ActivationGradients]:
    """`grad` is the activation's, before the router's `weights`. Its dot product with the
    activation is theirs, so the second product's result need not be kept.

    `wanted` says whether the second and third results are made. Rows with no expert are undefined,
    but with `zeroes` those of the first are zeros, as those of `grad` must then be. With `factors`
    for its rows, [E, N], the first two results are measured for `quantize_both_ways` on the way.
    """
    out = ActivationGradients(
        (product.new_zeros if zeroes else product.new_empty)(product.shape),
        product.new_empty(grad.shape) if wanted[0] else None,
        product.new_empty(routing.expert_ids.shape, dtype=torch.float32) if wanted[1] else None,
    )
    if factors is not None:
        shapes = (grad.shape[0],), factors.shape, (routing.experts, grad.shape[1])
        out = ActivationGradients(*out[:3], *[factors.new_empty(shape) for shape in shapes])
    yield out
    if grad.numel():
        backend_for(grad.device).activation_gradients(
            product.contiguous(),
            grad.contiguous(),
            activation,
            weights,
            bias_dots,
            factors,
            routing,
            out,
        )
