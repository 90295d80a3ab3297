"""A float view of an FP8 weight, for code that reads `layer.weight` itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing

Project = Callable[[Tensor, Tensor | None], Tensor]

_aten = torch.ops.aten

# Calls that reach for a tensor's memory, which this one does not have, to read it.
_READS_MEMORY = {
    Tensor.tolist,
    Tensor.__deepcopy__,
    Tensor.__reduce_ex__,
    Tensor.__format__,
}
_WRITES_MEMORY = {Tensor.apply_, Tensor.map_, Tensor.map2_}  # without an operator
_MAY_TAKE_DATA = _aten._has_compatible_shallow_copy_type.default
# What they give could be written to, and the change would be lost.
_SHARES_MEMORY = {Tensor.data_ptr, Tensor.untyped_storage, Tensor.storage, Tensor.__dlpack__}
_SHARES_MEMORY_WITH_NUMPY = {Tensor.numpy, Tensor.__array__}
_UNDECLARED_VIEWS = {_aten.unsafe_chunk, _aten.unsafe_split, _aten.unsafe_split_with_sizes}


def refuse_write() -> NoReturn:
    raise RuntimeError(
        "A frozen FP8 weight is read-only: a change would not reach its codes. To merge an "
        "adapter, call fp8kit.merge_adapters(model). For any other change, call "
        "fp8kit.dequantize_model(model) first, and quantize_model afterwards."
    )


def _refuse_sharing() -> NoReturn:
    raise NotImplementedError(  # searches for tied weights pass over this kind of RuntimeError
        "A frozen FP8 weight is read-only, and has no float memory to share. Use .clone() for its "
        "values, or layer.qweight for its codes."
    )


class ReadOnlyWeight(Tensor):
    """`read` makes the values when they are needed, so asking for the dtype costs nothing.

    `F.linear` goes to `project`, if there is one. Writes raise, through views and `.data` too.
    """

    read: Callable[[], Tensor]
    project: Project | None
    source: tuple[object, str] | None = None  # its layer and its name there; a view has none
    shown_device: torch.device

    @staticmethod
    def create(
        read: Callable[[], Tensor],
        project: Project | None,
        source: tuple[object, str],
        shape: torch.Size,
        dtype: torch.dtype,
        device: torch.device,
    ) -> ReadOnlyWeight:
        # `other.data = weight` calls no hook of ours, and would take memory that is not there.
        # PyTorch refuses it for a meta tensor, so this is one that reports the codes' device.
        weight: ReadOnlyWeight = Tensor._make_wrapper_subclass(
            ReadOnlyWeight, shape, dtype=dtype, device=torch.device("meta"), dispatch_device=True
        )
        weight.read, weight.project, weight.source = read, project, source
        weight.shown_device = device
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.nn.functional.linear:
            named = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
            project = getattr(named["weight"], "project", None)
            if project is not None:
                return project(_values(named["input"]), named.get("bias"))
        if func in _READS_MEMORY or (func is Tensor.__dlpack__ and kwargs.get("copy")):
            return func(args[0].read(), *args[1:], **kwargs)
        if func in _SHARES_MEMORY_WITH_NUMPY:
            array = func(args[0].read(), *args[1:], **kwargs)
            array.flags.writeable = False
            return array
        if func in _SHARES_MEMORY:
            _refuse_sharing()
        if func in _WRITES_MEMORY:
            if isinstance(args[0], ReadOnlyWeight):
                refuse_write()
            return func(*map(_values, args), **kwargs)
        if _changes_attribute(func, args, kwargs):
            refuse_write()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.prim.device.default:
            return args[0].shown_device
        if func is _MAY_TAKE_DATA and getattr(args[1], "source", None):
            _refuse_sharing()  # in inference mode, PyTorch leaves that check of `.data =` to us
        kwargs = kwargs or {}
        _refuse_if_written(cls, func, args, kwargs)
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


def _refuse_if_written(guarded: type, func: Any, args: Any, kwargs: dict[str, Any]) -> None:
    if func.overloadpacket is _aten.set_ and any(isinstance(each, guarded) for each in args[1:]):
        _refuse_sharing()
    for position, argument in enumerate(func._schema.arguments):
        if argument.alias_info is not None and argument.alias_info.is_write:
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            if any(isinstance(leaf, guarded) for leaf in pytree.tree_leaves(value)):
                refuse_write()


class TracedWeight(Tensor):
    """What `torch.compile` traces in its place. It is gone from the compiled graph.

    Where it would hold real values, as after a graph break, it is a `ReadOnlyWeight`.
    """

    values_: Tensor

    def __new__(cls, values: Tensor) -> Any:
        if type(values) is Tensor:
            return _view_of(values, values, None)
        if torch.compiler.is_exporting() and _is_recording():
            return values  # an exported program cannot hold this class
        traced = Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(),
            dtype=values.dtype, device=values.device,
        )  # fmt: skip
        traced.values_ = values
        return traced

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["values_"], None

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], *_: object) -> Any:
        return TracedWeight(inner["values_"])

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        _refuse_if_written(cls, func, args, kwargs or {})
        plain_args, plain_kwargs = pytree.tree_map_only(
            cls, lambda traced: traced.values_, (args, kwargs or {})
        )
        result = func(*plain_args, **plain_kwargs)
        is_view = func.is_view or func.overloadpacket in _UNDECLARED_VIEWS
        if not (is_view and isinstance(args[0], cls)):
            return result
        views = pytree.tree_map_only(Tensor, cls, result)
        return return_and_correct_aliasing(func, args, kwargs or {}, views)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"TracedWeight({self.values_})"


def _is_recording() -> bool:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode  # slow to import

    return get_proxy_mode() is not None
