"""A pipeline's folder: an index, and a subfolder for each model, tokenizer and scheduler."""

from __future__ import annotations

import inspect
import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from torch.nn import Module

from fp8kit.checkpoints import Checkpoint, find_folder, read_json
from fp8kit.checkpoints.file_names import CONFIG, PIPELINE_INDEX, is_weights_file
from fp8kit.checkpoints.folder import list_tensors
from fp8kit.checkpoints.model_config import quantization_of
from fp8kit.checkpoints.model_set import write_model_set
from fp8kit.checkpoints.text import write_json
from fp8kit.formats import FP8_DTYPES
from fp8kit.integrations.diffusers import loading, saving
from fp8kit.integrations.diffusers.configs import find_class
from fp8kit.integrations.diffusers.layers import MODEL_CLASS, PIPELINE_CLASS, kind_of
from fp8kit.integrations.model_guards import first_frozen
from fp8kit.integrations.transformers import loading as transformers_loading
from fp8kit.integrations.transformers import saving as transformers_saving
from fp8kit.models.libraries import DENOISER, is_instance, is_subclass

_KEEPS_DTYPES = "_fp8kit_keeps_dtypes"  # in the index; diffusers passes over keys with a "_"


class StoredComponent(NamedTuple):
    folder: Path
    model_class: type | None  # None if it comes with code of its own
    is_model: bool


class Download(NamedTuple):
    """Where a pipeline's files come from, and which of them."""

    name_or_path: str | os.PathLike[str]
    allow_pickle: bool
    variant: str | None
    hub: dict[str, Any]

    def subfolder(self, name: str) -> Path:
        hub = dict(self.hub)
        subfolder = Path(hub.pop("subfolder", ""), name).as_posix()
        return find_folder(
            self.name_or_path, subfolder, self.allow_pickle, variant=self.variant, **hub
        )


def is_pipeline(path: Path) -> bool:
    return (path / PIPELINE_INDEX).exists() and not (path / CONFIG).exists()


def stored_components(
    folder: Path, download: Download, but: Collection[str] = ()
) -> dict[str, StoredComponent]:
    components = {}
    for name, entry in read_json(folder / PIPELINE_INDEX).items():
        is_pair = isinstance(entry, list) and [type(each) for each in entry] == [str, str]
        if name.startswith("_") or name in but or not is_pair:
            continue
        if not name.isidentifier() or not (path := download.subfolder(name)).is_dir():
            raise ValueError(
                f"{folder / PIPELINE_INDEX} lists {name!r}, but has no such subfolder."
            )
        found = find_class(*entry)
        has_weights = any(is_weights_file(each.name) for each in path.iterdir())
        is_model = issubclass(found, Module) if found else has_weights
        components[name] = StoredComponent(path, found, is_model)
    return components


def load_pipeline(
    folder: Path, download: Download, pipeline_class: Any, options: dict[str, Any]
) -> Any:
    """fp8kit loads the FP8 models, and diffusers the rest. `options` may have components."""
    import diffusers

    is_auto = getattr(pipeline_class, "__module__", "") == "diffusers.pipelines.auto_pipeline"
    if not (pipeline_class is None or is_auto or is_subclass(pipeline_class, PIPELINE_CLASS)):
        raise TypeError(
            f"model_class must be a pipeline's class, as {folder} is a pipeline; got "
            f"{pipeline_class}. For one of its models, pass subfolder."
        )
    if options.get("quantization_config") is not None:
        raise ValueError("fp8kit.from_pretrained does not take quantization_config.")
    dtype, device_map = transformers_loading.pop_dtype(options), options.pop("device_map", None)
    device = None if device_map is None else loading.checked_device(device_map)
    loaded, dtypes = _load_models(folder, download, dtype, device, options)
    if not loaded and not any(
        first_frozen(each) for each in options.values() if isinstance(each, Module)
    ):
        raise transformers_loading.not_fp8(download.name_or_path, "diffusers")
    options.setdefault("use_safetensors", None if download.allow_pickle else True)
    index = read_json(folder / PIPELINE_INDEX)
    named = find_class("diffusers", index.get("_class_name"))
    if pipeline_class in (None, diffusers.DiffusionPipeline):
        # The base class would load an optional component itself, even one that it is given.
        pipeline_class = (
            named if is_subclass(named, PIPELINE_CLASS) else diffusers.DiffusionPipeline
        )
    # diffusers asks for a part that was saved as None, such as SD3's third text encoder.
    for name in inspect.signature(named if is_auto and named else pipeline_class).parameters:
        if index.get(name) == [None, None]:
            options.setdefault(name, None)
    pipeline = pipeline_class.from_pretrained(
        str(folder), dtype=dtypes, variant=download.variant, **loaded, **options
    )
    return pipeline if device is None else pipeline.to(device)


def _load_models(
    folder: Path, download: Download, dtype: Any, device: Any, options: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The FP8 models, and the dtype for each of the others.

    Makers store each model in a type of its own, but few pipelines cast what one gives to the next.
    So they follow the denoiser by default, unless they were saved from a pipeline in memory.
    """
    follows = read_json(folder / PIPELINE_INDEX).get(_KEEPS_DTYPES) is not True
    given = [each.dtype for name, each in options.items() if kind_of(name, type(each)) == DENOISER]
    default = given[0] if given and follows else "auto"
    parts = stored_components(folder, download, but=options)
    is_denoiser = {
        name: kind_of(name, part.model_class or object) == DENOISER
        for name, part in parts.items()
        if part.is_model
    }
    loaded, dtypes = {}, {}
    for name in sorted(is_denoiser, key=is_denoiser.__getitem__, reverse=True):
        own = dtype.get(name, dtype.get("default", "auto")) if isinstance(dtype, dict) else dtype
        own, path = default if own == "auto" else own, parts[name].folder
        if not (path / CONFIG).exists():
            raise ValueError(f"{path} must hold a {CONFIG}; it has none.")
        config = read_json(path / CONFIG)
        tensors = list_tensors(path, config, download.allow_pickle, download.variant)
        types = [each.dtype for each in tensors.values()]
        if quantization_of(path, config) or not set(types).isdisjoint(FP8_DTYPES):
            settings = {"dtype": own, "device_map": device}
            loaded[name] = _load_component(parts[name], download, settings, options)
        else:
            dtypes[name] = loading.commonest_dtype(types) if own == "auto" else own
        if follows and default == "auto" and is_denoiser[name]:
            default = loaded[name].dtype if name in loaded else dtypes[name]
    return loaded, dtypes


def _load_component(
    part: StoredComponent, download: Download, settings: dict[str, Any], options: dict[str, Any]
) -> Any:
    checkpoint = Checkpoint(part.folder, download.allow_pickle, download.variant)
    if "model_type" not in checkpoint.config:
        return loading.load_model(checkpoint, part.model_class, {}, settings)
    settings["trust_remote_code"] = options.get("trust_remote_code", False)
    return transformers_loading.load_model(
        checkpoint, part.folder, part.model_class, download.allow_pickle, settings, is_whole=True
    )


def save_pipeline(
    pipeline: Any,
    folder: str | os.PathLike[str],
    convention: str,
    max_shard_bytes: int,
    overwrite: bool,
) -> None:
    with write_model_set(folder, True, overwrite) as draft:
        for name, part in pipeline.components.items():
            part = getattr(part, "_orig_mod", part)  # torch.compile's wrapper
            if is_instance(part, MODEL_CLASS):
                saving.save_model(part, draft / name, convention, max_shard_bytes)
            elif isinstance(part, Module) and first_frozen(part):
                transformers_saving.save_model(
                    part, draft / name, convention, None, max_shard_bytes
                )
            elif hasattr(part, "save_pretrained"):
                part.save_pretrained(str(draft / name))
            elif part is not None:
                raise TypeError(f"The pipeline's {name} has no save_pretrained; got {part!r:.80}.")
        index = json.loads(pipeline.to_json_string()) | {_KEEPS_DTYPES: True}
        write_json(draft / PIPELINE_INDEX, index)
