"""save_pretrained: a transformers model with FP8 layers becomes a checkpoint."""

from __future__ import annotations

import copy
import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fp8kit.checkpoints import CheckpointWriter, write_checkpoint
from fp8kit.checkpoints.conventions import check_writable
from fp8kit.checkpoints.file_names import (
    ADAPTER_CONFIG,
    is_tokenizer_file,
    is_weights_file,
    tokenizer_files,
)
from fp8kit.checkpoints.writer import SHARD_BYTES
from fp8kit.integrations import transformers_models
from fp8kit.nn.frozen_module import FrozenModule
from fp8kit.nn.frozen_state import keys_of
from fp8kit.nn.local_parts import is_distributed


def save_pretrained(
    model: Module,
    folder: str | os.PathLike[str],
    *,
    convention: str = "compressed-tensors",
    tokenizer: Any = None,
    max_shard_bytes: int = SHARD_BYTES,
) -> None:
    """Write a model from `from_pretrained` or `quantize_model`, in OCP, whole or not at all.

    `convention` is "compressed-tensors" or "fp8". `tokenizer` may also be a processor. Without
    one, `folder` keeps its tokenizer, or else gets that of the model's source, if it is at hand.
    """
    from fp8kit.integrations.pretrained.stored_layers import stored_layers

    pretrained = _checked_model(model)
    check_writable(convention)
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer must have save_pretrained; got {type(tokenizer).__name__}.")

    def is_outdated(name: str) -> bool:
        """What was left of an earlier tokenizer would mix with the new one."""
        has_new = is_tokenizer_file(name) and bool(tokenizer_files(writer.folder))
        return has_new or is_weights_file(name)

    config = _config(pretrained)
    with write_checkpoint(folder, config, convention, max_shard_bytes, is_outdated) as writer:
        _add_side_files(writer, pretrained, tokenizer)
        if tokenizer is None:
            _keep_tokenizer_of(Path(folder).expanduser(), writer)
        for module, layer in stored_layers(pretrained):
            writer.add_layer(module, layer)
        _add_float_tensors(writer, pretrained)
        quantizer = getattr(pretrained, "hf_quantizer", None)
        for name, scale in getattr(quantizer, "kv_scales", {}).items():
            writer.add_kv_scale(name, scale)
    if any(getattr(module, "was_conv1d", False) for module in pretrained.modules()):
        transformers_models.warn_of_stored_conv1d()


def _checked_model(model: Any) -> Any:
    from transformers import PreTrainedModel

    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    modules = dict(model.named_modules()) if isinstance(model, Module) else {}
    for name, module in modules.items():
        if "base_layer" in module._modules:
            raise ValueError(
                f"{name} has an adapter, which a checkpoint cannot hold. Save the adapter with "
                "PEFT, or call fp8kit.merge_adapters first."
            )
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"model must be a transformers model; got {type(model).__name__}. "
            "Save any other through its state_dict()."
        )
    if not any(isinstance(module, FrozenModule) for module in modules.values()):
        raise ValueError(
            "model has no frozen FP8 layer. Save it with its own save_pretrained, or call "
            "fp8kit.quantize_model first."
        )
    for name, parameter in model.named_parameters():
        if is_distributed(parameter):
            raise ValueError(f"model must be whole in this process, but {name} is sharded.")
    return model


def _config(model: Any) -> dict[str, Any]:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    settings: dict[str, Any] = json.loads(config.to_json_string())
    return settings


def _add_float_tensors(writer: CheckpointWriter, model: Any) -> None:
    from transformers.integrations.accelerate import load_offloaded_parameter
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    from fp8kit.integrations.pretrained.routes import as_stored
    from fp8kit.integrations.pretrained.stored_layers import frozen_weights

    not_saved = set(model._keys_to_ignore_on_save or ())
    for key, (_, name) in frozen_weights(model).items():
        not_saved.update(keys_of(name, key.removesuffix(name)))
    every: dict[str, Tensor] = {
        key: tensor
        for key, tensor in model.state_dict().items()
        if key not in not_saved and not key.endswith(transformers_models.DTYPE_MARKER)
    }
    state = remove_tied_weights_from_state_dict(dict(every), model)
    for key, tensor in state.items():
        state[key] = load_offloaded_parameter(model, key) if tensor.is_meta else tensor
    for key, source in model.all_tied_weights_keys.items():  # offloading hides a tie
        is_twice = {key, source} <= state.keys() and every[key].is_meta
        if is_twice and state[key].cpu().equal(state[source].cpu()):
            del state[key]
    for name, tensor in as_stored(model, state).items():
        writer.add(name, tensor)

    # vLLM knows a layer by its name on disk, and transformers by its name in the model.
    tied = {key: tensor for key, tensor in every.items() if key not in state}
    for key, tensor in as_stored(model, tied).items():
        if key.endswith(".weight") and tensor.ndim == 2:
            writer.leave(key.removesuffix(".weight"))
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and not isinstance(module, FrozenModule):
            writer.leave(name)


def _add_side_files(writer: CheckpointWriter, model: Any, tokenizer: Any) -> None:
    from transformers.dynamic_module_utils import custom_object_save

    if tokenizer is not None:
        tokenizer.save_pretrained(writer.folder)
    elif (source := _source_folder(model)) is not None:
        writer.copy_side_files(source)
        (writer.folder / ADAPTER_CONFIG).unlink(missing_ok=True)  # its weights stay behind
    if model.can_generate():
        model.generation_config.save_pretrained(writer.folder)
    if model._auto_class is not None:
        custom_object_save(model, writer.folder)


def _keep_tokenizer_of(folder: Path, writer: CheckpointWriter) -> None:
    """It may have been saved there just now, with new tokens or a new chat template."""
    kept = {path.name: path.read_bytes() for path in tokenizer_files(folder)}
    copies = tokenizer_files(writer.folder) if kept else []
    if any(kept.get(path.name) != path.read_bytes() for path in copies):
        warnings.warn(
            f"{folder} keeps its tokenizer, whose files differ from those that came with the "
            "model. To replace it, pass tokenizer.",
            stacklevel=3,
        )
    for path in copies:
        path.unlink()


def _source_folder(model: Any) -> Path | None:
    """Nothing is downloaded."""
    from huggingface_hub import try_to_load_from_cache
    from huggingface_hub.errors import HFValidationError

    name = getattr(getattr(model, "hf_quantizer", None), "folder", model.name_or_path)
    if not name or Path(name, "config.json").is_file():
        return Path(name) if name else None
    try:
        revision = getattr(model.config, "_commit_hash", None)
        cached = try_to_load_from_cache(str(name), "config.json", revision=revision)
    except HFValidationError:  # a folder that is gone
        return None
    return Path(cached).parent if isinstance(cached, str) else None
