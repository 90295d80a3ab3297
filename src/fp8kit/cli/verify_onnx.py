"""fp8kit verify, for ONNX files."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from fp8kit.cli.info import describe_device, versions
from fp8kit.cli.output import (
    fail,
    print_json,
    progress_console,
    report_console,
    table,
    with_progress,
)
from fp8kit.onnx.files.batches import BATCH_SIZE, read_batches
from fp8kit.onnx.files.loading import load_model
from fp8kit.onnx.verify.comparison import Findings, compare_models
from fp8kit.verify.onnx_limits import Limits, failures, node_faults

_MOST_NAMED = 5  # in the error; the report has them all


def run(
    original: str,
    quantised: str | None,
    *,
    inputs: Sequence[Path] | None,
    batch_size: int | None,
    limits: Limits,
    worst: int,
    device: torch.device,
    as_json: bool,
) -> None:
    if limits.outputs_only and limits.node_sqnr is not None:
        raise ValueError("--outputs-only judges no node, so it takes no --min-node-sqnr.")
    if quantised is None:
        raise ValueError(f"verify needs the quantised file after {original}.")
    if not inputs:
        raise ValueError("verify needs --inputs: a .npz file of real inputs for the model.")
    with progress_console().status("Loading the models"):
        models = [load_model(Path(name).expanduser()) for name in (original, quantised)]
        size = batch_size or BATCH_SIZE
        batches = [batch for path in inputs for batch in read_batches(path, models[0], size)]
    findings = compare_models(models[0], models[1], with_progress(batches, "Comparing"), device)
    limits = limits.with_defaults(findings)
    faults, card = failures(findings, limits), describe_device(device)
    data = f"{', '.join(path.name for path in inputs)} in {_count(batches, 'batch', 'es')}"
    if as_json:
        print_json(
            {
                "original": original,
                "quantized": quantised,
                "device": card,
                "versions": versions(),
                "inputs": data,
                "passed": not faults,
                "failures": faults,
                "limits": asdict(limits),
                **asdict(findings),
            }
        )
    else:
        title = f"{original} against {quantised}, on {data} ({card['name']})."
        _print(title, findings, limits, worst)
        report_console().print(_verdict(findings, limits, faults))
    if faults:
        more = f"; and {len(faults) - _MOST_NAMED} more" if len(faults) > _MOST_NAMED else ""
        fail(f"the quantised model does not pass: {'; '.join(faults[:_MOST_NAMED])}{more}.")


def _print(title: str, findings: Findings, limits: Limits, worst: int) -> None:
    console = report_console()
    quantized = _count(findings.products, "quantised product")
    console.print(title, soft_wrap=True)
    console.print(f"{quantized}; {len(findings.fp8_nodes)} ran in FP8.", soft_wrap=True)
    outputs = table("output", "SQNR, dB", "RMS error", "top-1 agreement", "")
    for name, each in findings.outputs.items():
        agreement = each.top1_agreement if each.equal_share is None else each.equal_share
        outputs.add_row(name, *_cells(each.sqnr, each.rms_error, agreement), each.fault or "")
    outputs.add_row("(limit)", *_cells(limits.sqnr, limits.rms_error, limits.top1_agreement))
    console.print(outputs)

    nodes = table("nodes that lose most", "operator", "own SQNR, dB", "gain", "")
    for rank, (name, node) in enumerate(findings.nodes.items()):
        if (faults := node_faults(node, limits)) or rank < worst:
            gain = "" if node.gain is None else f"{node.gain:.2f}"
            nodes.add_row(name, node.op, f"{node.sqnr:.1f}", gain, "FAILS" if faults else "")
    if nodes.row_count:
        nodes.add_row("(limit)", "", "" if limits.outputs_only else f"{limits.node_sqnr:.1f}")
        console.print(nodes)
    for name, reason in findings.unpaired.items():
        console.print(f"Not checked: {name}, because {reason}.", soft_wrap=True)
    if others := findings.other_dequantizers:
        console.print(
            f"Judged only by the outputs: {_count(others, 'DequantizeLinear node')} with no tensor "
            f"to compare with, such as {others[0]}.",
            soft_wrap=True,
        )


def _verdict(findings: Findings, limits: Limits, faults: Sequence[str]) -> str:
    if faults:
        return "FAILED."
    if limits.outputs_only:
        return "Passed, by its outputs alone."
    if findings.unpaired:
        return f"Passed, with {_count(list(findings.unpaired), 'quantised node')} not checked."
    return "Passed."


def _cells(sqnr: float | None, rms_error: float | None, agreement: float | None) -> list[str]:
    styled = zip((sqnr, rms_error, agreement), (".1f", ".4f", ".1%"), strict=True)
    return ["" if value is None else f"{value:{style}}" for value, style in styled]


def _count(things: Sequence[object], noun: str, plural: str = "s") -> str:
    return f"{len(things)} {noun}{'' if len(things) == 1 else plural}"
