"""Tensors without memory, on which a function is recorded.

They can be viewed, copied and allocated, with the strides that PyTorch would give. Anything else
raises `Unreplayable`.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fp8kit.runtime.recording import step
from fp8kit.runtime.symbols import Unreplayable


@dataclass(eq=False)
class Buffer:
    """The memory of an argument, or of an allocation."""

    argument: int | None = None  # which of the call's tensors
    misalignment: int = 0  # its address, modulo 16
    whole: Any = None  # the placeholder that it came as


def placeholder(buffer: Buffer, shape: Any, strides: Any, dtype: Any, device: Any) -> Any:
    buffer.whole = _Layout(buffer, tuple(shape), tuple(strides), dtype, device).tensor()
    return buffer.whole


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1]
    for size in shape[:0:-1]:
        strides.append(strides[-1] * max(size, 1))
    return tuple(strides[: len(shape)][::-1])


def span_of(tensor: Any) -> Any:
    """The bytes from its first element to the end of its last."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size() if tensor.numel() else 0


def _sizes(given: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(given[0]) if given and isinstance(given[0], (tuple, list)) else given


def _is_open(size: Any) -> bool:
    return type(size) is int and size == -1


class Placeholder(Tensor):
    """A Tensor to `isinstance` only. Every attribute is its layout's."""

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("__"):
            return super().__getattribute__(name)
        try:
            return getattr(super().__getattribute__("__dict__")["layout"], name)
        except AttributeError:
            raise Unreplayable(f"Tensor.{name}") from None

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, index: Any) -> Any:
        return self.indexed(index if isinstance(index, tuple) else (index,))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise Unreplayable(func)

    __torch_dispatch__ = __torch_function__  # type: ignore[assignment]


@dataclass
class _Layout:
    buffer: Buffer
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    dtype: torch.dtype
    device: torch.device
    offset: Any = 0  # in bytes, from the start of the argument or allocation
    requires_grad: bool = False
    layout, is_nested, is_meta = torch.strided, False, False

    ndim = property(lambda self: len(self.shape))
    T = mT = property(lambda self: self.permute((*range(self.ndim - 2), -1, -2)))

    def tensor(self, **changes: Any) -> Any:
        tensor = Tensor._make_subclass(Placeholder, _NOTHING)
        vars(tensor)["layout"] = _Layout(**vars(self) | changes)
        return tensor

    def stride(self, axis: int | None = None) -> Any:
        return self.strides if axis is None else self.strides[axis]

    def numel(self) -> Any:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def storage_offset(self) -> Any:
        return self.offset // self.dtype.itemsize

    def data_ptr(self) -> Any:
        """Right modulo 16."""
        return self.buffer.misalignment + self.offset

    def span(self) -> Any:
        return span_of(self)

    def is_contiguous(self) -> bool:
        axes = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(found == needed or size == 1 for size, found, needed in axes) or not self.numel()

    def detach(self) -> Any:
        return self.tensor(requires_grad=False)

    def as_strided(self, shape: Any, strides: Any, start: Any = None) -> Any:
        offset = self.offset if start is None else start * self.dtype.itemsize
        return self.tensor(shape=tuple(shape), strides=tuple(strides), offset=offset)

    def permute(self, *order: Any) -> Any:
        return self.as_strided(*([each[i] for i in _sizes(order)] for each in self.axes()))

    def expand(self, *shape: Any) -> Any:
        sizes = list(_sizes(shape))
        strides = [0] * len(sizes)
        for axis in range(-1, -len(sizes) - 1, -1) if self.ndim else ():
            is_new = axis < -self.ndim
            old = 1 if is_new else self.shape[axis]
            if _is_open(sizes[axis]) or sizes[axis] == old:
                sizes[axis] = old
                strides[axis] = (
                    sizes[axis + 1] * strides[axis + 1] if is_new else self.strides[axis]
                )
        return self.as_strided(sizes, strides)

    def indexed(self, index: tuple[Any, ...]) -> Any:
        (shape, strides), start, axis = map(list, self.axes()), self.storage_offset(), 0
        for item in index:
            if item is ...:
                axis += self.ndim - sum(each is not None for each in index) + 1
            elif item is None:
                strides.insert(axis, shape[axis] * strides[axis] if axis < len(shape) else 1)
                shape.insert(axis, 1)
                axis += 1
            elif type(item) is int and item >= 0:
                start, _ = start + item * strides.pop(axis), shape.pop(axis)
            elif type(item) is slice and item.step is None:
                first, end = item.start or 0, shape[axis] if item.stop is None else item.stop
                end = min(end, shape[axis])
                if not 0 <= first <= end:
                    raise Unreplayable(item)
                start, shape[axis] = start + first * strides[axis], end - first
                axis += 1
            else:
                raise Unreplayable("an index of another kind")
        return self.as_strided(shape, strides, start)

    def view(self, *shape: Any) -> Any:
        if not shape or not isinstance(dtype := shape[0], torch.dtype):
            return self._reshaped(_sizes(shape), may_copy=False)
        old, new = self.dtype.itemsize, dtype.itemsize
        if old == new:
            return self.tensor(dtype=dtype)
        sizes = (*self.shape[:-1], self.shape[-1] * old // new)
        strides = (*[each * old // new for each in self.strides[:-1]], 1)
        return self.tensor(dtype=dtype, shape=sizes, strides=strides)

    def reshape(self, *shape: Any) -> Any:
        return self._reshaped(_sizes(shape), may_copy=True)

    def new_empty(self, shape: Any, dtype: Any = None) -> Any:
        return self.new_empty_strided(shape, dense_strides(shape), dtype)

    def new_empty_strided(self, shape: Any, strides: Any, dtype: Any = None) -> Any:
        return placeholder(Buffer(), shape, strides, dtype or self.dtype, self.device)

    def new_zeros(self, shape: Any, dtype: Any = None) -> Any:
        return self.new_empty(shape, dtype).fill_(0)

    def copy_(self, source: Any) -> Any:
        step(Tensor.copy_, self.tensor(), source.detach())
        return self.tensor()

    def fill_(self, value: float) -> Any:
        step(Tensor.fill_, self.tensor(), value)
        return self.tensor()

    def contiguous(self) -> Any:
        return self.tensor() if self.is_contiguous() else self.new_empty(self.shape).copy_(self)

    def to(self, dtype: torch.dtype) -> Any:
        if dtype != self.dtype and not self.is_contiguous():
            raise Unreplayable("a copy that keeps the order of its axes")
        return (
            self.tensor() if dtype == self.dtype else self.new_empty(self.shape, dtype).copy_(self)
        )

    def axes(self) -> tuple[Any, Any]:
        return self.shape, self.strides

    def _reshaped(self, shape: tuple[Any, ...], may_copy: bool) -> Any:
        if not self.numel():
            raise Unreplayable("a view of nothing")
        known = math.prod(size for size in shape if not _is_open(size))
        shape = tuple(self.numel() // known if _is_open(size) else size for size in shape)
        # From the last axis on, each stretch of evenly spaced elements must give whole new axes.
        strides: list[Any] = []
        stretch, spacing = 1, self.strides[-1] if self.shape else 1
        for axis in reversed(range(self.ndim)):
            stretch *= self.shape[axis]
            if axis and (self.shape[axis - 1] == 1 or self.strides[axis - 1] == stretch * spacing):
                continue
            taken = 1
            while len(strides) < len(shape) and (taken < stretch or shape[-len(strides) - 1] == 1):
                strides.append(taken * spacing)
                taken *= shape[-len(strides)]
            if taken != stretch:
                if not may_copy:
                    raise Unreplayable("a view that does not exist")
                return self.contiguous().view(shape)
            stretch, spacing = 1, self.strides[axis - 1]
        return self.as_strided(shape, (strides or [1] * len(shape))[::-1])


_NOTHING = torch.empty(0, device="cpu")
