"""fp8kit bench model."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Annotated

import typer

from fp8kit.bench.harness.results import Measurement, ShapeResult
from fp8kit.bench.harness.shapes import shape_text
from fp8kit.bench.harness.timing import ROUNDS, describe_method
from fp8kit.bench.suites import model
from fp8kit.cli.bench_run import CompareOption, NoiseOption, Run
from fp8kit.cli.options import JsonFlag, checked_choice, require_extra
from fp8kit.cli.output import print_progress, report_console, table
from fp8kit.recipes import RECIPES, checked_recipe

_GPU_METHOD = (
    f"device time from graph replays, and wall time for eager cases; median of {ROUNDS} rounds"
)


def bench_model(
    case: Annotated[
        list[str] | None,
        typer.Option(help="decode-BATCH, prefill-TOKENS or eager-BATCH; may be repeated."),
    ] = None,
    recipe: Annotated[str, typer.Option(help=", ".join(RECIPES))] = "rowwise",
    size: Annotated[
        str | None, typer.Option(help="llama-3-8b, the default on a GPU, or small.")
    ] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="Default: the size's own.")] = None,
    context: Annotated[
        int, typer.Option(min=2, help="The tokens that a decode step attends to.")
    ] = 128,
    as_json: JsonFlag = False,
    compare: CompareOption = None,
    noise: NoiseOption = None,
) -> None:
    """Prefill and decode of a Llama, beside bf16.

    Its weights are random. On a GPU, decode and prefill are compiled and replayed as a graph, and
    eager is decode without either. On a CPU nothing is compiled.
    """
    run = Run("model", as_json, compare, noise)
    on_gpu = run.device.type == "cuda"
    size = checked_choice("--size", size or ("llama-3-8b" if on_gpu else "small"), model.SIZES)
    checked_recipe(recipe)
    sizes = model.SIZES[size] | ({"num_hidden_layers": layers} if layers else {})
    names = case or (model.STANDARD_CASES if on_gpu else model.SMALL_CASES)
    cases = list(dict.fromkeys(model.parse_case(name, context) for name in names))
    ours = model.our_name(recipe)
    run.check_comparable([ours], [(each.name, each.shape(sizes)) for each in cases])
    require_extra("transformers", "transformers", "fp8kit bench model")

    models = model.Rivals(sizes, recipe, run.device)
    results = [_measure(models, each) for each in cases]
    weights = models.weight_bytes()
    method = _GPU_METHOD if on_gpu else describe_method(run.device)
    if not as_json:
        title = f"{run.card['name']}: {size} with {sizes['num_hidden_layers']} layers; {method}."
        _print(title, results, weights, ours)
    run.report(
        results,
        method,
        size=size,
        speedups={result.case: result.speedup(ours, model.PEER) for result in results},
        weight_bytes=weights,
        weight_share=weights[ours] / weights[model.PEER],
    )
    run.judge(results)


def _measure(models: model.Rivals, case: model.Case) -> ShapeResult:
    """Compiling takes a while, so each case is reported as it ends."""
    start = time.perf_counter()
    result = models.measure(case)
    times = "; ".join(f"{name} {_cell(found)}" for name, found in result.entrants.items())
    print_progress(f"{case.name}, after {time.perf_counter() - start:.0f} s: {times}")
    return result


def _print(
    title: str, results: Sequence[ShapeResult], weights: Mapping[str, int], ours: str
) -> None:
    rows = table("case", "batch x new x context", ours, model.PEER, "ratio", numeric=True)
    for result in results:
        speedup = result.speedup(ours, model.PEER)
        rows.add_row(
            result.case,
            shape_text(result.shape[2:]),
            *[_cell(found) for found in result.entrants.values()],
            "" if speedup is None else f"{speedup:.2f}x",
        )
    sizes = [f"{each / 1e6:,.1f} MB" for each in weights.values()]
    rows.add_row("weights", "", *sizes, f"{weights[ours] / weights[model.PEER]:.3f}")
    console = report_console()
    console.print(title, rows, sep="\n")
    console.print("The timed logits were checked against the bf16 model's. --json has the errors.")


def _cell(found: Measurement) -> str:
    if not found.correct or found.microseconds is None:
        return f"WRONG (error {found.error:.2g})"
    work, unit = found.work
    return f"{found.microseconds / 1e3:.2f} ms ({work / found.microseconds:.0f} {unit})"
