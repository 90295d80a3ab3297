"""Writing a checkpoint, one tensor at a time."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from fp8kit.blocks import MX_BLOCK, transposed_block
from fp8kit.checkpoints.conventions import WRITERS, check_writable, fp8
from fp8kit.checkpoints.earlier_output import MANIFEST, EarlierOutput
from fp8kit.checkpoints.file_names import CONFIG, INDEX_SUFFIX, is_of_diffusers, weights_names
from fp8kit.checkpoints.model_config import without_quantization
from fp8kit.checkpoints.reader import Checkpoint
from fp8kit.checkpoints.refusals import STOPPING_TENSORS, Refusals, stopping_tensor
from fp8kit.checkpoints.scales import checked_scale_values, with_checked_scale
from fp8kit.checkpoints.scheme import Contents, LayerScheme, QuantizedLayer
from fp8kit.checkpoints.shard import ShardWriter
from fp8kit.checkpoints.text import write_json
from fp8kit.encoding import plain_scale
from fp8kit.formats import E4M3FN, E8M0, FORMATS, dtype_name, input_scale_ratio
from fp8kit.nn.frozen.regrouping import as_microscaled
from fp8kit.staging import staged

SHARD_BYTES = 5 * 10**9


@contextmanager
def write_checkpoint(
    folder: str | os.PathLike[str],
    config: Mapping[str, Any],
    convention: str | None = "compressed-tensors",
    max_shard_bytes: int = SHARD_BYTES,
    *,
    overwrite: bool = False,
) -> Iterator[CheckpointWriter]:
    """Give a writer for `folder`, which changes only if the block ends without an error.

    `convention=None` is for a checkpoint without FP8. Unless `overwrite` is set, FP8 output
    replaces only an FP8 model, and float output only a model that fp8kit wrote. An MXFP4 model, and
    any other model's weights or config.json, are refused. A folder with a PEFT adapter is always
    refused, because transformers would add that on loading.

    The earlier model's weights go, and so do the side files that fp8kit wrote with them. The last
    shard's metadata lists those with their SHA-256, as `.fp8kit-files.json` does for a pipeline or
    a saved sentence-transformers model. In a model that has no such list, the tokenizer and configs
    count as the model's own. Files that you added or edited stay, and output that would replace one
    is refused.

    The output is built in a hidden folder beside `folder`, checked and synced, and then swapped
    into place. The next run clears what a killed one left. On Linux the swap is one step.
    Elsewhere, and on file systems that cannot do that, it is two renames: after a kill between them
    the earlier output is in `.<folder>.fp8kit-partial/old`, and the next run puts it back. `folder`
    cannot be a mount point or the current folder. Tensors wait on disk until their shard is full,
    so the disk needs room for the output and one more shard.
    """
    if convention is not None:
        check_writable(convention)
    folder = Path(folder).expanduser()
    with staged(replaceable(folder)) as draft:
        earlier = EarlierOutput(folder, overwrite)
        earlier.check_model(writes_fp8=convention is not None)
        with closing(CheckpointWriter(draft, earlier, convention, max_shard_bytes)) as writer:
            yield writer
            writer.finish(config)
        earlier.keep_others(draft)
    if message := writer.refusals.message():
        warnings.warn(message, stacklevel=3)


def replaceable(folder: Path) -> Path:
    folder = folder.resolve()
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"The output must be a folder; {folder} is a file.")
    if os.path.ismount(folder) or Path.cwd().is_relative_to(folder):
        raise ValueError(
            f"{folder} cannot be replaced in one step, because it is a mount point or holds the "
            "current folder. Name a new folder inside it."
        )
    return folder


class CheckpointWriter:
    """Other files of the model, such as its tokenizer, go into `folder`."""

    def __init__(
        self, folder: Path, earlier: EarlierOutput, convention: str | None, max_shard_bytes: int
    ) -> None:
        self.folder, self.earlier = folder, earlier
        self.copied: set[str] = set()  # the side files that come from the model's source
        self.nbytes = 0
        self.convention, self._max_shard_bytes = convention, max_shard_bytes
        self.contents, self.refusals = Contents(), Refusals()
        self.own_settings: dict[str, Any] = {}  # for `quantization_config`; only fp8kit reads them
        self._unnamed = folder / ".shards"  # until their number, and so their names, are known
        self._unnamed.mkdir(parents=True)
        self._shard, self._shard_number = ShardWriter(self._unnamed), 1
        self._places: dict[str, int] = {}

    def add(self, name: str, tensor: Tensor) -> None:
        """A tensor that is not quantised."""
        if name.endswith(".weight") and tensor.ndim == 2:
            self.leave(name.removesuffix(".weight"))
        self._put({name: tensor})

    def leave(self, module: str) -> None:
        """List a linear layer as not quantised. `add` does so under the name on disk."""
        self.contents.ignored.append(module)

    def add_aliases(self, module: str, names: Iterable[str]) -> None:
        """Loaders look a layer up in the config by the name that it has in their model."""
        self.contents.aliases.setdefault(module.removesuffix(".weight"), set()).update(names)

    def add_kv_scale(self, name: str, scale: Tensor) -> None:
        """Under the attention module's name, wherever the source had it."""
        name = re.sub(r"\.([qkv])_proj\.(output|\1)_scale$", r".\1_scale", name)
        name = name.replace(".prob_output_scale", ".prob_scale")
        scale = checked_scale_values(name, scale)
        if scale.numel() == 1 and self.convention is not None:
            scale = scale.reshape(WRITERS[self.convention].scalar_shape)
        parent, _, kind = name.rpartition(".")
        for each in [f"{parent}.k_scale", f"{parent}.v_scale"] if kind == "kv_scale" else [name]:
            if each.endswith((".k_scale", ".v_scale")):
                self.contents.kv_scales[each] = scale.numel()
            self._put({each: scale})

    def add_layer(self, module: str, layer: QuantizedLayer) -> None:
        """In OCP, whatever it was. A stack of experts is stored under `module` itself."""
        if self.convention is None:
            raise ValueError(f"{module} is FP8, so the checkpoint needs a convention.")
        source = FORMATS[layer.weight.dtype]
        if source.kind != "e4m3":
            raise ValueError(f"Checkpoints hold E4M3, but {module} is {dtype_name(source.dtype)}.")
        is_stack = layer.weight.ndim == 3
        layer = _in_mxfp8(module, layer) if layer.recipe.microscaling else layer
        scheme = _scheme_of(self.convention, module, layer)
        weight = layer.weight.unshuffle().to_format(E4M3FN.dtype)
        scalar_shape = WRITERS[self.convention].scalar_shape
        data_name = module if is_stack else f"{module}.weight"
        scale_name = scheme.weight_scales_of(data_name)[0]
        scale = plain_scale(with_checked_scale(scale_name, weight, scheme.recipe.scale_dtype).scale)
        tensors = {
            data_name: weight.data,
            scale_name: scale if scale.ndim else scale.reshape(scalar_shape),
        }
        if layer.input_scale is not None:
            name = scheme.input_scales_of(data_name)[0]
            ratio = input_scale_ratio(source.dtype, weight.dtype)
            scale = checked_scale_values(name, layer.input_scale * ratio)
            tensors[name] = scale.reshape(scalar_shape) if scale.numel() == 1 else scale
        self.contents.layers.setdefault(scheme, []).append(module.removesuffix(".weight"))
        if len(self.contents.layers[scheme]) == 1:  # a mix that it cannot hold should fail early
            WRITERS[self.convention].describe(self.contents)
        if is_stack:
            self.refusals.stop_all("its experts are stored in stacks, whose scales others drop")
        elif self.convention == "fp8":
            self.refusals.stop_transformers(fp8.misreading(module, weight))
            self.contents.dequantize_on_load |= fp8.is_joined_within_a_block(module, weight)
        self._put(tensors)

    def finish(self, config: Mapping[str, Any]) -> None:
        files = filter(Path.is_file, self.folder.rglob("*"))
        side_files = [path for path in files if path.parent != self._unnamed]
        manifest = self.earlier.manifest_for(self.folder, side_files, self.copied)
        if is_of_diffusers(config) and self.contents.layers:
            self._put({name: stopping_tensor() for name in STOPPING_TENSORS})
        self._save_shard(**{MANIFEST: manifest})
        self._name_shards(weights_names(config)[0])
        config = without_quantization(config)
        if fp8.EXPERT_DTYPE in config:  # the source's may have been FP4
            config[fp8.EXPERT_DTYPE] = "fp8"
        if self.convention is not None and self.contents.layers:
            self.contents.ignored = sorted(set(self.contents.ignored))
            config["quantization_config"] = WRITERS[self.convention].describe(self.contents)
            config["quantization_config"] |= self.own_settings
            self.refusals.write_into(config)
        write_json(self.folder / CONFIG, config)
        Checkpoint(self.folder)  # what would not load must not replace what does
        self.earlier.check_side_files(self.folder)

    def close(self) -> None:
        self._shard.close()

    def _name_shards(self, single: str) -> None:
        """Without an index, vLLM takes every safetensors file in the folder for a shard."""
        earlier, count = self.earlier, self._shard_number - 1
        others = {path.name for path in earlier.folder.glob("*.safetensors")} - earlier.outdated
        needs_index = count > 1 or others or any(self.folder.glob("*.safetensors"))
        stem = single.removesuffix(".safetensors")
        names = {
            number: f"{stem}-{number:05}-of-{count:05}.safetensors" if count > 1 else single
            for number in range(1, count + 1)
        }
        for number, name in names.items():
            self._shard_path(number).rename(self.folder / name)
        self._unnamed.rmdir()
        if needs_index:
            places = {name: names[number] for name, number in self._places.items()}
            index = {"metadata": {"total_size": self.nbytes}, "weight_map": places}
            write_json(self.folder / (single + INDEX_SUFFIX), index)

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

    def _save_shard(self, **metadata: str) -> None:
        self._shard.save(self._shard_path(self._shard_number), **metadata)
        self._shard.close()
        self._shard, self._shard_number = ShardWriter(self._unnamed), self._shard_number + 1

    def _shard_path(self, number: int) -> Path:
        return self._unnamed / str(number)


def _in_mxfp8(module: str, layer: QuantizedLayer) -> QuantizedLayer:
    """With an E8M0 scale for each 32, also if it was regrouped or has them in float32."""
    weight = layer.weight
    is_transposed = weight.ndim == 3 and transposed_block(weight.block, 3) in (MX_BLOCK, "row")
    weight = weight.mT if is_transposed else weight
    if weight.block not in (MX_BLOCK, "row") or layer.input_scale is not None:
        raise ValueError(
            f"{module} has a microscaling recipe, so it must have blocks of {MX_BLOCK} and no "
            f"input scale; got {layer.weight} and input_scale={layer.input_scale}."
        )
    weight = with_checked_scale(f"The scale of {module}", weight, E8M0)
    weight, recipe = as_microscaled(weight, layer.recipe)
    return QuantizedLayer(weight.mT if is_transposed else weight, recipe)


def _scheme_of(convention: str, module: str, layer: QuantizedLayer) -> LayerScheme:
    """A stack's block is named for each of its matrices, whichever way round they lie."""
    block = layer.weight.block
    if layer.weight.ndim == 3 and block in ("outer", "column"):
        block = "tensor" if block == "outer" else "row"
    recipe = (
        layer.recipe if layer.recipe.microscaling else replace(layer.recipe, weight_block=block)
    )
    try:
        return WRITERS[convention].stored_as(recipe, layer.input_scale is not None)
    except ValueError as error:
        raise ValueError(f"{module} cannot be written. {error}") from None
