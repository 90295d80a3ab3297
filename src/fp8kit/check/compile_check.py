"""`fp8kit check --target`: compile every kernel and plan for a card, and inspect the result."""

from __future__ import annotations

import functools
import multiprocessing
import os
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch

from fp8kit.check.assembly import KernelFacts, inspect_kernel
from fp8kit.check.cases.case import Case
from fp8kit.check.cases.kernels import kernel_cases
from fp8kit.check.device_check import describe_error
from fp8kit.check.expectations import (
    instruction_faults,
    product_faults,
    quantizer_faults,
    resource_faults,
)
from fp8kit.check.stand_in import Launch, pretend_to_be
from fp8kit.devices import Architecture

_MOST_WORKERS = 8


@dataclass(frozen=True)
class Compiled:
    case: str
    plan: str  # empty for a kernel that is no product
    facts: KernelFacts | None  # None if it did not compile
    faults: tuple[str, ...]
    element_instructions: float | None = None  # vector ones, in AMD's rowwise quantiser

    @property
    def label(self) -> str:
        return f"{self.case} ({self.plan})" if self.plan else self.case


def compile_cases(architecture: Architecture, indices: list[int]) -> Iterator[list[Compiled]]:
    """For each of these `kernel_cases`: its product, and the kernels that are new in it."""
    seen: set[str] = set()
    workers = min(_MOST_WORKERS, os.cpu_count() or 1)
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    try:
        for found in pool.map(functools.partial(_compile_case, architecture), indices):
            yield [each for key, each in found.items() if each.plan or key not in seen]
            seen.update(found)
    finally:
        pool.shutdown(cancel_futures=True)


@functools.cache
def _start_worker(architecture: Architecture) -> tuple[list[Case], list[Launch]]:
    torch.set_num_threads(1)
    os.environ.pop("FP8KIT_BACKEND", None)
    launches: list[Launch] = []
    pretend_to_be(architecture, launches.append)
    return list(kernel_cases(architecture)), launches


def _compile_case(architecture: Architecture, index: int) -> dict[str, Compiled]:
    cases, launches = _start_worker(architecture)
    case, found = cases[index], {}
    name, summary = f"{case.operator}: {case.name}", case.plan.summary if case.plan else ""
    launches.clear()
    try:
        case.run(torch.device("cpu"))
    except (
        Exception
    ) as error:  # a compiler's errors have many types, and each belongs in the report
        return {name: Compiled(name, summary, None, (describe_error(error),))}
    for kernel, _, _ in launches:
        facts, plan = inspect_kernel(kernel), ""
        faults = list(resource_faults(facts, architecture))
        if case.plan and case.problem and facts.name.endswith(("_gemm", "_convolve")):
            faults += product_faults(facts, architecture, case.plan, case.problem)
            plan = summary
        elif case.plan and facts.name.endswith(("_logits", "_attend", "_attention")):
            faults += instruction_faults(facts, architecture, case.plan)
            plan = summary
        cost = None
        if case.row_length and architecture.is_amd:
            threads = kernel.metadata.num_warps * kernel.metadata.warp_size
            cost = facts.vector_instructions * threads / case.row_length
            faults += quantizer_faults(cost, architecture)
        found[kernel.hash] = Compiled(name, plan, facts, tuple(faults), cost)
    return found
