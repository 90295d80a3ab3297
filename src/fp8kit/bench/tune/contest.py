"""Finding the fastest of many plans, a few at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from fp8kit.plans.plan import Plan
from fp8kit.plans.tuning import Subject

_PLANS_IN_A_RACE = 8  # each has a graph, which keeps its outputs and copies

# Gives each plan's microseconds, which are infinite if its result was wrong.
Race = Callable[[Sequence[Plan]], dict[Plan, float]]


class Contest(NamedTuple):
    subject: Subject
    default: Plan
    winner: Plan | None  # None if every plan was wrong
    microseconds: dict[Plan, float]  # of the plans that were right
    wrong: list[Plan]


def hold_contest(subject: Subject, default: Plan, plans: Sequence[Plan], race: Race) -> Contest:
    times: dict[Plan, float] = {}
    for first in range(0, len(plans), _PLANS_IN_A_RACE):
        times |= race(plans[first : first + _PLANS_IN_A_RACE])

    final = times
    if len(plans) > _PLANS_IN_A_RACE:
        # Clocks drift between races, so the best meet each other and the default in a last one.
        right = sorted((plan for plan in times if times[plan] < math.inf), key=times.__getitem__)
        usual = [plan for plan in right if plan.summary == default.summary]
        times |= (final := race(right[: _PLANS_IN_A_RACE - 1] + usual))
    wrong = [plan for plan, time in times.items() if time == math.inf]
    microseconds = {plan: time for plan, time in times.items() if plan not in wrong}
    winner = min(final.keys() - wrong, key=final.__getitem__, default=None)
    return Contest(subject, default, winner, microseconds, wrong)
