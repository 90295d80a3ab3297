"""fp8kit bench moe."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Annotated

import torch
import typer

from fp8kit.bench.harness.results import Pair, ShapeResult
from fp8kit.bench.harness.results import compare as compare_entrants
from fp8kit.bench.harness.shapes import shape_text
from fp8kit.bench.harness.timing import ROUNDS, describe_method
from fp8kit.bench.suites import moe
from fp8kit.cli.bench_run import CompareOption, NoiseOption, Run
from fp8kit.cli.bench_tables import ratio_table, time_cell
from fp8kit.cli.options import JsonFlag, checked_choice
from fp8kit.cli.output import print_progress, report_console, table
from fp8kit.recipes import RECIPES


def bench_moe(
    case: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"{' or '.join(moe.PEERS)}. Default: both."),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="ExKxHxI",
            help=f"Experts, top k, hidden and inner size, or {', '.join(moe.MODELS)}; "
            "may be repeated.",
        ),
    ] = None,
    tokens: Annotated[
        list[int] | None,
        typer.Option(min=1, metavar="COUNT", help="A count of your own; may be repeated."),
    ] = None,
    recipe: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            help=f"{', '.join(RECIPES)}; may be repeated. Default: blockwise, and for train "
            "rowwise too.",
        ),
    ] = None,
    skewed: Annotated[
        bool, typer.Option("--skewed", help="A fifth of the experts get four fifths of the tokens.")
    ] = False,
    as_json: JsonFlag = False,
    compare: CompareOption = None,
    noise: NoiseOption = None,
) -> None:
    """A whole layer of experts, beside bf16.

    frozen is the forward pass on quantised weights, and train both eager passes, beside bf16 under
    torch.compile. It runs three models' layers on a GPU. On a CPU it runs a small one, and nothing
    is compiled.
    """
    run = Run("moe", as_json, compare, noise)
    on_gpu = run.device.type == "cuda"
    cases = moe.chosen_cases(
        [checked_choice("--case", each, moe.PEERS) for each in case or ()],
        [moe.parse_sizes(text) for text in shape or ()],
        tokens or (),
        [checked_choice("--recipe", each, RECIPES) for each in recipe or ()],
        skewed,
        on_gpu,
    )
    pairs = list(dict.fromkeys(pair for each in cases for pair in each.pairs))
    run.check_comparable({pair.ours for pair in pairs}, [(each.name, each.shape) for each in cases])

    results = list(_measure(cases, run.device))
    method = describe_method(run.device)
    if on_gpu:
        method += f"; for train, wall time, median of {ROUNDS} rounds taken in turn"
    if not as_json:
        _print(f"{run.card['name']}: microseconds a call; {method}.", results, pairs)
    run.report(
        results,
        method,
        comparisons=[asdict(each) for each in compare_entrants(results, pairs)],
        scratch_ratios=[
            {name: moe.scratch_ratio(result, name) for name in result.entrants}
            for result in results
        ],
    )
    run.judge(results)


def _measure(cases: Sequence[moe.Case], device: torch.device) -> Iterator[ShapeResult]:
    """Compiling takes a while, so each case is reported as it ends."""
    for sizes, own_cases in itertools.groupby(cases, lambda each: each.sizes):
        experts = moe.Experts(sizes, device)
        for case in own_cases:
            start = time.perf_counter()
            result = experts.measure(case)
            seconds = time.perf_counter() - start
            times = "; ".join(f"{name} {_cell(result, name)}" for name in result.entrants)
            print_progress(f"{case.name} {shape_text(case.shape)}, after {seconds:.0f} s: {times}")
            yield result
        del experts  # before the next layer's weights are made


def _print(title: str, results: Sequence[ShapeResult], pairs: Sequence[Pair]) -> None:
    console = report_console(width_in_a_pipe=160)
    console.print(title)
    for case in dict.fromkeys(result.case for result in results):
        own = [result for result in results if result.case == case]
        *ours, peer = names = list(own[0].entrants)
        floor = ["H100's floor"] * (own[0].floor is not None)
        rows = table(f"{case}: ExKxHxI", "tokens", *names, "speed", *floor, numeric=True)
        for result in own:
            speedups = [result.speedup(name, peer) for name in ours]
            rows.add_row(
                shape_text(result.shape[1:]),
                str(result.shape[0]),
                *[_cell(result, name) for name in names],
                ", ".join("none" if each is None else f"{each:.2f}x" for each in speedups),
                *[f"{result.floor:.1f}" for _ in floor],
            )
        console.print(rows)
    console.print(ratio_table(results, pairs))
    console.print(
        "Scratch is a multiple of one bf16 result for each routed token.",
        "Each timed result was checked against float64. --json has errors and reasons.",
        sep="\n",
    )


def _cell(result: ShapeResult, name: str) -> str:
    cell = time_cell(replace(result.entrants[name], spare_bytes=None))
    scratch = moe.scratch_ratio(result, name)
    return cell if scratch is None else f"{cell} (scratch {scratch:.2f})"
