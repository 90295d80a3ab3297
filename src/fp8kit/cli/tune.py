"""fp8kit tune."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from fp8kit.bench.harness.shapes import parse_shape
from fp8kit.bench.harness.timing import describe_method
from fp8kit.bench.tune import Contest, Layer, time_plans
from fp8kit.cli.info import describe_device
from fp8kit.cli.options import FORMATS, DeviceOption, JsonFlag, checked_choice, chosen_device
from fp8kit.cli.output import fail, print_json, report_console, table, with_progress
from fp8kit.devices import architecture_of, fp8_dtype
from fp8kit.formats import dtype_name
from fp8kit.plans.selection import current_preference
from fp8kit.plans.tuning import Tuning, choice_of
from fp8kit.plans.tuning_file import read_tuning, tuning_path, write_tuning
from fp8kit.recipes import RECIPES, checked_recipe

_PLEASE_REPORT = "Please report this, with the output of fp8kit check."
_ACTIVATIONS = {dtype_name(dtype): dtype for dtype in (torch.bfloat16, torch.float16)}


def tune(
    shape: Annotated[list[str], typer.Option(metavar="MxNxK", help="A product; may be repeated.")],
    recipe: Annotated[str, typer.Option(help=", ".join(RECIPES))] = "rowwise",
    format_name: Annotated[
        str | None,
        typer.Option("--format", help=f"{', '.join(FORMATS)}; default: the card's own."),
    ] = None,
    activations: Annotated[
        str, typer.Option(help=f"For weight_only: {', '.join(_ACTIVATIONS)}.")
    ] = "bfloat16",
    preshuffled: Annotated[
        bool, typer.Option("--preshuffled", help="The weights are preshuffled.")
    ] = False,
    device: DeviceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Time the plans for your shapes, and store the fastest.

    Processes that start later use them. FP8KIT_TUNING names another file than the usual one.
    """
    card, shapes = chosen_device(device), [parse_shape(text, "MNK") for text in shape]
    own = dtype_name(fp8_dtype(card))
    dtype = FORMATS[
        checked_choice("--format", own if format_name is None else format_name, FORMATS)
    ]
    input_dtype = _ACTIVATIONS[checked_choice("--activations", activations, _ACTIVATIONS)]
    layer = Layer(checked_recipe(recipe), dtype, input_dtype, preshuffled)
    architecture = architecture_of(card)
    if not architecture.gpu:
        raise ValueError("tune needs a GPU; the CPU has no plans to choose from.")
    if current_preference().backend == "reference":
        raise ValueError("tune needs plans to choose from, and the reference backend has none.")
    path = tuning_path(architecture)
    _stored(path, card)  # a bad file should stop this before any time is spent

    results = []
    for each in with_progress(list(dict.fromkeys(shapes)), "Timing"):
        contest = time_plans(each, layer, card)
        if contest.winner is None:
            fail(f"every plan gave a wrong result on {each}. {_PLEASE_REPORT}")
        choices = {**_stored(path, card).choices, contest.problem: choice_of(contest.winner)}
        write_tuning(path, architecture, Tuning(choices))
        results.append(_describe(contest))
    report = {
        "device": describe_device(card),
        "method": describe_method(card),
        "file": str(path),
        "results": results,
    }
    if as_json:
        print_json(report)
    else:
        _print(report)
    if wrong := [f"{plan} on {each['shape']}" for each in results for plan in each["wrong"]]:
        fail(f"{wrong[0]} gave a wrong result, so another plan is stored. {_PLEASE_REPORT}")


def _stored(path: Path, device: torch.device) -> Tuning:
    try:
        return read_tuning(path, architecture_of(device)) if path.exists() else Tuning()
    except ValueError as error:
        raise ValueError(f"{error} Move it away, or name another with FP8KIT_TUNING.") from None


def _describe(contest: Contest) -> dict[str, Any]:
    return {
        "shape": contest.problem[:3],
        "default": contest.default.summary,
        "winner": contest.winner and contest.winner.summary,
        "wrong": [plan.summary for plan in contest.wrong],
        "microseconds": {plan.summary: time for plan, time in contest.microseconds.items()},
    }


def _print(report: dict[str, Any]) -> None:
    rows = table("shape", "plans", "untuned", "tuned", "plan")
    for each in report["results"]:
        times = each["microseconds"]
        rows.add_row(
            "x".join(map(str, each["shape"])),
            str(len(times)),
            "WRONG" if each["default"] in each["wrong"] else f"{times[each['default']]:.1f}",
            f"{times[each['winner']]:.1f}",
            each["winner"],
        )
    console = report_console()
    console.print(f"{report['device']['name']}: microseconds a call; {report['method']}.")
    console.print(rows)
    console.print(f"Stored in {report['file']}")
