"""Loading a model and its FP8 checkpoint, with the same checks on the files of both."""

from __future__ import annotations

import tempfile
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch

from fp8kit.checkpoints import Checkpoint, copy_side_files, open_checkpoint
from fp8kit.checkpoints.file_names import is_tokenizer_file
from fp8kit.integrations.loading import from_pretrained
from fp8kit.integrations.pretrained import configs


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
        if not any(is_tokenizer_file(path.name) for path in self.folder.iterdir()):
            # transformers would make one with an empty vocabulary.
            raise ValueError(f"{self.name} has no tokenizer. Add one, or give --inputs.")
        return self.preprocessor(auto_class)

    def preprocessor(self, auto_class: Any) -> Any:
        # From clean copies, because transformers reads only plain UTF-8.
        with tempfile.TemporaryDirectory() as folder:
            copy_side_files(self.folder, Path(folder))
            try:
                return auto_class.from_pretrained(folder, trust_remote_code=self.trusted)
            except Exception as error:  # each tokenizer library has its own
                cause = str(error).strip().partition("\n")[0].replace(folder, self.name)
                raise ValueError(
                    f"{auto_class.__name__} cannot load from {self.name}: {cause:.200}"
                ) from error

    def load_quantized(self, name: str) -> Any:
        """An FP8 checkpoint of this model, on the same device and in the same compute type."""
        device = self.model.device
        quantized = from_pretrained(
            name,
            dtype=self.model.dtype,
            device_map=None if device.type == "cpu" else device,
            allow_pickle=self.allow_pickle,
            trust_remote_code=self.trusted,
        )
        if difference := _first_difference(self.model, quantized):
            raise ValueError(f"{name} is not a quantised {self.name}: {difference}.")
        return quantized.eval()


def _float_model(checkpoint: Checkpoint, device: torch.device, trusted: bool) -> Any:
    config, _ = configs.model_config(checkpoint, trusted, {})
    model_class = configs.find_model_class(checkpoint, config, None, trusted)
    # Most CPUs are far slower in 16 bits.
    dtype = torch.float32 if device.type == "cpu" else configs.stored_dtype(checkpoint, config)
    if model_class.config_class is type(config.get_text_config()):
        config = config.get_text_config()
    model, info = model_class.from_pretrained(
        None,
        config=config,
        state_dict={name: checkpoint.read(name) for name in checkpoint.tensors},
        dtype=dtype,
        generation_config=configs.generation_config(checkpoint)
        if model_class.can_generate()
        else None,
        ignore_mismatched_sizes=True,  # so that they are listed, and named below
        output_loading_info=True,
    )
    unloaded = [*info["missing_keys"], *(each[0] for each in info["mismatched_keys"])]
    if unloaded:
        raise ValueError(f"{checkpoint.folder} lacks {min(unloaded)}, or has it in another shape.")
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
