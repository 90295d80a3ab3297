"""tgemm.mm: a Linear's product, for FP8 or wider operands."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp8kit.checks import check_dtype
from fp8kit.compat.aiter.hipblaslt import check_same_width, optional_scale, scaled_product
from fp8kit.compat.aiter.shuffle import check_shuffled
from fp8kit.compat.arguments import (
    FP8_OR_WIDER,
    bias_vector,
    check_matrix,
    check_operand,
    check_pair,
    single_scale,
)
from fp8kit.compat.marked import unmarked
from fp8kit.compat.shuffle_marks import check_not_shuffled, is_marked_shuffled


class TunedGemm:
    """The type of `tgemm`. Despite AITER's name, it tunes nothing and holds no state."""

    def mm(
        self,
        inp: Tensor,
        weights: Tensor,
        bias: Tensor | None = None,
        otype: torch.dtype | None = None,
        scale_a: Tensor | None = None,
        scale_b: Tensor | None = None,
        scale_c: Tensor | None = None,
    ) -> Tensor:
        """`hipb_mm` for `inp` [..., K] and `weights` [N, K], shuffled if marked `is_shuffled`.

        `scale_a` is [M, 1] or [..., 1] and `scale_b` [1, N]; either may have one element, or be
        None for 1. The result has the type of `inp` unless `otype` gives another. Scales always
        apply, to 16-bit operands too. A view, a Parameter or a copy of a shuffled weight raises
        until you set `is_shuffled` on it.
        """
        shuffled = is_marked_shuffled(weights)
        weights = unmarked(weights) if shuffled else weights
        check_operand("inp", inp, FP8_OR_WIDER)
        check_matrix("weights", weights, FP8_OR_WIDER)
        check_pair("inp", inp, "weights", weights, k_axis=1)
        check_same_width("inp", inp, "weights", weights)
        if shuffled:
            check_shuffled("weights", weights)
        else:
            check_not_shuffled("weights", weights, "If it is whole tiles, mark it too.")
        otype = inp.dtype if otype is None else otype
        check_dtype("otype", otype, FP8_OR_WIDER)
        leading, (n, k), device = inp.shape[:-1], weights.shape, inp.device
        m = math.prod(leading)
        if isinstance(scale_a, Tensor) and scale_a.shape == (*leading, 1):
            scale_a = scale_a.reshape(m, 1)
        result = scaled_product(
            inp.reshape(m, k),
            weights,
            optional_scale("scale_a", scale_a, (m, 1), device),
            optional_scale("scale_b", scale_b, (1, n), device),
            bias_vector(bias, n, device),
            otype,
            out_scale=single_scale("scale_c", scale_c, device),
            shuffled=shuffled,
        )
        return result.view(*leading, n)


tgemm = TunedGemm()
