"""How far a tensor is from its reference, over several batches.

SQNR is the reference's energy over that of the difference. Integers and booleans are judged by the
share that are equal. An output that is all zero, has another shape, or is not finite where the
reference is, fails whatever the limits are. The RMS error is too lenient for a default limit:
BERT's hidden states pass MIGraphX's 0.08 for 16-bit types when they are all zero.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_ELEMENTS_AT_ONCE = 2**18  # logits in float64 are large


@dataclass(frozen=True)
class OutputFindings:
    """A measure that does not apply is None."""

    sqnr: float | None = None  # in dB
    rms_error: float | None = None
    top1_agreement: float | None = None
    equal_share: float | None = None  # of an output that holds integers or booleans
    fault: str | None = None  # that no limit excuses


class Noise:
    """Sums of squares. An infinity that both tensors have, as a mask gives, counts in neither."""

    def __init__(self) -> None:
        self.signal = self.noise = self.reference_peak = self.peak = 0.0
        self.count = 0

    def add(self, found: Tensor, expected: Tensor) -> None:
        if not expected.numel():
            return
        pieces = (each.flatten().split(_ELEMENTS_AT_ONCE) for each in (found, expected))
        sums = torch.stack([_sums(*pair) for pair in zip(*pieces, strict=True)])
        signal, noise = sums[:, :2].sum(0).tolist()
        reference_peak, peak = sums[:, 2:].amax(0).tolist()
        self.signal, self.noise = self.signal + signal, self.noise + noise
        self.reference_peak = max(self.reference_peak, reference_peak)
        self.peak = max(self.peak, peak)
        self.count += expected.numel()

    @property
    def relative_error(self) -> float:
        if self.noise == 0 or math.isnan(self.noise):
            return self.noise
        return math.sqrt(self.noise / self.signal) if self.signal else math.inf

    @property
    def sqnr(self) -> float:
        error = self.relative_error
        return -20 * math.log10(error) if error else math.inf

    @property
    def rms_error(self) -> float:
        """As MIGraphX defines it: over the largest magnitude in either tensor."""
        if self.noise == 0 or not math.isfinite(self.noise):
            return self.noise
        return math.sqrt(self.noise / self.count) / max(self.reference_peak, self.peak)


def _sums(found: Tensor, expected: Tensor) -> Tensor:
    found, expected = found.to(expected.device).double(), expected.double()
    masked = expected.isinf() & (found == expected)
    found, expected = found.masked_fill(masked, 0), expected.masked_fill(masked, 0)
    error = found - expected
    return torch.stack(
        [expected @ expected, error @ error, expected.abs().amax(), found.abs().amax()]
    )


class OutputComparison:
    def __init__(self) -> None:
        self.noise = Noise()
        self._is_float = True
        self._agreed = self._choices = 0
        self._fault: str | None = None

    def add(self, found: Tensor, expected: Tensor) -> None:
        self._is_float = expected.is_floating_point()
        if found.shape != expected.shape:
            self._fault = (
                f"has the shape {tuple(found.shape)}, and the original's {tuple(expected.shape)}"
            )
            return
        self.noise.add(found, expected)
        if self._is_float:
            found, expected = _top1(found), _top1(expected)
        self._agreed += int((found.to(expected.device) == expected).sum())
        self._choices += expected.numel()

    def findings(self) -> OutputFindings:
        noise, fault = self.noise, self._fault
        if fault is not None:
            return OutputFindings(fault=fault)
        if not math.isfinite(noise.noise):
            fault = "is not finite where the original's is"
        elif noise.signal and not noise.peak:
            fault = "is all zero"
        agreement = self._agreed / self._choices if self._choices else None
        if self._is_float:
            return OutputFindings(noise.sqnr, noise.rms_error, agreement, fault=fault)
        return OutputFindings(equal_share=agreement, fault=fault)


def _top1(scores: Tensor) -> Tensor:
    """Along the last axis, or the second of [N, C, 1, 1]. Empty if there is nothing to choose."""
    while scores.ndim > 2 and scores.shape[-2:] == (1, 1):
        scores = scores[..., 0, 0]
    if not scores.ndim or scores.shape[-1] < 2:
        return scores.new_empty(0, dtype=torch.int64)
    return (scores.float() if scores.itemsize == 1 else scores).argmax(-1)
