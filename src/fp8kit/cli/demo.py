"""fp8kit demo."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

from fp8kit.cli.options import JsonFlag, best_device, checked_choice, require_package
from fp8kit.cli.output import print_json, progress_console, report_console, table
from fp8kit.devices import fp8_dtype
from fp8kit.formats import dtype_name
from fp8kit.integrations.transformers.generation.prepare import prepare_generation
from fp8kit.models.convert import quantize_model
from fp8kit.models.report import conversion_report
from fp8kit.nn import Linear
from fp8kit.recipes import RECIPES
from fp8kit.verify.input_files import read_passage
from fp8kit.verify.plan_log import count_plans

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_QUESTION, _OPENING = "What is the capital of France?", "The capital of France is"


def demo(
    model: Annotated[str, typer.Argument(help="A name on the Hub, or a folder.")] = DEFAULT_MODEL,
    recipe: Annotated[str, typer.Option(help=", ".join(RECIPES))] = "rowwise",
    prompt: Annotated[str | None, typer.Option(help="What to ask, or to continue.")] = None,
    text: Annotated[Path | None, typer.Option(help="A text file to measure perplexity on.")] = None,
    new_tokens: Annotated[int, typer.Option(min=1, help="The longest answer.")] = 32,
    as_json: JsonFlag = False,
) -> None:
    """Compare a language model before and after quantising.

    It shows the size, the perplexity and an answer, and on a GPU the speed after
    prepare_generation. The default model is a download of 270 MB.
    """
    checked_choice("--recipe", recipe, RECIPES)
    if prompt is not None and not prompt.strip():
        raise ValueError("--prompt must not be empty.")
    passage = None if text is None else read_passage(text)
    require_package("transformers", "fp8kit demo")
    report = _run(model, recipe, prompt, passage, new_tokens)
    if as_json:
        print_json(report)
    else:
        _print(report)


def _run(
    name: str, recipe: str, prompt: str | None, text: str | None, new_tokens: int
) -> dict[str, Any]:
    device = best_device()
    with progress_console().status("Loading the model") as status:
        from fp8kit.verify import language_model  # imports transformers

        language_model.silence_logs()
        model, tokenizer = language_model.load(name)
        tokens = language_model.tokenize(
            tokenizer, language_model.sample_text() if text is None else text
        )
        request = prompt or (_QUESTION if tokenizer.chat_template else _OPENING)
        stored_dtype = model.dtype
        # Most CPUs are far slower in 16 bits. Sizes still count the stored type.
        model = model.float() if device.type == "cpu" else model.to(device)

        def measure() -> dict[str, Any]:
            answer, rate = language_model.timed_answer(model, tokenizer, request, new_tokens)
            return {
                "bytes": language_model.weight_bytes(model, stored_dtype),
                "answer": answer,
                "tokens_per_second": rate,
            }

        status.update("Running the original")
        before = measure() | {"perplexity": language_model.perplexity(model, tokens)}
        status.update("Running it in FP8")
        quantize_model(model, recipe=recipe)
        with count_plans(model) as calls:
            perplexity = language_model.perplexity(model, tokens)
        prepare_generation(model)
        after = measure() | {"perplexity": perplexity}
    return {
        "model": name,
        "device": str(device),
        "recipe": recipe,
        "stored_dtype": dtype_name(stored_dtype),
        "format": dtype_name(fp8_dtype(device)),
        "layers": sum(isinstance(module, Linear) for module in model.modules()),
        "tokens": len(tokens),
        "prompt": request,
        "before": before,
        "after": after,
        "features": {each.feature: each.reason for each in conversion_report(model).features},
        "ran_on": [
            {"backend": backend, "kernel": kernel, "calls": count}
            for (backend, kernel), count in calls.most_common()
        ],
    }


def _print(report: dict[str, Any]) -> None:
    before, after = report["before"], report["after"]

    def change(key: str) -> str:
        return f"({after[key] / before[key] - 1:+.1%})"

    rows = table("", f"before ({report['stored_dtype']})", f"after ({report['format']})")
    rows.add_row(
        "size",
        f"{before['bytes'] / 1e6:.0f} MB",
        f"{after['bytes'] / 1e6:.0f} MB {change('bytes')}",
    )
    rows.add_row(
        "perplexity",
        f"{before['perplexity']:.2f}",
        f"{after['perplexity']:.2f} {change('perplexity')}",
    )
    if before["tokens_per_second"]:
        rates = before["tokens_per_second"], after["tokens_per_second"]
        rows.add_row(
            "tokens a second", f"{rates[0]:.0f}", f"{rates[1]:.0f} ({rates[1] / rates[0]:.1f}x)"
        )
    rows.add_row("answer", *(" ".join(each["answer"].split()) for each in (before, after)))
    console = report_console()
    console.print(f"{report['model']}: {report['layers']} layers in FP8, {report['recipe']} recipe")
    console.print(f"Prompt: {report['prompt']}")
    console.print(rows)
    console.print(f"Perplexity is over {report['tokens']} tokens.")
    for feature, reason in report["features"].items():
        console.print(
            f"generate ran {f'without {feature}: {reason}' if reason else f'with {feature}'}."
        )
    for each in report["ran_on"]:
        console.print(
            f"{each['calls']} products ran on {report['device']}: "
            f"{each['backend']} backend, {each['kernel']} kernel."
        )
