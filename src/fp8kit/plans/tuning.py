"""The plans that `fp8kit tune` found fastest on one card."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from fp8kit.blocks import ceil_div
from fp8kit.plans.plan import Plan, Problem

Operator = Literal["gemm", "grouped_gemm", "gate_up", "routing", "attention", "paged_attention"]


class Subject(NamedTuple):
    """What a plan is for: a product, or the two sizes that attention's planner is given.

    Attention's plans serve every length, so that a new one compiles nothing.
    """

    operator: Operator
    problem: Problem | tuple[int, int]
    groups: int = 1


class Choice(NamedTuple):
    """Picks out one of a subject's candidate plans. It can never describe another."""

    backend: str
    kernel: str
    fp8_units: bool
    tile: tuple[int, ...]  # M, N and K; empty for the vendor's kernel
    copied: str
    splits: int
    unsplit_rows: int
    gathers: bool = False
    occupancy: int = 0


def choice_of(plan: Plan) -> Choice:
    tile = () if plan.tile is None else plan.tile[:3]
    return Choice(
        plan.backend,
        plan.kernel,
        plan.fp8_units,
        tile,
        plan.copied,
        plan.splits,
        plan.unsplit_rows,
        plan.gathers,
        plan.occupancy,
    )


@dataclass(frozen=True, eq=False)
class Tuning:
    choices: Mapping[Subject, Choice] = field(default_factory=dict)

    def uses_vendor(self) -> bool:
        return any(choice.backend == "vendor" for choice in self.choices.values())

    def pick(self, subject: Subject, candidates: Iterable[Plan]) -> Plan | None:
        """A choice also serves somewhat fewer rows, and any bias and output."""
        fitting = [
            (tuned.problem[0], choice)
            for tuned, choice in self.choices.items()
            if _serves(choice, tuned, subject)
        ]
        if not fitting:
            return None
        _, nearest = min(fitting)
        plan = next((plan for plan in candidates if choice_of(plan) == nearest), None)
        return plan and replace(plan, reason=f"fp8kit tune found it fastest; {plan.reason}")

    def choose(self, subject: Subject, usual: Plan, candidates: Iterable[Plan]) -> Plan:
        return self.pick(subject, candidates) or usual


def _serves(choice: Choice, tuned: Subject, asked: Subject) -> bool:
    if (tuned.operator, tuned.groups) != (asked.operator, asked.groups):
        return False
    if not isinstance(tuned.problem, Problem):
        return tuned == asked
    if tuned.problem[1:5] != asked.problem[1:5] or (m := asked.problem[0]) > tuned.problem.m:
        return False
    if tuned.operator != "gemm":  # the groups' sizes, and so the number of tiles, are unknown
        return 2 * m > tuned.problem.m
    rows = choice.tile[0] if choice.tile else 1
    return ceil_div(m, rows) == ceil_div(tuned.problem.m, rows)


NO_TUNING = Tuning()
