"""transformers' configs and model class for a checkpoint."""

from __future__ import annotations

import copy
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModel, GenerationConfig, PreTrainedConfig, PreTrainedModel
from transformers.dynamic_module_utils import get_class_from_dynamic_module
from transformers.models.auto import modeling_auto

from fp8kit.checkpoints import Checkpoint, read_json, without_quantization
from fp8kit.checkpoints.file_names import CONFIG, GENERATION_CONFIG
from fp8kit.checks import OUTPUT_DTYPES


def model_config(
    checkpoint: Checkpoint, trusted: bool, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """The config without its quantisation, and those of `options` that do not override it."""
    given = options.pop("config", None)
    if given is not None:
        return _given_config(given), options
    settings = without_quantization(checkpoint.config)
    reference = settings.get("auto_map", {}).get("AutoConfig")
    if reference and not trusted and settings.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ValueError(
            f"{checkpoint.folder} is a model with code of its own. "
            "If you trust that code, pass --trust-remote-code or trust_remote_code=True."
        )
    config_class = _remote_class(checkpoint, reference, "AutoConfig") if trusted else None
    if config_class is None:
        config_class, options = AutoConfig, {**options, "trust_remote_code": False}
    # transformers reads only plain UTF-8, and applies its repairs only to what it reads itself.
    with tempfile.TemporaryDirectory() as folder, _blaming_config(checkpoint):
        Path(folder, CONFIG).write_text(json.dumps(settings))
        config, unused = config_class.from_pretrained(folder, return_unused_kwargs=True, **options)
    return config, {name: value for name, value in unused.items() if name in options}


def empty_model(checkpoint: Checkpoint, trusted: bool) -> Any:
    """The model that the config describes, on the meta device."""
    config, _ = model_config(checkpoint, trusted, {})
    wanted = None if config.architectures else AutoModel
    model_class = find_model_class(checkpoint, config, wanted, trusted)
    return built_empty(checkpoint, model_class, config_for(model_class, config))


def config_for(model_class: Any, config: Any) -> Any:
    """A language model may be loaded out of a larger one."""
    text_config = config.get_text_config()
    return text_config if model_class.config_class is type(text_config) else config


def built_empty(checkpoint: Checkpoint, model_class: Any, config: Any) -> Any:
    with torch.device("meta"), _blaming_config(checkpoint):
        return model_class._from_config(copy.deepcopy(config))


@contextmanager
def _blaming_config(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise
    except Exception as error:  # a config with a wrong value fails in any way at all
        cause = f"{type(error).__name__}: {error}"
        if isinstance(error, KeyError) and error.args:
            for key in _keys_set_to(error.args[0], checkpoint.config):
                cause = f"its {key} is {error}, which transformers does not know"
        raise ValueError(
            f"The model of {checkpoint.folder / CONFIG} cannot be built: {cause}"
        ) from error


def _keys_set_to(value: object, settings: dict[str, Any]) -> Iterator[str]:
    for key, each in settings.items():
        if isinstance(each, dict):
            yield from (f"{key}.{inner}" for inner in _keys_set_to(value, each))
        elif each == value or (isinstance(each, list) and value in each):
            yield key


def stored_dtype(checkpoint: Checkpoint, config: Any) -> torch.dtype:
    """What `dtype="auto"` means. Some configs name no type, or FP8."""
    named = getattr(torch, config.dtype, None) if isinstance(config.dtype, str) else config.dtype
    found = [named, *(checkpoint.tensors[name].dtype for name in checkpoint.plain)]
    return next((dtype for dtype in found if dtype in OUTPUT_DTYPES), torch.bfloat16)


def generation_config(checkpoint: Checkpoint) -> Any:
    path = checkpoint.folder / GENERATION_CONFIG
    if path.exists():
        return GenerationConfig.from_dict(read_json(path))
    return GenerationConfig.from_model_config(without_quantization(checkpoint.config))


def find_model_class(checkpoint: Checkpoint, config: Any, wanted: Any, trusted: bool) -> Any:
    """`wanted` is a model class, an Auto class, or None for the class that the config names."""
    if isinstance(wanted, type) and issubclass(wanted, PreTrainedModel):
        return wanted
    if wanted is not None and not hasattr(wanted, "_model_mapping"):
        raise TypeError(f"model_class must be a model or Auto class of transformers; got {wanted}.")
    name = wanted.__name__ if wanted else next(iter(config.architectures or []), "")
    for auto_name, reference in getattr(config, "auto_map", {}).items() if trusted else ():
        if name == auto_name or str(reference).endswith(f".{name}"):
            return _remote_class(checkpoint, reference, auto_name)
    found = wanted._model_mapping.get(type(config), None) if wanted else _named_class(name, config)
    found = found[0] if isinstance(found, (tuple, list)) else found
    if not (isinstance(found, type) and issubclass(found, PreTrainedModel)):
        raise ValueError(
            f"transformers has no class {name!r} for a model of type {config.model_type!r}. Pass "
            "model_class, or --trust-remote-code or trust_remote_code=True for code that you trust."
        )
    return found


def _named_class(name: str, config: Any) -> Any:
    """transformers reads some configs as another type's; the class must then be that type's."""
    found = getattr(transformers, name, None)
    if type(config) is getattr(found, "config_class", type(config)):
        return found
    for table_name, table in vars(modeling_auto).items():
        is_task = table_name.startswith("MODEL_") and table_name.endswith("_MAPPING_NAMES")
        if is_task and config.model_type in table and name in table.values():
            return getattr(transformers, str(table[config.model_type]), None)
    return None


def _remote_class(checkpoint: Checkpoint, reference: str | None, auto_name: str) -> Any:
    if reference is None:
        return None
    found = get_class_from_dynamic_module(reference, str(checkpoint.folder))
    found.register_for_auto_class(auto_name)  # so that its code is saved with it
    return found


def _given_config(config: Any) -> Any:
    if not isinstance(config, PreTrainedConfig):
        raise TypeError(f"config must be a PreTrainedConfig; got {type(config).__name__}.")
    config = copy.deepcopy(config)
    for section in (config, config.get_text_config(decoder=True)):
        for key in vars(section).keys() - without_quantization(vars(section)):
            del vars(section)[key]
    return config
