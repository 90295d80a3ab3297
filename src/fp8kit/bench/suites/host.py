"""`fp8kit bench host`: what an eager call costs the host, and the wait for the first product."""

from __future__ import annotations

import functools
import json
import os
import subprocess
import sys
import tempfile
import time

import torch

from fp8kit.bench.harness.gemm_race import (
    TOLERANCE,
    normal_inputs,
    product_error,
    refusal_of,
    with_row_scales,
)
from fp8kit.bench.harness.results import FIRST_PRODUCT, Measurement, Pair, ShapeResult
from fp8kit.bench.harness.shapes import Shape
from fp8kit.bench.harness.timing import ROUNDS, race
from fp8kit.nn import Linear
from fp8kit.ops.gemm.dense import gemm
from fp8kit.plans.selection import use_backend

_CALLS_IN_A_ROUND = {"cuda": 200, "cpu": 1}
PAIRS = (Pair("fp8kit gemm", "torch row"), Pair("fp8kit Linear", "bf16 Linear"))
METHOD = (
    f"wall time of eager calls, median of {ROUNDS} rounds; "
    "the first gemm runs once, in a new process with an empty kernel cache"
)


@torch.inference_mode()
def measure(shape: Shape, device: torch.device) -> ShapeResult:
    """At a small M, since the wall clock shows the host only while the device keeps up."""
    x, weight = normal_inputs(shape, device, 0)
    a, b = with_row_scales(x, weight)
    wide = torch.nn.Linear(shape[2], shape[1], bias=False, device=device, dtype=weight.dtype)
    wide.weight.copy_(weight)
    b_by_column = b.mT
    calls = {
        "fp8kit gemm": functools.partial(gemm, a, b),
        "torch row": functools.partial(
            torch._scaled_mm, a.data, b_by_column.data, a.scale, b_by_column.scale,
            out_dtype=torch.bfloat16,
        ),
        "fp8kit Linear": functools.partial(Linear.from_float(wide).requires_grad_(False), x),
        "bf16 Linear": functools.partial(wide, x),
    }  # fmt: skip
    found = {}
    if refusal := refusal_of(calls["torch row"]):
        found["torch row"] = Measurement(note=refusal)
        del calls["torch row"]
    rounds = {name: [call] * _CALLS_IN_A_ROUND[device.type] for name, call in calls.items()}
    for name, (microseconds, result) in race(rounds, device, graphs=False).items():
        operands = (x, weight) if name == "bf16 Linear" else (a, b)
        found[name] = _checked(microseconds, product_error(result, *operands))
    found[FIRST_PRODUCT] = _first_product_in_new_process(shape, device)
    return ShapeResult(shape, found, eager=True)


def _checked(microseconds: float, error: float) -> Measurement:
    return Measurement(microseconds, error, error <= TOLERANCE)


def _first_product_in_new_process(shape: Shape, device: torch.device) -> Measurement:
    command = [sys.executable, "-m", __name__, str(device), *map(str, shape)]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"TRITON_CACHE_DIR": cache}
        output = subprocess.check_output(command, env=environment, text=True)
    return _checked(*json.loads(output))


def _first_product(shape: Shape, device: torch.device) -> tuple[float, float]:
    with use_backend("reference"):  # so that even Triton's import is still to come
        a, b = with_row_scales(*normal_inputs(shape, device, 0))
    a.scale.cpu()  # waits for the device
    start = time.perf_counter()
    result = gemm(a, b)
    result[0].cpu()
    return (time.perf_counter() - start) * 1e6, product_error(result, a, b)


if __name__ == "__main__":
    print(json.dumps(_first_product(tuple(map(int, sys.argv[2:])), torch.device(sys.argv[1]))))
