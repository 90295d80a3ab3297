"""`fp8kit check`: run every case on a device."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fp8kit.check.cases.attention import attention_cases
from fp8kit.check.cases.case import Case, quantizer_cases
from fp8kit.check.cases.convolution import convolution_cases
from fp8kit.check.cases.defaults import user_cases
from fp8kit.check.cases.epilogue import epilogue_cases
from fp8kit.check.cases.kernels import kernel_cases
from fp8kit.check.cases.logits import logits_cases
from fp8kit.check.cases.moe_layers import moe_layer_cases
from fp8kit.check.cases.training import training_cases
from fp8kit.devices import architecture_of, fp8_dtype
from fp8kit.runtime.cards import on_device


@dataclass(frozen=True)
class Outcome:
    operator: str
    case: str
    plan: str
    error: float | None  # None if the case raised
    bound: float
    fault: str  # empty if it passed


def cases_for(device: torch.device) -> list[Case]:
    architecture = architecture_of(device)
    if architecture.gpu:
        first = list(kernel_cases(architecture))
    else:
        first = [*quantizer_cases(fp8_dtype(device)), *logits_cases(architecture)]
        first += attention_cases(architecture)
        first += [*convolution_cases(architecture), *epilogue_cases(architecture)]
    return [*first, *user_cases(architecture.gpu), *training_cases(), *moe_layer_cases()]


def run_case(case: Case, device: torch.device) -> Outcome:
    error, fault, plan = None, "", case.plan
    try:
        with on_device(device):  # cases launch their plans themselves
            error = case.run(device)
        if case.explain is not None:
            plan = case.explain(device)
        if not error <= case.bound:
            fault = f"error {error:.2g} is above {case.bound:g}"
    except Exception as raised:  # the report must list every case, whatever one of them does
        fault = describe_error(raised)
    return Outcome(case.operator, case.name, plan.summary if plan else "", error, case.bound, fault)


def describe_error(error: BaseException) -> str:
    """Triton wraps an error once for each function that it passes, each time with the source."""
    while error.__cause__ is not None:
        error = error.__cause__
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
