"""Writing a checkpoint, one tensor at a time."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from fp8kit.checkpoints.conventions import WRITERS, check_writable, fp8
from fp8kit.checkpoints.file_names import (
    ADAPTER_CONFIG,
    INDEX_SUFFIX,
    SAFETENSORS,
    copy_side_files,
    is_weights_file,
)
from fp8kit.checkpoints.model_config import without_quantization
from fp8kit.checkpoints.reader import Checkpoint
from fp8kit.checkpoints.scales import checked_scale_values
from fp8kit.checkpoints.scheme import Contents, LayerScheme, QuantizedLayer
from fp8kit.checkpoints.shard import ShardWriter
from fp8kit.checkpoints.staging import staged_folder
from fp8kit.checkpoints.text import write_json
from fp8kit.formats import E4M3FN, FORMATS, dtype_name, input_scale_ratio
from fp8kit.recipes import Recipe

SHARD_BYTES = 5 * 10**9


@contextmanager
def write_checkpoint(
    folder: str | os.PathLike[str],
    config: Mapping[str, Any],
    convention: str | None = "compressed-tensors",
    max_shard_bytes: int = SHARD_BYTES,
    is_outdated: Callable[[str], bool] = is_weights_file,
) -> Iterator[CheckpointWriter]:
    """`folder` changes only when the block ends without an error, and then all at once.

    `convention=None` is for a checkpoint without FP8. Of the files that `folder` had, those stay
    that are neither written anew nor outdated.
    """
    if convention is not None:
        check_writable(convention)
    if Path(folder, ADAPTER_CONFIG).expanduser().exists():
        raise ValueError(
            f"{folder} holds an adapter, which transformers would add to the new weights, even if "
            "it is merged into them. Name another folder."
        )
    with (
        staged_folder(Path(folder), is_outdated) as staging,
        closing(CheckpointWriter(staging, convention, max_shard_bytes)) as writer,
    ):
        yield writer
        writer.finish(config)


class CheckpointWriter:
    """Other files of the model, such as its tokenizer, go into `folder`."""

    def __init__(self, folder: Path, convention: str | None, max_shard_bytes: int) -> None:
        self.folder = folder
        self.nbytes = 0
        self._convention, self._max_shard_bytes = convention, max_shard_bytes
        self._contents = Contents()
        self._schemes: dict[tuple[Recipe, bool], LayerScheme] = {}
        self._shard, self._shard_number = ShardWriter(folder), 1
        self._places: dict[str, int] = {}
        self._has_warned = False

    def add(self, name: str, tensor: Tensor) -> None:
        """A tensor that is not quantised."""
        if name.endswith(".weight") and tensor.ndim == 2:
            self.leave(name.removesuffix(".weight"))
        self._put({name: tensor})

    def leave(self, module: str) -> None:
        """List a linear layer as not quantised. `add` does so under the name on disk."""
        self._contents.ignored.append(module)

    def add_kv_scale(self, name: str, scale: Tensor) -> None:
        """Under the attention module's name, wherever the source had it."""
        name = re.sub(r"\.([qkv])_proj\.(output|\1)_scale$", r".\1_scale", name)
        name = name.replace(".prob_output_scale", ".prob_scale")
        scale = checked_scale_values(name, scale)
        if scale.numel() == 1 and self._convention is not None:
            scale = scale.reshape(WRITERS[self._convention].scalar_shape)
        parent, _, kind = name.rpartition(".")
        for each in [f"{parent}.k_scale", f"{parent}.v_scale"] if kind == "kv_scale" else [name]:
            if each.endswith((".k_scale", ".v_scale")):
                self._contents.kv_scales[each] = scale.numel()
            self._put({each: scale})

    def add_layer(self, module: str, layer: QuantizedLayer) -> None:
        """In OCP, whatever it was. A stack of experts is stored under `module` itself."""
        if self._convention is None:
            raise ValueError(f"{module} is FP8, so the checkpoint needs a convention.")
        source = FORMATS[layer.weight.dtype]
        if source.kind != "e4m3":
            raise ValueError(f"Checkpoints hold E4M3, but {module} is {dtype_name(source.dtype)}.")
        is_stack = layer.weight.ndim == 3
        if is_stack and self._convention != "fp8":
            raise ValueError(
                f"{module} is a stack of experts, for which {self._convention} has no form. "
                "Use the fp8 convention."
            )
        recipe = (
            layer.recipe if is_stack else replace(layer.recipe, weight_block=layer.weight.block)
        )
        scheme = self._scheme(self._convention, module, recipe, layer.input_scale is not None)
        weight = layer.weight.unshuffle().to_format(E4M3FN.dtype)
        scalar_shape = WRITERS[self._convention].scalar_shape
        data_name = module if is_stack else f"{module}.weight"
        scale_name = scheme.weight_scales_of(data_name)[0]
        scale = checked_scale_values(scale_name, weight.scale)
        tensors = {
            data_name: weight.data,
            scale_name: scale if scale.ndim else scale.reshape(scalar_shape),
        }
        if layer.input_scale is not None:
            name = scheme.input_scales_of(data_name)[0]
            ratio = input_scale_ratio(source.dtype, weight.dtype)
            scale = checked_scale_values(name, layer.input_scale * ratio)
            tensors[name] = scale.reshape(scalar_shape) if scale.numel() == 1 else scale
        self._contents.layers.setdefault(scheme, []).append(module)
        if len(self._contents.layers[scheme]) == 1:  # a mix that it cannot hold should fail early
            WRITERS[self._convention].describe(self._contents)
        if self._convention == "fp8" and not self._has_warned and (cause := fp8.misreading(weight)):
            self._has_warned = True
            warnings.warn(
                f"Plain transformers may compute wrong results from this checkpoint: {cause}.",
                stacklevel=2,
            )
        self._put(tensors)

    def copy_side_files(self, source: Path) -> None:
        copy_side_files(source, self.folder)

    def finish(self, config: Mapping[str, Any]) -> None:
        self._save_shard()
        count = self._shard_number - 1
        names = {
            number: f"model-{number:05}-of-{count:05}.safetensors" for number in range(1, count + 1)
        }
        for number, name in names.items():
            self._shard_path(number).rename(self.folder / (name if count > 1 else SAFETENSORS))
        if count > 1:
            places = {name: names[number] for name, number in self._places.items()}
            index = {"metadata": {"total_size": self.nbytes}, "weight_map": places}
            write_json(self.folder / (SAFETENSORS + INDEX_SUFFIX), index)
        config = without_quantization(config)
        if self._convention is not None and self._contents.layers:
            self._contents.ignored = sorted(set(self._contents.ignored))
            config["quantization_config"] = WRITERS[self._convention].describe(self._contents)
        write_json(self.folder / "config.json", config)
        Checkpoint(self.folder)  # what would not load must not replace what does

    def close(self) -> None:
        self._shard.close()

    def _scheme(self, convention: str, module: str, recipe: Recipe, static: bool) -> LayerScheme:
        if (recipe, static) not in self._schemes:
            try:
                scheme = WRITERS[convention].stored_as(recipe, static)
            except ValueError as error:
                raise ValueError(f"{module} cannot be written. {error}") from None
            stored = scheme.recipe
            if not static and replace(stored, weight_block=recipe.weight_block) != recipe:
                warnings.warn(
                    f"The {convention} convention cannot express {recipe}. The weights keep their "
                    f"values, but inputs will be scaled as in {stored}.",
                    stacklevel=3,
                )
            self._schemes[recipe, static] = scheme
        return self._schemes[recipe, static]

    def _put(self, tensors: dict[str, Tensor]) -> None:
        """Into one shard, for loaders that need a weight and its scale together."""
        nbytes = sum(tensor.nbytes for tensor in tensors.values())
        if self._shard.nbytes and self._shard.nbytes + nbytes > self._max_shard_bytes:
            self._save_shard()
        for name, tensor in tensors.items():
            if name in self._places:
                raise ValueError(f"{name} would be written twice.")
            self._shard.add(name, tensor)
            self._places[name] = self._shard_number
        self.nbytes += nbytes

    def _save_shard(self) -> None:
        self._shard.save(self._shard_path(self._shard_number))
        self._shard.close()
        self._shard, self._shard_number = ShardWriter(self.folder), self._shard_number + 1

    def _shard_path(self, number: int) -> Path:
        return self.folder / f"shard-{number}"
