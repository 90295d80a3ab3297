"""How the logits kernels find the heads of their queries, and weigh them."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fp8kit.backends.portable.indexer.key_reading import Places
from fp8kit.backends.portable.parts.floats import to_float32
from fp8kit.backends.portable.parts.operands import offset


class Weights(NamedTuple):
    ptr: Tensor
    sequence_stride: int
    query_stride: int
    head_stride: int


def weights_argument(weights: Tensor) -> Weights:
    sequence_stride, *rest = weights.stride()
    return Weights(weights, sequence_stride if weights.shape[0] > 1 else 0, *rest)


@triton.jit
def locate_heads(q, sequence, query, head, inside, HOW: tl.constexpr):
    rows = offset(query, q.middle_stride) + offset(head, q.row_stride)
    return Places(offset(sequence, q.outer_stride) * HOW.grain, rows * HOW.grain, inside)


@triton.jit
def load_weights(weights, sequence, query, head, inside):
    offsets = offset(query, weights.query_stride) + offset(head, weights.head_stride)
    pointers = weights.ptr + offset(sequence, weights.sequence_stride) + offsets
    return to_float32(tl.load(pointers, inside, other=0.0))


@triton.jit
def weigh_heads(dots, key_scales, head_weights):
    """[keys, heads]. Their sum times `key_factors` is the logit."""
    # x + |x| is twice the ReLU, and unlike a maximum it keeps a NaN.
    signs = tl.where(key_scales < 0, -1.0, 1.0)
    return tl.fma(dots, signs[:, None], tl.abs(dots)) * head_weights[None, :]


@triton.jit
def key_factors(key_scales):
    return 0.5 * tl.abs(key_scales)
