"""All that a layer of experts computes between the products of its backward pass."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from fp8kit.activations import Activation
from fp8kit.backends import backend_for
from fp8kit.backends.experts import ActivationGradients, Routing
from fp8kit.runtime import operator


@operator
def activation_gradients(
    product: Tensor,
    grad: Tensor,
    activation: Activation,
    weights: Tensor | None,
    bias_dots: Tensor | None,
    routing: Routing,
    wanted: tuple[bool, bool],
) -> Iterator[ActivationGradients]:
    """`grad` is the activation's, before the router's `weights`. Its dot product with the
    activation is theirs, so the second product's result need not be kept.

    `wanted` says which of the last two results are made. Rows with no expert are undefined.
    """
    out = ActivationGradients(
        product.new_empty(product.shape),
        product.new_empty(grad.shape) if wanted[0] else None,
        product.new_empty(routing.expert_ids.shape, dtype=torch.float32) if wanted[1] else None,
    )
    yield out
    if grad.numel():
        backend_for(grad.device).activation_gradients(
            product.contiguous(), grad.contiguous(), activation, weights, bias_dots, routing, out
        )
