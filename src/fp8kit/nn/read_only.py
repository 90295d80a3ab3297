"""A float view of an FP8 weight, for code that reads `layer.weight` itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

Project = Callable[[Tensor, Tensor | None], Tensor]

_aten = torch.ops.aten

# Calls that reach for a tensor's memory, which this one does not have, to read it.
_READS_MEMORY = {
    Tensor.tolist,
    Tensor.__deepcopy__,
    Tensor.__reduce_ex__,
    Tensor.__format__,
    Tensor.__dlpack__,
}
_SHARES_MEMORY_WITH_NUMPY = {Tensor.numpy, Tensor.__array__}


def refuse_write() -> NoReturn:
    raise RuntimeError(
        "A frozen FP8 weight is read-only: a change would not reach its codes. To merge a PEFT "
        "adapter, call fp8kit.merge_adapters(model). For any other change, call "
        "fp8kit.dequantize_model(model) first, and quantize_model afterwards."
    )


class ReadOnlyWeight(Tensor):
    """`read` makes the values when they are needed, so asking for the dtype costs nothing.

    `F.linear` goes to `project`, if there is one. Writes raise, through views and `.data` too.
    """

    _is_hf_initialized = True  # or transformers would initialise it
    read: Callable[[], Tensor]
    project: Project | None
    codes: Tensor | None = None  # what it stands for; a view of it has none

    @staticmethod
    def create(
        read: Callable[[], Tensor],
        project: Project | None,
        codes: Tensor,
        shape: torch.Size,
        dtype: torch.dtype,
    ) -> ReadOnlyWeight:
        weight: ReadOnlyWeight = Tensor._make_wrapper_subclass(
            ReadOnlyWeight, shape, dtype=dtype, device=codes.device
        )
        weight.read, weight.project, weight.codes = read, project, codes
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.linear:
            named = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            project = getattr(named["weight"], "project", None)
            if project is not None:
                return project(_values(named["input"]), named.get("bias"))
        if func in _READS_MEMORY:
            return func(args[0].read(), *args[1:], **kwargs)
        if func in _SHARES_MEMORY_WITH_NUMPY:
            array = func(args[0].read(), *args[1:], **kwargs)
            array.flags.writeable = False
            return array
        if func is Tensor.data_ptr:  # PEFT's check for ties passes over this kind of RuntimeError
            raise NotImplementedError(
                "This weight has no float memory; use .clone() or layer.qweight."
            )
        if _changes_attribute(func, args, kwargs):
            refuse_write()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        _refuse_if_written(func, args, kwargs)
        first: Any = args[0] if args else None
        if func in (_aten.detach.default, _aten.alias.default):
            return _view_of(first, first.read(), first.project)
        plain_args, plain_kwargs = pytree.tree_map(_values, (args, kwargs))
        result = func(*plain_args, **plain_kwargs)
        if not isinstance(first, ReadOnlyWeight):
            return result

        def guard(output: Tensor) -> Tensor:
            is_view = output.untyped_storage() is plain_args[0].untyped_storage()
            return _view_of(first, output, None) if is_view else output

        return pytree.tree_map_only(Tensor, guard, result)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ReadOnlyWeight({self.read()})"


def _values(value: Any) -> Any:
    return value.read() if isinstance(value, ReadOnlyWeight) else value


def _view_of(base: Tensor, values: Tensor, project: Project | None) -> Tensor:
    """Unlike the weight itself, a view has memory: `other.data = view` takes that directly."""
    # PyTorch ties a view's version counter to its base's, so both need the same mode.
    with torch.inference_mode(base.is_inference()):
        alias = values.new_empty(0).set_(
            values.untyped_storage(), values.storage_offset(), values.shape, values.stride()
        )
        view = Tensor._make_subclass(ReadOnlyWeight, alias)
    view.read, view.project = lambda: values, project
    return view


def _changes_attribute(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if func is Tensor.requires_grad_ or func == Tensor.requires_grad.__set__:  # type: ignore[attr-defined]
        return bool(args[1] if len(args) > 1 else kwargs.get("requires_grad", True))
    return bool(func == Tensor.data.__set__)  # type: ignore[attr-defined]


def _refuse_if_written(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    for position, argument in enumerate(func._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            if any(isinstance(leaf, ReadOnlyWeight) for leaf in pytree.tree_leaves(value)):
                refuse_write()
