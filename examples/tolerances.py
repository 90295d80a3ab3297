"""The table in docs/accuracy.md: what four published models lose in each recipe.

    espeak-ng -f src/fp8kit/verify/sample_text.txt -w speech.wav
    python examples/tolerances.py speech.wav

Each row is what `fp8kit verify MODEL --recipe RECIPE` reports. It fails if any row does.
"""

import argparse
import json
import subprocess
import sys

from fp8kit.recipes import RECIPES
from fp8kit.verify.limits import MEASURES

TEXT_MODELS = (
    "HuggingFaceTB/SmolLM2-135M",
    "distilbert/distilgpt2",
    "google-bert/bert-base-uncased",
)
SPEECH_MODEL = "openai/whisper-tiny"


def verify(*arguments):
    command = [sys.executable, "-m", "fp8kit", "verify", *arguments, "--json"]
    output = subprocess.run(command, stdout=subprocess.PIPE, check=False).stdout
    return json.loads(output) if output else sys.exit(1)


def cells(report):
    perplexities = [report["original_perplexity"], report["quantized_perplexity"]]
    return [
        report["original"].partition("/")[2],
        report["recipe"],
        "" if None in perplexities else "{:.2f} to {:.2f}".format(*perplexities),
        *[
            "" if report[name] is None else f"{report[name]:{measure.format}}"
            for name, measure in MEASURES.items()
        ],
        "yes" if report["passed"] else "no",
    ]


def print_row(texts):
    print("|", " | ".join(texts), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description="Print the tolerance table as Markdown.")
    parser.add_argument("speech", help="a WAV file for Whisper")
    parser.add_argument("--text", help="a text file for the others; default: the package's sample")
    options = parser.parse_args()
    inputs = dict.fromkeys(TEXT_MODELS, ("--text", options.text) if options.text else ())
    inputs[SPEECH_MODEL] = ("--audio", options.speech)

    labels = [each.label[0].upper() + each.label[1:] for each in MEASURES.values()]
    print_row(["Model", "Recipe", "Perplexity", *labels, "Passes"])
    print("|---|---|" + "--:|" * (1 + len(labels)) + "---|")
    passed = True
    for model, arguments in inputs.items():
        for recipe in RECIPES:
            report = verify(model, "--recipe", recipe, *arguments)
            print_row(cells(report))
            passed &= report["passed"]
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
