"""fp8kit bench host."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from typing import Annotated

import typer

from fp8kit.bench.harness import shapes
from fp8kit.bench.harness.results import Measurement, ShapeResult
from fp8kit.bench.harness.results import compare as compare_entrants
from fp8kit.bench.suites import host
from fp8kit.cli.bench_run import CompareOption, NoiseOption, Run
from fp8kit.cli.bench_tables import time_cell
from fp8kit.cli.options import JsonFlag, checked_choice
from fp8kit.cli.output import report_console, table, with_progress


def bench_host(
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="MxNxK", help="A shape of your own; may be repeated."),
    ] = None,
    case: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help=f"{', '.join(host.CASES)}; may be repeated. Default: all."
        ),
    ] = None,
    as_json: JsonFlag = False,
    compare: CompareOption = None,
    noise: NoiseOption = None,
) -> None:
    """The host's time for eager calls and for the first product.

    Keep M small: where the device takes longer than the host, its time is what shows.
    """
    run = Run("host", as_json, compare, noise)
    names = [checked_choice("--case", each, host.CASES) for each in case or host.CASES]
    given = [shapes.parse_shape(text, "MNK") for text in shape or ()]
    if not given and run.device.type != "cuda":
        given = [shapes.SMALL_PRODUCTS[0]]
    # Each runs once: a second time, new-rows would have seen its counts.
    rows = list(
        dict.fromkeys(
            (name, each) for name in names for each in given or host.CASES[name].gpu_shapes
        )
    )
    run.check_comparable({ours for name in names for ours in host.CASES[name].peers}, rows)

    results = [host.measure(*row, run.device) for row in with_progress(rows, "Timing")]
    method = host.describe_method(run.device)
    if not as_json:
        _print(f"{run.card['name']}: microseconds a call; {method}.", results)
    comparisons = [asdict(each) for each in compare_entrants(results, host.PAIRS)]
    run.report(results, method, comparisons=comparisons)
    run.judge(results)


def _print(title: str, results: Sequence[ShapeResult]) -> None:
    rows = table("case", "MxNxK", "ours", "time", "peer", "its time", "time ratio", numeric=True)
    remarks = []
    for result in results:
        for ours, peer in host.CASES[result.case].peers.items():
            speedup = result.speedup(ours, peer)
            rows.add_row(
                result.case,
                shapes.shape_text(result.shape),
                ours,
                time_cell(result.entrants[ours]),
                peer,
                peer and time_cell(result.entrants[peer]),
                "" if speedup is None else f"{1 / speedup:.2f}",
            )
        remarks += [_remark(name, each) for name, each in result.entrants.items() if each.note]
    console = report_console()
    console.print(title, rows, *dict.fromkeys(remarks), sep="\n")
    console.print(
        "torch row is torch._scaled_mm. Results were checked against float64; --json has errors."
    )


def _remark(name: str, found: Measurement) -> str:
    remark = f"{name}: {found.note.rstrip('.')}."
    if found.grown_bytes is None:
        return remark
    return (
        f"{remark} Over as many more, Python's memory grew by {sum(found.grown_bytes):,} bytes, "
        f"{found.grown_bytes[1]:,} of them in the second half."
    )
