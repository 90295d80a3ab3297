"""The options that several commands take, and the checks of what a user gave."""

from __future__ import annotations

import importlib.util
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Annotated

import torch
import typer

from fp8kit.formats import FP8_DTYPES, dtype_name

FORMATS = {dtype_name(dtype): dtype for dtype in FP8_DTYPES}
EXTRAS = {
    "transformers": "transformers",
    "soundfile": "transformers",
    "diffusers": "diffusers",
    "onnx": "onnx",
    "matplotlib": "plot",
}

JsonFlag = Annotated[bool, typer.Option("--json", help="Print the report as JSON.")]
DeviceOption = Annotated[str | None, typer.Option(help="Such as cuda:1; default: the first GPU.")]
PickleFlag = Annotated[
    bool, typer.Option("--allow-pickle", help="Read pytorch_model.bin if there is no other.")
]
RemoteCodeFlag = Annotated[
    bool, typer.Option("--trust-remote-code", help="Run the code that comes with the model.")
]


def flag_of(parameter: str) -> str:
    return f"--{parameter.replace('_', '-')}"


def checked_choice(flag: str, given: str, choices: Collection[str]) -> str:
    if given not in choices:
        raise ValueError(f"{flag} must be one of {', '.join(choices)}; got {given!r}.")
    return given


def is_onnx_file(model: str) -> bool:
    path = Path(model).expanduser()
    return path.suffix.lower() == ".onnx" and not path.is_dir()


def refuse_other_kinds_options(
    context: typer.Context, model: str, for_checkpoints: Iterable[str], for_onnx: Iterable[str]
) -> None:
    """An option that would do nothing for this kind of model is an error, even at its default."""
    if is_onnx_file(model):
        parameters, why = for_checkpoints, f"checkpoints, and {model} is an ONNX file"
    else:
        parameters, why = for_onnx, f"ONNX files, and {model} is not one"
    for name in parameters:
        source = context.get_parameter_source(name)
        if source is not None and source.name == "COMMANDLINE":
            raise ValueError(f"{flag_of(name)} is for {why}.")


def require_package(package: str, user: str) -> None:
    """It names the whole extra, which has the package's companions and their lowest versions."""
    if importlib.util.find_spec(package) is None:
        wanted = f"'fp8kit[{EXTRAS[package]}]'" if package in EXTRAS else package
        raise ImportError(f"{user} needs {package}: pip install {wanted}")


def best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def chosen_device(name: str | None) -> torch.device:
    if name is None or (name == "cuda" and torch.cuda.is_available()):
        return best_device()
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if checked_choice("--device", name, [*gpus, "cpu"]) != "cpu":
        torch.cuda.set_device(name)  # graphs and events belong to the current one
    return torch.device(name)
