"""The mark that tells a shuffled weight from a plain one.

AITER's is an attribute of the tensor, which a view, `.data` and a Parameter all lose. So the memory
is marked too.
"""

from __future__ import annotations

import torch
from torch import Tensor


def mark_shuffled(weight: Tensor) -> None:
    weight.is_shuffled = True  # type: ignore[attr-defined]
    if not torch.compiler.is_compiling():  # a compiler gives the memory to other tensors later
        weight.untyped_storage().is_shuffled = True  # type: ignore[attr-defined]


def mark_interleaved(weight: Tensor, is_interleaved: bool) -> None:
    weight.is_guinterleave = is_interleaved  # type: ignore[attr-defined]
    if not torch.compiler.is_compiling():
        weight.untyped_storage().is_guinterleave = is_interleaved  # type: ignore[attr-defined]


def marked_interleaved(weight: Tensor) -> bool | None:
    """Whether its gates and ups alternate, if `shuffle_weight` made it."""
    has_own = torch.compiler.is_compiling() or hasattr(weight, "is_guinterleave")
    return getattr(weight if has_own else weight.untyped_storage(), "is_guinterleave", None)


def is_marked_shuffled(weight: object) -> bool:
    return bool(getattr(weight, "is_shuffled", False))


def check_not_shuffled(name: str, weight: Tensor, remedy: str) -> None:
    """A tensor's own mark decides, if it has one."""
    if is_marked_shuffled(weight):
        raise _refusal(name, "a weight", remedy)
    if hasattr(weight, "is_shuffled"):
        return
    if is_marked_shuffled(weight._base):
        raise _refusal(name, "a view of a weight", remedy)
    (_traced_check if torch.compiler.is_compiling() else _check_memory)(weight, name, remedy)


def _check_memory(weight: Tensor, name: str, remedy: str) -> None:
    if is_marked_shuffled(weight.untyped_storage()):
        raise _refusal(name, "a view or a Parameter of a weight", remedy)


def _refusal(name: str, what: str, remedy: str) -> ValueError:
    return ValueError(f"{name} must be in plain order; got {what} marked is_shuffled. {remedy}")


_traced_check = torch.library.custom_op("fp8kit::check_plain", _check_memory, mutates_args=())
_traced_check.register_fake(lambda *_: None)
torch.fx.has_side_effect(torch.ops.fp8kit.check_plain.default)  # or it would be dropped as unused
