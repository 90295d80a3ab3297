"""What lies between a layer's projections and its attention, in one launch."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from fp8kit.backends import backend_for
from fp8kit.backends.attention import HeadNorms
from fp8kit.runtime import operator


@operator
def embed_positions(
    x: Tensor, cos: Tensor, sin: Tensor, norms: HeadNorms | None
) -> Iterator[Tensor]:
    """RoPE on `x`, [T, heads, D]. With `cos` of [T, R], channels i and i + R turn together."""
    yield (out := x.new_empty(x.shape))
    if out.numel():
        backend_for(x.device).embed_positions(x, cos, sin, norms, out)
