"""fp8kit quantize, for ONNX files."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from pathlib import Path

import torch
from onnx import ModelProto
from rich.filesize import decimal

from fp8kit.cli.options import FORMATS, checked_choice
from fp8kit.cli.output import print_json, progress_console, report_console, table
from fp8kit.devices import Architecture, architecture_of
from fp8kit.onnx.files.batches import BATCH_SIZE, read_batches
from fp8kit.onnx.files.coverage import standard_opset
from fp8kit.onnx.files.loading import external_files, load_model
from fp8kit.onnx.quantizer import QuantizationReport, quantization_report, quantize
from fp8kit.onnx.quantizer.saving import check_destination, save_model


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
    overwrite: bool,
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
    check_destination(out, [*files, calibration], overwrite=overwrite)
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
    written = save_model(result, out, sources=[*files, calibration], overwrite=overwrite)
    notes = list(_notes(result, report, architecture_of(target)))

    before, after = (sum(each.stat().st_size for each in group) for group in (files, written))
    if as_json:
        paths = {"source": str(model), "output": str(out), "files": list(map(str, written))}
        sizes = {"source_bytes": before, "output_bytes": after}
        print_json({**paths, **sizes, **report.to_dict(), "notes": notes})
    else:
        names = " and ".join(map(str, written))
        _print_report(f"Wrote {names}: {decimal(before)} -> {decimal(after)}.", report, notes)


def _notes(model: ModelProto, report: QuantizationReport, card: Architecture) -> Iterator[str]:
    """Where another runtime refuses the file, or gains nothing from it."""
    if standard_opset(model) == 23:
        yield "onnxruntime needs release 1.24 or later for FP8 at the model's opset, 23."
    if card.is_amd and report.dtype != "e4m3fnuz":
        yield f"MIGraphX cannot parse {report.dtype}. Leave out --dtype for a file that it reads."
    elif card.is_amd and card.fp8_units and not card.fnuz:
        yield (
            f"MIGraphX parses only e4m3fnuz, which on {card.name} it multiplies in float32. "
            "fp8kit's Session runs this file on that card's FP8 units."
        )


def _print_report(heading: str, report: QuantizationReport, notes: list[str]) -> None:
    console = report_console(width_in_a_pipe=240)  # so that a script finds each name whole
    console.print(heading, report.summary(), *notes, sep="\n", soft_wrap=True)
    if left := report.left | report.left_shortcuts:
        rows = table("Left in high precision", "Why")
        for name, reason in left.items():
            rows.add_row(name, reason)
        console.print(rows)
