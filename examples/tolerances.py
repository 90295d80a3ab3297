"""The table in docs/accuracy.md: what four published models lose in each recipe.

    espeak-ng -f src/fp8kit/verify/sample_text.txt -w speech.wav
    python examples/tolerances.py speech.wav

Each row is what `fp8kit verify MODEL --recipe RECIPE` reports. It fails if any row does.

The published figures are from a CPU, with the `reference` backend in float32, PyTorch 2.13 and
transformers 5.27. The speech is by eSpeak NG 1.51 and takes 251 s; no recording of a person was
tried. BERT has its masked-token head. Another processor rounds its sums in another order: on an AMD
EPYC with AVX2, the first row has +1.70% and 0.0204 in place of +1.13% and 0.0197.
"""

import argparse
import sys
from pathlib import Path

from fp8kit.cli.options import best_device
from fp8kit.recipes import RECIPES
from fp8kit.verify.input_files import read_passage
from fp8kit.verify.language_model import silence_logs
from fp8kit.verify.limits import MEASURES, failures
from fp8kit.verify.model_comparison import compare_models
from fp8kit.verify.model_inputs import audio_inputs, text_inputs
from fp8kit.verify.model_pair import Original
from fp8kit.verify.twin import quantized_twin

TEXT_MODELS = (
    "HuggingFaceTB/SmolLM2-135M",
    "distilbert/distilgpt2",
    "google-bert/bert-base-uncased",
)
SPEECH_MODEL = "openai/whisper-tiny"


def print_row(*cells):
    print("|", " | ".join(cells), "|", flush=True)


def cells_of(findings):
    before, after = findings.original_perplexity, findings.quantized_perplexity
    yield "" if before is None else f"{before:.2f} to {after:.2f}"
    for name, measure in MEASURES.items():
        value = getattr(findings, name)
        yield "" if value is None else f"{value:{measure.format}}"


def print_model(original, inputs):
    """Whether it passes in every recipe."""
    print(f"{original.name}: {inputs.description}", file=sys.stderr)
    verdicts = []
    for recipe in RECIPES:
        quantized = quantized_twin(original.model, recipe)
        findings = compare_models(original.model, quantized, inputs.batches)
        verdicts.append(not failures(findings, {}))
        name = original.name.partition("/")[2]
        print_row(name, recipe, *cells_of(findings), "yes" if verdicts[-1] else "no")
    return all(verdicts)


def main():
    parser = argparse.ArgumentParser(description="Print the tolerance table as Markdown.")
    parser.add_argument("speech", type=Path, help="a WAV file for Whisper")
    parser.add_argument("--text", type=Path, help="for the others; default: the package's sample")
    options = parser.parse_args()
    text = options.text and read_passage(options.text)
    silence_logs()

    labels = [each.label[0].upper() + each.label[1:] for each in MEASURES.values()]
    print_row("Model", "Recipe", "Perplexity", *labels, "Passes")
    print("|---|---|" + "--:|" * (1 + len(labels)) + "---|")
    passed = True
    for name in (*TEXT_MODELS, SPEECH_MODEL):
        original = Original(name, best_device())
        if name == SPEECH_MODEL:
            passed &= print_model(original, audio_inputs(original, [options.speech]))
        else:
            passed &= print_model(original, text_inputs(original, text))
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
