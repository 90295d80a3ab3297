"""A gated activation or its gradients, measured for their quantiser. It trusts its arguments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fp8kit.activations import Activation
from fp8kit.backends import backend_for
from fp8kit.backends.arguments import Measured
from fp8kit.ops.gemm.operands import as_matrix
from fp8kit.runtime import operator


@operator
def measured_gating(
    inputs: Sequence[Tensor], activation: str, factors: Sequence[Tensor | None]
) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None, Tensor | None]]:
    """Of a gate and up, `activation(gate) * up`. With its gradient as a third input, their two.

    Each result is a matrix, followed by its `Maxima` under its own `factors`.
    """
    matrices = [as_matrix(each) for each in inputs]
    gate, (rows, cols) = matrices[0], matrices[0].shape
    outs = [
        Measured(
            gate.new_empty((rows, cols)),
            gate.new_empty((rows,), dtype=torch.float32),
            gate.new_empty((cols,), dtype=torch.float32),
            each,
        )
        for each in factors
    ]
    second = outs[1][:3] if len(outs) > 1 else (None, None, None)
    yield (*outs[0][:3], second[0], second[1], second[2])
    if rows and cols:
        backend_for(gate.device).measure_gating(matrices, Activation(activation), outs)
