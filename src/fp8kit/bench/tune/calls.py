"""Tuning a call by timing the whole of it, since one plan decides what the next launch must do."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from fp8kit.bench.harness.timing import Call, race
from fp8kit.bench.tune.contest import Contest, hold_contest
from fp8kit.plans.moe import SORTED
from fp8kit.plans.plan import Plan
from fp8kit.plans.selection import tuned_by
from fp8kit.plans.tuning import Choice, Subject, Tuning, choice_of


class Workload(NamedTuple):
    calls: Sequence[Call]  # one for each copy of the inputs
    is_right: Callable[[Any], bool]  # of the last call's result


@dataclass(frozen=True, eq=False)
class _Survey(Tuning):
    """Notes each subject that a call plans, with its usual plan and its candidates."""

    asked: dict[Subject, tuple[Plan, list[Plan]]] = field(default_factory=dict)

    def choose(self, subject: Subject, usual: Plan, candidates: Iterable[Plan]) -> Plan:
        self.asked[subject] = usual, list(candidates)
        return SORTED if subject.operator == "routing" else usual  # GEMVs would hide the products


def tune_call(workload: Workload, device: torch.device) -> Iterator[Contest]:
    """One plan at a time, from the last to the first, each beside the winners so far."""
    with tuned_by(survey := _Survey()):
        workload.calls[0]()
    choices = {each: choice_of(SORTED) for each in survey.asked if each.operator == "routing"}
    for subject, (usual, plans) in reversed(survey.asked.items()):
        race_plans = functools.partial(_race_plans, workload, choices, subject, device)
        yield (contest := hold_contest(subject, usual, plans, race_plans))
        choices[subject] = choice_of(contest.winner or usual)


def _race_plans(
    workload: Workload,
    others: dict[Subject, Choice],
    subject: Subject,
    device: torch.device,
    plans: Sequence[Plan],
) -> dict[Plan, float]:
    by_name, entrants = {plan.summary: plan for plan in plans}, {}
    for name, plan in by_name.items():
        tuning = Tuning(others | {subject: choice_of(plan)})
        entrants[name] = [functools.partial(_call_with, tuning, call) for call in workload.calls]
    return {
        by_name[name]: time if workload.is_right(result) else math.inf
        for name, (time, result) in race(entrants, device).items()
    }


def _call_with(tuning: Tuning, call: Call) -> Any:
    with tuned_by(tuning):
        return call()
