"""What a benchmark found, and the ratios that sum it up."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from fp8kit.bench.shapes import Shape


@dataclass(frozen=True)
class Measurement:
    """One entrant on one shape. A peer that refused the shape has no time, and says why."""

    microseconds: float | None = None
    error: float | None = None
    correct: bool | None = None
    note: str = ""


@dataclass(frozen=True)
class ShapeResult:
    shape: Shape
    entrants: dict[str, Measurement]

    def speedup(self, ours: str, peer: str) -> float | None:
        """None unless both ran and were right."""
        first, second = self.entrants[ours], self.entrants[peer]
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


def compare(results: Sequence[ShapeResult], pairs: Sequence[tuple[str, str]]) -> list[Comparison]:
    comparisons = []
    for ours, peer in pairs:
        ratios = [(ratio, each.shape) for each in results if (ratio := each.speedup(ours, peer))]
        if ratios:
            mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
            comparisons.append(Comparison(ours, peer, len(ratios), mean, *min(ratios)))
    return comparisons
