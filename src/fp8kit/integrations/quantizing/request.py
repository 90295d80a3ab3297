"""What the user asked for, and the report of what was done."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path

import torch

from fp8kit.checkpoints import Checkpoint
from fp8kit.checkpoints.conventions import WRITERS
from fp8kit.checkpoints.writer import SHARD_BYTES
from fp8kit.models.layer_selection import Skip
from fp8kit.recipes import Recipe

BF16 = "bf16"
TARGETS = (*WRITERS, BF16)


@dataclass(frozen=True)
class Request:
    to: str = "compressed-tensors"
    recipe: Recipe | str | None = None
    skip: Skip = None
    device: torch.device | str = "cpu"
    max_shard_bytes: int = SHARD_BYTES
    trust_remote_code: bool = False
    overwrite: bool = False
    progress: Callable[[Checkpoint, list[str]], Iterable[str]] = lambda _, names: names

    def check(self, source: Path, has_fp8: bool, has_floats: bool) -> None:
        """A model that is FP8 already keeps its codes and scales, so it takes no recipe."""
        if not has_floats and (self.recipe is not None or self.skip):
            raise ValueError(
                f"{source} is FP8 already, and its values are kept, so --recipe and --skip do "
                "not apply. Start from the original model, or go through --to bf16."
            )
        if self.to == BF16 and not has_fp8:
            raise ValueError(f"{source} has no FP8 layer to turn into bf16.")


@dataclass
class CheckpointReport:
    source_convention: str | None
    convention: str | None
    source_bytes: int
    output_bytes: int = 0
    converted: list[str] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)  # each weight, with the reason
    kv_scales: list[str] = field(default_factory=list)
    files_copied: list[str] = field(default_factory=list)
    files_left: dict[str, str] = field(default_factory=dict)  # each file or folder, with the reason

    @staticmethod
    def of(source: Checkpoint, convention: str | None) -> CheckpointReport:
        size = sum(tensor.nbytes for tensor in source.tensors.values())
        return CheckpointReport(
            source.scheme.convention if source.scheme else None, convention, size
        )


def check_target(to: str) -> None:
    if to not in TARGETS:
        raise ValueError(f"--to must be one of {', '.join(TARGETS)}; got {to!r}.")


def check_output(sources: Iterable[Checkpoint], output: Path) -> None:
    output = output.expanduser()
    for source in sources:
        needed = {source.path, *(tensor.file for tensor in source.tensors.values())}
        if any(path.resolve().is_relative_to(output.resolve()) for path in needed):
            raise ValueError(f"The output, {output}, must not be the source or hold it.")
