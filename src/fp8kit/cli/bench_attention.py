"""fp8kit bench attention."""

from __future__ import annotations

from dataclasses import asdict
from typing import Annotated

import typer

from fp8kit.bench.harness.results import compare as compare_entrants
from fp8kit.bench.harness.timing import describe_method
from fp8kit.bench.suites import attention
from fp8kit.cli.bench_run import CompareOption, NoiseOption, Run
from fp8kit.cli.bench_tables import ratio_table, time_cell
from fp8kit.cli.options import JsonFlag
from fp8kit.cli.output import report_console, table, with_progress


def bench_attention(
    case: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help=f"{', '.join(attention.STANDARD_SHAPES)}; may be repeated."
        ),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="BxHxGxTxD", help="A shape of your own; may be repeated."),
    ] = None,
    as_json: JsonFlag = False,
    compare: CompareOption = None,
    noise: NoiseOption = None,
) -> None:
    """Attention over prompts and a paged cache, beside bf16.

    Each of B sequences has T keys, in G heads of size D, which H heads of queries read. A prompt
    has T queries, and its time includes quantising. decode has one, and pages of 64. short and
    wide are causal, with few keys and with heads of 256, and in window a query sees 128 keys.
    """
    run = Run("attention", as_json, compare, noise)
    defaults = attention.STANDARD_SHAPES if run.device.type == "cuda" else attention.SMALL_SHAPES
    if unknown := [each for each in case or () if each not in defaults]:
        raise ValueError(f"--case must be one of {', '.join(defaults)}; got {unknown[0]!r}.")
    own = [attention.parse_sizes(text) for text in shape or ()]
    chosen = [(name, each) for name in case or defaults for each in own or defaults[name]]
    run.check_comparable({attention.our_entrant(name) for name, _ in chosen}, chosen)
    results = [attention.measure(*each, run.device) for each in with_progress(chosen, "Timing")]
    method = describe_method(run.device)
    if not as_json:
        times = table("case", *attention.AXES, "fp8kit", "bf16", numeric=True)
        for each in results:
            times.add_row(each.case, *map(str, each.shape), *map(time_cell, each.entrants.values()))
        console = report_console()
        console.print(f"{run.card['name']}: microseconds a call; {method}.")
        console.print(times, ratio_table(results, attention.PAIRS))
        console.print("Each timed result was checked against float64. --json has the errors.")
    comparisons = [asdict(each) for each in compare_entrants(results, attention.PAIRS)]
    run.report(results, method, comparisons=comparisons)
    run.judge(results)
