"""Attention on codes with known scales, as the ONNX runner fuses it."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from fp8kit.backends import load_backend, preference_for
from fp8kit.backends.epilogues import Attention, Encoding, Epilogue, Results
from fp8kit.devices import architecture_of
from fp8kit.ops.gemm.epilogue import allocate_results
from fp8kit.plans.encoded_attention import plan_encoded_attention
from fp8kit.plans.plan import OperandLayout, Problem
from fp8kit.runtime import operator, planned

_HEADS_WITHIN_TOKENS = (0, 2, 1, 3)  # as the next layer reads them


@operator
def attend(
    attention: Attention, encoding: Encoding | None, values_dtype: torch.dtype | None
) -> Iterator[Results]:
    """No argument is empty."""
    q, epilogue = attention.q, Epilogue(encoding=encoding)
    shape = (*q.shape[:3], attention.v.shape[3])
    yield (out := allocate_results(q, shape, _HEADS_WITHIN_TOKENS, values_dtype, epilogue))
    card = architecture_of(q.device), preference_for(q.device)
    plan = planned(plan_encoded_attention, describe_scores(attention), *card)
    load_backend(plan.backend, q.device).attend(attention, epilogue, out, plan)


def describe_scores(attention: Attention) -> Problem:
    q, k, v = attention[:3]
    aligned = all(
        each.stride(3) == 1
        and not any(n % 16 for n in (each.data_ptr(), each.shape[3], *each.stride()[:3]))
        for each in (q, k, v)
    )
    side = OperandLayout(q.dtype, None, None, aligned)
    return Problem(q.shape[2], k.shape[2], q.shape[3], side, side)
