"""fp8kit verify, for transformers models."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from fp8kit.checkpoints import read_json
from fp8kit.checkpoints.file_names import CONFIG, is_of_diffusers
from fp8kit.cli.info import describe_device, versions
from fp8kit.cli.options import checked_choice, is_onnx_file, require_package
from fp8kit.cli.output import (
    fail,
    print_json,
    progress_console,
    report_console,
    table,
    with_progress,
)
from fp8kit.integrations.diffusers.pipelines import is_pipeline
from fp8kit.models.report import conversion_report
from fp8kit.nn.frozen.module import FrozenModule
from fp8kit.recipes import RECIPES
from fp8kit.verify.input_files import read_passage
from fp8kit.verify.limits import MEASURES, failures, limits_for
from fp8kit.verify.twin import quantized_twin, twin


def run(
    original: str,
    quantised: str | None,
    *,
    recipe: str | None,
    attention: bool,
    text: Path | None,
    audio: list[Path] | None,
    inputs: list[Path] | None,
    limits: Mapping[str, float],
    allow_pickle: bool,
    trust_remote_code: bool,
    worst: int,
    device: torch.device,
    as_json: bool,
) -> None:
    if quantised is not None and is_onnx_file(quantised):
        raise ValueError(f"{quantised} needs an ONNX file as its original; got {original}.")
    if (quantised is None) == (recipe is None) and (recipe or not attention):
        raise ValueError("verify needs either a quantised checkpoint or --recipe, and not both.")
    if recipe is not None:
        checked_choice("--recipe", recipe, RECIPES)
    if sum(map(bool, (text, audio, inputs))) > 1:
        raise ValueError("verify takes only one of --text, --audio and --inputs.")
    for path in inputs or ():
        if path.suffix.lower() in (".npz", ".npy", ".pt", ".pth"):
            raise ValueError(
                f"--inputs for a checkpoint must be a safetensors file; got {path}. Write it with "
                "safetensors.torch.save_file."
            )
    for name in filter(None, (original, quantised)):
        _check_kind(Path(name).expanduser())
    passage = None if text is None else read_passage(text)
    require_package("transformers", "fp8kit verify")
    if audio:
        require_package("soundfile", "--audio")

    with progress_console().status("Loading the models"):
        from fp8kit.verify import language_model, model_inputs  # these import transformers
        from fp8kit.verify.attention import round_attention
        from fp8kit.verify.model_comparison import compare_models
        from fp8kit.verify.model_pair import Original

        language_model.silence_logs()
        source = Original(original, device, allow_pickle, trust_remote_code)
        if audio:
            data = model_inputs.audio_inputs(source, audio)
        elif inputs:
            data = model_inputs.tensor_inputs(source, inputs)
        else:
            data = model_inputs.text_inputs(source, passage)
        if quantised is not None:
            model = source.load_quantized(quantised)
        else:
            model = quantized_twin(source.model, recipe) if recipe else twin(source.model)
        has_cache = attention and round_attention(model)
    frozen = sum(isinstance(module, FrozenModule) for module in model.modules())
    if not frozen and (quantised or recipe):
        raise ValueError(f"{quantised or original} has no layer that runs in FP8.")

    findings = compare_models(source.model, model, with_progress(data.batches, "Comparing"))
    faults, features = failures(findings, limits), conversion_report(model).features
    report = {
        "original": original,
        "quantized": quantised,
        "recipe": recipe,
        "device": describe_device(device),
        "versions": versions(),
        "inputs": data.description,
        "fp8_layers": frozen,
        "fp8_attention_layers": sum(each.reason is None for each in features),
        "fp8_cache": has_cache,
        "passed": not faults,
        "failures": faults,
        "limits": limits_for(findings, limits),
        **asdict(findings),
    }
    if as_json:
        print_json(report)
    else:
        _print(report, worst)
    if faults:
        fail(f"the quantised model does not pass: {'; '.join(faults)}.")


def _check_kind(path: Path) -> None:
    is_diffusers = (path / CONFIG).is_file() and is_of_diffusers(read_json(path / CONFIG))
    if is_diffusers or is_pipeline(path) or (path.is_file() and path.suffix == ".safetensors"):
        raise ValueError(
            f"verify takes the folders of transformers models, and ONNX files; {path} is a single "
            "file or of diffusers. Compare images made from one seed instead."
        )


def _print(report: dict[str, Any], worst: int) -> None:
    console = report_console()
    quantized = report["quantized"] or f"its {report['recipe'] or 'float'} form"
    attention = f"FP8 attention in {report['fp8_attention_layers']}, " * bool(
        report["fp8_attention_layers"]
    )
    attention += "an FP8 cache, " * report["fp8_cache"]
    console.print(
        f"{report['original']} against {quantized}, with {report['fp8_layers']} layers in FP8, "
        f"{attention}on {report['inputs']} ({report['device']['name']}).",
        soft_wrap=True,
    )
    measures = table("measure", "value", "limit")
    if report["original_perplexity"] is not None:
        change = f"{report['original_perplexity']:.2f} to {report['quantized_perplexity']:.2f}"
        measures.add_row("perplexity", change, "")
    for name, limit in report["limits"].items():
        style = MEASURES[name].format
        shown = "" if limit is None else f"{limit:{style}}"
        measures.add_row(MEASURES[name].label, f"{report[name]:{style}}", shown)
    console.print(measures)
    if worst and report["layer_errors"]:
        rows = table("layers that lose most", "own error")
        for name, error in list(report["layer_errors"].items())[:worst]:
            rows.add_row(name, f"{error:.2%}")
        console.print(rows)
    console.print("Passed." if report["passed"] else "FAILED.")
