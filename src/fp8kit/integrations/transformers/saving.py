"""A transformers model with FP8 layers becomes a checkpoint."""

from __future__ import annotations

import copy
import json
import os
from typing import Any

from torch import Tensor

from fp8kit.checkpoints import CheckpointWriter, write_checkpoint
from fp8kit.integrations.model_guards import DTYPE_MARKER
from fp8kit.nn.frozen.state import keys_of


def save_model(
    pretrained: Any,
    folder: str | os.PathLike[str],
    convention: str,
    tokenizer: Any,
    max_shard_bytes: int,
    overwrite: bool = False,
) -> None:
    from fp8kit.integrations.transformers.pretrained.plain_loading import describe_layers
    from fp8kit.integrations.transformers.pretrained.saved_files import add_side_files
    from fp8kit.integrations.transformers.pretrained.stored_layers import stored_layers

    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(f"tokenizer must have save_pretrained; got {type(tokenizer).__name__}.")

    with write_checkpoint(
        folder, _config(pretrained), convention, max_shard_bytes, overwrite=overwrite
    ) as writer:
        add_side_files(writer, pretrained, tokenizer)
        owners = {}
        for module, owner, layer in stored_layers(pretrained):
            writer.add_layer(module, layer)
            owners[module] = owner
        describe_layers(writer, pretrained, owners)
        _add_float_tensors(writer, pretrained)
        quantizer = getattr(pretrained, "hf_quantizer", None)
        for name, scale in getattr(quantizer, "kv_scales", {}).items():
            writer.add_kv_scale(name, scale)


def _config(model: Any) -> dict[str, Any]:
    config = copy.deepcopy(model.config)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    settings: dict[str, Any] = json.loads(config.to_json_string())
    return settings


def _add_float_tensors(writer: CheckpointWriter, model: Any) -> None:
    from transformers.integrations.accelerate import load_offloaded_parameter
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    from fp8kit.integrations.transformers.pretrained.llama4_layers import (
        stack_keys,
        weights_of,
        writes_layers,
    )
    from fp8kit.integrations.transformers.pretrained.routes import as_stored
    from fp8kit.integrations.transformers.pretrained.stored_layers import frozen_weights

    not_saved, frozen = set(model._keys_to_ignore_on_save or ()), frozen_weights(model)
    for key, (_, name) in frozen.items():
        not_saved.update([key, *keys_of(name, key.removesuffix(name))])
    every: dict[str, Tensor] = {
        key: tensor
        for key, tensor in model.state_dict().items()
        if key not in not_saved and not key.endswith(DTYPE_MARKER)
    }
    state = remove_tied_weights_from_state_dict(dict(every), model)
    for key, tensor in state.items():
        state[key] = load_offloaded_parameter(model, key) if tensor.is_meta else tensor
    for key, source in model.all_tied_weights_keys.items():  # offloading hides a tie
        is_twice = {key, source} <= state.keys() and every[key].is_meta
        if is_twice and state[key].cpu().equal(state[source].cpu()):
            del state[key]
    stacks = stack_keys(model)
    if writes_layers(writer.convention, not frozen.keys().isdisjoint(stacks)):
        for key in [key for key in stacks if key in state]:
            state |= weights_of(key, state.pop(key).mT)
    for name, tensor in as_stored(model, state).items():
        writer.add(name, tensor)

    # vLLM knows a tied layer by the name that it would have on disk.
    tied = {key: tensor for key, tensor in every.items() if key not in state}
    for key, tensor in as_stored(model, tied).items():
        if key.endswith(".weight") and tensor.ndim == 2:
            writer.leave(key.removesuffix(".weight"))
