"""What a benchmark found, and the ratios that sum it up."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from fp8kit.bench.harness.shapes import Shape

FIRST_PRODUCT = "fp8kit first gemm"


@dataclass(frozen=True)
class Measurement:
    """One entrant on one shape. One that refused the shape has no time, and says why."""

    microseconds: float | None = None
    error: float | None = None
    correct: bool | None = None
    note: str = ""
    outliers: float | None = None  # the share of outputs outside rtol = atol = 0.01
    kept_bytes: int | None = None  # between the forward and the backward pass
    operations: int | None = None  # useful multiplications and additions in one call
    moved_bytes: int | None = None  # that one call must read or write
    spare_bytes: int | None = None  # allocated beyond the result
    tokens: int | None = None  # that one step of a model takes in
    peak_bytes: int | None = None  # on the device during both passes, with the weights
    grown_bytes: tuple[int, int] | None = None  # of Python's memory, in each half of a long run
    rounds: list[float] | None = None  # microseconds a call in each, to show the host's noise

    @property
    def work(self) -> tuple[float, str]:
        """A number that gives a rate when it is divided by microseconds, and that rate's unit."""
        if self.tokens:
            return self.tokens * 1e6, "tokens/s"
        if self.moved_bytes:
            return self.moved_bytes / 1e3, "GB/s"
        return (self.operations / 1e6, "TFLOP/s") if self.operations else (1e6, "calls/s")


def our_name(recipe: str) -> str:
    return f"fp8kit {recipe}"


def is_ours(entrant: str) -> bool:
    return entrant.startswith("fp8kit")


@dataclass(frozen=True)
class ShapeResult:
    shape: Shape
    entrants: dict[str, Measurement]
    case: str = ""  # where a benchmark runs a shape in several ways
    eager: bool = False  # timed by the wall clock, on a GPU too
    floor: float | None = None  # an estimate of the fewest microseconds that an H100 needs

    def wrong_entrants(self) -> dict[str, float | None]:
        """Those of ours, with their errors."""
        ours = {name: each for name, each in self.entrants.items() if is_ours(name)}
        return {name: each.error for name, each in ours.items() if each.correct is False}

    def speedup(self, ours: str, peer: str) -> float | None:
        """None unless both ran and were right."""
        first, second = (self.entrants.get(name, Measurement()) for name in (ours, peer))
        if first.correct and second.correct and first.microseconds and second.microseconds:
            return second.microseconds / first.microseconds
        return None


@dataclass(frozen=True)
class Comparison:
    ours: str
    peer: str
    shapes: int
    geometric_mean: float
    worst: float
    worst_shape: Shape
    rows: str = "any M"
    mean_without_best: float | None = None


class Pair(NamedTuple):
    ours: str
    peer: str
    least_m: int = 1
    most_m: float = math.inf

    @property
    def rows(self) -> str:
        if self.most_m == math.inf:
            return "any M" if self.least_m == 1 else f"M >= {self.least_m}"
        return f"M <= {self.most_m}" if self.least_m == 1 else f"M {self.least_m} to {self.most_m}"


def compare(results: Sequence[ShapeResult], pairs: Sequence[Pair]) -> list[Comparison]:
    comparisons = []
    for pair in pairs:
        ours, peer, least_m, most_m = pair
        chosen = [each for each in results if least_m <= each.shape[0] <= most_m]
        ratios = [(ratio, each.shape) for each in chosen if (ratio := each.speedup(ours, peer))]
        if ratios:
            mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
            rest = [ratio for ratio, _ in sorted(ratios)[:-1]]
            without_best = statistics.geometric_mean(rest) if rest else None
            comparisons.append(
                Comparison(ours, peer, len(ratios), mean, *min(ratios), pair.rows, without_best)
            )
    return comparisons
