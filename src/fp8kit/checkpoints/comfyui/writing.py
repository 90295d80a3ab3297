"""Writing a single file in ComfyUI's current form, one tensor at a time."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import torch
from torch import Tensor

from fp8kit.checkpoints.comfyui import names
from fp8kit.checkpoints.comfyui.reading import SingleFile
from fp8kit.checkpoints.refusals import STOPS_DIFFUSERS, stopping_tensor
from fp8kit.checkpoints.shard import ShardWriter, metadata_of
from fp8kit.formats import E4M3FN
from fp8kit.staging import staged
from fp8kit.tensor import QTensor

_WRITTEN = "fp8kit_wrote"  # in the metadata: "fp8" or "bf16"
_OUTDATED = (names.METADATA, "modelspec.hash_sha256")


class FileWriter(ShardWriter):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.layers: dict[str, dict[str, str]] = {}

    def add_layer(self, module: str, weight: QTensor) -> None:
        if (weight.dtype, weight.block) != (E4M3FN.dtype, "tensor"):
            raise ValueError(f"{module} must be e4m3fn with one scale; got {weight}.")
        self.layers[module] = {"format": "float8_e4m3fn"}
        self.add(f"{module}.weight", weight.data)
        self.add(f"{module}.weight_scale", weight.scale)
        self.add(f"{module}.{names.SETTINGS}", _as_bytes(json.dumps(self.layers[module])))


@contextmanager
def write_file(
    file: Path, metadata: Mapping[str, str], is_fp8: bool, overwrite: bool
) -> Iterator[FileWriter]:
    """`file` appears whole or not at all, and replaces only an earlier output of its kind."""
    file, kind = file.expanduser().resolve(), "fp8" if is_fp8 else "bf16"
    if file.is_dir():
        raise ValueError(f"The output must be a file; {file} is a folder.")
    with staged(file) as draft, closing(FileWriter(draft.parent)) as writer:
        if file.exists() and not overwrite and _kind_written(file) not in ("fp8", kind):
            raise ValueError(
                f"{file} is not an earlier FP8 output, and would be lost. Name another file, or "
                "replace it with --overwrite."
            )
        yield writer
        kept = {key: value for key, value in metadata.items() if key not in _OUTDATED}
        if is_fp8:
            kept[names.METADATA] = json.dumps({"format_version": "1.0", "layers": writer.layers})
            writer.add(STOPS_DIFFUSERS, stopping_tensor())
        writer.save(draft, **kept | {_WRITTEN: kind})
        SingleFile(draft)  # what would not load must not replace what does


def _kind_written(file: Path) -> str | None:
    with suppress(ValueError):
        return metadata_of(file).get(_WRITTEN)
    return None


def _as_bytes(text: str) -> Tensor:
    return torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")
