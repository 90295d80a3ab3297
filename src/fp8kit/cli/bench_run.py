"""What all `fp8kit bench` commands share: the JSON report, `--compare` and the exit status."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from fp8kit.bench.harness.regressions import (
    GRAPH_NOISE,
    WALL_NOISE,
    Change,
    OldRun,
    is_judged,
    read_old_run,
)
from fp8kit.bench.harness.results import ShapeResult
from fp8kit.bench.harness.shapes import Shape, shape_text
from fp8kit.cli.info import describe_device, versions
from fp8kit.cli.options import best_device
from fp8kit.cli.output import fail, print_json, report_console, table

CompareOption = Annotated[
    Path | None,
    typer.Option(
        metavar="OLD.json", help="An earlier run's --json. Fails if fp8kit has become slower."
    ),
]
NoiseOption = Annotated[
    float | None,
    typer.Option(
        metavar="PERCENT",
        help=f"The loss of rate that --compare lets pass. Default: {GRAPH_NOISE * 100:.0f}, "
        f"and {WALL_NOISE * 100:.0f} for wall time.",
    ),
]


class Run:
    """One run of a benchmark, from the checks before it to the verdict after it."""

    def __init__(
        self, benchmark: str, as_json: bool, compare: Path | None, noise: float | None
    ) -> None:
        if noise is not None and compare is None:
            raise ValueError("--noise needs --compare.")
        if noise is not None and not 0 <= noise < 100:
            raise ValueError(f"--noise must be a percentage from 0 to under 100; got {noise}.")
        self.benchmark, self.as_json, self.device = benchmark, as_json, best_device()
        self.card = describe_device(self.device)
        self._noise = None if noise is None else noise / 100
        self._old = None if compare is None else read_old_run(compare)

    def check_comparable(self, ours: Collection[str], rows: Collection[tuple[str, Shape]]) -> None:
        if self._old is not None:
            self._old.check_comparable(self.benchmark, self.card["name"], ours, rows)

    def report(self, results: Sequence[ShapeResult], method: str, **summary: Any) -> None:
        """Print the whole report as JSON, or else the changes that follow the command's tables."""
        changes = self._changes(results)
        if self.as_json:
            report = {
                "benchmark": self.benchmark,
                "device": self.card,
                "versions": versions(),
                "method": method,
                "results": [asdict(result) for result in results],
                **summary,
            }
            if self._old is not None:
                report["changes"] = [asdict(change) for change in changes]
            print_json(report)
        elif self._old is not None:
            _print_changes(changes, self._old)

    def judge(self, results: Sequence[ShapeResult]) -> None:
        fail_if_wrong(results)
        _fail_if_slower(self._changes(results))

    def _changes(self, results: Sequence[ShapeResult]) -> list[Change]:
        old = self._old
        if old is None:
            return []
        return [each for result in results for each in old.changes(result, self._noise_of(result))]

    def _noise_of(self, result: ShapeResult) -> float:
        if self._noise is not None:
            return self._noise
        return GRAPH_NOISE if self.device.type == "cuda" and not result.eager else WALL_NOISE


def _print_changes(changes: Sequence[Change], old: OldRun) -> None:
    rows = table("", "entrant", "old rate", "new rate", "unit", "difference", "", numeric=True)
    for each in changes:
        rates = [each.old_rate, each.new_rate]
        if any(rates):
            rows.add_row(
                _label(each),
                each.entrant,
                *["none" if rate is None else _four_digits(rate) for rate in rates],
                each.unit,
                "" if each.difference is None else f"{each.difference:+.1%}",
                _verdict(each),
            )
    console = report_console()
    console.line()
    console.print(f"Against {old.path}. Peers are not judged; they show how the device drifted.")
    for line in old.other_versions(versions()):
        console.print(f"Versions differ: {line}.")
    console.print(rows)


def _four_digits(rate: float) -> str:
    return f"{rate:.0f}" if rate >= 1000 else f"{rate:#.4g}"


def _verdict(change: Change) -> str:
    if change.regression:
        return "REGRESSION"
    if change.difference is None or not is_judged(change.entrant):
        return ""
    return "faster" if change.difference > change.noise else f"within {change.noise * 100:g}%"


def _label(row: Change | ShapeResult) -> str:
    return f"{row.case} {shape_text(row.shape)}".strip()


def fail_if_wrong(results: Sequence[ShapeResult]) -> None:
    for result in results:
        for name, error in result.wrong_entrants().items():
            fail(f"{name} gave a wrong result on {_label(result)}: error {error:.2g}.")


def _fail_if_slower(changes: Sequence[Change]) -> None:
    if slower := [each for each in changes if each.regression]:
        worst = min(slower, key=lambda each: each.difference or 0)
        fail(
            f"{len(slower)} of fp8kit's rates fell by more than the noise. The worst is "
            f"{worst.entrant} on {_label(worst)}: {worst.difference:+.1%}."
        )
