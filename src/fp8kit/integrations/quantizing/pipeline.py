"""A pipeline's denoisers and text encoders are converted, and its other parts copied."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from torch.nn import Module

from fp8kit.checkpoints import Checkpoint
from fp8kit.checkpoints.file_names import CONFIG
from fp8kit.checkpoints.model_set import write_model_set
from fp8kit.checkpoints.side_files import SideFiles, copy_side_file
from fp8kit.integrations.diffusers.layers import kind_of
from fp8kit.integrations.diffusers.pipelines import Download, StoredComponent, stored_components
from fp8kit.integrations.quantizing.checkpoint import roles_of, write_converted
from fp8kit.integrations.quantizing.request import (
    BF16,
    CheckpointReport,
    Request,
    check_output,
    check_target,
)
from fp8kit.integrations.quantizing.roles import Roles
from fp8kit.models.layer_selection import OUTSIDE, SkipRule, matches_pattern
from fp8kit.models.libraries import DENOISER, TEXT_ENCODER


def quantize_pipeline(
    source: Path, download: Download, folder: Path, request: Request, skip: Iterable[str]
) -> CheckpointReport:
    """The patterns in `skip` match names that begin with their model's, as in `quantize_model`."""
    check_target(request.to)
    parts = stored_components(source, download)
    models = {
        name: Checkpoint(part.folder, download.allow_pickle, download.variant)
        for name, part in parts.items()
        if part.is_model
    }
    check_output(models.values(), folder)
    is_fp8 = request.to != BF16
    floats = [
        name for name in models if not models[name].layers and _is_converted(name, parts[name])
    ]
    request.check(source, any(each.layers for each in models.values()), bool(floats and is_fp8))

    unmatched, roles = dict.fromkeys(skip, True), {}
    for name, model in models.items():  # all first, so that a bad config costs no time
        if model.layers or (name in floats and is_fp8):
            own = replace(request, skip=_skip_below(name, unmatched))
            roles[name] = roles_of(model, own, parts[name].model_class)

    report = CheckpointReport(None, request.to if is_fp8 else None, 0)
    with write_model_set(folder, is_fp8, request.overwrite) as draft:
        _copy_settings(source, draft, folder, report, but=parts)
        for name, part in parts.items():
            if name not in models:
                _copy_settings(part.folder, draft / name, folder, report, f"{name}/")
                continue
            done = write_converted(models[name], draft / name, request, roles.get(name, Roles()))
            _add(report, name, done)
            if name not in roles and is_fp8:
                report.left[name] = OUTSIDE
        if not report.converted:
            raise ValueError(f"{source} has no linear layer to quantise.")
    for pattern in filter(unmatched.get, unmatched):
        if not any(matches_pattern(name, pattern) for name in parts):
            warnings.warn(f"skip pattern {pattern!r} matches no layer.", stacklevel=2)
    return report


def _is_converted(name: str, part: StoredComponent) -> bool:
    return kind_of(name, part.model_class or object) in (DENOISER, TEXT_ENCODER)


def _skip_below(model: str, unmatched: dict[str, bool]) -> SkipRule:
    def is_skipped(name: str, _: Module) -> bool:
        found = [each for each in unmatched if matches_pattern(f"{model}.{name}", each)]
        unmatched.update(dict.fromkeys(found, False))
        return bool(found)

    return is_skipped


def _copy_settings(
    source: Path,
    target: Path,
    output: Path,
    report: CheckpointReport,
    prefix: str = "",
    but: Iterable[str] = (),
) -> None:
    """`but` names subfolders that are written otherwise."""
    files, others = SideFiles(source, output), set(but)

    def is_other(name: str) -> bool:
        return name.partition("/")[0] in others

    # A subfolder that the index does not list would arrive without its weights.
    unlisted = {name.partition("/")[0] for name in files.carried if "/" in name and not prefix}
    files.left |= dict.fromkeys(unlisted, "no part of the pipeline")
    names = files.copy_to(target, [name for name in files.carried if "/" in name and not prefix])
    if (source / CONFIG).is_file():
        copy_side_file(source / CONFIG, target / CONFIG)
        names.add(CONFIG)
    report.files_copied += [prefix + name for name in sorted(names)]
    report.files_left |= {prefix + k: why for k, why in files.left.items() if not is_other(k)}


def _add(report: CheckpointReport, model: str, part: CheckpointReport) -> None:
    report.source_convention = report.source_convention or part.source_convention
    report.source_bytes += part.source_bytes
    report.output_bytes += part.output_bytes
    report.converted += [f"{model}.{name}" for name in part.converted]
    report.kv_scales += [f"{model}.{name}" for name in part.kv_scales]
    report.left |= {f"{model}.{name}": why for name, why in part.left.items()}
    report.files_copied += [f"{model}/{name}" for name in part.files_copied]
    report.files_left |= {f"{model}/{name}": why for name, why in part.files_left.items()}
