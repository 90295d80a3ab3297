"""fp8kit quantize, for ONNX files."""

from __future__ import annotations

import warnings
from pathlib import Path

import torch
from rich.filesize import decimal

from fp8kit.cli.options import FORMATS, checked_choice
from fp8kit.cli.output import print_json, progress_console, report_console, table
from fp8kit.onnx.batches import BATCH_SIZE, read_batches
from fp8kit.onnx.files import external_files, load_model
from fp8kit.onnx.quantizer import QuantizationReport, quantization_report, quantize
from fp8kit.onnx.saving import check_destination, save_model


def run(
    model: Path,
    out: Path,
    *,
    calibration: Path | None,
    batch_size: int | None,
    target: str | None,
    dtype: str | None,
    percentile: float | None,
    skip: list[str] | None,
    min_sqnr: float | None,
    no_measure: bool,
    quantize_heads: bool,
    float_shortcuts: bool,
    device: torch.device,
    as_json: bool,
) -> None:
    if calibration is None:
        raise ValueError(
            "An ONNX file needs --calibration, a .npz file with real samples of each input. "
            "Scales are never made up."
        )
    fp8 = None if dtype is None else FORMATS[checked_choice("--dtype", dtype, FORMATS)]
    if no_measure and min_sqnr is not None:
        raise ValueError("--min-sqnr needs the measurement that --no-measure turns off.")
    source = load_model(model)
    files = [model, *external_files(model)]
    check_destination(out, [*files, calibration])
    batches = read_batches(calibration, source, BATCH_SIZE if batch_size is None else batch_size)

    with progress_console().status("Calibrating and measuring"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Nothing was quantised")  # the report says so
        result = quantize(
            source,
            batches,
            target=target,
            dtype=fp8,
            percentile=percentile,
            skip=skip,
            min_sqnr=None if no_measure else "auto" if min_sqnr is None else min_sqnr,
            quantize_heads=quantize_heads,
            quantize_shortcuts=not float_shortcuts,
            device=device,
        )
    report = quantization_report(result)
    written = save_model(result, out, sources=[*files, calibration])

    before, after = (sum(each.stat().st_size for each in group) for group in (files, written))
    if as_json:
        paths = {"source": str(model), "output": str(out), "files": list(map(str, written))}
        print_json({**paths, "source_bytes": before, "output_bytes": after, **report.to_dict()})
    else:
        names = " and ".join(map(str, written))
        _print_report(f"Wrote {names}: {decimal(before)} -> {decimal(after)}.", report)


def _print_report(heading: str, report: QuantizationReport) -> None:
    console = report_console(width_in_a_pipe=240)  # so that a script finds each name whole
    console.print(heading, report.summary(), sep="\n", soft_wrap=True)
    if left := report.left | report.left_shortcuts:
        rows = table("Left in high precision", "Why")
        for name, reason in left.items():
            rows.add_row(name, reason)
        console.print(rows)
