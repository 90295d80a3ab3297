"""fp8kit verify: its options, which go to the module for their kind of model."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Annotated, Any

import typer

from fp8kit.cli import verify_checkpoint
from fp8kit.cli.options import (
    DeviceOption,
    JsonFlag,
    PickleFlag,
    RemoteCodeFlag,
    chosen_device,
    flag_of,
    is_onnx_file,
    refuse_other_kinds_options,
    require_package,
)
from fp8kit.recipes import RECIPES
from fp8kit.verify.limits import MEASURES
from fp8kit.verify.onnx_limits import E5M2_ALLOWANCE, NODE_SQNR, SQNR, Limits

_FOR_CHECKPOINTS = (
    "recipe",
    "attention",
    "text",
    "audio",
    "max_perplexity_rise",
    "max_kl",
    "max_error",
    "allow_pickle",
    "trust_remote_code",
)
_FOR_ONNX = ("min_sqnr", "min_node_sqnr", "max_rms", "allow_unpaired", "outputs_only", "batch_size")


def _limit_option(name: str) -> Any:
    measure = MEASURES[name]
    unit, factor = ("PERCENT", 100) if measure.format.endswith("%") else ("NATS", 1)
    default = "none" if measure.default_limit is None else f"{measure.default_limit * factor:g}"
    return typer.Option(metavar=unit, help=f"The limit on {measure.label}. Default: {default}.")


def _sqnr_option(subject: str, default: float) -> Any:
    defaults = f"Default: {default:g}, or {default - E5M2_ALLOWANCE:g} in E5M2."
    return typer.Option(metavar="DB", help=f"ONNX: the least SQNR of {subject}. {defaults}")


def verify(
    context: typer.Context,
    original: Annotated[str, typer.Argument(help="A folder, a name on the Hub, or an ONNX file.")],
    quantised: Annotated[
        str | None, typer.Argument(help="Its FP8 checkpoint or file, unless --recipe is given.")
    ] = None,
    recipe: Annotated[
        str | None, typer.Option(help=f"Quantise the original in memory: {', '.join(RECIPES)}.")
    ] = None,
    attention: Annotated[
        bool, typer.Option("--attention", help="Also use FP8 attention, and a decoder's FP8 cache.")
    ] = False,
    text: Annotated[Path | None, typer.Option(help="A text file. Default: a short sample.")] = None,
    audio: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A sound file for a speech model; may be repeated."),
    ] = None,
    inputs: Annotated[
        list[Path] | None,
        typer.Option(
            metavar="FILE",
            help="A safetensors file of the model's arguments, or for ONNX a .npz file of its "
            "inputs; may be repeated.",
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
    """Measure what a model loses in FP8, and fail if that is too much.

    It takes transformers models and ONNX files, but not diffusers' models. The exit status is 1 if
    a measure is past its limit.
    """
    refuse_other_kinds_options(context, original, _FOR_CHECKPOINTS, _FOR_ONNX)
    _check_sizes(min_sqnr=min_sqnr, min_node_sqnr=min_node_sqnr, max_rms=max_rms)
    given = _given_limits(
        perplexity_rise=max_perplexity_rise,
        kl_divergence=max_kl,
        top1_agreement=min_top1,
        output_error=max_error,
    )
    if is_onnx_file(original):
        require_package("onnx", "fp8kit verify")
        from fp8kit.cli import verify_onnx

        top1 = given.get("top1_agreement")
        verify_onnx.run(
            original,
            quantised,
            inputs=inputs,
            batch_size=batch_size,
            limits=Limits(min_sqnr, min_node_sqnr, max_rms, top1, allow_unpaired, outputs_only),
            worst=layers,
            device=chosen_device(device),
            as_json=as_json,
        )
    else:
        verify_checkpoint.run(
            original,
            quantised,
            recipe=recipe,
            attention=attention,
            text=text,
            audio=audio,
            inputs=inputs,
            limits=given,
            allow_pickle=allow_pickle,
            trust_remote_code=trust_remote_code,
            worst=layers,
            device=chosen_device(device),
            as_json=as_json,
        )


def _check_sizes(**options: float | None) -> None:
    for name, value in options.items():
        if value is not None and not 0 <= value < math.inf:
            raise ValueError(f"{flag_of(name)} must be a finite number, 0 or more; got {value}.")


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
