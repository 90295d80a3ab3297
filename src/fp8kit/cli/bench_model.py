"""fp8kit bench model."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Annotated

import typer

from fp8kit.bench.harness.results import ShapeResult, our_name
from fp8kit.bench.harness.shapes import shape_text
from fp8kit.bench.harness.timing import ROUNDS
from fp8kit.bench.suites import model
from fp8kit.cli.bench_run import CompareOption, NoiseOption, Run
from fp8kit.cli.bench_tables import rate_cell, size_cells
from fp8kit.cli.options import JsonFlag, checked_choice, require_package
from fp8kit.cli.output import print_progress, report_console, table
from fp8kit.recipes import RECIPES

_GPU_METHOD = (
    f"device time from {ROUNDS} graph replays for decode and prefill, and wall time for the rest; "
    "medians of rounds taken in turn"
)
_CPU_METHOD = "wall time on the CPU, medians of rounds taken in turn; it says nothing about any GPU"


def bench_model(
    case: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help=f"{model.CASE_FORMS}; may be repeated."),
    ] = None,
    recipe: Annotated[str, typer.Option(help=", ".join(RECIPES))] = "rowwise",
    size: Annotated[
        str | None,
        typer.Option(help=f"{', '.join(model.SIZES)}. Default: the first, and small on a CPU."),
    ] = None,
    layers: Annotated[int | None, typer.Option(min=1, help="Default: the size's own.")] = None,
    context: Annotated[
        int, typer.Option(min=2, help="The tokens that a decode step attends to, or of a prompt.")
    ] = 128,
    rounds: Annotated[
        int | None, typer.Option(min=1, help="Of each eager case. Default: 5 to 15, by its length.")
    ] = None,
    as_json: JsonFlag = False,
    compare: CompareOption = None,
    noise: NoiseOption = None,
) -> None:
    """Generation and training of a language model, beside bf16.

    Its weights are random. On a GPU, decode and prefill are compiled and replayed as a graph, and
    eager is decode without either. On a CPU all three are eager. generate is the default call, for
    96 new tokens. prepared is the same after prepare_generation, beside bf16 with a static cache,
    which compiles. train is both eager passes of one block after prepare_training. compiled is the
    same under torch.compile, and lora has PEFT's adapters on a frozen block. The sizes with
    experts, qwen3-30b-a3b and small-moe, run only generate and prepared.
    """
    run = Run("model", as_json, compare, noise)
    on_gpu = run.device.type == "cuda"
    size = checked_choice("--size", size or ("llama-3-8b" if on_gpu else "small"), model.SIZES)
    checked_choice("--recipe", recipe, RECIPES)
    sizes = model.SIZES[size] | ({"num_hidden_layers": layers} if layers else {})
    cases = model.chosen_cases(case or (), size, context, on_gpu)
    ours = our_name(recipe)
    run.check_comparable([ours], [(each.name, each.shape(sizes)) for each in cases])
    require_package("transformers", "fp8kit bench model")
    if any(each.kind == "lora" for each in cases):
        require_package("peft", "a lora case")

    models = model.Rivals(sizes, recipe, run.device)
    results = [_measure(models, each, rounds) for each in cases]
    weights = {} if all(each.is_block for each in cases) else models.weight_bytes()
    method = _GPU_METHOD if on_gpu else _CPU_METHOD
    if not as_json:
        title = f"{run.card['name']}: {size} with {sizes['num_hidden_layers']} layers; {method}."
        _print(title, results, weights, ours)
    run.report(
        results,
        method,
        size=size,
        speedups={result.case: result.speedup(ours, model.PEER) for result in results},
        weight_bytes=weights,
        weight_share=weights[ours] / weights[model.PEER] if weights else None,
    )
    run.judge(results)


def _measure(models: model.Rivals, case: model.Case, rounds: int | None) -> ShapeResult:
    """Compiling takes a while, so each case is reported as it ends."""
    start = time.perf_counter()
    result = models.measure(case, rounds)
    cells = [(name, rate_cell(found), found.note) for name, found in result.entrants.items()]
    times = "; ".join(f"{name} {cell}" + f", {note}" * bool(note) for name, cell, note in cells)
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
            *[rate_cell(found) for found in result.entrants.values()],
            "" if speedup is None else f"{speedup:.2f}x",
        )
        if peaks := [each.peak_bytes for each in result.entrants.values() if each.peak_bytes]:
            rows.add_row("  peak memory", "", *size_cells(*peaks))
    if weights:
        rows.add_row("weights", "", *size_cells(weights[ours], weights[model.PEER]))
    console = report_console()
    console.print(title, rows, sep="\n")
    console.print(
        "Logits and tokens were checked against the bf16 model, and a block's output and gradients "
        "against float32. --json has the errors."
    )
