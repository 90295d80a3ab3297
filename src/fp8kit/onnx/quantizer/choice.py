"""Which products stay in high precision, so that the outputs keep their accuracy."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.onnx.quantizer.calibration import Feeds
from fp8kit.onnx.quantizer.harm import PLAIN, Meter
from fp8kit.onnx.quantizer.ranking import MOST_NOISE, MOST_TRIALS, rank
from fp8kit.onnx.quantizer.shortcuts import worthwhile

# Over many static scales, new inputs do a little worse than the calibration data.
_MARGIN_DB, _MANY_PRODUCTS = 1.5, 16
_MOST_FLOPS_FOR_MARGIN = 0.2
# A node is an outlier if its share of the noise is this many times what leaving it costs.
_OUTLIER = 3.0
# Noise this many times the sum of its parts comes from inputs that the ranking did not see.
_UNEXPLAINED = 4.0


class Choice(NamedTuple):
    left: dict[str, str]  # with the reason
    sqnr: float


def choose(
    meter: Meter,
    flop_shares: Mapping[tuple[str, ...], float],
    min_sqnr: float,
    few: Sequence[Feeds],
    many: Sequence[Feeds],
) -> Choice:
    """The units of nodes are ranked on `few` batches. A choice is checked on `many`."""
    units, shares = list(flop_shares), list(flop_shares.values())
    aim = min_sqnr + _MARGIN_DB * (len(meter.products) >= _MANY_PRODUCTS)
    rest, left = list(range(len(units))), dict[str, str]()

    def noise_of_rest() -> Tensor:
        names = {name for index in rest for name in units[index]}
        return meter.noise([names], many)[0].clamp(max=MOST_NOISE)

    if _decibels(noise := noise_of_rest()) >= aim:
        return Choice({}, _decibels(noise[:, PLAIN]))
    harm, group_sizes = rank(meter, flop_shares, few)
    while rest:
        is_unexplained = (noise > _UNEXPLAINED * harm[rest].sum(0)) & (noise > _ratio(aim))
        if few is not many and is_unexplained.any():
            harm, group_sizes = rank(meter, flop_shares, few := many)
        expected = harm * (noise / harm[rest].sum(0))
        if not (picked := pick(expected, shares, rest, min_sqnr, aim)):
            break
        if any(group_sizes[index] > 1 for index in picked):
            del picked[math.ceil(len(picked) / 2) :]  # their harm is a guess, so measure halfway
        total = harm.sum(0)
        for index in picked:
            reason = _reason(harm[index], total, len(units[index]), group_sizes[index])
            left.update(dict.fromkeys(units[index], reason))
        kept = meter.products.keys() - left.keys()
        kept |= {each.name for each in worthwhile(meter.shortcuts.values(), kept)} - left.keys()
        rest = [index for index in rest if kept.issuperset(units[index])]
        noise = noise_of_rest()
    return Choice(left, _decibels(noise[:, PLAIN]))


def pick(
    harm: Tensor, flop_shares: Sequence[float], rest: Sequence[int], floor: float, aim: float
) -> list[int]:
    """Which of `rest` to leave too, if the noise in `harm`, [unit, output, 2], adds up.

    The floor is reached at any cost. Within a budget, outliers go while either figure is short of
    the aim, and then any unit while the plain figure is.
    """
    flops = torch.tensor(flop_shares, dtype=harm.dtype, device="cpu")
    cost = flops + 0.5 / len(flops)  # however small it is, a node that is left breaks up a fusion
    quantized = torch.zeros_like(flops, dtype=torch.bool)
    quantized[list(rest)] = True
    picked: list[int] = []
    at_once = math.ceil(len(flops) / MOST_TRIALS)

    def leave(figures: Tensor, goal: float, budget: float, least_worth: float) -> None:
        while (total := figures[quantized].sum(0)).max() > _ratio(goal):
            shares = (figures / total)[:, total > _ratio(goal)].amax(1)
            worth = shares / cost
            spent = flops[~quantized].sum()
            fits = quantized & (flops + spent <= budget) & (worth >= least_worth)
            if not fits.any():
                return
            best = worth.masked_fill(~fits, -1).argsort(descending=True, stable=True)[:at_once]
            gained = figures[best].cumsum(0) - figures[best]
            is_needed = (total - gained).amax(1) > _ratio(goal)
            best = best[fits[best] & is_needed & (flops[best].cumsum(0) + spent <= budget)]
            picked.extend(best.tolist())
            quantized[best] = False

    plain = harm[..., PLAIN]
    leave(plain, floor, math.inf, 0)
    noise = plain[quantized].sum(0)
    for index in sorted(picked, key=(-cost).tolist().__getitem__):  # a later pick may do for it
        if (noise + plain[index]).max() <= _ratio(floor):
            noise += plain[index]
            quantized[index] = True
            picked.remove(index)
    leave(harm.flatten(1), aim, _MOST_FLOPS_FOR_MARGIN, _OUTLIER)
    leave(plain, aim, _MOST_FLOPS_FOR_MARGIN, 0)
    return picked


def _reason(harm: Tensor, total: Tensor, products: int, group_size: int) -> str:
    harm = harm * group_size
    share, sqnr = (harm / total).max().item(), _decibels(harm[:, PLAIN])
    if group_size > 1:
        return f"harm: its group of {group_size} makes {share:.1%} of the noise, and {sqnr:.1f} dB"
    subject = "its attention" if products > 1 else "it"
    return f"harm: {subject} makes {share:.1%} of the noise, and {sqnr:.1f} dB alone"


def _ratio(decibels: float) -> float:
    return math.pow(10, -decibels / 10)


def _decibels(noise: Tensor) -> float:
    return -10 * noise.max().log10().item()
