"""The plans that `fp8kit tune` found fastest on one card."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from fp8kit.blocks import ceil_div
from fp8kit.plans.plan import Plan, Problem


class Choice(NamedTuple):
    """Picks out one of a product's candidate plans. It can never describe another."""

    backend: str
    kernel: str
    fp8_units: bool
    tile: tuple[int, ...]  # M, N and K; empty for the vendor's kernel
    copied: str
    splits: int
    unsplit_rows: int


def choice_of(plan: Plan) -> Choice:
    tile = () if plan.tile is None else plan.tile[:3]
    return Choice(
        plan.backend, plan.kernel, plan.fp8_units, tile, plan.copied, plan.splits, plan.unsplit_rows
    )


@dataclass(frozen=True, eq=False)
class Tuning:
    choices: Mapping[Problem, Choice] = field(default_factory=dict)

    def uses_vendor(self) -> bool:
        return any(choice.backend == "vendor" for choice in self.choices.values())

    def pick(self, problem: Problem, candidates: Iterable[Plan]) -> Plan | None:
        """A choice also serves a smaller M with as many tiles, and any bias and output."""
        fitting = [
            (tuned.m, choice)
            for tuned, choice in self.choices.items()
            if tuned[1:5] == problem[1:5] and _serves(choice, tuned.m, problem.m)
        ]
        if not fitting:
            return None
        _, nearest = min(fitting)
        return next((plan for plan in candidates if choice_of(plan) == nearest), None)


def _serves(choice: Choice, tuned_m: int, m: int) -> bool:
    rows = choice.tile[0] if choice.tile else 1
    return m <= tuned_m and ceil_div(m, rows) == ceil_div(tuned_m, rows)


NO_TUNING = Tuning()
