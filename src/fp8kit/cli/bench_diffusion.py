"""fp8kit bench diffusion."""

from __future__ import annotations

from typing import Annotated

import typer

from fp8kit.bench.harness.memory import weight_bytes
from fp8kit.bench.harness.results import our_name
from fp8kit.bench.suites import diffusion
from fp8kit.cli.bench_run import CompareOption, NoiseOption, Run
from fp8kit.cli.bench_tables import rate_cell, size_cells
from fp8kit.cli.options import JsonFlag, checked_choice, require_package
from fp8kit.cli.output import report_console, table, with_progress
from fp8kit.recipes import RECIPES


def bench_diffusion(
    case: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="eager or compiled; may be repeated.")
    ] = None,
    recipe: Annotated[str, typer.Option(help=", ".join(RECIPES))] = "rowwise",
    pixels: Annotated[
        int | None, typer.Option(min=16, help="The image's side. Default: 1024, and 128 on a CPU.")
    ] = None,
    as_json: JsonFlag = False,
    compare: CompareOption = None,
    noise: NoiseOption = None,
) -> None:
    """One denoising step of Flux.1-dev, beside bf16.

    It runs after quantize_model and convert_attention. Its weights are random, and both models
    together take 36 GB. compiled uses diffusers' compile_repeated_blocks. A CPU runs a small model,
    by default only eagerly.
    """
    run = Run("diffusion", as_json, compare, noise)
    on_gpu, ours = run.device.type == "cuda", our_name(recipe)
    size, pixels = "flux.1-dev" if on_gpu else "small", pixels or (1024 if on_gpu else 128)
    if pixels % diffusion.PIXELS_IN_A_TOKEN:
        raise ValueError(f"--pixels must be a multiple of 16; got {pixels}.")
    cases = [checked_choice("--case", each, diffusion.CASES) for each in case or ()]
    cases = cases or list(diffusion.CASES[: 1 + on_gpu])
    checked_choice("--recipe", recipe, RECIPES)
    shape = diffusion.shape_of(size, pixels)
    run.check_comparable([ours], [(each, shape) for each in cases])
    require_package("diffusers", "fp8kit bench diffusion")

    models = diffusion.rivals(size, recipe, run.device)
    results = [
        diffusion.measure(models, each, shape, run.device)
        for each in with_progress(cases, "Timing")
    ]
    weights = {name: weight_bytes(model) for name, model in models.items()}
    speedups = {each.case: each.speedup(ours, diffusion.PEER) for each in results}
    method = f"wall time, median of {diffusion.ROUNDS} steps taken in turn"
    if not as_json:
        rows = table("case", ours, diffusion.PEER, "ratio", numeric=True)
        for each in results:
            ratio = f"{speedups[each.case]:.2f}x" if speedups[each.case] else ""
            rows.add_row(each.case, *map(rate_cell, each.entrants.values()), ratio)
        rows.add_row("weights", *size_cells(*weights.values()))
        console = report_console()
        console.print(f"{run.card['name']}: {size} at {pixels}x{pixels}; {method}.", rows, sep="\n")
        console.print("Each timed result was checked against eager bf16. --json has the errors.")
    run.report(results, method, size=size, speedups=speedups, weight_bytes=weights)
    run.judge(results)
