"""One checkpoint becomes another, a tensor at a time: into FP8, between conventions, or back."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from fp8kit.checkpoints import Checkpoint, CheckpointWriter, QuantizedLayer, write_checkpoint
from fp8kit.checkpoints.conventions import WRITERS
from fp8kit.checkpoints.file_names import ADAPTER_CONFIG, standard_side_files
from fp8kit.checkpoints.pieces import dequantize_in_pieces, quantize_in_pieces
from fp8kit.checkpoints.scheme import layer_name
from fp8kit.checkpoints.side_files import SideFiles
from fp8kit.checkpoints.writer import SHARD_BYTES
from fp8kit.checks import FLOAT_DTYPES
from fp8kit.integrations.transformers.checkpoint_roles import Role, RoleFinder
from fp8kit.integrations.transformers.library import DEQUANTIZED_KEY
from fp8kit.models.changed_weights import keep_change
from fp8kit.models.layer_selection import Skip
from fp8kit.recipes import Recipe, checked_recipe
from fp8kit.tensor import QTensor

BF16 = "bf16"
TARGETS = (*WRITERS, BF16)
DEFAULT_RECIPES = {"compressed-tensors": "rowwise", "fp8": "blockwise"}


@dataclass
class CheckpointReport:
    source_convention: str | None
    convention: str | None
    source_bytes: int
    output_bytes: int = 0
    converted: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)  # each weight, with the reason
    kv_scales: list[str] = field(default_factory=list)
    files_copied: list[str] = field(default_factory=list)
    files_left: dict[str, str] = field(default_factory=dict)  # each file or folder, with the reason


def quantize_checkpoint(
    source: Checkpoint,
    folder: Path,
    *,
    to: str = "compressed-tensors",
    recipe: Recipe | str | None = None,
    skip: Skip = None,
    device: torch.device | str = "cpu",
    max_shard_bytes: int = SHARD_BYTES,
    trust_remote_code: bool = False,
    overwrite: bool = False,
    progress: Callable[[list[str]], Iterable[str]] = iter,
) -> CheckpointReport:
    """A source that is FP8 already keeps its codes and scales, so it takes no recipe."""
    from fp8kit.integrations.transformers.pretrained.llama4_layers import ExpertsForm
    from fp8kit.integrations.transformers.pretrained.plain_loading import describe_layers

    _check_request(source, to, recipe, skip)
    _check_output(source, folder)
    chosen = None if source.layers else checked_recipe(recipe or DEFAULT_RECIPES[to])
    if chosen is not None:
        WRITERS[to].stored_as(chosen, False)
    finder = RoleFinder(source, skip, trust_remote_code, stacks_experts=to == BF16)
    roles = {} if chosen is None else _roles(source, finder)
    layers = {layer.weight: module for module, layer in source.layers.items()}
    quantized = sorted([*layers, *(name for name, role in roles.items() if role.kind != "left")])
    if not quantized:
        raise ValueError(f"{source.folder} has no linear layer to quantise.")
    config = dict(source.config)
    if to == BF16:
        config[DEQUANTIZED_KEY] = True
    elif not skip:
        config.pop(DEQUANTIZED_KEY, None)

    convention, side_files = None if to == BF16 else to, SideFiles(source.folder, folder, source)
    report = CheckpointReport(
        source.scheme.convention if source.scheme else None,
        convention,
        sum(tensor.nbytes for tensor in source.tensors.values()),
        converted=[layer_name(name, len(source.tensors[name].shape)) for name in quantized],
        left={name: role.reason for name, role in roles.items() if role.kind == "left"},
        kv_scales=source.kv_scales,
        files_copied=side_files.carried,
        files_left=side_files.left,
    )
    owners = {module: finder.owner(name) for name, module in layers.items()}
    form = ExpertsForm(finder.model, finder.routes, convention, quantized)
    with write_checkpoint(folder, config, convention, max_shard_bytes, overwrite=overwrite) as out:
        _add_side_files(out, side_files)
        for name in source.kv_scales if convention else []:
            out.add_kv_scale(name, source.read(name))
        for name in progress(sorted([*source.plain, *layers])):
            if name in form.changed:
                for key, weight in form.weights(name, partial(_read_float, source, layers)).items():
                    out.add(key, weight)
            elif name in layers and convention:
                out.add_layer(layers[name], source.read_layer(layers[name]))
            elif name in layers:
                _add_dequantized(out, source, layers[name], finder)
            elif chosen is not None and name in roles and roles[name].kind != "left":
                for module, codes in _quantized(source, name, roles[name], chosen, device):
                    out.add_layer(module, QuantizedLayer(codes, chosen))
                    owners[module] = finder.owner(name)
            else:
                out.add(name, source.read(name))
        if convention:
            describe_layers(out, finder.model, owners)
    report.output_bytes = out.nbytes
    return report


def _check_request(source: Checkpoint, to: str, recipe: Recipe | str | None, skip: Skip) -> None:
    if to not in TARGETS:
        raise ValueError(f"--to must be one of {', '.join(TARGETS)}; got {to!r}.")
    if source.layers and (recipe is not None or skip):
        raise ValueError(
            f"{source.folder} is FP8 already, and its values are kept, so --recipe and --skip do "
            "not apply. Start from the original model, or go through --to bf16."
        )
    if (source.folder / ADAPTER_CONFIG).exists():
        raise ValueError(f"{source.folder} has an adapter, which would be lost. Merge it first.")
    if to == BF16 and not source.layers:
        raise ValueError(f"{source.folder} has no FP8 layer to turn into bf16.")


def _check_output(source: Checkpoint, folder: Path) -> None:
    folder = folder.expanduser()
    needed = {source.folder, *(tensor.file for tensor in source.tensors.values())}
    if any(path.resolve().is_relative_to(folder.resolve()) for path in needed):
        raise ValueError(f"The output, {folder}, must not be the source or hold it.")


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


def _roles(source: Checkpoint, finder: RoleFinder) -> dict[str, Role]:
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
    source: Checkpoint, name: str, role: Role, recipe: Recipe, device: torch.device | str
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
    # Rounding to nearest would undo a small change, such as a merged adapter.
    rounding = keep_change if source.config.get(DEQUANTIZED_KEY) is True else None
    for module, matrix in matrices.items():
        codes = quantize_in_pieces(
            name, matrix, recipe.weight_block, recipe.pow2, torch.device(device), rounding
        )
        yield module, codes.mT if role.is_transposed and codes.ndim == 3 else codes


def _read_float(source: Checkpoint, layers: dict[str, str], name: str) -> Tensor:
    if name not in layers:
        return source.read(name)
    return dequantize_in_pieces(source.read_layer(layers[name]).weight, torch.bfloat16)


def _add_dequantized(
    out: CheckpointWriter, source: Checkpoint, module: str, finder: RoleFinder
) -> None:
    name, weight = source.layers[module].weight, source.read_layer(module).weight
    weight = weight.mT if finder.is_conv1d(name) else weight
    out.add(name, dequantize_in_pieces(weight, torch.bfloat16))
