"""One checkpoint becomes another, a tensor at a time: into FP8, between conventions, or back."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from fp8kit.checkpoints import Checkpoint, CheckpointWriter, QuantizedLayer, write_checkpoint
from fp8kit.checkpoints.conventions import WRITERS
from fp8kit.checkpoints.file_names import ADAPTER_CONFIG, is_of_diffusers, standard_side_files
from fp8kit.checkpoints.pieces import Rounding, dequantize_in_pieces, quantize_in_pieces
from fp8kit.checkpoints.scheme import layer_name
from fp8kit.checkpoints.side_files import SideFiles
from fp8kit.checks import FLOAT_DTYPES
from fp8kit.integrations.diffusers.checkpoint_roles import DiffusersRoles
from fp8kit.integrations.quantizing.request import (
    BF16,
    CheckpointReport,
    Request,
    check_output,
    check_target,
)
from fp8kit.integrations.quantizing.roles import Role, Roles
from fp8kit.integrations.transformers.checkpoint_roles import RoleFinder
from fp8kit.models.changed_weights import keep_change
from fp8kit.recipes import Recipe, checked_recipe
from fp8kit.tensor import QTensor

DEFAULT_RECIPES = {"compressed-tensors": "rowwise", "fp8": "blockwise"}


def quantize_checkpoint(source: Checkpoint, folder: Path, request: Request) -> CheckpointReport:
    check_target(request.to)
    request.check(source.folder, bool(source.layers), not source.layers)
    check_output([source], folder)
    return write_converted(source, folder, request, roles_of(source, request), may_copy=False)


def roles_of(source: Checkpoint, request: Request, model_class: type | None = None) -> Roles:
    """`model_class` is for a diffusers model whose config may not lead to it."""
    if (source.folder / ADAPTER_CONFIG).exists():
        raise ValueError(f"{source.folder} has an adapter, which would be lost. Merge it first.")
    if not source.layers:
        WRITERS[request.to].stored_as(_recipe(request), False)
    if is_of_diffusers(source.config):
        return DiffusersRoles(source, request.skip, model_class)
    return RoleFinder(source, request.skip, request.trust_remote_code, request.to == BF16)


def write_converted(
    source: Checkpoint, folder: Path, request: Request, finder: Roles, may_copy: bool = True
) -> CheckpointReport:
    """With `may_copy`, a model that has nothing to convert is written as it is."""
    roles = {} if source.layers else _roles(source, finder)
    layers = {layer.weight: module for module, layer in source.layers.items()}
    quantized = sorted([*layers, *(name for name, role in roles.items() if role.kind != "left")])
    if not (quantized or may_copy):
        raise ValueError(f"{source.folder} has no linear layer to quantise.")
    config, left = dict(source.config), {n: r.reason for n, r in roles.items() if r.kind == "left"}
    # Rounding to nearest would undo a small change, such as a merged adapter.
    rounding = keep_change if config.get(finder.dequantized_key) is True else None
    if request.to == BF16 and layers:
        config[finder.dequantized_key] = True
    elif "skipped" not in left.values():
        config.pop(finder.dequantized_key, None)

    convention = request.to if quantized and request.to != BF16 else None
    side_files, report = (
        SideFiles(source.folder, folder, source),
        CheckpointReport.of(source, convention),
    )
    report.converted = [layer_name(name, len(source.tensors[name].shape)) for name in quantized]
    report.left, report.kv_scales = left, source.kv_scales
    report.files_copied, report.files_left = side_files.carried, side_files.left
    owners = {module: finder.owner(name) for name, module in layers.items()}
    form = finder.experts_form(convention, quantized)
    with write_checkpoint(
        folder, config, convention, request.max_shard_bytes, overwrite=request.overwrite
    ) as out:
        _add_side_files(out, side_files)
        for name in source.kv_scales if convention else []:
            out.add_kv_scale(name, source.read(name))
        for name in request.progress(source, sorted([*source.plain, *layers])):
            if form and name in form.changed:
                for key, weight in form.weights(name, partial(_read_float, source, layers)).items():
                    out.add(key, weight)
            elif name in layers and convention:
                out.add_layer(layers[name], source.read_layer(layers[name]))
            elif name in layers:
                _add_dequantized(out, source, layers[name], finder)
            elif name in roles and name not in left:
                for module, codes in _quantized(source, name, roles[name], request, rounding):
                    out.add_layer(module, QuantizedLayer(codes, _recipe(request)))
                    owners[module] = finder.owner(name)
            else:
                out.add(name, source.read(name))
        if convention:
            finder.describe(out, owners)
    report.output_bytes = out.nbytes
    return report


def _recipe(request: Request) -> Recipe:
    return checked_recipe(request.recipe or DEFAULT_RECIPES[request.to])


def _add_side_files(out: CheckpointWriter, side_files: SideFiles) -> None:
    """An earlier output may have been of another model, whose tokenizer must not stay."""
    earlier, folder = out.earlier, out.earlier.folder
    if not (earlier.holds_model or earlier.overwrite) and any(folder.glob("*")):
        raise ValueError(
            f"{folder} must be new, empty or an earlier output; it holds other files. To write "
            "beside them, pass --overwrite."
        )
    out.copied = side_files.copy_to(out.folder)
    found = standard_side_files(folder)
    if earlier.is_ours and not earlier.overwrite:
        for name in sorted(found - earlier.unchanged.keys() - out.copied):
            earlier.refuse(f"a {name} that fp8kit did not write", "Move it to the source")
    else:
        earlier.outdated |= found
    earlier.check_side_files(out.folder)


def _roles(source: Checkpoint, finder: Roles) -> dict[str, Role]:
    """The weights among the source's tensors."""
    roles = {}
    for name in source.plain:
        stored = source.tensors[name]
        role = finder.role(name)
        if role.kind not in ("left", "other") and stored.dtype not in FLOAT_DTYPES:
            raise ValueError(f"Unsupported scheme: the weight {name} is of type {stored.dtype}.")
        if role.kind != "other":
            roles[name] = role
    return roles


def _quantized(
    source: Checkpoint, name: str, role: Role, request: Request, rounding: Rounding | None
) -> Iterator[tuple[str, QTensor]]:
    """The layers that a stored weight becomes. A stack that stays one lies as it did."""
    weight = source.read(name)
    weight = weight.mT if role.is_transposed else weight
    matrices = {layer_name(name, weight.ndim): weight}
    if role.parts:
        matrices = {
            f"{name.rpartition('.')[0]}.{expert}.{part}": matrix
            for expert, parts in enumerate(weight)
            for part, matrix in zip(role.parts, parts.chunk(len(role.parts)), strict=True)
        }
    recipe = _recipe(request)
    for module, matrix in matrices.items():
        codes = quantize_in_pieces(
            name, matrix, recipe.weight_block, recipe.pow2, torch.device(request.device), rounding
        )
        yield module, codes.mT if role.is_transposed and codes.ndim == 3 else codes


def _read_float(source: Checkpoint, layers: dict[str, str], name: str) -> Tensor:
    if name not in layers:
        return source.read(name)
    return dequantize_in_pieces(source.read_layer(layers[name]).weight, torch.bfloat16)


def _add_dequantized(out: CheckpointWriter, source: Checkpoint, module: str, finder: Roles) -> None:
    name, weight = source.layers[module].weight, source.read_layer(module).weight
    weight = weight.mT if finder.is_conv1d(name) else weight
    out.add(name, dequantize_in_pieces(weight, torch.bfloat16))
