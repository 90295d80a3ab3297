"""fp8kit verify."""

from __future__ import annotations

import math
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from fp8kit.cli.info import describe_device, versions
from fp8kit.cli.model_options import PickleFlag, RemoteCodeFlag
from fp8kit.cli.output import (
    DeviceOption,
    JsonFlag,
    chosen_device,
    fail,
    print_json,
    progress_console,
    report_console,
    require_extra,
    table,
    with_progress,
)
from fp8kit.cli.quantize_onnx import is_onnx_file
from fp8kit.nn.frozen_module import FrozenModule
from fp8kit.recipes import RECIPES, checked_recipe
from fp8kit.verify.input_files import read_passage
from fp8kit.verify.limits import MEASURES, failures, limits_for
from fp8kit.verify.onnx_limits import E5M2_ALLOWANCE, NODE_SQNR, SQNR, Limits
from fp8kit.verify.twin import quantized_twin


def _limit_option(name: str) -> Any:
    measure = MEASURES[name]
    unit, factor = ("PERCENT", 100) if measure.format.endswith("%") else ("NATS", 1)
    default = "none" if measure.default_limit is None else f"{measure.default_limit * factor:g}"
    return typer.Option(metavar=unit, help=f"The limit on {measure.label}. Default: {default}.")


def _sqnr_option(subject: str, default: float) -> Any:
    defaults = f"Default: {default:g}, or {default - E5M2_ALLOWANCE:g} in E5M2."
    return typer.Option(metavar="DB", help=f"ONNX: the least SQNR of {subject}. {defaults}")


def verify(
    original: Annotated[str, typer.Argument(help="A folder, a name on the Hub, or an ONNX file.")],
    quantised: Annotated[
        str | None, typer.Argument(help="Its FP8 checkpoint or file, unless --recipe is given.")
    ] = None,
    recipe: Annotated[
        str | None, typer.Option(help=f"Quantise the original in memory: {', '.join(RECIPES)}.")
    ] = None,
    text: Annotated[Path | None, typer.Option(help="A text file. Default: a short sample.")] = None,
    audio: Annotated[
        list[Path] | None, typer.Option(help="A WAV file for a speech model; may be repeated.")
    ] = None,
    inputs: Annotated[
        list[Path] | None,
        typer.Option(
            help="A safetensors file of the model's arguments, or for ONNX a .npz file of its "
            "inputs; may be repeated."
        ),
    ] = None,
    max_perplexity_rise: Annotated[float | None, _limit_option("perplexity_rise")] = None,
    max_kl: Annotated[float | None, _limit_option("kl_divergence")] = None,
    min_top1: Annotated[float | None, _limit_option("top1_agreement")] = None,
    max_error: Annotated[float | None, _limit_option("output_error")] = None,
    layers: Annotated[int, typer.Option(min=0, help="How many of the worst to print.")] = 5,
    allow_pickle: PickleFlag = False,
    trust_remote_code: RemoteCodeFlag = False,
    device: DeviceOption = None,
    as_json: JsonFlag = False,
    min_sqnr: Annotated[float | None, _sqnr_option("each output", SQNR)] = None,
    min_node_sqnr: Annotated[float | None, _sqnr_option("each node", NODE_SQNR)] = None,
    max_rms: Annotated[
        float | None,
        typer.Option(help="ONNX: the limit on MIGraphX's RMS error, such as 0.08. Default: none."),
    ] = None,
    allow_unpaired: Annotated[
        bool, typer.Option("--allow-unpaired", help="ONNX: pass nodes that cannot be checked.")
    ] = False,
    outputs_only: Annotated[
        bool, typer.Option("--outputs-only", help="ONNX: report the nodes, but do not judge them.")
    ] = False,
    batch_size: Annotated[
        int | None, typer.Option(min=1, help="ONNX: the samples in a batch. Default: 8.")
    ] = None,
) -> None:
    """Measure what a model loses in FP8, and fail if that is too much."""
    if is_onnx_file(original):
        _refuse(
            "transformers models",
            recipe=recipe,
            text=text,
            audio=audio or None,
            max_perplexity_rise=max_perplexity_rise,
            max_kl=max_kl,
            max_error=max_error,
            allow_pickle=allow_pickle,
            trust_remote_code=trust_remote_code,
        )
        _check_sizes(min_sqnr=min_sqnr, min_node_sqnr=min_node_sqnr, max_rms=max_rms)
        if outputs_only and min_node_sqnr is not None:
            raise ValueError("--outputs-only judges no node, so it takes no --min-node-sqnr.")
        top1 = _given_limits(top1_agreement=min_top1).get("top1_agreement")
        limits = Limits(min_sqnr, min_node_sqnr, max_rms, top1, allow_unpaired, outputs_only)
        if quantised is None:
            raise ValueError(f"verify needs the quantised file after {original}.")
        if not inputs:
            raise ValueError("verify needs --inputs: a .npz file of real inputs for the model.")
        require_extra("onnx", "onnx", "fp8kit verify")
        from fp8kit.cli.verify_onnx import verify_onnx

        worker = chosen_device(device)
        verify_onnx(original, quantised, inputs, batch_size, limits, layers, worker, as_json)
        return

    if quantised is not None and is_onnx_file(quantised):
        raise ValueError(f"{quantised} needs an ONNX file as its original; got {original}.")
    _refuse(
        "ONNX files",
        min_sqnr=min_sqnr,
        min_node_sqnr=min_node_sqnr,
        max_rms=max_rms,
        allow_unpaired=allow_unpaired,
        outputs_only=outputs_only,
        batch_size=batch_size,
    )
    if (quantised is None) == (recipe is None):
        raise ValueError("verify needs either a quantised checkpoint or --recipe, and not both.")
    if recipe is not None:
        checked_recipe(recipe)
    if sum(map(bool, (text, audio, inputs))) > 1:
        raise ValueError("verify takes only one of --text, --audio and --inputs.")
    given = _given_limits(
        perplexity_rise=max_perplexity_rise,
        kl_divergence=max_kl,
        top1_agreement=min_top1,
        output_error=max_error,
    )
    passage, worker = None if text is None else read_passage(text), chosen_device(device)
    require_extra("transformers", "transformers", "fp8kit verify")

    with progress_console().status("Loading the models"):
        from fp8kit.verify import language_model, model_inputs  # these import transformers
        from fp8kit.verify.model_comparison import compare_models
        from fp8kit.verify.model_pair import Original

        language_model.silence_logs()
        source = Original(original, worker, allow_pickle, trust_remote_code)
        if audio:
            data = model_inputs.audio_inputs(source, audio)
        elif inputs:
            data = model_inputs.tensor_inputs(source, inputs)
        else:
            data = model_inputs.text_inputs(source, passage)
        if recipe is None:
            model = source.load_quantized(str(quantised))
        else:
            model = quantized_twin(source.model, recipe)
    frozen = sum(isinstance(module, FrozenModule) for module in model.modules())
    if not frozen:
        raise ValueError(f"{quantised or original} has no layer that runs in FP8.")

    findings = compare_models(source.model, model, with_progress(data.batches, "Comparing"))
    faults = failures(findings, given)
    report = {
        "original": original,
        "quantized": quantised,
        "recipe": recipe,
        "device": describe_device(worker),
        "versions": versions(),
        "inputs": data.description,
        "fp8_layers": frozen,
        "passed": not faults,
        "failures": faults,
        "limits": limits_for(findings, given),
        **asdict(findings),
    }
    if as_json:
        print_json(report)
    else:
        _print(report, layers)
    if faults:
        fail(f"the quantised model does not pass: {'; '.join(faults)}.")


def _refuse(kind: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None and value is not False:
            raise ValueError(f"{_flag(name)} is only for {kind}.")


def _check_sizes(**options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not 0 <= value < math.inf:
            raise ValueError(f"{_flag(name)} must be a finite number, 0 or more; got {value}.")


def _flag(parameter: str) -> str:
    return f"--{parameter.replace('_', '-')}"


def _given_limits(**typed: float | None) -> dict[str, float]:
    limits = {}
    for name, value in typed.items():
        if value is None:
            continue
        measure = MEASURES[name]
        most = 100 if measure.is_floor else math.inf
        if not 0 <= value <= most:
            raise ValueError(f"{measure.option} must be from 0 to {most}; got {value}.")
        limits[name] = value / 100 if measure.format.endswith("%") else value
    return limits


def _print(report: dict[str, Any], worst: int) -> None:
    console = report_console()
    quantized = report["quantized"] or f"its {report['recipe']} form"
    console.print(
        f"{report['original']} against {quantized}, with {report['fp8_layers']} layers in FP8, "
        f"on {report['inputs']} ({report['device']['name']}).",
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
    if worst:
        rows = table("layers that lose most", "own error")
        for name, error in list(report["layer_errors"].items())[:worst]:
            rows.add_row(name, f"{error:.2%}")
        console.print(rows)
    console.print("Passed." if report["passed"] else "FAILED.")
