"""A denoiser in one float file becomes ComfyUI's FP8 form, under the same names, or goes back.

The file has no config to build a model from, so its linear layers are told by their names.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Collection, Iterable
from pathlib import Path

import torch

from fp8kit.checkpoints.comfyui import names
from fp8kit.checkpoints.comfyui.reading import SingleFile
from fp8kit.checkpoints.comfyui.writing import write_file
from fp8kit.checkpoints.pieces import dequantize_in_pieces, quantize_in_pieces
from fp8kit.checkpoints.refusals import STOPS_COMFYUI, stopping_tensor
from fp8kit.integrations.quantizing.request import BF16, CheckpointReport, Request, check_output
from fp8kit.models.layer_kinds import is_in_router
from fp8kit.models.layer_selection import matches_pattern
from fp8kit.recipes import RECIPES, checked_recipe

_DENOISER_PREFIXES = (names.DENOISER_PREFIX, "model.model.", "net.")
_TIMESTEP_EMBEDDER = re.compile(r"(^|[._])(time|t_embedder|distilled_guidance)")
_OTHER_MODEL = re.compile(r"lora|controlnet|control_model|zero_convs|input_hint")
_IN_BLOCKS = re.compile(r"(?!\w*embed)\w*(blocks?|layers|refiner)\.")
_NOT_LINEAR = re.compile(r"embed|(norm|bias|table)[^.]*$")
# ComfyUI renames a file that has all of one of these, which are diffusers', and drops its scales.
_RENAMED_BY_COMFYUI = (
    {"x_embedder.weight", "proj_out.weight"},
    {"pos_embed.proj.weight"},
    {"conv_in.weight"},
    {"noise_refiner.0.attention.norm_k.weight"},
)


def quantize_file(
    source: SingleFile, file: Path, request: Request, skip: Iterable[str]
) -> CheckpointReport:
    _check_request(source, file, request)
    is_fp8 = request.to != BF16
    report = CheckpointReport.of(source, names.CONVENTION if is_fp8 else None)
    layers = {layer.weight: module for module, layer in source.layers.items()}
    chosen, is_renamed = set(), False
    if is_fp8:
        prefix = _denoiser_prefix(source)
        reasons = _reasons(source, prefix, list(skip))
        report.left = {name: reason for name, reason in reasons.items() if reason}
        chosen = reasons.keys() - report.left.keys()
        if not chosen:
            raise ValueError(f"{source.path} has no linear layer to quantise.")
        is_renamed = _is_renamed_by_comfyui(source, prefix)
    report.converted = sorted(name.removesuffix(".weight") for name in (*chosen, *layers))

    with write_file(file, source.metadata, is_fp8, request.overwrite) as out:
        for name in request.progress(source, sorted([*source.plain, *layers])):
            if name in chosen:
                weight, device = source.read(name), torch.device(request.device)
                codes = quantize_in_pieces(name, weight, "tensor", False, device)
                out.add_layer(name.removesuffix(".weight"), codes)
            elif name in layers:
                codes = source.read_layer(layers[name]).weight
                out.add(name, dequantize_in_pieces(codes, torch.bfloat16))
            else:
                out.add(name, source.read(name))
        if is_renamed:
            out.add(STOPS_COMFYUI, stopping_tensor())
    if is_renamed:
        warnings.warn(
            "Only fp8kit loads this file: it has diffusers' names, under which ComfyUI would drop "
            "the scales. For ComfyUI, start from the file that the model's maker gives.",
            stacklevel=2,
        )
    report.output_bytes = out.nbytes
    return report


def _check_request(source: SingleFile, file: Path, request: Request) -> None:
    if request.to not in (names.CONVENTION, BF16):
        raise ValueError(
            f"--to must be {names.CONVENTION} or {BF16} for a single file; got {request.to!r}. For "
            "a folder, give the model's folder, or load the file and call fp8kit.save_pretrained."
        )
    request.check(source.path, bool(source.layers), not source.layers)
    if source.layers and request.to != BF16:
        raise ValueError(f"{source.path} is FP8 already. For floats, pass --to bf16.")
    if request.recipe is not None and checked_recipe(request.recipe) != RECIPES["tensorwise"]:
        raise ValueError(
            f"ComfyUI's form has one scale for each weight, so --recipe must be tensorwise; got "
            f"{request.recipe}."
        )
    if file.suffix.lower() not in names.SUFFIXES:
        raise ValueError(f"The output for a single file must be a .safetensors file; got {file}.")
    check_output([source], file)


def _denoiser_prefix(source: SingleFile) -> str:
    """ComfyUI's loaders of other kinds of model would pass over the scales."""
    found = set(map(names.prefix_of, source.plain))
    prefix = next((each for each in _DENOISER_PREFIXES if each in found), "")
    own = [name for name in source.plain if names.prefix_of(name) == prefix]
    if not any(map(_TIMESTEP_EMBEDDER.search, own)) or any(map(_OTHER_MODEL.search, own)):
        raise ValueError(
            f"{source.path} must hold a denoiser, and not a LoRA, a ControlNet, a text encoder or "
            "a VAE alone. For any other model, give the folder that holds config.json."
        )
    return prefix


def _reasons(source: SingleFile, prefix: str, skip: Collection[str]) -> dict[str, str]:
    """For each matrix, why it is left, or nothing."""
    modules = [
        name.removesuffix(".weight")
        for name in source.plain
        if name.endswith(".weight") and len(source.tensors[name].shape) == 2
    ]
    with_experts = {name.partition(".experts.")[0] for name in source.plain if ".experts." in name}
    for pattern in skip:
        if not any(matches_pattern(module, pattern) for module in modules):
            warnings.warn(f"skip pattern {pattern!r} matches no layer.", stacklevel=3)

    def reason(module: str) -> str:
        own = module.removeprefix(prefix)
        if names.prefix_of(module) != prefix:
            return "not in the denoiser"
        if any(matches_pattern(module, pattern) for pattern in skip):
            return "skipped"
        if not _IN_BLOCKS.match(own):
            return "an embedder, or part of the output projection"
        if is_in_router(module, with_experts.__contains__):
            return "a router"
        return "an embedder, a norm or a table" if _NOT_LINEAR.search(own) else ""

    return {f"{module}.weight": reason(module) for module in modules}


def _is_renamed_by_comfyui(source: SingleFile, prefix: str) -> bool:
    own = {name.removeprefix(prefix) for name in source.plain}
    is_renamed = any(marks <= own for marks in _RENAMED_BY_COMFYUI)
    if is_renamed and prefix:  # it would pass over the tensor that stops it
        raise ValueError(
            f"{source.path} has diffusers' names behind {prefix}, under which ComfyUI would drop "
            "the scales. Give the model's folder instead."
        )
    return is_renamed
