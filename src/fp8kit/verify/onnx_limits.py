"""What a quantised ONNX model may lose and still pass. The command needs it without onnx."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fp8kit.onnx.verify.comparison import Findings, NodeFindings
    from fp8kit.onnx.verify.measures import OutputFindings

SQNR, NODE_SQNR = 20.0, 18.0
E5M2_ALLOWANCE = 6.0  # in dB, for its one bit less of mantissa
# Rounding to E5M2 changes a value by an eighth at most, and a scale that is off is mostly so by 2.
MOST_GAIN = 1.25
# Correct quantisation of every product still picks the same class or token 70% of the time.
LEAST_EQUAL_SHARE = 0.5


@dataclass(frozen=True)
class Limits:
    sqnr: float | None = None
    node_sqnr: float | None = None
    rms_error: float | None = None
    top1_agreement: float | None = None
    allow_unpaired: bool = False
    outputs_only: bool = False

    def with_defaults(self, findings: Findings) -> Limits:
        allowance = E5M2_ALLOWANCE * any("e5m2" in name for name in findings.formats)
        return replace(
            self,
            sqnr=SQNR - allowance if self.sqnr is None else self.sqnr,
            node_sqnr=NODE_SQNR - allowance if self.node_sqnr is None else self.node_sqnr,
        )


def failures(findings: Findings, limits: Limits) -> list[str]:
    """Why the model does not pass. So that none is ignored, a limit without a measure fails."""
    outputs, limits = findings.outputs.values(), limits.with_defaults(findings)
    found = [
        f"node {name!r} {' and '.join(faults)}"
        for name, node in findings.nodes.items()
        if (faults := node_faults(node, limits))
    ]
    found += [
        f"output {name!r} {fault}"
        for name, output in findings.outputs.items()
        for fault in _output_faults(output, limits)
    ]
    if not (limits.allow_unpaired or limits.outputs_only):
        found += [
            f"node {name!r} cannot be checked, because {reason} (--allow-unpaired lets that pass)"
            for name, reason in findings.unpaired.items()
        ]
    if not findings.products:
        found.append("it has no quantised product; the original comes first")
    has_choices = any(x.top1_agreement is not None or x.equal_share is not None for x in outputs)
    if limits.top1_agreement is not None and not has_choices:
        found.append("--min-top1 applies to none of its outputs")
    if limits.rms_error is not None and all(each.rms_error is None for each in outputs):
        found.append("--max-rms applies to none of its outputs")
    return found


def node_faults(node: NodeFindings, limits: Limits) -> list[str]:
    if limits.outputs_only:
        return []
    faults = _sqnr_faults(node.sqnr, limits.node_sqnr)
    if node.gain is not None and not 1 / MOST_GAIN <= node.gain <= MOST_GAIN:
        faults.append(f"has {node.gain_of} at {node.gain:.2f} times the original's")
    return faults


def _output_faults(output: OutputFindings, limits: Limits) -> list[str]:
    if output.fault is not None:
        return [output.fault]
    faults = _sqnr_faults(output.sqnr, limits.sqnr)
    most_rms, agreement = limits.rms_error, output.top1_agreement
    if output.rms_error is not None and most_rms is not None and output.rms_error > most_rms:
        faults.append(f"has an RMS error of {output.rms_error:.4f}, over the limit of {most_rms:g}")
    least = limits.top1_agreement
    if output.equal_share is not None:
        agreement, least = output.equal_share, LEAST_EQUAL_SHARE if least is None else least
    if agreement is not None and least is not None and agreement < least:
        faults.append(f"has a top-1 agreement of {agreement:.1%}, under the limit of {least:.1%}")
    return faults


def _sqnr_faults(sqnr: float | None, limit: float | None) -> list[str]:
    if sqnr is None or limit is None or sqnr >= limit:  # which NaN is not
        return []
    return [f"has an SQNR of {sqnr:.2f} dB, under the limit of {limit:g} dB"]
