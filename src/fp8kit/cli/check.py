"""fp8kit check."""

from __future__ import annotations

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

import torch
import typer

from fp8kit.backends import check_triton
from fp8kit.backends.vendor import vendor_trial
from fp8kit.bench.harness.timing import describe_method
from fp8kit.bench.suites import first_look
from fp8kit.check.cases.case import Case
from fp8kit.check.cases.kernels import kernel_cases
from fp8kit.check.device_check import Outcome, cases_for, run_case
from fp8kit.cli.bench_run import fail_if_wrong
from fp8kit.cli.bench_tables import print_times
from fp8kit.cli.info import describe_device, describe_versions, versions
from fp8kit.cli.options import DeviceOption, JsonFlag, chosen_device
from fp8kit.cli.output import fail, print_json, report_console, table, with_progress
from fp8kit.devices import Architecture, architecture_of, known_gpu
from fp8kit.plans.selection import current_preference
from fp8kit.plans.tuning_file import tuning_for, tuning_path
from fp8kit.plans.vendor import VENDOR_CALLS

if TYPE_CHECKING:
    from fp8kit.check.compile_check import Compiled


def check(
    target: Annotated[
        str | None, typer.Option(help="Only compile, for a card such as gfx942. Needs no GPU.")
    ] = None,
    device: DeviceOption = None,
    only: Annotated[
        str, typer.Option(metavar="REGEX", help="Run just the cases whose name or plan matches.")
    ] = "",
    as_json: JsonFlag = False,
    speed: Annotated[
        bool, typer.Option("--speed", help="Also time products, beside the vendor's and bf16.")
    ] = False,
) -> None:
    """Run every operator on your card against float64.

    With --target it compiles and inspects the kernels instead. The output suits a bug report, and
    the exit status is 1 if anything fails.
    """
    if target is None:
        _check_device(chosen_device(device), only, as_json, speed)
    elif speed:
        raise ValueError("--target runs nothing, so it cannot take --speed.")
    elif device is None:
        _check_target(known_gpu(target), only, as_json)
    else:
        raise ValueError("--target compiles without a device; give it or --device, not both.")


def _matching(cases: Iterable[Case], only: str) -> dict[int, Case]:
    try:
        found = {index: case for index, case in enumerate(cases) if re.search(only, case.label)}
    except re.error as error:
        raise ValueError(f"--only must be a regular expression; got {only!r}: {error}.") from None
    if not found:
        raise ValueError(f"--only must match a case, as 'gemm: row scales' may; got {only!r}.")
    return found


def _check_device(device: torch.device, only: str, as_json: bool, speed: bool) -> None:
    architecture, forced = architecture_of(device), current_preference().backend
    if architecture.gpu or forced not in (None, "reference"):
        check_triton()
    cases = list(_matching(cases_for(device), only).values())
    outcomes = [run_case(case, device) for case in with_progress(cases, "Checking")]
    failed = [each for each in outcomes if each.fault]
    report: dict[str, Any] = {
        "device": describe_device(device),
        "versions": versions(),
        "forced_backend": forced,
        "tuning_file": str(tuning_path(architecture)) if tuning_for(architecture).choices else None,
        "vendor": _describe_vendor(device) if architecture.fp8_units else None,
        "conversion_fault": _conversion_fault(device),
        "cases": [asdict(each) for each in outcomes],
        "passed": not failed,
    }
    if not as_json:  # first, so that a card which dies under load has still been reported
        _print_device_report(report, outcomes)
    times = first_look.measure(device) if speed else []
    if as_json:
        passed = not failed and not any(each.wrong_entrants() for each in times)
        print_json(report | {"passed": passed, "speed": [asdict(each) for each in times]})
    elif times:
        title = f"Microseconds a product; {describe_method(device)}."
        print_times(title, times, first_look.PAIRS, "MNK", False)
    if failed:
        fail(f"{len(failed)} of {len(outcomes)} cases failed.")
    fail_if_wrong(times)


def _conversion_fault(device: torch.device) -> str | None:
    """Empty if an AMD card's own conversions passed, and None where there are none to try."""
    if not architecture_of(device).is_amd:
        return None
    from fp8kit.backends.portable.parts import converters  # imports Triton

    return converters.conversion_fault(device) if converters.can_try(device) else None


def _describe_vendor(device: torch.device) -> dict[str, Any]:
    trial = vendor_trial(device)
    assert trial is not None
    faults = {str(call): fault for call, fault in trial.faults.items()}
    return {"library": trial.library, "kinds": len(VENDOR_CALLS), "unused_kinds": faults}


def _print_device_report(report: dict[str, Any], outcomes: list[Outcome]) -> None:
    console, card = report_console(), report["device"]
    console.print(f"{card['name']} ({card['architecture']}), formats {', '.join(card['formats'])}")
    console.print(describe_versions())
    for label in ("forced_backend", "tuning_file"):
        if report[label]:
            console.print(f"{label.replace('_', ' ').capitalize()}: {report[label]}")
    if vendor := report["vendor"]:
        trusted = vendor["kinds"] - len(vendor["unused_kinds"])
        console.print(
            f"{vendor['library']} passed for {trusted} of {vendor['kinds']} kinds of call."
        )
        for call, fault in vendor["unused_kinds"].items():
            console.print(f"  Not used for {call}: it {fault}")
    if (fault := report["conversion_fault"]) is not None:
        verdict = f"are not used: {fault}" if fault else "passed on every code and tie"
        console.print(f"The card's FP8 conversions {verdict}.")

    by_operator = defaultdict(list)
    for outcome in outcomes:
        by_operator[outcome.operator].append(outcome)
    rows = table("operator", "cases", "failed", "worst error", "bound", numeric=True)
    for operator, group in by_operator.items():
        rows.add_row(
            operator,
            str(len(group)),
            str(sum(bool(each.fault) for each in group)),
            f"{max(each.error or 0 for each in group):.2g}",
            f"{max(each.bound for each in group):.3g}",
        )
    console.print(rows)
    for each in outcomes:
        if each.fault:
            plan = f" ({each.plan})" if each.plan else ""
            console.print(f"FAILED {each.operator}: {each.case}{plan}: {each.fault}")
    if report["passed"]:
        console.print(f"All {len(outcomes)} cases agree with float64.")


def _check_target(architecture: Architecture, only: str, as_json: bool) -> None:
    indices = list(_matching(kernel_cases(architecture), only))
    os.environ.pop("TRITON_INTERPRET", None)  # the workers inherit this environment
    check_triton()
    from fp8kit.check.compile_check import compile_cases  # imports Triton

    groups = with_progress(compile_cases(architecture, indices), "Compiling", len(indices))
    kernels = [each for group in groups for each in group]
    failed = [each for each in kernels if each.faults]
    if as_json:
        print_json(
            {
                "target": architecture.name,
                "versions": versions(),
                "kernels": [asdict(each) for each in kernels],
                "passed": not failed,
            }
        )
    else:
        _print_target_report(architecture, kernels)
    if failed:
        first = failed[0]
        fail(f"{len(failed)} of {len(kernels)} kernels failed. {first.label}: {first.faults[0]}")


def _print_target_report(architecture: Architecture, kernels: list[Compiled]) -> None:
    rows = table(
        "case", "kernel", "matrix instruction", "registers", "spills", "shared KiB", "loop ratio"
    )
    for each in kernels:
        if facts := each.facts:
            rows.add_row(
                each.case,
                each.plan.partition(", ")[2] or facts.name.lstrip("_"),
                " ".join(facts.matrix_instructions),
                str(facts.registers),
                str(facts.spilled_bytes),
                f"{facts.shared_bytes / 1024:.0f}",
                f"{facts.loop_length / facts.loop_products:.1f}" if facts.loop_products else "",
            )
    console = report_console(width_in_a_pipe=200)
    console.print(f"Compiled for {architecture.name}, not run. {describe_versions()}")
    console.print(rows)
    console.print("Spills are bytes. The loop ratio is instructions for each matrix instruction.")
    for each in kernels:
        if cost := each.element_instructions:
            console.print(f"{each.case}: {cost:.1f} vector instructions for each element.")
    for each in kernels:
        for fault in each.faults:
            console.print(f"FAILED {each.label}: {fault}")
    if not any(each.faults for each in kernels):
        console.print(f"All {len(kernels)} kernels pass.")
