"""`fp8kit bench host`: what an eager call costs the host, and the wait for the first product.

On a GPU each call is timed in turn with its peer, as the median of 25 rounds, and checked against
float64.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

import fp8kit
from fp8kit.bench.harness import shapes
from fp8kit.bench.harness.gemm_race import (
    TOLERANCE,
    normal_inputs,
    product_error,
    refusal_of,
    with_row_scales,
)
from fp8kit.bench.harness.results import FIRST_PRODUCT, Measurement, Pair, ShapeResult
from fp8kit.bench.harness.samples import normal_values
from fp8kit.bench.harness.shapes import Shape
from fp8kit.bench.harness.timing import Call, Setting, Timed, both_passes, race_eager
from fp8kit.bench.suites import fused, grouped, new_rows, training
from fp8kit.check.cases.case import TRAINING_BOUND
from fp8kit.check.cases.fused import FUSED_BOUND, dynamic_error
from fp8kit.check.oracles import oracle

_ROUNDS = {"cuda": 25, "cpu": 9}
_CALLS_IN_A_ROUND, _STEPS_IN_A_ROUND = 200, 40  # on a GPU
_GROUPS = 4
_SCALED_MM = "torch row"

_Found = dict[str, Measurement]


class _Entrant(NamedTuple):
    call: Call
    error_of: Callable[[Any], float]
    bound: float = TOLERANCE
    setting: Setting = contextlib.nullcontext
    refusal: str = ""

    def checked(self, timed: Timed) -> Measurement:
        error = self.error_of(timed.result)
        return Measurement(timed.microseconds, error, error <= self.bound, rounds=timed.rounds)


def _race(
    entrants: Mapping[str, _Entrant], device: torch.device, repeats: int = _CALLS_IN_A_ROUND
) -> _Found:
    repeats = repeats if device.type == "cuda" else 1
    calls = {name: [each.call] * repeats for name, each in entrants.items() if not each.refusal}
    settings = {name: each.setting for name, each in entrants.items()}
    times = race_eager(calls, device, _ROUNDS[device.type], settings)
    return {
        name: Measurement(note=each.refusal) if each.refusal else each.checked(times[name])
        for name, each in entrants.items()
    }


def _scaled_mm(shape: Shape, device: torch.device) -> _Entrant:
    a, b = with_row_scales(*normal_inputs(shape, device, 0))
    call = partial(torch._scaled_mm, a.data, b.data.T, a.scale, b.scale.T, out_dtype=torch.bfloat16)
    return _Entrant(call, partial(product_error, a=a, b=b), refusal=refusal_of(call))


@torch.inference_mode()
def _products(shape: Shape, device: torch.device) -> _Found:
    x, weight = normal_inputs(shape, device, 0)
    a, b = with_row_scales(x, weight)
    wide = torch.nn.Linear(shape[2], shape[1], bias=False, device=device, dtype=weight.dtype)
    wide.weight.copy_(weight)
    frozen = fp8kit.nn.Linear.from_float(wide).requires_grad_(False)
    error_of = partial(product_error, a=a, b=b)
    entrants = {
        "fp8kit gemm": _Entrant(partial(fp8kit.gemm, a, b), error_of),
        _SCALED_MM: _scaled_mm(shape, device),
        "fp8kit Linear": _Entrant(partial(frozen, x), error_of),
        "bf16 Linear": _Entrant(partial(wide, x), partial(product_error, a=x, b=weight)),
    }
    return _race(entrants, device)


@torch.inference_mode()
def _quantizers(shape: Shape, device: torch.device) -> _Found:
    x, _ = normal_inputs(shape, device, 0)
    expected = oracle.quantized_values(x, fp8kit.fp8_dtype(device), 1, shape[2])
    entrants = {
        "fp8kit quantize": _Entrant(
            partial(fp8kit.quantize, x),
            lambda result: oracle.relative_error(oracle.values(result).cpu(), expected),
        )
    }
    bound = max(FUSED_BOUND, 2 / x.numel())  # among few codes, two ties are a large share
    for name, operation in fused.OPERATIONS.items():
        inputs = fused.input_sets(operation, x.shape, device)[0]
        error_of = partial(fused.result_error, operation, inputs=inputs, error_of=dynamic_error)
        call = partial(operation.ours, *inputs)
        entrants[f"fp8kit {name}_quantize"] = _Entrant(call, error_of, bound)
    return _race(entrants | {_SCALED_MM: _scaled_mm(shape, device)}, device)


@torch.inference_mode()
def _vendor(shape: Shape, device: torch.device) -> _Found:
    a, b = with_row_scales(*normal_inputs(shape, device, 0))
    call, setting = partial(fp8kit.gemm, a, b), partial(fp8kit.use_backend, "vendor")
    try:
        with setting():
            call()  # the library's trial, on which the plan depends
            plan = fp8kit.explain(a, b)
        refusal = "" if plan.backend == "vendor" else plan.reason
    except ValueError as error:
        refusal = str(error)
    ours = _Entrant(call, partial(product_error, a=a, b=b), setting=setting, refusal=refusal)
    return _race({"fp8kit vendor gemm": ours, _SCALED_MM: _scaled_mm(shape, device)}, device)


@torch.inference_mode()
def _grouped(shape: Shape, device: torch.device) -> _Found:
    m, n, k = shape
    x, weight = normal_inputs((m, _GROUPS * n, k), device, 0)
    a, b = with_row_scales(x, weight.view(_GROUPS, n, k))
    offsets = torch.arange(1, _GROUPS + 1, device=device, dtype=torch.int32) * m // _GROUPS
    ours = _Entrant(
        partial(fp8kit.grouped_gemm, a, b, offsets),
        partial(grouped.grouped_error, a=a, b=b, offsets=offsets),
    )
    return _race({"fp8kit grouped_gemm": ours, _SCALED_MM: _scaled_mm(shape, device)}, device)


@torch.inference_mode()
def _new_rows(shape: Shape, device: torch.device) -> _Found:
    peer = _scaled_mm(shape, device)
    ours, timed = new_rows.measure(shape, device, None if peer.refusal else peer.call)
    theirs = Measurement(note=peer.refusal) if peer.refusal else peer.checked(timed)
    return {"fp8kit Linear, new rows": ours, _SCALED_MM: theirs}


def _training(shape: Shape, device: torch.device) -> _Found:
    inputs = [*normal_inputs(shape, device, 0), normal_values(shape[:2], device, 1)]
    error_of = partial(training.worst_error, inputs=inputs, offsets=torch.tensor(shape[:1]))

    def entrant(layer: Callable[..., torch.Tensor]) -> _Entrant:
        leaves = [each.detach().requires_grad_() for each in inputs[:2]]
        call = partial(both_passes, partial(layer, *leaves), leaves, inputs[2])
        return _Entrant(call, error_of, TRAINING_BOUND)

    entrants = {
        "fp8kit linear": entrant(fp8kit.linear),
        "bf16 F.linear": entrant(torch.nn.functional.linear),
    }
    return _race(entrants, device, _STEPS_IN_A_ROUND)


def _first_gemm_in_new_process(shape: Shape, device: torch.device) -> _Found:
    command = [sys.executable, "-m", __name__, str(device), *map(str, shape)]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TRITON_CACHE_DIR": cache}
        output = subprocess.check_output(command, env=environment, text=True)
    microseconds, error = json.loads(output)
    return {FIRST_PRODUCT: Measurement(microseconds, error, error <= TOLERANCE)}


def _first_gemm(shape: Shape, device: torch.device) -> tuple[float, float]:
    with fp8kit.use_backend("reference"):  # so that even Triton's import is still to come
        a, b = with_row_scales(*normal_inputs(shape, device, 0))
    a.scale.cpu()  # waits for the device
    start = time.perf_counter()
    result = fp8kit.gemm(a, b)
    result[0].cpu()
    return (time.perf_counter() - start) * 1e6, product_error(result, a, b)


class Case(NamedTuple):
    measure: Callable[[Shape, torch.device], _Found]
    gpu_shapes: tuple[Shape, ...]
    peers: Mapping[str, str]  # of each of our entrants; empty where it has none


_QUANTIZERS = ("fp8kit quantize", *(f"fp8kit {name}_quantize" for name in fused.OPERATIONS))
CASES = {
    "products": Case(
        _products,
        shapes.EAGER_PRODUCTS,
        {"fp8kit gemm": _SCALED_MM, "fp8kit Linear": "bf16 Linear"},
    ),
    "quantize": Case(_quantizers, shapes.EAGER_OPERATORS, dict.fromkeys(_QUANTIZERS, _SCALED_MM)),
    "vendor": Case(_vendor, shapes.EAGER_OPERATORS, {"fp8kit vendor gemm": _SCALED_MM}),
    "grouped": Case(_grouped, shapes.EAGER_OPERATORS, {"fp8kit grouped_gemm": _SCALED_MM}),
    "new-rows": Case(_new_rows, shapes.EAGER_OPERATORS, {"fp8kit Linear, new rows": _SCALED_MM}),
    "training": Case(_training, shapes.EAGER_TRAINING, {"fp8kit linear": "bf16 F.linear"}),
    "first-gemm": Case(_first_gemm_in_new_process, shapes.EAGER_PRODUCTS, {FIRST_PRODUCT: ""}),
}
PAIRS = tuple(Pair(*pair) for case in CASES.values() for pair in case.peers.items() if pair[1])


def describe_method(device: torch.device) -> str:
    return (
        f"wall time of eager calls, median of {_ROUNDS[device.type]} rounds taken in turn; "
        "new-rows is a mean, without the waits for the device; "
        "the first gemm runs once, in a new process with an empty kernel cache"
    )


def measure(case: str, shape: Shape, device: torch.device) -> ShapeResult:
    return ShapeResult(shape, CASES[case].measure(shape, device), case, eager=True)


if __name__ == "__main__":
    print(json.dumps(_first_gemm(tuple(map(int, sys.argv[2:])), torch.device(sys.argv[1]))))
