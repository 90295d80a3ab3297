"""What each stored tensor is to its model. Each library has its own way to tell."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from fp8kit.checkpoints import CheckpointWriter


class Role(NamedTuple):
    """A "stack" has a matrix for each expert."""

    kind: Literal["matrix", "stack", "left", "other"]
    reason: str = ""  # why a weight is left
    is_transposed: bool = False  # it is stored as [..., K, N]
    parts: tuple[str, ...] = ()  # what an expert's matrices are called when stored one by one


class Roles:
    """Those of a model that is only copied."""

    dequantized_key = ""  # in the config, it says that the weights lie next to FP8 codes

    def role(self, name: str) -> Role:
        return Role("other")

    def is_conv1d(self, name: str) -> bool:
        return False

    def owner(self, name: str) -> str:
        """The model's own name for the module that a stored tensor belongs to."""
        return name.rpartition(".")[0]

    def experts_form(self, convention: str | None, quantized: list[str]) -> Any:
        """For a model whose float experts may be written in another shape than they are read."""
        return None

    def describe(self, writer: CheckpointWriter, owners: Mapping[str, str]) -> None:
        """Tell the library's own loader what it needs to read the output rightly, or refuse it."""
