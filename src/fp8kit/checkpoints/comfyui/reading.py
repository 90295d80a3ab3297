"""A single file, opened: both of ComfyUI's scaled forms, and FP8 weights with no scale."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from fp8kit.checkpoints.comfyui import names
from fp8kit.checkpoints.file_names import CONFIG, is_weights_file
from fp8kit.checkpoints.model_config import quantization_of
from fp8kit.checkpoints.reader import Checkpoint, StoredLayer
from fp8kit.checkpoints.refusals import STOPPING_TENSORS
from fp8kit.checkpoints.scales import checked_scale_values
from fp8kit.checkpoints.scheme import LayerScheme, Scheme
from fp8kit.checkpoints.shard import ShardReader, StoredTensor, metadata_of
from fp8kit.checkpoints.text import read_json
from fp8kit.formats import FP8_DTYPES, dtype_name
from fp8kit.recipes import Recipe

_OTHER_SCHEME = re.compile(r"\.(weight_scale_\w+|pre_quant_scale|weight_zero\w*|qweight)$")
_SCALE = re.compile(rf"\.({'|'.join(names.WEIGHT_SCALES + names.INPUT_SCALES)})$")


class SingleFile(Checkpoint):
    """Its `config` is empty. A bare FP8 matrix is a layer whose scale is 1.

    Other FP8 tensors, such as biases and convolutions, are in `plain` and read as floats.
    """

    def __init__(self, file: Path) -> None:
        _check_is_whole_model(file)
        self.path, self.folder, self.config = file, file.parent, {}
        self.quantization_config, self.kv_scales = None, []
        self.tensors, self.metadata = ShardReader().list_tensors(file), metadata_of(file)
        for name in STOPPING_TENSORS:
            self.tensors.pop(name, None)
        self._settings = self._layer_settings()
        self._float_inputs = {
            names.prefix_of(name): math.prod(self.tensors.pop(name).shape) == 2
            for name in list(self.tensors)
            if name.rpartition(".")[2] == names.MARKER
        }
        self._check_schemes()
        scales = [name for name in self.tensors if name.endswith(names.WEIGHT_SCALES)]
        self._scaled = {*map(names.prefix_of, filter(_SCALE.search, scales)), *self._float_inputs}

        self.layers = {}
        for name, tensor in list(self.tensors.items()):
            if tensor.dtype in FP8_DTYPES and name.endswith(".weight") and len(tensor.shape) == 2:
                self.layers[name.removesuffix(".weight")] = self._stored_layer(name)
            elif tensor.dtype in FP8_DTYPES:
                self._widen(name)
        used = {name for layer in self.layers.values() for name in layer[1:]}
        self.plain = [name for name in self.tensors if name not in used and self._is_plain(name)]
        schemes = {module: layer.scheme for module, layer in self.layers.items()}
        self.scheme = Scheme(names.CONVENTION, schemes.get) if schemes else None

    def _layer_settings(self) -> dict[str, Mapping[str, Any]]:
        settings: dict[str, Mapping[str, Any]] = {}
        for name in [name for name in self.tensors if name.endswith(f".{names.SETTINGS}")]:
            text = self.tensors.pop(name).read().flatten().view(torch.uint8).numpy().tobytes()
            settings[name.rpartition(".")[0]] = self._parsed(name, text)
        if names.METADATA in self.metadata:
            layers = self._parsed(names.METADATA, self.metadata[names.METADATA]).get("layers")
            if not isinstance(layers, dict):
                raise ValueError(f"{names.METADATA} of {self.path} must list its layers.")
            # It may name them without their model's prefix.
            modules = [name.removesuffix(".weight") for name in sorted(self.tensors)]
            whole = {each.removeprefix(names.prefix_of(each)): each for each in modules}
            whole |= {each: each for each in modules}
            settings |= {whole.get(name) or name: each for name, each in layers.items()}
        return settings

    def _parsed(self, name: str, text: str | bytes) -> dict[str, Any]:
        with suppress(ValueError, RecursionError):
            if isinstance(content := json.loads(text), dict):
                return content
        raise ValueError(f"{name} of {self.path} must be a JSON object; got {text!r:.80}.")

    def _check_schemes(self) -> None:
        for module, settings in self._settings.items():
            kind = settings.get("format") if isinstance(settings, dict) else settings
            if not (isinstance(settings, dict) and str(kind) in names.FORMATS):
                raise ValueError(
                    f"Unsupported scheme: {module} of {self.path} has the format {kind!r:.40}; "
                    f"fp8kit reads {' and '.join(names.FORMATS)}."
                )
            weight = self.tensors.get(f"{module}.weight")
            if weight is None or weight.dtype != names.FORMATS[str(kind)]:
                found = "missing" if weight is None else dtype_name(weight.dtype)
                raise ValueError(
                    f"{self.path} lists {module} as {kind}, but its weight is {found}."
                )
            self._find(module, [f"{module}.{name}" for name in names.WEIGHT_SCALES])
        for name, tensor in self.tensors.items():
            is_integer = name.endswith(".weight") and not tensor.dtype.is_floating_point
            is_other_fp8 = tensor.dtype in FP8_DTYPES and tensor.dtype not in names.FORMATS.values()
            if is_integer or is_other_fp8 or _OTHER_SCHEME.search(name):
                raise ValueError(
                    f"Unsupported scheme: {self.path} has {name}, in {dtype_name(tensor.dtype)}."
                )

    def _stored_layer(self, weight: str) -> StoredLayer:
        module, stored = weight.removesuffix(".weight"), self.tensors[weight]
        prefix, scales = names.prefix_of(weight), self._beside(module, names.WEIGHT_SCALES)
        if not scales and prefix not in self._scaled:
            one = partial(torch.ones, (), dtype=torch.float32, device="cpu")
            self.tensors[f"{module}.weight_scale"] = StoredTensor(self.path, torch.float32, (), one)
        scale = self._find(module, [f"{module}.{name}" for name in names.WEIGHT_SCALES])
        shape = self.tensors[scale].shape
        if scales[1:]:
            raise ValueError(f"{self.path} has two scales for {module}: {' and '.join(scales)}.")
        if math.prod(shape) != 1 and shape != (stored.shape[0], 1):
            raise ValueError(f"{scale} must be one number, or a column of them; got shape {shape}.")
        block: Any = "tensor" if math.prod(shape) == 1 else "row"

        if self._settings.get(module, {}).get(names.FLOAT_INPUTS, self._float_inputs.get(prefix)):
            return StoredLayer(LayerScheme(Recipe(block, None)), weight, scale, None)
        if input_scale := self._input_scale(module):
            return StoredLayer(
                LayerScheme(Recipe(block, "tensor"), True), weight, scale, input_scale
            )
        # An input takes its weight's format, and E5M2 would leave it two bits.
        recipe = Recipe(block, None if stored.dtype == torch.float8_e5m2 else "row")
        return StoredLayer(LayerScheme(recipe), weight, scale, None)

    def _input_scale(self, module: str) -> str | None:
        """The earlier form has a 1 where nothing was calibrated."""
        for name in self._beside(module, names.INPUT_SCALES):
            if math.prod(shape := self.tensors[name].shape) != 1:
                raise ValueError(f"{name} must be one number; got shape {shape}.")
            if self.read(name).float() != 1:
                return name
        return None

    def _beside(self, module: str, leaves: tuple[str, ...]) -> list[str]:
        return [name for leaf in leaves if (name := f"{module}.{leaf}") in self.tensors]

    def _widen(self, name: str) -> None:
        """bfloat16 has every code."""
        stored, module = self.tensors[name], name.removesuffix(".weight")
        scale, dtype = torch.ones((), device="cpu"), torch.bfloat16
        for each in self._beside(module, names.WEIGHT_SCALES):
            values, dtype = checked_scale_values(each, self.tensors.pop(each).read()), torch.float32
            if values.numel() != 1:
                raise ValueError(f"{each} must be one number; got shape {tuple(values.shape)}.")
            scale = values.reshape(())

        def read() -> Tensor:
            return stored.read().to(dtype).mul_(scale)

        self.tensors[name] = stored._replace(dtype=dtype, read=read)

    def _is_plain(self, name: str) -> bool:
        """Inputs that stay in floats need no scale, and a float weight may have a scale of 1."""
        if not _SCALE.search(name):
            return True
        has_weight = f"{name.rpartition('.')[0]}.weight" in self.tensors
        if has_weight and (name.endswith(names.INPUT_SCALES) or (self.read(name) == 1).all()):
            return False
        raise ValueError(f"{name} would go unused: its weight is missing, or not stored in FP8.")


def _check_is_whole_model(file: Path) -> None:
    config = file.with_name(CONFIG)
    is_shard = is_weights_file(file.name) and config.is_file()
    if file.suffix.lower() not in names.SUFFIXES:
        raise ValueError(
            f"{file} is a file; give the folder that holds config.json, or a whole model in one "
            ".safetensors file. GGUF files and lone pickles are not read."
        )
    if is_shard and ("-of-" in file.name or quantization_of(file.parent, read_json(config))):
        raise ValueError(f"{file} is a file; give the folder that holds config.json.")
