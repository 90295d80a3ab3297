"""fp8kit bench."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import torch
import typer

from fp8kit.bench import gemm, grouped, logits, portable, quantize, shapes, training
from fp8kit.bench.results import Measurement, Pair, ShapeResult, compare
from fp8kit.bench.shapes import Shape
from fp8kit.bench.timing import describe_method
from fp8kit.cli.info import describe_device, versions
from fp8kit.cli.output import (
    JsonFlag,
    best_device,
    fail,
    print_json,
    report_console,
    require_extra,
    table,
    with_progress,
)

app = typer.Typer(help="Time fp8kit beside its peers.", no_args_is_help=True)

_ProductShapes = Annotated[
    list[str] | None, typer.Option(metavar="MxNxK", help="A shape of your own; may be repeated.")
]
_GroupedShapes = Annotated[
    list[str] | None, typer.Option(metavar="ExMxNxK", help="A shape of your own; may be repeated.")
]


@app.command("gemm")
def bench_gemm(
    shape: _ProductShapes = None,
    as_json: JsonFlag = False,
    plot: Annotated[Path | None, typer.Option(help="Also draw a chart into this file.")] = None,
) -> None:
    """Products, beside bf16 and PyTorch's FP8 ones.

    It runs the 33 standard shapes on a GPU, and a few small ones without.
    """
    device = best_device()
    defaults = shapes.STANDARD_PRODUCTS if device.type == "cuda" else shapes.SMALL_PRODUCTS
    chosen = [shapes.parse_shape(text, "MNK") for text in shape] if shape else defaults
    if plot is not None:
        require_extra("matplotlib", "plot", "--plot")
        from fp8kit.bench.plot import check_plot_path, plot_speedups

        check_plot_path(plot)
    results = _run(gemm.measure, chosen, device)
    _report(results, gemm.PAIRS, "MNK", device, as_json)
    if plot is not None:
        plot_speedups(results, f"FP8 products on {describe_device(device)['name']}", plot)
    _fail_if_wrong(results)


@app.command("portable")
def bench_portable(shape: _ProductShapes = None, as_json: JsonFlag = False) -> None:
    """The portable product: on FP8 units, decoded to 16 bits, preshuffled and weight-only."""
    device = best_device()
    chosen = [shapes.parse_shape(text, "MNK") for text in shape or ()] or shapes.STANDARD_PRODUCTS
    if device.type != "cuda":
        raise ValueError("bench portable needs a GPU, and PyTorch sees none.")
    results = _run(portable.measure, chosen, device)
    _report(results, portable.PAIRS, "MNK", device, as_json)
    _fail_if_wrong(results)


@app.command("grouped")
def bench_grouped(shape: _GroupedShapes = None, as_json: JsonFlag = False) -> None:
    """Grouped products, beside PyTorch's in bf16 and FP8. M counts the rows of all E groups."""
    device = best_device()
    defaults = shapes.STANDARD_GROUPS if device.type == "cuda" else shapes.SMALL_GROUPS
    chosen = [grouped.parse_shape(text) for text in shape or ()] or defaults
    results = _run(grouped.measure, chosen, device)
    _report(results, grouped.PAIRS, "EMNK", device, as_json)
    _fail_if_wrong(results)


@app.command("training")
def bench_training(shape: _GroupedShapes = None, as_json: JsonFlag = False) -> None:
    """A layer's forward and backward pass in each recipe, beside bf16. E = 1 is a dense layer."""
    device = best_device()
    defaults = shapes.STANDARD_LAYERS if device.type == "cuda" else shapes.SMALL_LAYERS
    chosen = [grouped.parse_shape(text) for text in shape or ()] or defaults
    results = _run(training.measure, chosen, device)
    _report(results, training.PAIRS, "EMNK", device, as_json)
    _fail_if_wrong(results)


@app.command("quantize")
def bench_quantize(
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="MxK", help="A shape of your own; may be repeated."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Quantising bf16, plain and fused, beside eager PyTorch and, on a GPU, torch.compile.

    K is the width of the result, so silu_mul reads 2K columns.
    """
    device = best_device()
    defaults = shapes.STANDARD_ACTIVATIONS if device.type == "cuda" else shapes.SMALL_ACTIVATIONS
    chosen = [shapes.parse_shape(text, "MK") for text in shape] if shape else defaults
    results = _run(quantize.measure, chosen, device)
    _report(results, quantize.PAIRS, "MK", device, as_json, row_for_each_entrant=True)
    _fail_if_wrong(results)


@app.command("logits")
def bench_logits(
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="BxSxT", help="A shape of your own; may be repeated."),
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Causal MQA logits, beside eager PyTorch in bf16.

    Each of B sequences has S queries, with 64 heads of 128, and T keys, in pages of 64.
    """
    device = best_device()
    defaults = logits.STANDARD_SHAPES if device.type == "cuda" else logits.SMALL_SHAPES
    chosen = [shapes.parse_shape(text, "BST") for text in shape or ()] or defaults
    results = _run(logits.measure, chosen, device)
    _report(results, logits.PAIRS, "BST", device, as_json)
    _fail_if_wrong(results)


def _run(
    measure: Callable[[Shape, torch.device], ShapeResult],
    chosen: Sequence[Shape],
    device: torch.device,
) -> list[ShapeResult]:
    return [measure(shape, device) for shape in with_progress(chosen, "Timing")]


def _report(
    results: Sequence[ShapeResult],
    pairs: Sequence[Pair],
    axes: str,
    device: torch.device,
    as_json: bool,
    row_for_each_entrant: bool = False,
) -> None:
    comparisons, card = compare(results, pairs), describe_device(device)
    if as_json:
        print_json(
            {
                "device": card,
                "versions": versions(),
                "method": describe_method(device),
                "results": [asdict(result) for result in results],
                "comparisons": [asdict(comparison) for comparison in comparisons],
            }
        )
        return

    names = max((result.entrants for result in results), key=len)  # not all take every shape
    if row_for_each_entrant:
        sizes = ["x".join(map(str, result.shape)) for result in results]
        times = table("x".join(axes), *sizes, numeric=True)
        for name in names:
            times.add_row(name, *[_cell(result.entrants[name]) for result in results])
    else:
        times = table(*axes, *names, numeric=True)
        for result in results:
            cells = [
                _cell(result.entrants[name]) if name in result.entrants else "" for name in names
            ]
            times.add_row(*map(str, result.shape), *cells)
    ratios = table(
        "ours",
        "against",
        "for",
        "shapes",
        "geometric mean",
        "without the best",
        "worst",
        "worst shape",
    )
    for each in comparisons:
        ratios.add_row(
            each.ours,
            each.peer,
            each.rows,
            str(each.shapes),
            f"{each.geometric_mean:.2f}x",
            "" if each.mean_without_best is None else f"{each.mean_without_best:.2f}x",
            f"{each.worst:.2f}x",
            "x".join(map(str, each.worst_shape)),
        )
    console = report_console()
    console.print(f"{card['name']}: microseconds a call; {describe_method(device)}.")
    console.print(times, ratios)
    for name in names:
        own = [each.entrants[name] for each in results if name in each.entrants]
        shares = [each.outliers for each in own if each.outliers is not None]
        if shares:
            console.print(
                f"{name}: at most {max(shares):.2g} of outputs outside rtol = atol = 0.01."
            )
    console.print("Each timed result was checked against float64. --json has errors and reasons.")


def _cell(measurement: Measurement) -> str:
    if measurement.microseconds is None:
        return "refused"
    if not measurement.correct:
        return "WRONG"
    microseconds, remarks = measurement.microseconds, []
    if measurement.moved_bytes is not None:
        rate = measurement.moved_bytes / microseconds / 1e3
        remarks.append(f"{rate:.0f} GB/s" if rate < 1000 else f"{rate / 1e3:.2f} TB/s")
    elif measurement.operations is not None:
        remarks.append(f"{measurement.operations / microseconds / 1e6:.4g} TFLOP/s")
    if measurement.kept_bytes is not None:
        remarks.append(f"keeps {measurement.kept_bytes >> 20} MiB")
    if measurement.spare_bytes:
        remarks.append(f"{measurement.spare_bytes} bytes beyond its result")
    return f"{microseconds:.1f}" + "".join(f" ({remark})" for remark in remarks)


def _fail_if_wrong(results: Sequence[ShapeResult]) -> None:
    for result in results:
        for name, measurement in result.entrants.items():
            if name.startswith("fp8kit") and not measurement.correct:
                fail(
                    f"{name} gave a wrong result on {result.shape}: error {measurement.error:.2g}."
                )
