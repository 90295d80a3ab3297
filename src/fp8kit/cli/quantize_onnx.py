"""`fp8kit quantize` for an ONNX file."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.filesize import decimal

from fp8kit.cli.output import (
    chosen_device,
    print_json,
    progress_console,
    report_console,
    require_extra,
    table,
)
from fp8kit.formats import FP8_DTYPES, dtype_name

if TYPE_CHECKING:
    from fp8kit.onnx.quantizer import QuantizationReport

_DTYPES = {dtype_name(dtype): dtype for dtype in FP8_DTYPES}

CalibrationOption = Annotated[
    Path | None, typer.Option(help="ONNX: a .npz file with real samples of each input.")
]
BatchSizeOption = Annotated[
    int | None, typer.Option(help="ONNX: samples to run at once, if the model allows; default: 8.")
]
TargetOption = Annotated[
    str | None, typer.Option(help="ONNX: the card to write for, such as gfx942; default: this one.")
]
DtypeOption = Annotated[
    str | None, typer.Option(help=f"ONNX: {', '.join(_DTYPES)}; default: the target's E4M3.")
]
PercentileOption = Annotated[
    float | None, typer.Option(help="ONNX: clip activations there, such as 99.99; default: none.")
]
MinSqnrOption = Annotated[
    float | None,
    typer.Option(help="ONNX: leave nodes until each output has this many dB; default: 20."),
]
NoMeasureFlag = Annotated[
    bool, typer.Option("--no-measure", help="ONNX: leave no node for the harm that it does.")
]
HeadsFlag = Annotated[
    bool, typer.Option("--quantize-heads", help="ONNX: quantise vocabulary heads too.")
]
ShortcutsFlag = Annotated[
    bool, typer.Option("--float-shortcuts", help="ONNX: keep residual shortcuts out of FP8.")
]


def is_onnx_file(model: str) -> bool:
    path = Path(model).expanduser()
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def quantize_onnx(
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
    device: str | None,
    json: bool,
) -> None:
    require_extra("onnx", "onnx", "fp8kit quantize")
    from fp8kit.onnx.batches import BATCH_SIZE, read_batches
    from fp8kit.onnx.files import external_files, load_model
    from fp8kit.onnx.quantizer import quantization_report, quantize
    from fp8kit.onnx.saving import check_destination, save_model

    if calibration is None:
        raise ValueError(
            "An ONNX file needs --calibration, a .npz file with real samples of each input. "
            "Scales are never made up."
        )
    if dtype is not None and dtype not in _DTYPES:
        raise ValueError(f"--dtype must be one of {', '.join(_DTYPES)}; got {dtype!r}.")
    if no_measure and min_sqnr is not None:
        raise ValueError("--min-sqnr needs the measurement that --no-measure turns off.")
    worker = chosen_device(device)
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
            dtype=_DTYPES[dtype] if dtype else None,
            percentile=percentile,
            skip=skip,
            min_sqnr=None if no_measure else "auto" if min_sqnr is None else min_sqnr,
            quantize_heads=quantize_heads,
            quantize_shortcuts=not float_shortcuts,
            device=worker,
        )
    report = quantization_report(result)
    written = save_model(result, out, sources=[*files, calibration])

    before, after = (sum(each.stat().st_size for each in group) for group in (files, written))
    if json:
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
