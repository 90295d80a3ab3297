"""The harm that each unit of nodes does, from a number of trials that does not grow with a model.

A trial runs the model, so one for each unit would take time as the square of its size.

With groups, chains of 30, 300 and 3,000 small products take 0.07, 0.8 and 8 s of one core of an AMD
EPYC, by `time.process_time`.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.onnx.quantizer.calibration import Feeds
from fp8kit.onnx.quantizer.harm import Meter

MOST_TRIALS = 96
MOST_NOISE, _LEAST_NOISE = 1e6, 1e-12  # so that sums of noise can be divided and subtracted

_ROUNDS = 3

Group = tuple[int, ...]  # the numbers of units that are tried together


class Ranking(NamedTuple):
    harm: Tensor  # [unit, output, 2]; those of a group have equal parts of its noise
    group_sizes: list[int]


def rank(
    meter: Meter, flop_shares: Mapping[tuple[str, ...], float], batches: Sequence[Feeds]
) -> Ranking:
    """Each unit is tried alone if there are few. Otherwise the worst groups are split in turn."""
    units, shares = list(flop_shares), list(flop_shares.values())

    def tried(groups: list[Group]) -> dict[Group, Tensor]:
        trials = [{name for index in group for name in units[index]} for group in groups]
        noise = meter.noise(trials, batches).clamp(_LEAST_NOISE, MOST_NOISE)
        return dict(zip(groups, noise, strict=True))

    # Units of one size mostly have one role, and so do like harm.
    everything = tuple(sorted(range(len(units)), key=shares.__getitem__))
    rounds = 1 if len(units) <= MOST_TRIALS else _ROUNDS
    width = MOST_TRIALS // rounds
    found = tried(_split(everything, width))
    for rounds_left in range(rounds - 1, 0, -1):
        noise = torch.stack(list(found.values()))
        worst = (noise / noise.sum(0)).flatten(1).amax(1).tolist()
        parts: list[Group] = []
        for _, group in sorted(zip(worst, found, strict=True), reverse=True):
            count = min(math.ceil(len(group) ** (1 / rounds_left)), width)
            if 1 < count <= width - len(parts):
                parts += _split(group, count)
                del found[group]
        found |= tried(parts)

    by_unit = {index: group for group in found for index in group}
    groups = [by_unit[index] for index in range(len(units))]
    harm = torch.stack([found[group] / len(group) for group in groups])
    return Ranking(harm, list(map(len, groups)))


def _split(group: Group, count: int) -> list[Group]:
    count, size = min(count, len(group)), len(group)
    return [group[part * size // count : (part + 1) * size // count] for part in range(count)]
