"""The tables that the benchmarks of operators print."""

from __future__ import annotations

from collections.abc import Sequence

from rich.table import Table

from fp8kit.bench.harness.results import Measurement, Pair, ShapeResult, compare
from fp8kit.bench.harness.shapes import shape_text
from fp8kit.cli.output import report_console, table


def print_times(
    title: str,
    results: Sequence[ShapeResult],
    pairs: Sequence[Pair],
    axes: str,
    row_for_each_entrant: bool,
) -> None:
    names = max((result.entrants for result in results), key=len)  # not all take every shape
    if row_for_each_entrant:
        sizes = [shape_text(result.shape) for result in results]
        times = table("x".join(axes), *sizes, numeric=True)
        for name in names:
            times.add_row(name, *[time_cell(result.entrants[name]) for result in results])
    else:
        times = table(*axes, *names, numeric=True)
        for result in results:
            cells = [
                time_cell(result.entrants[name]) if name in result.entrants else ""
                for name in names
            ]
            times.add_row(*map(str, result.shape), *cells)
    console = report_console()
    console.print(title)
    console.print(times, ratio_table(results, pairs))
    for name in names:
        own = [each.entrants[name] for each in results if name in each.entrants]
        shares = [each.outliers for each in own if each.outliers is not None]
        if shares:
            console.print(
                f"{name}: at most {max(shares):.2g} of outputs outside rtol = atol = 0.01."
            )
    console.print("Each timed result was checked against float64. --json has errors and reasons.")


def ratio_table(results: Sequence[ShapeResult], pairs: Sequence[Pair]) -> Table:
    ratios = table(
        "ours",
        "against",
        "for",
        "shapes",
        "geometric mean",
        "without the best",
        "worst",
        "worst shape",
    )
    for each in compare(results, pairs):
        ratios.add_row(
            each.ours,
            each.peer,
            each.rows,
            str(each.shapes),
            f"{each.geometric_mean:.2f}x",
            "" if each.mean_without_best is None else f"{each.mean_without_best:.2f}x",
            f"{each.worst:.2f}x",
            shape_text(each.worst_shape),
        )
    return ratios


def time_cell(measurement: Measurement) -> str:
    if measurement.microseconds is None:
        return "refused"
    if not measurement.correct:
        return "WRONG"
    microseconds, remarks = measurement.microseconds, []
    if measurement.moved_bytes is not None:
        rate = measurement.moved_bytes / microseconds / 1e3
        remarks.append(f"{rate:.3g} GB/s" if rate < 999 else f"{rate / 1e3:.2f} TB/s")
    elif measurement.operations is not None:
        remarks.append(f"{measurement.operations / microseconds / 1e6:.4g} TFLOP/s")
    if measurement.kept_bytes is not None:
        remarks.append(f"keeps {measurement.kept_bytes >> 20} MiB")
    if measurement.spare_bytes:
        remarks.append(f"{measurement.spare_bytes} bytes beyond its result")
    return f"{microseconds:.1f}" + "".join(f" ({remark})" for remark in remarks)


def size_cells(ours: int, peer: int) -> tuple[str, str, str]:
    return f"{ours / 1e6:,.1f} MB", f"{peer / 1e6:,.1f} MB", f"{ours / peer:.3f}"


def rate_cell(found: Measurement) -> str:
    if not found.correct or found.microseconds is None:
        return f"WRONG (error {found.error:.2g})"
    work, unit = found.work
    return f"{found.microseconds / 1e3:.2f} ms ({work / found.microseconds:.0f} {unit})"
