"""A checkpoint's tensors under a diffusers model's own names, each with its scales."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fp8kit.checkpoints import Checkpoint, QuantizedLayer
from fp8kit.checkpoints.comfyui.names import DENOISER_PREFIX
from fp8kit.checkpoints.pieces import dequantize_in_pieces
from fp8kit.integrations.diffusers.traced import Traced
from fp8kit.models.report import first_few
from fp8kit.tensor import QTensor

# ComfyUI saves these under a name of its own, and diffusers knows only their maker's.
_FLUX_NORM = re.compile(
    r"(\.norm\.(query|key)_norm|^distilled_guidance_layer\.norms\.\d+)\.weight$"
)


class StoredModel:
    """`tensors` has what the checkpoint holds for the model. Each is read when it is asked for."""

    def __init__(self, checkpoint: Checkpoint, prefix: str = "") -> None:
        self.checkpoint = checkpoint
        self._modules = {layer.weight: module for module, layer in checkpoint.layers.items()}
        self._names = [
            name for name in (*checkpoint.plain, *self._modules) if name.startswith(prefix)
        ]
        self.tensors: dict[str, Traced] = {
            name.removeprefix(prefix): Traced.stored(name, checkpoint.tensors[name].shape)
            for name in self._names
        }
        self._read_layer = lru_cache(1)(checkpoint.read_layer)  # q, k and v are cut from one

    def converted(self, model_class: type, config: Mapping[str, Any]) -> dict[str, Traced]:
        """From the names and shapes that the model has in its maker's files, and in ComfyUI."""
        convert: Callable[..., Any] | None = single_file_entry(model_class).get(
            "checkpoint_mapping_fn"
        )
        if convert is None:
            return self.tensors
        # The UNet's conversion takes only keys with the prefix.
        prefix = DENOISER_PREFIX * (
            single_file_entry(model_class).get("default_subfolder") == "unet"
        )
        tensors = {
            prefix + _FLUX_NORM.sub(r"\1.scale", name): each for name, each in self.tensors.items()
        }
        try:
            result = convert(checkpoint=tensors, config=dict(config))
        except Exception as error:  # a file of another model fails in any way at all
            raise ValueError(
                f"diffusers cannot read {self.checkpoint.path} as a {model_class.__name__}: "
                f"{type(error).__name__}: {error}"
            ) from error
        return {name: _constant(each) for name, each in result.items() if each is not None}

    def take_names_of(self, model: Any) -> None:
        """Converts the tensors, unless their names fit the model better as they are."""
        needed = model.state_dict().keys()
        if not (missing := needed - self.tensors.keys()):
            return
        try:
            converted = self.converted(type(model), model.config)
        except ValueError:
            if len(missing) > len(needed) / 2:
                raise
            return  # it has the model's names, and `check_fit` says what it lacks
        if len(needed - converted.keys()) < len(missing):
            self.tensors = converted

    def check_fit(self, model: Any) -> list[str]:
        """Raises unless it has each of the model's tensors. It gives the floats left over."""
        where, kind = self.checkpoint.path, type(model).__name__
        needed = {key: each.shape for key, each in model.state_dict().items()}
        if missing := sorted(needed.keys() - self.tensors.keys()):
            raise ValueError(f"{where} lacks {first_few(missing)}, which this {kind} needs.")
        for key, shape in needed.items():
            if (stored := self.tensors[key].shape) != shape:
                raise ValueError(
                    f"{key} has shape {tuple(stored)} in {where}, but {tuple(shape)} in the "
                    f"{kind} of this config."
                )
        used = {name for key in needed for name in self.tensors[key].origins}
        spare = [name for name in sorted(self._names) if name not in used]
        spare = [name for name in spare if not _is_ignored(model, name)]
        if layers := [name for name in spare if name in self._modules]:
            raise ValueError(
                f"{where} has the FP8 layers {first_few(layers)}, which the {kind} of this config "
                "lacks."
            )
        return spare

    def is_fp8(self, key: str) -> bool:
        return not self.tensors[key].origins.isdisjoint(self._modules)

    def stored_dtypes(self, key: str) -> list[torch.dtype]:
        return [self.checkpoint.tensors[name].dtype for name in self.tensors[key].origins]

    def read(self, key: str) -> Tensor:
        """An FP8 weight is dequantised to float32."""

        def values(name: str) -> Tensor:
            if name not in self._modules:
                return self.checkpoint.read(name)
            return dequantize_in_pieces(self._layer(name).weight, torch.float32)

        return self.tensors[key].compute(values)

    def read_layer(self, key: str) -> QuantizedLayer | None:
        """With the stored codes. None if they and their scales do not make up this matrix."""
        traced = self.tensors[key]
        if not (traced.is_moved and traced.origins <= self._modules.keys()):
            return None
        first, *others = layers = [self._layer(name) for name in sorted(traced.origins)]
        stored = dict(zip(sorted(traced.origins), (each.weight for each in layers), strict=True))
        if len({(each.weight.dtype, each.recipe, each.input_scale is None) for each in layers}) > 1:
            return None
        codes = traced.compute(lambda name: stored[name].data)
        if codes is first.weight.data:
            return first
        if first.weight.block == "tensor" and not others:
            return first._replace(weight=QTensor(codes, first.weight.scale, "tensor"))
        scales = traced.compute(lambda name: stored[name].scale.expand(stored[name].shape))
        if not (scales == scales[:, :1]).all():
            return None
        # Joined matrices get one input, and only the largest of their scales is sure to hold it.
        given = [each.input_scale for each in layers if each.input_scale is not None]
        return QuantizedLayer(
            QTensor(codes, scales[:, :1].contiguous(), "row"),
            replace(first.recipe, weight_block="row"),
            torch.stack(given).amax() if given else None,
        )

    def _layer(self, weight: str) -> QuantizedLayer:
        return self._read_layer(self._modules[weight])


def single_file_entry(model_class: type) -> dict[str, Any]:
    """What diffusers knows of this class's single files."""
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    entries = (SINGLE_FILE_LOADABLE_CLASSES.get(base.__name__) for base in model_class.__mro__)
    return next(filter(None, entries), {})


def _constant(tensor: Tensor) -> Traced:
    """A conversion may make up a tensor that the file has no use for, such as a bias of zeros."""
    if isinstance(tensor, Traced):
        return tensor
    traced = Traced.stored("", tuple(tensor.shape))
    traced.origins, traced.compute = frozenset(), lambda _: tensor
    return traced


def _is_ignored(model: Any, name: str) -> bool:
    return any(re.search(each, name) for each in model._keys_to_ignore_on_load_unexpected or ())
