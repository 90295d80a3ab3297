"""Attention whose two products take FP8 operands, in plain PyTorch."""

from __future__ import annotations

from fp8kit.backends.epilogues import Attention, Epilogue, Results
from fp8kit.backends.reference.dense import without_autocast
from fp8kit.backends.reference.epilogue import encoded, finish
from fp8kit.plans.plan import Plan


def attend(attention: Attention, epilogue: Epilogue, out: Results, plan: Plan) -> None:
    q, k, v, mask, score_scale, probabilities, result_scale = attention
    with without_autocast(q.device.type):
        scores = q.float() @ k.float().mT * score_scale
        weights = encoded((scores if mask is None else scores + mask).softmax(-1), probabilities)
        finish(weights.float() @ v.float() * result_scale, epilogue, out)
