"""The library saves and loads its own modules, and fp8kit the transformers models inside them."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from fp8kit.checkpoints import open_checkpoint, read_json
from fp8kit.checkpoints.model_set import write_model_set
from fp8kit.checkpoints.text import write_json
from fp8kit.integrations.model_guards import TRANSFORMERS_CLASS, first_frozen
from fp8kit.integrations.patching import wrap
from fp8kit.integrations.sentence_transformers.library import is_model_class, own_modules
from fp8kit.integrations.transformers import loading, saving
from fp8kit.models.libraries import is_instance
from fp8kit.nn.frozen.module import FrozenModule

_SETTINGS = "config_sentence_transformers.json"
# In those. Without it the folder loads as the transformers model that it also is.
_CLASS_KEY = "fp8kit_model_class"
_REQUEST = "fp8kit_allow_pickle"  # among the library's `model_kwargs`, it marks a call as ours


def saved_class(folder: Path) -> Any:
    """That of the model which `save_model` wrote there, or None."""
    name = None
    with suppress(OSError):
        name = read_json(folder / _SETTINGS).get(_CLASS_KEY)
    if name is None:
        return None
    import sentence_transformers

    if not is_model_class(found := getattr(sentence_transformers, str(name), None)):
        raise ValueError(f"sentence-transformers has no model {name!r}. Pass model_class.")
    return found


def load_model(
    name_or_path: str | os.PathLike[str],
    model_class: Any,
    allow_pickle: bool,
    hub: dict[str, Any],
    options: dict[str, Any],
) -> Any:
    """`options` are those of the class, or `dtype` and `device_map` for its transformers model."""
    from transformers import PreTrainedModel

    wrap(PreTrainedModel, "from_pretrained", _from_pretrained)
    inner: dict[str, Any] = {
        name: options.pop(name)
        for name in ("dtype", "torch_dtype", "device_map")
        if name in options
    }
    inner |= (options.pop("model_kwargs", None) or {}) | {_REQUEST: allow_pickle}
    hub = {name.replace("cache_dir", "cache_folder"): each for name, each in hub.items()}
    name = os.path.expanduser(name_or_path)
    model = model_class(name, model_kwargs=inner, **hub, **options)
    if first_frozen(model) is None:
        raise loading.not_fp8(name_or_path, "sentence-transformers")
    return model


def _from_pretrained(load: Callable[..., Any], kind: type, /, *args: Any, **options: Any) -> Any:
    """The library picks the class, which for T5 and its kin is the encoder alone."""
    if _REQUEST not in options:
        return load(kind, *args, **options)
    allow_pickle, own = options.pop(_REQUEST), dict(options)
    hub = loading.pop_hub_options(own)
    checkpoint = open_checkpoint(args[0], allow_pickle=allow_pickle, **hub)
    if not checkpoint.layers:
        return load(kind, *args, **options)
    own.pop("adapter_kwargs", None)  # an Auto class's, for finding the files
    return loading.load_model(checkpoint, args[0], kind, allow_pickle, own)


def save_model(
    model: Any,
    folder: str | os.PathLike[str],
    convention: str,
    max_shard_bytes: int,
    overwrite: bool,
) -> None:
    names = {module: name for name, module in model.named_modules()}
    for module in (modules := own_modules(model)):
        if isinstance(module, FrozenModule):
            raise ValueError(
                f"{names[module]} is FP8, but sentence-transformers stores its own layers in "
                "floats. Call fp8kit.dequantize_model on that layer's module first."
            )
    inner = {
        child: getattr(module, "processor", None) or module.tokenizer
        for module in modules
        for child in module.children()
        if is_instance(child, TRANSFORMERS_CLASS) and first_frozen(child)
    }

    def save(child: Any, path: str, **_: object) -> None:
        saving.save_model(child, path, convention, inner[child], max_shard_bytes)

    with write_model_set(folder, True, overwrite) as draft:
        try:
            for child in inner:
                vars(child)["save_pretrained"] = partial(save, child)
            model.save(str(draft), create_model_card=False)
        finally:
            for child in inner:
                vars(child).pop("save_pretrained", None)
        known = next(
            kind for kind in type(model).__mro__ if "sentence_transformers." in kind.__module__
        )
        write_json(draft / _SETTINGS, read_json(draft / _SETTINGS) | {_CLASS_KEY: known.__name__})
