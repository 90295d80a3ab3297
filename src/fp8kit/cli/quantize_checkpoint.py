"""fp8kit quantize, for checkpoints, pipelines and single files."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import torch
from rich.filesize import decimal
from rich.progress import DownloadColumn, Progress

from fp8kit.checkpoints import Checkpoint
from fp8kit.checkpoints.comfyui.names import CONVENTION
from fp8kit.checkpoints.comfyui.reading import SingleFile
from fp8kit.checkpoints.file_names import is_of_diffusers
from fp8kit.checkpoints.opening import locate
from fp8kit.cli.options import checked_choice, require_package
from fp8kit.cli.output import print_json, progress_console, report_console, table
from fp8kit.integrations.diffusers.pipelines import Download, is_pipeline
from fp8kit.integrations.quantizing.checkpoint import quantize_checkpoint
from fp8kit.integrations.quantizing.pipeline import quantize_pipeline
from fp8kit.integrations.quantizing.request import CheckpointReport, Request
from fp8kit.integrations.quantizing.single_file import quantize_file
from fp8kit.recipes import RECIPES

_FILE_SUFFIXES = (".onnx", ".safetensors", ".gguf", ".pt", ".pth", ".bin")


def run(
    model: str,
    out: Path,
    *,
    to: str | None,
    recipe: str | None,
    skip: list[str] | None,
    shard_gb: float,
    revision: str | None,
    variant: str | None,
    allow_pickle: bool,
    trust_remote_code: bool,
    overwrite: bool,
    device: torch.device,
    as_json: bool,
) -> None:
    require_package("transformers", "fp8kit quantize")
    if not 0 < shard_gb < float("inf"):
        raise ValueError(f"--shard-gb must be a positive number; got {shard_gb}.")
    if recipe is not None:
        checked_choice("--recipe", recipe, RECIPES)
    _check_output_kind(model, out)
    path = locate(model, allow_pickle=allow_pickle, variant=variant, revision=revision)
    request = Request(
        to or (CONVENTION if path.is_file() else Request.to),
        recipe,
        skip,
        device,
        round(shard_gb * 1e9),
        trust_remote_code,
        overwrite,
        _with_byte_progress,
    )
    if path.is_file():
        report = quantize_file(SingleFile(path), out, request, skip or ())
    elif is_pipeline(path):
        require_package("diffusers", "fp8kit quantize")
        download = Download(model, allow_pickle, variant, {"revision": revision})
        report = quantize_pipeline(path, download, out, request, skip or ())
    else:
        source = Checkpoint(path, allow_pickle, variant)
        if is_of_diffusers(source.config):
            require_package("diffusers", "fp8kit quantize")
        report = quantize_checkpoint(source, out, request)
    if as_json:
        print_json({"source": model, "output": str(out), **asdict(report)})
    else:
        _print_report(report, out)


def _check_output_kind(model: str, out: Path) -> None:
    """Who asks for model.onnx expects an export, and would get a folder of that name."""
    names_a_file = out.suffix.lower() in _FILE_SUFFIXES and not out.expanduser().is_dir()
    source = Path(model).expanduser()
    if names_a_file and (source.is_dir() or source.suffix not in _FILE_SUFFIXES):
        raise ValueError(
            f"The output for a folder or a name on the Hub must be a folder; got {out}. Only an "
            ".onnx or .safetensors file is written as a file, of its own kind."
        )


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
        rows = table("Left as they were", "Count", "Why")
        for reason, names in _by_reason(report.left).items():
            rows.add_row(names[0] + ", ..." * (len(names) > 1), str(len(names)), reason)
        console.print(rows)
    if report.files_copied:
        console.print(f"Copied: {', '.join(report.files_copied)}", soft_wrap=True)
    for reason, names in _by_reason(report.files_left).items():
        console.print(f"Not copied ({reason}): {', '.join(names)}", soft_wrap=True)


def _by_reason(reasons: dict[str, str]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name, reason in reasons.items():
        names.setdefault(reason, []).append(name)
    return names
