"""Rows that are activated, joined and quantised in one pass. It trusts its arguments."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from torch import Tensor

from fp8kit.backends import backend_for
from fp8kit.backends.arguments import Quantized
from fp8kit.ops.gemm.operands import as_matrix
from fp8kit.runtime import operator
from fp8kit.scales import Scaling


@operator
def activating_quantizer(
    parts: Sequence[Tensor], activations: Sequence[str], scaling: Scaling
) -> Iterator[Quantized]:
    """By row, for `parts` side by side, each after its activation. No part has a width of 0."""
    shape = (*parts[0].shape[:-1], sum(each.shape[-1] for each in parts))
    codes = parts[0].new_empty(shape, dtype=scaling.dtype)
    yield Quantized(codes, scale := scaling.new_scales(codes))
    if codes.numel():
        out = Quantized(as_matrix(codes), as_matrix(scale))
        matrices = [as_matrix(each) for each in parts]
        backend_for(codes.device).quantize_activated(matrices, activations, out, scaling)
