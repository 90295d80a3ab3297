"""fp8kit quantize, for checkpoints."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path

import torch
from rich.filesize import decimal
from rich.progress import DownloadColumn, Progress

from fp8kit.checkpoints import Checkpoint, open_checkpoint
from fp8kit.cli.options import require_extra
from fp8kit.cli.output import print_json, progress_console, report_console, table
from fp8kit.integrations.transformers.quantize_checkpoint import (
    CheckpointReport,
    quantize_checkpoint,
)


def run(
    model: str,
    out: Path,
    *,
    to: str,
    recipe: str | None,
    skip: list[str] | None,
    shard_gb: float,
    revision: str | None,
    allow_pickle: bool,
    trust_remote_code: bool,
    overwrite: bool,
    device: torch.device,
    as_json: bool,
) -> None:
    require_extra("transformers", "transformers", "fp8kit quantize")
    if not 0 < shard_gb < float("inf"):
        raise ValueError(f"--shard-gb must be a positive number; got {shard_gb}.")
    source = open_checkpoint(model, allow_pickle=allow_pickle, revision=revision)
    report = quantize_checkpoint(
        source,
        out,
        to=to,
        recipe=recipe,
        skip=skip,
        device=device,
        max_shard_bytes=round(shard_gb * 1e9),
        trust_remote_code=trust_remote_code,
        overwrite=overwrite,
        progress=lambda names: _with_byte_progress(source, names),
    )
    if as_json:
        print_json({"source": model, "output": str(out), **asdict(report)})
    else:
        _print_report(report, out)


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
