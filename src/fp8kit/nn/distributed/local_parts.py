"""A DTensor's shard, found without importing DTensor, which is slow."""

from __future__ import annotations

from typing import Any

from torch import Tensor


def local_part(value: object) -> Any:
    """Anything but a DTensor is its own."""
    return getattr(value, "_local_tensor", value)


def is_distributed(value: object) -> bool:
    return local_part(value) is not value


def with_local_part(tensor: Any, local: Tensor) -> Tensor:
    if not is_distributed(tensor):
        return local
    rewrapped: Tensor = type(tensor)(local, tensor._spec, requires_grad=False)
    return rewrapped
