"""fp8kit bench."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Protocol

import torch
import typer

from fp8kit.bench.harness import shapes
from fp8kit.bench.harness.results import Pair, ShapeResult
from fp8kit.bench.harness.results import compare as compare_entrants
from fp8kit.bench.harness.shapes import Shape
from fp8kit.bench.harness.timing import describe_method
from fp8kit.bench.suites import gemm, grouped, linear, logits, portable, quantize, training
from fp8kit.cli.bench_attention import bench_attention
from fp8kit.cli.bench_diffusion import bench_diffusion
from fp8kit.cli.bench_host import bench_host
from fp8kit.cli.bench_model import bench_model
from fp8kit.cli.bench_moe import bench_moe
from fp8kit.cli.bench_onnx import bench_onnx
from fp8kit.cli.bench_run import CompareOption, NoiseOption, Run
from fp8kit.cli.bench_tables import print_times
from fp8kit.cli.options import JsonFlag, require_package
from fp8kit.cli.output import with_progress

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
    compare: CompareOption = None,
    noise: NoiseOption = None,
    models: Annotated[
        bool, typer.Option("--models", help="Run the layers of three public models instead.")
    ] = False,
) -> None:
    """Products, beside bf16 and PyTorch's FP8 ones.

    It runs the 33 standard shapes on a GPU, and a few small ones without.
    """
    run = Run("gemm", as_json, compare, noise)
    defaults = shapes.STANDARD_PRODUCTS if run.device.type == "cuda" else shapes.SMALL_PRODUCTS
    if models:
        if shape or run.device.type != "cuda":
            raise ValueError("--models needs a GPU, and takes the place of --shape.")
        defaults = shapes.MODEL_PRODUCTS
    chosen = [shapes.parse_shape(text, "MNK") for text in shape or ()] or defaults
    if plot is not None:
        require_package("matplotlib", "--plot")
        from fp8kit.bench.harness.plot import check_plot_path, plot_speedups

        check_plot_path(plot)
    results = _race(run, gemm, chosen, "MNK")
    if plot is not None:
        plot_speedups(results, f"FP8 products on {run.card['name']}", plot)
    run.judge(results)


@app.command("linear")
def bench_linear(
    shape: _ProductShapes = None,
    as_json: JsonFlag = False,
    compare: CompareOption = None,
    noise: NoiseOption = None,
) -> None:
    """A frozen layer with its quantising, beside bf16."""
    run = Run("linear", as_json, compare, noise)
    defaults = shapes.STANDARD_PRODUCTS if run.device.type == "cuda" else shapes.SMALL_PRODUCTS
    chosen = [shapes.parse_shape(text, "MNK") for text in shape or ()] or defaults
    run.judge(_race(run, linear, chosen, "MNK"))


@app.command("portable")
def bench_portable(
    shape: _ProductShapes = None,
    as_json: JsonFlag = False,
    compare: CompareOption = None,
    noise: NoiseOption = None,
) -> None:
    """The product that every other GPU runs.

    It is timed on FP8 units, decoded to 16 bits, preshuffled and weight-only.
    """
    run = Run("portable", as_json, compare, noise)
    chosen = [shapes.parse_shape(text, "MNK") for text in shape or ()] or shapes.STANDARD_PRODUCTS
    if run.device.type != "cuda":
        raise ValueError("bench portable needs a GPU, and PyTorch sees none.")
    run.judge(_race(run, portable, chosen, "MNK"))


@app.command("grouped")
def bench_grouped(
    shape: _GroupedShapes = None,
    as_json: JsonFlag = False,
    compare: CompareOption = None,
    noise: NoiseOption = None,
) -> None:
    """Grouped products, beside PyTorch's in bf16 and FP8. M counts the rows of all E groups."""
    run = Run("grouped", as_json, compare, noise)
    defaults = shapes.STANDARD_GROUPS if run.device.type == "cuda" else shapes.SMALL_GROUPS
    chosen = [grouped.parse_shape(text) for text in shape or ()] or defaults
    run.judge(_race(run, grouped, chosen, "EMNK"))


@app.command("training")
def bench_training(
    shape: _GroupedShapes = None,
    as_json: JsonFlag = False,
    compare: CompareOption = None,
    noise: NoiseOption = None,
) -> None:
    """Both passes of a layer in each recipe, beside bf16. E = 1 is a dense layer."""
    run = Run("training", as_json, compare, noise)
    defaults = shapes.STANDARD_LAYERS if run.device.type == "cuda" else shapes.SMALL_LAYERS
    chosen = [grouped.parse_shape(text) for text in shape or ()] or defaults
    run.judge(_race(run, training, chosen, "EMNK"))


@app.command("quantize")
def bench_quantize(
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="MxK", help="A shape of your own; may be repeated."),
    ] = None,
    as_json: JsonFlag = False,
    compare: CompareOption = None,
    noise: NoiseOption = None,
) -> None:
    """Quantising bf16, plain and fused, beside PyTorch.

    On a GPU torch.compile runs too. K is the width of the result, so silu_mul reads 2K columns.
    """
    run = Run("quantize", as_json, compare, noise)
    defaults = (
        shapes.STANDARD_ACTIVATIONS if run.device.type == "cuda" else shapes.SMALL_ACTIVATIONS
    )
    chosen = [shapes.parse_shape(text, "MK") for text in shape or ()] or defaults
    run.judge(_race(run, quantize, chosen, "MK", row_for_each_entrant=True))


@app.command("logits")
def bench_logits(
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="BxSxT", help="A shape of your own; may be repeated."),
    ] = None,
    as_json: JsonFlag = False,
    compare: CompareOption = None,
    noise: NoiseOption = None,
) -> None:
    """Causal MQA logits, beside eager PyTorch in bf16.

    Each of B sequences has S queries, with 64 heads of 128, and T keys, in pages of 64.
    """
    run = Run("logits", as_json, compare, noise)
    defaults = logits.STANDARD_SHAPES if run.device.type == "cuda" else logits.SMALL_SHAPES
    chosen = [shapes.parse_shape(text, "BST") for text in shape or ()] or defaults
    run.judge(_race(run, logits, chosen, "BST"))


app.command("attention")(bench_attention)
app.command("moe")(bench_moe)
app.command("host")(bench_host)
app.command("model")(bench_model)
app.command("diffusion")(bench_diffusion)
app.command("onnx")(bench_onnx)


class _Benchmark(Protocol):
    """A module of `fp8kit.bench`."""

    @property
    def PAIRS(self) -> Sequence[Pair]: ...

    def measure(self, shape: Shape, device: torch.device) -> ShapeResult: ...


def _race(
    run: Run,
    benchmark: _Benchmark,
    chosen: Sequence[Shape],
    axes: str,
    row_for_each_entrant: bool = False,
) -> list[ShapeResult]:
    method = describe_method(run.device)
    run.check_comparable({pair.ours for pair in benchmark.PAIRS}, [("", each) for each in chosen])
    results = [benchmark.measure(shape, run.device) for shape in with_progress(chosen, "Timing")]
    if not run.as_json:
        title = f"{run.card['name']}: microseconds a call; {method}."
        print_times(title, results, benchmark.PAIRS, axes, row_for_each_entrant)
    comparisons = [asdict(each) for each in compare_entrants(results, benchmark.PAIRS)]
    run.report(results, method, comparisons=comparisons)
    return results
