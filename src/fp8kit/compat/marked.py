"""Tensors whose elements do not lie where their strides say, and that pass this on to copies.

An attribute is lost by every copy, and only a subclass sees the calls that make one. The subclass
changes no result: it only marks those that hold its elements.
"""

from __future__ import annotations

import copy
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

Effect = Literal["keeps", "indexes", "transposes", "joins", "moves", "computes", "writes"]
_Marked = TypeVar("_Marked", bound="Marked")

_NAMES: dict[Effect, str] = {
    "keeps": "clone contiguous cpu cuda data detach flatten float pin_memory ravel reshape "
    "reshape_as squeeze to type type_as unflatten unsqueeze view view_as",
    "indexes": "__getitem__ chunk narrow select split tensor_split unbind",
    "transposes": "T mT movedim permute swapaxes swapdims t transpose",
    "joins": "cat concat concatenate stack vstack",
    "moves": "flip gather hstack index_select masked_fill repeat roll tile where",
    "computes": "__mul__ __rmul__ __truediv__ abs clamp clamp_max clamp_min clip div mul multiply "
    "nan_to_num",
    "writes": "__setitem__ copy_ index_copy_",
}
_EFFECTS: dict[Any, Effect] = {torch.nn.functional.pad: "moves"} | {
    each if callable(each) else each.__get__: effect  # type: ignore[union-attr]
    for effect, names in _NAMES.items()
    for name in names.split()
    for each in (getattr(Tensor, name, None), getattr(torch, name, None))
    if callable(each) or hasattr(each, "__get__")
}


class _EqualToTensor(torch._C._TensorMeta):
    """The first run of a graph fails on a tensor whose type is not `in (Tensor, ...)`.

    Dynamo asks in the same way, and must see a subclass to follow its copies. In PyTorch 2.11
    only its context shows that it is looking at an input.
    """

    def __eq__(cls, other: object) -> bool:
        if other is not Tensor:
            return other is cls
        return not (torch.compiler.is_compiling() or torch._guards.TracingContext.try_get())

    __hash__ = type.__hash__


class Marked(Tensor, metaclass=_EqualToTensor):
    def pass_on(self, result: Tensor, effect: Effect) -> Tensor:
        """`result`, which a call with that effect made from this tensor, with the mark it needs."""
        raise NotImplementedError

    def copied_to(self, target: Tensor, is_in_order: bool) -> None:
        raise NotImplementedError

    def overwritten_by(self, source: object) -> None:
        """For a source that is not `Marked`."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if len(types) > 1 and not torch.compiler.is_compiling():  # another subclass has its turn
            bare_args, bare_kwargs = pytree.tree_map_only(Marked, unmarked, (args, kwargs))
            result = func(*bare_args, **bare_kwargs)
        else:
            with torch._C.DisableTorchFunctionSubclass():
                result = func(*args, **kwargs)
        if func not in _EFFECTS:
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return _with_marks(result, func, [*args, *kwargs.values()])

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        twin = copy.deepcopy(unmarked(self).detach(), memo).requires_grad_(self.requires_grad)
        twin.__class__ = type(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


def unmarked(x: Tensor) -> Tensor:
    """A view whose attributes cost the host no call of Python."""
    if not isinstance(x, Marked):
        return x
    with torch._C.DisableTorchFunctionSubclass():
        return x.view_as(x)


def as_marked(x: Tensor, kind: type[_Marked]) -> _Marked:
    """For a tensor that the caller has not seen yet."""
    if torch.compiler.is_compiling():
        return x.as_subclass(kind)
    adopt(x, kind)
    return x  # type: ignore[return-value]


def adopt(x: Tensor, kind: type[Marked]) -> None:
    """Changes the type of a caller's tensor, unless it is a Parameter or another library's."""
    if not torch.compiler.is_compiling() and type(x) is Tensor:
        x.__class__ = kind


def mark_memory(x: Tensor, order: str) -> None:
    """So that other views of these bytes, made before or since, show `order` too."""
    if torch.compiler.is_compiling() or not x.numel():  # a compiler reuses the memory later
        return
    memory, (start, end) = x.untyped_storage(), _span(x)
    old = getattr(memory, "orders", {})
    kept = {span: each for span, each in old.items() if span[0] < start or end < span[1]}
    # A workspace has many plain parts, which need a record only to overrule an older one.
    if order != "plain" or end - start == memory.nbytes() or _overlapping(kept, start, end):
        kept[start, end] = order
    memory.orders = kept  # type: ignore[attr-defined]


def order_of_memory(x: Tensor) -> tuple[str | None, bool]:
    """The latest order given to any of its bytes, and whether it was given to exactly those."""
    orders = getattr(x.untyped_storage(), "orders", None)
    if not orders or not (found := _overlapping(orders, *(span := _span(x)))):
        return None, False
    return orders[found[-1]], found[-1] == span


def _overlapping(orders: dict[tuple[int, int], str], start: int, end: int) -> list[tuple[int, int]]:
    return [span for span in orders if span[0] < end and start < span[1]]


def _span(x: Tensor) -> tuple[int, int]:
    start = int(x.storage_offset()) * x.element_size()
    if x.is_contiguous():
        return start, start + x.nbytes
    last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    return start, start + (last + 1) * x.element_size()


def _with_marks(result: Any, func: Any, given: list[Any]) -> Any:
    effect, first = _EFFECTS[func], given[0]
    if effect == "writes":
        _mark_target(func, given)
        return result
    if effect in ("joins", "moves", "computes"):
        tensors = _tensors(given)
        source = [each for each in tensors if isinstance(each, Marked)][0]  # noqa: RUF015 (Dynamo)
        if effect != "computes" or len([each for each in tensors if each.numel() != 1]) <= 1:
            return source.pass_on(result, effect)
        # A factor for each row meets the wrong elements.
        return source.pass_on(result, "moves") if result.shape == source.shape else result
    if result is first:
        return first  # to Dynamo, only this name has the subclass
    if not isinstance(first, Marked):
        return result
    if effect == "indexes" and not _is_basic(given[1:]):
        effect = "moves"
    if isinstance(result, (tuple, list)):
        return tuple([first.pass_on(each, effect) for each in result])
    return first.pass_on(result, effect) if isinstance(result, Tensor) else result


def _mark_target(func: Any, given: list[Any]) -> None:
    target = given[0]
    source = given[1] if func is Tensor.copy_ else given[-1]
    is_view = func is Tensor.copy_ or (func is Tensor.__setitem__ and _is_basic(given[1:2]))
    if func is Tensor.__setitem__ and is_view:
        part = target[given[1]]
        if part.numel() != target.numel():
            target = part
    if isinstance(source, Marked):
        is_dense = target.is_contiguous() and source.is_contiguous()
        source.copied_to(target, is_view and is_dense and target.numel() == source.numel())
    elif isinstance(given[0], Marked):
        given[0].overwritten_by(source)


def _is_basic(indices: list[Any]) -> bool:
    parts = [part for each in indices for part in (each if isinstance(each, tuple) else (each,))]
    return not [part for part in parts if isinstance(part, (Tensor, list))]


def _tensors(given: list[Any]) -> list[Tensor]:
    lists = [each if isinstance(each, (tuple, list)) else (each,) for each in given]
    return [item for items in lists for item in items if isinstance(item, Tensor)]
