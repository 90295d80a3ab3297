"""fp8kit tune."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer

from fp8kit.bench.harness.shapes import Shape, parse_shape, shape_text
from fp8kit.bench.harness.timing import describe_method
from fp8kit.bench.suites.attention import AXES, parse_sizes
from fp8kit.bench.tune.calls import Workload, tune_call
from fp8kit.bench.tune.contest import Contest
from fp8kit.bench.tune.dense import Layer, tune_gemm
from fp8kit.bench.tune.workloads import attention_workload, experts_workload, grouped_workload
from fp8kit.cli.info import describe_device
from fp8kit.cli.options import FORMATS, DeviceOption, JsonFlag, checked_choice, chosen_device
from fp8kit.cli.output import fail, print_json, report_console, table, with_progress
from fp8kit.devices import architecture_of, fp8_dtype
from fp8kit.formats import dtype_name
from fp8kit.ops.attention.checks import check_head_size
from fp8kit.plans.attention import padded_size
from fp8kit.plans.selection import current_preference
from fp8kit.plans.tuning import Tuning, choice_of
from fp8kit.plans.tuning_file import read_tuning, tuning_path, write_tuning
from fp8kit.recipes import RECIPES

_PLEASE_REPORT = "Please report this, with the output of fp8kit check."
_ACTIVATIONS = {dtype_name(dtype): dtype for dtype in (torch.bfloat16, torch.float16)}


class _Job(NamedTuple):
    name: str
    contests: Callable[[], Iterator[Contest]]


def _shapes(axes: str, meaning: str) -> Any:
    return typer.Option(metavar="x".join(axes), help=f"{meaning} May be repeated.")


def tune(
    shape: Annotated[list[str] | None, _shapes("MNK", "A product.")] = None,
    recipe: Annotated[str, typer.Option(help=", ".join(RECIPES))] = "rowwise",
    format_name: Annotated[
        str | None,
        typer.Option("--format", help=f"{', '.join(FORMATS)}; default: the card's own."),
    ] = None,
    activations: Annotated[
        str, typer.Option(help=f"For weight_only and experts: {', '.join(_ACTIVATIONS)}.")
    ] = "bfloat16",
    preshuffled: Annotated[
        bool, typer.Option("--preshuffled", help="The weights are preshuffled.")
    ] = False,
    device: DeviceOption = None,
    as_json: JsonFlag = False,
    grouped: Annotated[
        list[str] | None, _shapes("EMNK", "A grouped product; M counts the rows of all E groups.")
    ] = None,
    experts: Annotated[
        list[str] | None,
        _shapes("TEKHI", "A layer of experts: tokens, experts, top k, hidden and inner size."),
    ] = None,
    attention: Annotated[
        list[str] | None,
        _shapes(AXES, "A causal prompt: sequences, heads of queries and keys, tokens, head size."),
    ] = None,
    decode: Annotated[
        list[str] | None, _shapes(AXES, "A step over a paged cache, with the same sizes.")
    ] = None,
) -> None:
    """Time the plans for your shapes, and store the fastest.

    Processes that start later use them. FP8KIT_TUNING names another file than the usual one.
    """
    card = chosen_device(device)
    own = dtype_name(fp8_dtype(card))
    dtype = FORMATS[
        checked_choice("--format", own if format_name is None else format_name, FORMATS)
    ]
    input_dtype = _ACTIVATIONS[checked_choice("--activations", activations, _ACTIVATIONS)]
    layer = Layer(
        RECIPES[checked_choice("--recipe", recipe, RECIPES)], dtype, input_dtype, preshuffled
    )
    jobs = [
        *_product_jobs(shape or (), grouped or (), experts or (), layer, card),
        *_attention_jobs("causal", attention or (), card),
        *_attention_jobs("decode", decode or (), card),
    ]
    if not jobs:
        raise ValueError("tune needs one of --shape, --grouped, --experts, --attention, --decode.")
    architecture = architecture_of(card)
    if not architecture.gpu:
        raise ValueError("tune needs a GPU; the CPU has no plans to choose from.")
    if current_preference().backend == "reference":
        raise ValueError("tune needs plans to choose from, and the reference backend has none.")
    path = tuning_path(architecture)
    _stored(path, card)  # a bad file should stop this before any time is spent

    results = []
    for job in with_progress(jobs, "Timing"):
        for contest in job.contests():
            if contest.winner is None:
                fail(f"every plan gave a wrong result on {job.name}. {_PLEASE_REPORT}")
            choices = {**_stored(path, card).choices, contest.subject: choice_of(contest.winner)}
            write_tuning(path, architecture, Tuning(choices))
            results.append(_describe(job, contest))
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
    if wrong := [f"{plan} on {each['call']}" for each in results for plan in each["wrong"]]:
        fail(f"{wrong[0]} gave a wrong result, so another plan is stored. {_PLEASE_REPORT}")


def _product_jobs(
    dense: Iterable[str],
    grouped: Iterable[str],
    experts: Iterable[str],
    layer: Layer,
    device: torch.device,
) -> Iterator[_Job]:
    for shape in dict.fromkeys(parse_shape(text, "MNK") for text in dense):
        yield _Job(shape_text(shape), partial(tune_gemm, shape, layer, device))
    for shape in dict.fromkeys(parse_shape(text, "EMNK") for text in grouped):
        yield _whole_call([shape], partial(grouped_workload, shape, layer), device)
    for shape in dict.fromkeys(parse_shape(text, "TEKHI") for text in experts):
        if shape[2] > shape[1]:
            raise ValueError(f"--experts needs K at most E; got {shape_text(shape)}.")
        yield _whole_call([shape], partial(experts_workload, shape, layer), device)


def _attention_jobs(case: str, texts: Iterable[str], device: torch.device) -> Iterator[_Job]:
    """One for each set of shapes that share a plan."""
    sharing: defaultdict[tuple[int, int], list[Shape]] = defaultdict(list)
    for shape in dict.fromkeys(map(parse_sizes, texts)):
        _, heads, key_heads, _, size = shape
        check_head_size("a shape", size)
        sharing[heads // key_heads if case == "decode" else 0, padded_size(size)].append(shape)
    for shapes in sharing.values():
        yield _whole_call(shapes, partial(attention_workload, case, shapes), device)


def _whole_call(
    shapes: list[Shape], workload: Callable[[torch.device], Workload], device: torch.device
) -> _Job:
    return _Job(" + ".join(map(shape_text, shapes)), lambda: tune_call(workload(device), device))


def _stored(path: Path, device: torch.device) -> Tuning:
    try:
        return read_tuning(path, architecture_of(device)) if path.exists() else Tuning()
    except ValueError as error:
        raise ValueError(f"{error} Move it away, or name another with FP8KIT_TUNING.") from None


def _describe(job: _Job, contest: Contest) -> dict[str, Any]:
    return {
        "call": job.name,
        "operator": contest.subject.operator,
        "shape": contest.subject.problem[:3],
        "default": contest.default.summary,
        "winner": contest.winner and contest.winner.summary,
        "wrong": [plan.summary for plan in contest.wrong],
        "microseconds": {plan.summary: time for plan, time in contest.microseconds.items()},
    }


def _print(report: dict[str, Any]) -> None:
    rows = table("shape", "operator", "plans", "untuned", "tuned", "plan")
    for each in report["results"]:
        times = each["microseconds"]
        rows.add_row(
            each["call"],
            each["operator"],
            str(len(times)),
            "WRONG" if each["default"] in each["wrong"] else f"{times[each['default']]:.1f}",
            f"{times[each['winner']]:.1f}",
            each["winner"],
        )
    console = report_console()
    console.print(f"{report['device']['name']}: microseconds a call; {report['method']}.")
    console.print(rows)
    console.print(f"Stored in {report['file']}")
