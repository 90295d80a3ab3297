"""Cases for epilogues, alone and after a dense product, and for attention."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from fp8kit.backends import load_hopper
from fp8kit.backends.arguments import problem_of
from fp8kit.backends.epilogues import Attention, Encoding, Epilogue, Results
from fp8kit.check.cases.case import (
    PRODUCT_BOUND,
    Case,
    card_dtypes,
    random_operand,
    random_values,
    share_wrong,
    worst_of,
)
from fp8kit.check.oracles import oracle
from fp8kit.devices import Architecture
from fp8kit.formats import FORMATS, dtype_name
from fp8kit.ops.attention.encoded import attend, describe_scores
from fp8kit.ops.gemm.epilogue import finish
from fp8kit.ops.gemm.operands import as_operand
from fp8kit.plans.encoded_attention import plan_encoded_attention
from fp8kit.plans.hopper import hopper_designs
from fp8kit.plans.plan import Plan
from fp8kit.plans.selection import Preference
from fp8kit.tensor import QTensor

# A few probabilities lie so near a tie that they round the other way, by an eighth of themselves.
ATTENTION_BOUND = 5e-3

_CPU = torch.device("cpu")


def epilogue_cases(architecture: Architecture) -> Iterator[Case]:
    own = card_dtypes(architecture).own
    yield Case("epilogue", "every bfloat16, divided", functools.partial(_division_error, own))
    yield Case("epilogue", "a residual and GELU", functools.partial(_gelu_error, own), 1e-6)
    if architecture.family == "hopper":
        a, b = _dense_operands(own, _CPU)
        problem = problem_of(as_operand(a), as_operand(b), None, torch.float16)
        for plan in hopper_designs(problem):
            if plan.kernel == "persistent":
                run = functools.partial(_encoding_gemm_error, own, plan)
                yield Case("epilogue", "GELU in a product", run, PRODUCT_BOUND, plan, problem)
    for keys, depth in ((32, 64), (272, 128)):
        scores = describe_scores(random_attention(own, keys, depth, _CPU))
        plan = plan_encoded_attention(scores, architecture, Preference())
        run = functools.partial(_attention_error, own, keys, depth)
        name = f"{keys} keys of {depth}, {dtype_name(own)}"
        yield Case("attention", name, run, ATTENTION_BOUND, plan)


def after_epilogue(sums: Tensor, epilogue: Epilogue) -> Tensor:
    residual = _residual_values(epilogue)
    x = sums if epilogue.residual_last else sums + residual
    if epilogue.activation == "clip":
        x = x.clamp(*epilogue.bounds)
    elif epilogue.activation != "identity":
        x = oracle.activation(x, epilogue.activation)
    return x + residual if epilogue.residual_last else x


def _residual_values(epilogue: Epilogue) -> Tensor:
    if epilogue.residual is None:
        return torch.zeros(())
    return oracle.values(epilogue.residual) * epilogue.residual_scale


def results_error(out: Results, sums: Tensor, sizes: Tensor, epilogue: Epilogue) -> float:
    """`sizes` is the sum of the magnitudes behind each of `sums`."""
    expected, errors = after_epilogue(sums, epilogue), []
    sizes = sizes + _residual_values(epilogue).abs()
    if out.values is not None:
        errors.append(oracle.worst_excess(out.values, expected, sizes))
    if epilogue.encoding is not None:
        assert out.codes is not None
        _, scale, largest = epilogue.encoding
        quotients = (expected / scale).clamp(-largest, largest)
        # Beside a tie, an error in the sum counts twice.
        errors.append(oracle.worst_excess(out.codes, quotients, 2 * sizes / scale))
    return worst_of(errors)


def random_attention(
    dtype: torch.dtype, keys: int, depth: int, device: torch.device, queries: int = 70
) -> Attention:
    """Two sequences with two heads, as views of what a layer writes, under a padding mask."""
    q, k, v = (
        random_operand(2 * rows, 2 * depth, dtype, "tensor", device, seed)
        .data.view(2, rows, 2, depth)
        .transpose(1, 2)
        for seed, rows in enumerate((queries, keys, keys))
    )
    mask = torch.zeros(2, 1, 1, keys, dtype=torch.float16)
    mask[1, ..., : 2 * keys // 3] = -torch.inf
    probabilities = Encoding(dtype, 1 / FORMATS[dtype].top, FORMATS[dtype].max_value)
    spread_mask = mask.to(device).expand(2, 2, queries, keys)
    return Attention(q, k, v, spread_mask, 1 / 1024 / depth**0.5, probabilities, 1e-4)


def expected_attention(attention: Attention) -> Tensor:
    q, k, v = map(oracle.values, attention[:3])
    scores = q @ k.mT * attention.score_scale + (0 if attention.mask is None else attention.mask)
    dtype, scale, largest = attention.probabilities
    weights = oracle.nearest_values((scores.softmax(-1) / scale).clamp(max=largest), dtype)
    return weights @ v * attention.result_scale


def _attention_error(dtype: torch.dtype, keys: int, depth: int, device: torch.device) -> float:
    attention = random_attention(dtype, keys, depth, device)
    result = attend(attention, None, torch.float16).either
    return oracle.relative_error(result, expected_attention(attention))


def _division_error(dtype: torch.dtype, device: torch.device) -> float:
    x, scale = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16), 0.109375
    codes = finish(x.to(device), Epilogue(encoding=Encoding(dtype, scale, 224.0)), None).either
    expected = oracle.nearest_values((x.double() / scale).clamp(-224, 224), dtype)
    return share_wrong(oracle.values(codes), expected)


def _gelu_error(dtype: torch.dtype, device: torch.device) -> float:
    x, residual = 2 * random_values((2, 37, 67), torch.float32, device)
    encoding = Encoding(dtype, 0.01, FORMATS[dtype].max_value)
    epilogue = Epilogue(residual, "gelu", encoding=encoding)
    out = finish(x, epilogue, torch.float32)
    return results_error(out, x.double(), 1 + x.abs(), epilogue)


def _dense_operands(dtype: torch.dtype, device: torch.device) -> tuple[QTensor, QTensor]:
    a = random_operand(195, 400, dtype, "tensor", device, seed=0)
    return a, random_operand(144, 400, dtype, "row", device, seed=1)


def _encoding_gemm_error(dtype: torch.dtype, plan: Plan, device: torch.device) -> float:
    (a, b), bias = _dense_operands(dtype, device), random_values((144,), torch.float16, device)
    epilogue = Epilogue(activation="gelu", encoding=Encoding(dtype, 0.03, 448.0))
    out = Results(None, a.data.new_empty((a.shape[0], b.shape[0])))
    load_hopper(device).encoding_gemm(
        as_operand(a), as_operand(b), bias, epilogue, out.either, plan
    )
    sizes = oracle.product(oracle.values(a).abs(), oracle.values(b).abs(), bias.abs())
    return results_error(out, oracle.product(a, b, bias), sizes, epilogue)
