"""What a quantised model may lose and still pass."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from fp8kit.verify.model_comparison import Findings


class Measure(NamedTuple):
    label: str
    option: str
    format: str
    default_limit: float | None
    is_floor: bool = False


# By the names in `Findings`.
MEASURES = {
    "perplexity_rise": Measure("perplexity rise", "--max-perplexity-rise", "+.2%", 0.05),
    "kl_divergence": Measure("KL divergence", "--max-kl", ".4f", 0.1),
    "top1_agreement": Measure("top-1 agreement", "--min-top1", ".1%", None, is_floor=True),
    "output_error": Measure("output error", "--max-error", ".2%", 0.15),
}


def limits_for(findings: Findings, given: Mapping[str, float]) -> dict[str, float | None]:
    """For each measure that was taken, the limit that was given, or else its default."""
    limits = {}
    for name, measure in MEASURES.items():
        if getattr(findings, name) is not None:
            limits[name] = given.get(name, measure.default_limit)
    return limits


def failures(findings: Findings, given: Mapping[str, float]) -> list[str]:
    """Why the model does not pass. So that none is ignored, a limit without a measure fails."""
    limits = limits_for(findings, given)
    found = [
        f"{MEASURES[name].option} does not apply to this model and input"
        for name in given
        if name not in limits
    ]
    for name, limit in limits.items():
        measure, value = MEASURES[name], getattr(findings, name)
        if not math.isfinite(value):
            found.append(f"{measure.label} is {value}")
        elif limit is not None and (value < limit if measure.is_floor else value > limit):
            style = measure.format
            found.append(f"{measure.label} is {value:{style}}, past its limit of {limit:{style}}")
    broken = [name for name, error in findings.layer_errors.items() if math.isnan(error)]
    if broken:
        found.append(f"the error of {broken[0]} is nan")
    return found
