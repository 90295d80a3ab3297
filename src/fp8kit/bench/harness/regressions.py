"""A run beside the JSON report of an earlier one."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fp8kit.bench.harness.results import FIRST_PRODUCT, ShapeResult, is_ours
from fp8kit.bench.harness.shapes import Shape, shape_text
from fp8kit.checkpoints import read_json

# The shares by which rates differ between runs of the same code.
GRAPH_NOISE, WALL_NOISE = 0.10, 0.30


@dataclass(frozen=True)
class Change:
    case: str
    shape: Shape
    entrant: str
    unit: str
    old_rate: float | None  # None if that run has no right result for it
    new_rate: float | None
    difference: float | None  # as a share of the old rate
    noise: float
    regression: bool


def is_judged(entrant: str) -> bool:
    """A peer's speed is not ours to keep, and the first product is timed only once."""
    return is_ours(entrant) and entrant != FIRST_PRODUCT


@dataclass(frozen=True)
class OldRun:
    path: Path
    benchmark: str | None  # early reports do not name it
    card: str
    versions: dict[str, Any]
    microseconds: dict[tuple[str, Shape, str], float]  # by case, shape and entrant

    def check_comparable(
        self, benchmark: str, card: str, ours: Collection[str], rows: Collection[tuple[str, Shape]]
    ) -> None:
        """Raise unless a run of entrants `ours` on these cases and shapes can be judged by it."""
        if self.benchmark not in (None, benchmark):
            raise ValueError(
                f"--compare needs a report of bench {benchmark}; "
                f"{self.path} is of bench {self.benchmark}."
            )
        if self.card != card:
            raise ValueError(
                f"--compare needs a report from this device, {card}; {self.path} is from "
                f"{self.card}. Run the old version here first."
            )
        timed = [key for key in self.microseconds if is_ours(key[2])]
        if not any(name in ours and (case, shape) in rows for case, shape, name in timed):
            names = ", ".join(dict.fromkeys(name for _, _, name in timed)) or "nothing of fp8kit's"
            shapes = ", ".join(dict.fromkeys(shape_text(shape) for _, shape, _ in timed))
            raise ValueError(
                f"--compare needs a report with something in common with this run of bench "
                f"{benchmark}; {self.path} timed {names:.120}{shapes and ' on '}{shapes:.120}."
            )

    def changes(self, result: ShapeResult, noise: float) -> list[Change]:
        return [self._change(result, name, noise) for name in result.entrants]

    def other_versions(self, installed: Mapping[str, str | None]) -> list[str]:
        return [
            f"{package} {old} then, {new} now"
            for package, new in installed.items()
            if (old := self.versions.get(package)) and new and old != new
        ]

    def _change(self, result: ShapeResult, name: str, noise: float) -> Change:
        now = result.entrants[name]
        work, unit = now.work
        before = self.microseconds.get((result.case, result.shape, name))
        old_rate = work / before if before else None
        new_rate = work / now.microseconds if now.correct and now.microseconds else None
        difference = new_rate / old_rate - 1 if old_rate and new_rate else None
        regression = is_judged(name) and difference is not None and difference < -noise
        return Change(
            result.case, result.shape, name, unit, old_rate, new_rate, difference, noise, regression
        )


def read_old_run(path: Path) -> OldRun:
    report = read_json(path)
    try:
        microseconds = {
            (_case(report, result, name), tuple(result["shape"]), name): _checked_time(name, found)
            for result in report["results"]
            for name, found in result["entrants"].items()
            if found["correct"]
        }
        card, versions = str(report["device"]["name"]), dict(report["versions"])
    except (KeyError, TypeError, AttributeError, ValueError, OverflowError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else error
        raise ValueError(
            f"--compare needs what fp8kit bench --json printed, and {path} is not that: {problem}."
        ) from None
    return OldRun(path, report.get("benchmark"), card, versions, microseconds)


def _case(report: Mapping[str, Any], result: Mapping[str, Any], entrant: str) -> str:
    if report.get("benchmark") == "host" and not result.get("case"):  # as version 0.1 wrote it
        return "first-gemm" if entrant == FIRST_PRODUCT else "products"
    return str(result.get("case", ""))


def _checked_time(name: str, found: Mapping[str, Any]) -> float:
    time = found["microseconds"]
    if type(time) not in (int, float) or not 0 < time < math.inf:
        raise ValueError(f"the time of {name} must be a positive number; got {time!r:.40}")
    return float(time)
