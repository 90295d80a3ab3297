"""The mark that tells a shuffled weight from a plain one.

AITER's is an attribute of the tensor, which a view, a Parameter and a copy all lose. Here those are
`ShuffledWeight`s or lie in marked memory, so a call that reads plain order refuses them. None is
taken for shuffled without the attribute, since it may have been cut or rewritten.
"""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.compat.marked import Effect, Marked, adopt, as_marked, mark_memory, order_of_memory

_DERIVED = "a view or a copy of a weight"


class ShuffledWeight(Marked):
    """A shuffled weight, or a tensor that holds some of its elements."""

    def pass_on(self, result: Tensor, effect: Effect) -> Tensor:
        is_undone_by_hand = effect == "transposes" and self.ndim > 4
        if is_undone_by_hand or not getattr(self, "is_shuffled", True):
            return result
        marked = as_marked(result, ShuffledWeight)
        if hasattr(self, "is_guinterleave") and result.numel() == self.numel():
            marked.is_guinterleave = self.is_guinterleave  # type: ignore[attr-defined]
        return marked

    def copied_to(self, target: Tensor, is_in_order: bool) -> None:
        if getattr(self, "is_shuffled", True):
            adopt(target, ShuffledWeight)
            mark_memory(target, "shuffled")


torch.serialization.add_safe_globals([ShuffledWeight])


def mark_shuffled(weight: Tensor, is_interleaved: bool = False) -> Tensor:
    """For a new weight: use what it returns."""
    mark_memory(weight, "shuffled")
    if not torch.compiler.is_compiling():  # a compiler gives the memory to other tensors later
        weight.untyped_storage().is_guinterleave = is_interleaved  # type: ignore[attr-defined]
    marked = as_marked(weight, ShuffledWeight)
    marked.is_shuffled = True  # type: ignore[attr-defined]
    marked.is_guinterleave = is_interleaved  # type: ignore[attr-defined]
    return marked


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
    if isinstance(weight, ShuffledWeight) or is_marked_shuffled(weight._base):
        raise _refusal(name, _DERIVED, remedy)
    (_traced_check if torch.compiler.is_compiling() else _check_memory)(weight, name, remedy)


def _check_memory(weight: Tensor, name: str, remedy: str) -> None:
    if order_of_memory(weight)[0] == "shuffled":
        raise _refusal(name, _DERIVED, remedy)


def _refusal(name: str, what: str, remedy: str) -> ValueError:
    return ValueError(
        f"{name} must be in plain order; got {what} marked is_shuffled. {remedy} If you have "
        "rewritten it since, set its is_shuffled to False."
    )


_traced_check = torch.library.custom_op("fp8kit::check_plain", _check_memory, mutates_args=())
_traced_check.register_fake(lambda *_: None)
torch.fx.has_side_effect(torch.ops.fp8kit.check_plain.default)  # or it would be dropped as unused
