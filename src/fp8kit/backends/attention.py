"""What the kernels of attention and of its cache are given."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

LOG2_E = math.log2(math.e)  # kernels take scores as powers of two
KEY_BLOCK = 128  # positions whose keys share a scale, as do their values
ROTATED = 32  # channels that one Hadamard matrix mixes
CENTER_SAMPLES = 64  # keys from which a head's center is estimated, in three rounds of four
# A weight's E4M3 code is its score in eighths, which needs no exponential. Within a power of two
# codes rise in a straight line, and so lie this many powers above it on average.
TOP_CODE, CODE_EXCESS = 126, math.log2(sum((1 + i / 8) / 2 ** (i / 8) for i in range(8)) / 8)


class Softmax(NamedTuple):
    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None  # [H]

    @property
    def sees_shifts(self) -> bool:
        """Whether one number added to all of a query's scores changes its weights."""
        return self.softcap is not None or self.sinks is not None


class Prompt(NamedTuple):
    """The operands of `attention`. None is empty."""

    q: Tensor
    k: Tensor
    v: Tensor
    causal: bool
    key_starts: Tensor | None
    key_ends: Tensor | None


class KVPages(NamedTuple):
    """Codes are [pages, page size, heads, width], and scales lack the last axis. Any strides."""

    keys: Tensor
    values: Tensor
    key_scales: Tensor
    value_scales: Tensor
    key_center: Tensor | None  # [heads, width]; it was taken from every key


class PagedQueries(NamedTuple):
    q: Tensor  # [B, n, H, D]
    key_starts: Tensor | None
    lengths: Tensor
    block_table: Tensor


class HeadNorms(NamedTuple):
    """RMSNorm of each head, with one weight for the first `query_heads` and one for the rest."""

    query_weight: Tensor
    key_weight: Tensor
    query_heads: int
    eps: float
