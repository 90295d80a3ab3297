"""A checkpoint, opened: its config, and its tensors sorted into FP8 layers and the rest."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from fp8kit.checkpoints.conventions import read_scheme
from fp8kit.checkpoints.conventions.fp8 import EXPERT_DTYPE
from fp8kit.checkpoints.file_names import CONFIG, INDEX_SUFFIX, PIPELINE_INDEX, SAFETENSORS
from fp8kit.checkpoints.folder import list_tensors
from fp8kit.checkpoints.model_config import quantization_of
from fp8kit.checkpoints.packing import PACKED_DTYPES, unpacked
from fp8kit.checkpoints.refusals import STOPPING_TENSORS, WEIGHTS_KEY
from fp8kit.checkpoints.scales import checked_scale_values, checked_weight, stored_block
from fp8kit.checkpoints.scheme import (
    LayerScheme,
    QuantizedLayer,
    Scheme,
    kind_when_read,
    layer_name,
)
from fp8kit.checkpoints.shard import StoredTensor
from fp8kit.checkpoints.text import read_json
from fp8kit.formats import FORMATS, FP8_DTYPES, dtype_name

_KV_SCALE = re.compile(r"\.(([qkv]|kv|prob|prob_output)_scale|[qkv]_proj\.output_scale)$")
_ZERO_POINT = re.compile(r"\.(weight|input|output|[qkv])_zero_point$")
_WEIGHT_SCALE = re.compile(
    r"(\.weight|_proj|_proj_weight)_(global_)?scale(_inv|_2)?$|\.qscale_\w+$"
)
_OTHER_SCALE = re.compile(
    r"(\.|_proj_)((input|activation|output|pre_quant)_(global_)?scale|weight_(g_idx|packed)|input_rotation)$"
)


class StoredLayer(NamedTuple):
    """The names of an FP8 layer's tensors. Its bias is an ordinary tensor."""

    scheme: LayerScheme
    weight: str
    weight_scale: str
    input_scale: str | None


class Checkpoint:
    """Names, types and shapes are checked on opening, and a layer's scales when it is read.

    `layers` is keyed by module. A stack of experts goes by its tensor's own name.
    `plain` names the tensors that are not quantised, and `kv_scales` those of the KV cache.
    `tensors` shows MXFP4 weights as the MXFP8 ones that they are read as.
    """

    def __init__(
        self, folder: Path, allow_pickle: bool = False, variant: str | None = None
    ) -> None:
        self.path = self.folder = folder
        if (folder / PIPELINE_INDEX).exists() and not (folder / CONFIG).exists():
            raise ValueError(f"{folder} is a pipeline; name the subfolder of one of its models.")
        if not (folder / CONFIG).exists():
            raise ValueError(f"{folder} must hold a config.json; it has none.")
        self.config = read_json(folder / CONFIG)
        named = str(self.config.get(WEIGHTS_KEY))
        is_file = named.endswith((".safetensors", INDEX_SUFFIX))
        if is_file and named.removesuffix(INDEX_SUFFIX) != SAFETENSORS:
            raise ValueError(f"{folder / CONFIG} puts the weights in {named}, which is not read.")
        self.quantization_config = quantization_of(folder, self.config)
        settings = self.quantization_config
        self.scheme: Scheme | None = None if settings is None else read_scheme(settings)
        self.tensors: dict[str, StoredTensor] = {}
        for stored, tensor in list_tensors(folder, self.config, allow_pickle, variant).items():
            if stored in STOPPING_TENSORS:
                continue
            if (name := self.scheme.usual_name(stored) if self.scheme else stored) in self.tensors:
                raise ValueError(f"{folder} holds {name} twice, under two forms of its name.")
            self.tensors[name] = tensor
        if self.scheme is not None:
            self.scheme = self._with_experts_dtype(self.scheme, settings)
            self.tensors = unpacked(self.tensors, self.scheme)
        self.layers = {
            layer_name(name, len(tensor.shape)): self._stored_layer(name)
            for name, tensor in self.tensors.items()
            if tensor.dtype in FP8_DTYPES
        }
        self.kv_scales: list[str] = []
        self.plain: list[str] = []
        used = {name for layer in self.layers.values() for name in layer[1:]}
        for name in self.tensors:
            if name not in used:
                self._sort(name)

    def read(self, name: str) -> Tensor:
        """A tensor as `tensors` describes it, in memory of its own."""
        return self.tensors[name].read()

    def read_layer(self, module: str) -> QuantizedLayer:
        """In its stored format, on the CPU. A stack may have an input scale for each expert."""
        scheme, weight, scale, input_name = self.layers[module]
        block, scale_dtype = scheme.recipe.weight_block, scheme.recipe.scale_dtype
        qweight = checked_weight(scale, self.read(weight), self.read(scale), block, scale_dtype)
        if input_name is None:
            return QuantizedLayer(qweight, scheme.recipe)
        input_scale = checked_scale_values(input_name, self.read(input_name))
        return QuantizedLayer(qweight, scheme.recipe, input_scale.squeeze())

    def _with_experts_dtype(self, scheme: Scheme, settings: Mapping[str, Any]) -> Scheme:
        """Copies of DeepSeek-V4 in FP8 may keep that key, so it counts only for packed weights."""
        is_packed = any(
            name.endswith(".weight") and tensor.dtype in PACKED_DTYPES
            for name, tensor in self.tensors.items()
        )
        if scheme.convention != "fp8" or not is_packed or EXPERT_DTYPE not in self.config:
            return scheme
        return read_scheme({EXPERT_DTYPE: self.config[EXPERT_DTYPE], **settings})

    def _stored_layer(self, weight: str) -> StoredLayer:
        module, stored = weight.removesuffix(".weight"), self.tensors[weight]
        if self.scheme is None:
            raise ValueError(f"{weight} is FP8, but config.json has no quantization_config.")
        scheme = self.scheme.layer(module)
        if scheme is None:
            raise ValueError(f"{weight} is FP8, but quantization_config leaves {module} out.")
        kind = kind_when_read(scheme.element)
        if FORMATS[stored.dtype].kind != kind or len(stored.shape) not in (2, 3):
            raise ValueError(
                f"Unsupported scheme: {weight} must be an {kind} matrix or a stack of them; got "
                f"{dtype_name(stored.dtype)} of shape {stored.shape}."
            )
        scale = self._find(module, scheme.weight_scales_of(weight))
        stored_block(scale, self.tensors[scale].shape, scheme.recipe.weight_block, stored.shape)
        if not scheme.static_input:
            return StoredLayer(scheme, weight, scale, None)
        input_scale = self._find(module, scheme.input_scales_of(weight))
        shape = self.tensors[input_scale].shape
        if tuple(size for size in shape if size != 1) not in ((), stored.shape[:-2]):
            raise ValueError(f"{input_scale} must be one number; got shape {shape}.")
        return StoredLayer(scheme, weight, scale, input_scale)

    def _find(self, module: str, names: list[str]) -> str:
        for name in names:
            if name in self.tensors:
                return name
        raise ValueError(f"The FP8 layer {module} is missing its scale, {' or '.join(names[:2])}.")

    def _sort(self, name: str) -> None:
        """A tensor that belongs to no FP8 layer."""
        is_quantized, dtype = self.scheme is not None, self.tensors[name].dtype
        if is_quantized and _KV_SCALE.search(name):
            checked_scale_values(name, self.read(name))
            self.kv_scales.append(name)
        elif is_quantized and _ZERO_POINT.search(name):
            if self.read(name).float().any():
                raise ValueError(f"Unsupported scheme: {name} is not zero.")
        elif _WEIGHT_SCALE.search(name) or (is_quantized and _OTHER_SCALE.search(name)):
            raise ValueError(
                f"{name} would go unused: its layer is not stored in FP8, or quantization_config "
                "gives it no such scale."
            )
        elif is_quantized and name.endswith(".weight") and not dtype.is_floating_point:
            raise ValueError(f"Unsupported scheme: the weight {name} is of type {dtype}.")
        else:
            self.plain.append(name)
