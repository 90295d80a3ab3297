"""fp8kit quantize: its options, which go to the module for their kind of model."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from fp8kit.cli import quantize_checkpoint
from fp8kit.cli.options import (
    FORMATS,
    DeviceOption,
    JsonFlag,
    PickleFlag,
    RemoteCodeFlag,
    chosen_device,
    is_onnx_file,
    refuse_other_kinds_options,
    require_package,
)
from fp8kit.integrations.quantizing.request import TARGETS
from fp8kit.recipes import RECIPES

_TO_HELP = f"{', '.join(TARGETS)}; for a single file, comfyui (its default) or bf16."
_RECIPE_HELP = f"{', '.join(RECIPES)}; default: rowwise, or blockwise with --to fp8."
_FOR_CHECKPOINTS = (
    "to",
    "recipe",
    "shard_gb",
    "revision",
    "variant",
    "allow_pickle",
    "trust_remote_code",
)
_FOR_ONNX = (
    "calibration",
    "batch_size",
    "target",
    "dtype",
    "percentile",
    "min_sqnr",
    "no_measure",
    "quantize_heads",
    "float_shortcuts",
)


def quantize(
    context: typer.Context,
    model: Annotated[
        str,
        typer.Argument(
            help="A folder, a name on the Hugging Face Hub, or a safetensors or ONNX file."
        ),
    ],
    out: Annotated[Path, typer.Argument(help="The folder or file to write.")],
    to: Annotated[str, typer.Option(help=_TO_HELP)] = "compressed-tensors",
    recipe: Annotated[str | None, typer.Option(help=_RECIPE_HELP)] = None,
    skip: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Layers to leave, such as 'layers.0' or '*_proj', or ONNX nodes; may be repeated.",
        ),
    ] = None,
    shard_gb: Annotated[float, typer.Option(help="The size of each file of weights, in GB.")] = 5.0,
    revision: Annotated[
        str | None, typer.Option(help="A branch, tag or commit on the Hub.")
    ] = None,
    variant: Annotated[
        str | None,
        typer.Option(help="The weights to prefer where there are several, such as fp16."),
    ] = None,
    allow_pickle: PickleFlag = False,
    trust_remote_code: RemoteCodeFlag = False,
    calibration: Annotated[
        Path | None, typer.Option(help="ONNX: a .npz file with real samples of each input.")
    ] = None,
    batch_size: Annotated[
        int | None,
        typer.Option(help="ONNX: samples to run at once, if the model allows; default: 8."),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(help="ONNX: the card to write for, such as gfx942; default: this one."),
    ] = None,
    dtype: Annotated[
        str | None,
        typer.Option(help=f"ONNX: {', '.join(FORMATS)}; default: e4m3fnuz for AMD, else e4m3fn."),
    ] = None,
    percentile: Annotated[
        float | None,
        typer.Option(help="ONNX: clip activations there, such as 99.99; default: none."),
    ] = None,
    min_sqnr: Annotated[
        float | None,
        typer.Option(help="ONNX: leave nodes until each output has this many dB; default: 20."),
    ] = None,
    no_measure: Annotated[
        bool, typer.Option("--no-measure", help="ONNX: leave no node for the harm that it does.")
    ] = False,
    quantize_heads: Annotated[
        bool, typer.Option("--quantize-heads", help="ONNX: quantise vocabulary heads too.")
    ] = False,
    float_shortcuts: Annotated[
        bool, typer.Option("--float-shortcuts", help="ONNX: keep residual shortcuts out of FP8.")
    ] = False,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace OUT even if it is not an earlier output.")
    ] = False,
    device: DeviceOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Write a model in FP8.

    A transformers or diffusers model, or a pipeline, becomes a folder. A denoiser's .safetensors
    file becomes another, for ComfyUI. An .onnx file becomes another, and needs --calibration.

    Linear layers and experts are converted, but not output heads, routers or tied weights. A source
    that is FP8 already keeps its codes and scales, in the convention of --to. --to bf16 writes
    floats again, and drops input and KV-cache scales.

    A folder's tokenizer, configs, licence, code and extra weight files are copied, and so are
    subfolders that hold a config or weights. The report names what is not: the model card, the
    weights in other forms, records of training, hidden and other files, and links that lead out of
    the folder.

    It refuses weights that hold NaN or infinity, and a config that does not fit the weights.
    Without --overwrite, FP8 replaces only an FP8 model, and bf16 only a model that fp8kit wrote. An
    OUT that holds files but no model, or a tokenizer or generation config of yours, is refused too.
    """
    refuse_other_kinds_options(context, model, _FOR_CHECKPOINTS, _FOR_ONNX)
    if is_onnx_file(model):
        require_package("onnx", "fp8kit quantize")
        from fp8kit.cli import quantize_onnx

        quantize_onnx.run(
            Path(model).expanduser(),
            out.expanduser(),
            calibration=calibration,
            batch_size=batch_size,
            target=target,
            dtype=dtype,
            percentile=percentile,
            skip=skip,
            min_sqnr=min_sqnr,
            no_measure=no_measure,
            quantize_heads=quantize_heads,
            float_shortcuts=float_shortcuts,
            overwrite=overwrite,
            device=chosen_device(device),
            as_json=as_json,
        )
    else:
        quantize_checkpoint.run(
            model,
            out,
            to=None if getattr(context.get_parameter_source("to"), "name", "") == "DEFAULT" else to,
            recipe=recipe,
            skip=skip,
            shard_gb=shard_gb,
            revision=revision,
            variant=variant,
            allow_pickle=allow_pickle,
            trust_remote_code=trust_remote_code,
            overwrite=overwrite,
            device=chosen_device(device),
            as_json=as_json,
        )
