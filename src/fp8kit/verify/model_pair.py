"""Loading a model and its FP8 checkpoint, with the same checks on the files of both."""

from __future__ import annotations

from operator import attrgetter
from typing import Any

import torch

from fp8kit.checkpoints import Checkpoint, open_checkpoint
from fp8kit.checkpoints.file_names import tokenizer_files
from fp8kit.integrations.transformers.loading import load_model
from fp8kit.integrations.transformers.pretrained import configs, fit
from fp8kit.integrations.transformers.pretrained.llama4_layers import unstack_experts
from fp8kit.integrations.transformers.pretrained.preprocessors import load_preprocessor


class Original:
    """A transformers model with float weights, and what prepares its inputs."""

    def __init__(
        self,
        name: str,
        device: torch.device,
        allow_pickle: bool = False,
        trust_remote_code: bool = False,
    ) -> None:
        checkpoint = open_checkpoint(name, allow_pickle=allow_pickle)
        if checkpoint.scheme is not None:
            raise ValueError(f"The original must have float weights; {name} is quantised.")
        self.name, self.folder = name, checkpoint.folder
        self.allow_pickle, self.trusted = allow_pickle, trust_remote_code
        self.model = _float_model(checkpoint, device, trust_remote_code)

    def tokenizer(self, auto_class: Any) -> Any:
        if not tokenizer_files(self.folder):
            # transformers would make one with an empty vocabulary.
            raise ValueError(f"{self.name} has no tokenizer. Add one, or give --inputs.")
        return self.preprocessor(auto_class)

    def preprocessor(self, auto_class: Any) -> Any:
        return load_preprocessor(auto_class, self.folder, self.name, self.trusted)

    def load_quantized(self, name: str) -> Any:
        """An FP8 checkpoint of this model, on the same device and in the same compute type."""
        checkpoint = open_checkpoint(name, allow_pickle=self.allow_pickle)
        device = self.model.device
        _check_fit(configs.empty_model(checkpoint, self.trusted), checkpoint)
        options = {
            "dtype": self.model.dtype,
            "device_map": None if device.type == "cpu" else device,
            "trust_remote_code": self.trusted,
        }
        quantized = load_model(checkpoint, name, None, self.allow_pickle, options)
        if difference := _first_difference(self.model, quantized):
            raise ValueError(f"{name} is not a quantised {self.name}: {difference}.")
        return quantized.eval()


def _check_fit(empty_model: Any, checkpoint: Checkpoint) -> None:
    unstack_experts(empty_model, checkpoint)
    fit.checked_routes(empty_model, checkpoint)


def _float_model(checkpoint: Checkpoint, device: torch.device, trusted: bool) -> Any:
    config, _ = configs.model_config(checkpoint, trusted, {})
    model_class = configs.find_model_class(checkpoint, config, None, trusted)
    own_config = configs.config_for(model_class, config)
    _check_fit(configs.built_empty(checkpoint, model_class, own_config), checkpoint)
    # Most CPUs are far slower in 16 bits.
    dtype = torch.float32 if device.type == "cpu" else configs.stored_dtype(checkpoint, config)
    model, info = model_class.from_pretrained(
        None,
        config=own_config,
        state_dict={name: checkpoint.read(name) for name in checkpoint.tensors},
        dtype=dtype,
        generation_config=configs.generation_config(checkpoint)
        if model_class.can_generate()
        else None,
        output_loading_info=True,
    )
    if info["missing_keys"]:
        raise ValueError(f"{checkpoint.folder} lacks {min(info['missing_keys'])}.")
    return model.to(device).eval()


def _first_difference(original: Any, quantized: Any) -> str:
    kinds = [type(model).__name__ for model in (quantized, original)]
    if kinds[0] != kinds[1]:
        return f"it is a {kinds[0]}, not a {kinds[1]}"
    names = [dict(model.named_modules()).keys() for model in (quantized, original)]
    if unshared := names[0] ^ names[1]:
        return f"only one of them has {min(unshared)}"
    for name, parameter in original.named_parameters():
        try:  # sizes, not shapes, because an FP8 layer holds a Conv1D's weight transposed
            size = attrgetter(name)(quantized).numel()
        except AttributeError:
            return f"it has no {name}"
        if size != parameter.numel():
            return f"{name} has {size} elements, not {parameter.numel()}"
    return ""
