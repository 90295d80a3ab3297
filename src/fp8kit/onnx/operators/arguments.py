"""Reading the axes, shapes and numbers that come as attributes or as tensors on the host."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from fp8kit.onnx.graph import Node

Ints = Tensor | Sequence[int]


def ints(values: Ints | None) -> list[int]:
    if isinstance(values, Tensor):
        return [int(each) for each in values.reshape(-1).tolist()]
    return list(values or ())


def axis_in(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis must be from {-rank} to {rank - 1}; got {axis}.")
    return axis % rank


def axes_in(axes: Ints | None, rank: int) -> list[int]:
    """All of them if none is given."""
    return [axis_in(axis, rank) for axis in ints(axes)] or list(range(rank))


def wants(node: Node, output: int) -> bool:
    return any(node.outputs[output : output + 1])


def along(values: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one axis."""
    return values.reshape([values.numel() if each == axis else 1 for each in range(rank)])
