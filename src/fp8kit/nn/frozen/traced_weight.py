"""A stand-in for a read-only weight in `torch.compile`, so that writes raise there too."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import return_and_correct_aliasing

from fp8kit.nn.frozen.read_only import refuse_if_written, view_of

_aten = torch.ops.aten
_UNDECLARED_VIEWS = {_aten.unsafe_chunk, _aten.unsafe_split, _aten.unsafe_split_with_sizes}


class TracedWeight(Tensor):
    """What `torch.compile` traces in its place. It is gone from the compiled graph.

    Where it would hold real values, as after a graph break, it is a `ReadOnlyWeight`.
    """

    values_: Tensor

    def __new__(cls, values: Tensor) -> Any:
        if type(values) is Tensor:
            return view_of(values, values, None)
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
        refuse_if_written(cls, func, args, kwargs or {})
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
