"""`fp8kit quantize`: write a checkpoint or an ONNX file in FP8, or convert a checkpoint."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.filesize import decimal
from rich.progress import DownloadColumn, Progress

from fp8kit.checkpoints import Checkpoint, open_checkpoint
from fp8kit.cli import quantize_onnx as onnx_command
from fp8kit.cli.model_options import PickleFlag, RemoteCodeFlag
from fp8kit.cli.output import (
    DeviceOption,
    JsonFlag,
    chosen_device,
    print_json,
    progress_console,
    report_console,
    require_extra,
    table,
)
from fp8kit.integrations.quantize_checkpoint import TARGETS, CheckpointReport, quantize_checkpoint
from fp8kit.recipes import RECIPES

_RECIPE_HELP = f"{', '.join(RECIPES)}; default: rowwise, or blockwise with --to fp8."
_FOR_CHECKPOINTS = ("to", "recipe", "shard_gb", "revision", "allow_pickle", "trust_remote_code")
_FOR_ONNX = (
    "calibration",
    "batch_size",
    "target",
    "dtype",
    "percentile",
    "min_sqnr",
    "no_measure",
    "quantize_heads",
    "float_shortcuts",
)


def quantize(
    context: typer.Context,
    model: Annotated[
        str, typer.Argument(help="A folder, a name on the Hugging Face Hub, or an ONNX file.")
    ],
    out: Annotated[
        Path, typer.Argument(help="The folder or ONNX file to write. An earlier one is replaced.")
    ],
    to: Annotated[str, typer.Option(help=f"{', '.join(TARGETS)}.")] = "compressed-tensors",
    recipe: Annotated[str | None, typer.Option(help=_RECIPE_HELP)] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(help="Layers to leave, such as 'layers.0', or ONNX nodes; repeatable."),
    ] = None,
    shard_gb: Annotated[float, typer.Option(help="The size of each file of weights.")] = 5.0,
    revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit on the Hub.")
    ] = None,
    allow_pickle: PickleFlag = False,
    trust_remote_code: RemoteCodeFlag = False,
    calibration: onnx_command.CalibrationOption = None,
    batch_size: onnx_command.BatchSizeOption = None,
    target: onnx_command.TargetOption = None,
    dtype: onnx_command.DtypeOption = None,
    percentile: onnx_command.PercentileOption = None,
    min_sqnr: onnx_command.MinSqnrOption = None,
    no_measure: onnx_command.NoMeasureFlag = False,
    quantize_heads: onnx_command.HeadsFlag = False,
    float_shortcuts: onnx_command.ShortcutsFlag = False,
    device: DeviceOption = None,
    json: JsonFlag = False,
) -> None:
    """Write a model in FP8, in another convention, or back in bf16; or an ONNX file in FP8."""
    if onnx_command.is_onnx_file(model):
        _refuse(context, _FOR_CHECKPOINTS, f"for checkpoints, and {model} is an ONNX file")
        onnx_command.quantize_onnx(
            Path(model).expanduser(),
            out.expanduser(),
            calibration=calibration,
            batch_size=batch_size,
            target=target,
            dtype=dtype,
            percentile=percentile,
            skip=skip,
            min_sqnr=min_sqnr,
            no_measure=no_measure,
            quantize_heads=quantize_heads,
            float_shortcuts=float_shortcuts,
            device=device,
            json=json,
        )
        return
    _refuse(context, _FOR_ONNX, f"for ONNX files, and {model} is not one")
    require_extra("transformers", "transformers", "fp8kit quantize")
    if not 0 < shard_gb < float("inf"):
        raise ValueError(f"--shard-gb must be a positive number; got {shard_gb}.")
    worker = chosen_device(device)
    source = open_checkpoint(model, allow_pickle=allow_pickle, revision=revision)
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
        report = quantize_checkpoint(
            source,
            out,
            to=to,
            recipe=recipe,
            skip=skip,
            device=worker,
            max_shard_bytes=round(shard_gb * 1e9),
            trust_remote_code=trust_remote_code,
            progress=lambda names: _with_byte_progress(source, names),
        )
    if json:
        print_json({"source": model, "output": str(out), **asdict(report)})
    else:
        _print_report(report, out)


def _refuse(context: typer.Context, options: Iterable[str], why: str) -> None:
    for name in options:
        source = context.get_parameter_source(name)
        if source is not None and source.name == "COMMANDLINE":
            raise ValueError(f"--{name.replace('_', '-')} is {why}.")


def _with_byte_progress(source: Checkpoint, names: list[str]) -> Iterable[str]:
    sizes = [source.tensors[name].nbytes for name in names]
    console = progress_console()
    columns = (*Progress.get_default_columns(), DownloadColumn())
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task("Converting", total=sum(sizes))
        for name, size in zip(names, sizes, strict=True):
            yield name
            bar.advance(task, size)


def _print_report(report: CheckpointReport, out: Path) -> None:
    console = report_console()
    console.print(
        f"Wrote {out} as {report.convention or 'bf16'}: {len(report.converted)} weights converted, "
        f"{decimal(report.source_bytes)} -> {decimal(report.output_bytes)}.",
        soft_wrap=True,
    )
    if report.kv_scales:
        fate = "kept" if report.convention else "dropped, since bf16 has no use for them"
        console.print(f"{len(report.kv_scales)} KV-cache scales were {fate}.")
    if report.left:
        by_reason: dict[str, list[str]] = {}
        for name, reason in report.left.items():
            by_reason.setdefault(reason, []).append(name)
        rows = table("Left as they were", "Count", "Why")
        for reason, names in by_reason.items():
            rows.add_row(names[0] + ", ..." * (len(names) > 1), str(len(names)), reason)
        console.print(rows)
