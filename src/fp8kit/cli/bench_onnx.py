"""fp8kit bench onnx."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import torch
import typer

from fp8kit.bench.harness.results import Measurement
from fp8kit.bench.harness.shapes import shape_text
from fp8kit.bench.harness.timing import ROUNDS, describe_method
from fp8kit.cli.bench_run import CompareOption, NoiseOption, Run
from fp8kit.cli.options import JsonFlag, checked_choice, require_package
from fp8kit.cli.output import print_progress, progress_console, report_console, table

if TYPE_CHECKING:
    from fp8kit.bench.suites.onnx import Race, Rivals

_MODELS = ("resnet50", "bert")
_GPU_METHOD = f"device time of Session.run_tensors, the two in turn, median of {ROUNDS} rounds"


def bench_onnx(
    original: Annotated[Path | None, typer.Argument(help="An ONNX file of your own.")] = None,
    quantised: Annotated[Path | None, typer.Argument(help="Its FP8 file.")] = None,
    inputs: Annotated[
        Path | None, typer.Option(help="A .npz file for them, whose first batch is timed.")
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="resnet50 or bert; may be repeated. Default: both."),
    ] = None,
    size: Annotated[str | None, typer.Option(help="full, the default on a GPU, or small.")] = None,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="Default: 64, or all the samples if they are fewer.")
    ] = None,
    as_json: JsonFlag = False,
    compare: CompareOption = None,
    noise: NoiseOption = None,
) -> None:
    """An FP8 ONNX file beside its original.

    On a GPU the original runs in float16. Without files, it builds ResNet-50 and BERT-base with
    random weights, and quantises them.
    """
    run = Run("onnx", as_json, compare, noise)
    require_package("onnx", "fp8kit bench onnx")
    from fp8kit.bench.suites import onnx as benchmark

    start, peer = time.perf_counter(), benchmark.peer_name(run.device)
    if original is None and inputs is None:
        contests = _built(model or _MODELS, size, batch_size, run.device)
    elif model or size:
        raise ValueError("--model and --size are for the built-in models, not for files.")
    elif original is None or quantised is None or inputs is None:
        raise ValueError("bench onnx needs the original file, the quantised one and --inputs.")
    else:
        contests = [benchmark.read_rivals(original, quantised, inputs, batch_size)]
    run.check_comparable([benchmark.OURS, peer], [(each.name, each.shape) for each in contests])

    races = []
    for rivals in contests:
        print_progress(f"Timing {rivals.name}, after {time.perf_counter() - start:.0f} s.")
        races.append(benchmark.measure(rivals, run.device))
    results = [race.result for race in races]
    method = _GPU_METHOD if run.device.type == "cuda" else describe_method(run.device)
    if not as_json:
        _print(f"{run.card['name']}: {method}.", races, benchmark.OURS, peer)
    run.report(
        results,
        method,
        speedups={each.case: each.speedup(benchmark.OURS, peer) for each in results},
        fp8_shares={race.result.case: race.fp8_share for race in races},
        file_errors={race.result.case: race.file_error for race in races},
        not_replayed={race.result.case: race.not_replayed for race in races if race.not_replayed},
    )
    run.judge(results)


def _built(
    names: Sequence[str], size: str | None, batch_size: int | None, device: torch.device
) -> list[Rivals]:
    for name in names:
        checked_choice("--model", name, _MODELS)
    if size is not None:
        checked_choice("--size", size, ("full", "small"))
    require_package("transformers", "fp8kit bench onnx, without files,")
    from fp8kit.bench.suites.onnx_models import build_rivals

    small = size == "small" if size else device.type != "cuda"
    with progress_console().status("Building the models"):
        return [build_rivals(name, device, small, batch_size) for name in dict.fromkeys(names)]


def _print(title: str, races: Sequence[Race], ours: str, peer: str) -> None:
    rows = table("model", "input", ours, peer, "ratio", "product FLOPs in FP8", numeric=True)
    for race in races:
        result = race.result
        speedup = result.speedup(ours, peer)
        rows.add_row(
            result.case,
            shape_text(result.shape),
            *[_cell(result.entrants[name]) for name in (ours, peer)],
            "" if speedup is None else f"{speedup:.2f}x",
            f"{race.fp8_share:.1%}",
        )
    console = report_console()
    console.print(title, rows, sep="\n")
    for race in races:
        for name, reason in race.not_replayed.items():
            console.print(f"{name} did not replay {race.result.case} as a graph: {reason}.")
    console.print("Errors are of the timed results, against the original in its own types.")


def _cell(found: Measurement) -> str:
    if not found.correct or found.microseconds is None:
        return f"WRONG (error {found.error:.2g})"
    return f"{found.microseconds / 1e3:.3f} ms (error {found.error:.1%})"
