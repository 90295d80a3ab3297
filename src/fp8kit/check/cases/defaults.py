"""Products as users get them: on the vendor's library too, and with their tuning file."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from fp8kit.check.cases.case import PRODUCT_BOUND, Case, random_operand, random_values
from fp8kit.check.oracles import oracle
from fp8kit.devices import fp8_dtype
from fp8kit.nn.functional import linear
from fp8kit.nn.inputs import quantize_input
from fp8kit.ops.gemm.dense import gemm
from fp8kit.ops.gemm.explain import explain
from fp8kit.plans.plan import Plan
from fp8kit.plans.selection import use_backend
from fp8kit.recipes import RECIPES
from fp8kit.tensor import QTensor

_Shape = tuple[int, int, int]
_Outcome = tuple[float, Plan]

_SMALL_SHAPES = ((1, 1280, 2048), (128, 128, 8192), (67, 201, 100))
_LARGE_SHAPES = ((4096, 1280, 8192), (2048, 8192, 1024))
_LONG_K, _LONG_SUM_BOUND = 32768, 1e-3


def user_cases(on_gpu: bool) -> Iterator[Case]:
    for shape in _SMALL_SHAPES + _LARGE_SHAPES * on_gpu:
        size = "x".join(map(str, shape))
        for preshuffled in (False, True):
            name = f"{size}, row scales" + ", preshuffled" * preshuffled
            yield _case("gemm", name, functools.partial(_gemm, shape, preshuffled))
        for recipe in RECIPES:
            yield _case("linear", f"{size}, {recipe}", functools.partial(_linear, shape, recipe))
    # Signs hide an accumulator that is too short, since its losses cancel too.
    for m in (16, 1024) if on_gpu else (16,):
        for backend in (None, "portable") if on_gpu else (None,):
            name = f"{m}x1024x{_LONG_K}, positive" + (f", {backend}" if backend else "")
            yield _case("gemm", name, functools.partial(_long_sum, m, backend), _LONG_SUM_BOUND)


def _case(
    operator: str, name: str, call: Callable[[torch.device], _Outcome], bound: float = PRODUCT_BOUND
) -> Case:
    once = functools.cache(call)
    return Case(operator, name, lambda on: once(on)[0], bound, explain=lambda on: once(on)[1])


def _row_scaled(shape: _Shape, device: torch.device) -> tuple[QTensor, QTensor]:
    (m, n, k), own = shape, fp8_dtype(device)
    return random_operand(m, k, own, "row", device, 0), random_operand(n, k, own, "row", device, 1)


def _gemm(shape: _Shape, preshuffled: bool, device: torch.device) -> _Outcome:
    (a, b), bias = _row_scaled(shape, device), random_values(shape[1:2], torch.bfloat16, device)
    stored = b.preshuffle() if preshuffled else b
    return oracle.worst_error(gemm(a, stored, bias=bias), a, b, bias), explain(a, stored, bias=bias)


def _linear(shape: _Shape, name: str, device: torch.device) -> _Outcome:
    (m, n, k), recipe = shape, RECIPES[name]
    x = random_values((m, k), torch.bfloat16, device)
    weight = random_operand(
        n, k, fp8_dtype(device), recipe.weight_block, device, 1, None, recipe.scale_dtype
    )
    a: QTensor | Tensor = quantize_input(x, recipe, None, None)
    return oracle.worst_error(linear(x, weight, recipe=recipe), a, weight), explain(a, weight)


def _long_sum(m: int, backend: str | None, device: torch.device) -> _Outcome:
    a, b = (
        QTensor((side.data.view(torch.uint8) & 0x7F).view(side.dtype), side.scale, "row")
        for side in _row_scaled((m, 1024, _LONG_K), device)
    )
    with contextlib.nullcontext() if backend is None else use_backend(backend):
        result, plan = gemm(a, b, out_dtype=torch.float32), explain(a, b, out_dtype=torch.float32)
    return oracle.relative_error(result, oracle.product(a, b)), plan
