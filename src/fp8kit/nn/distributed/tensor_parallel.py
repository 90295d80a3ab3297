"""A layer's product on DTensors: each rank multiplies its own shards, with its own scales."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard


class _Layout(NamedTuple):
    """The placements along one axis of the mesh."""

    x: Placement
    bias: Placement
    out: Placement
    x_grad: Placement
    weight_grad: Placement
    bias_grad: Placement


def project_shards(
    product: Callable[..., Tensor], x: Any, weight: Any, offsets: Any, bias: Any, input_scale: Any
) -> Tensor:
    """`product` of the local shards, as a DTensor. The weight stays where it is."""
    _check_operands(x, weight, offsets, bias)
    if isinstance(input_scale, DTensor) or (
        isinstance(input_scale, Tensor) and input_scale.numel() != 1
    ):
        raise ValueError(
            "input_scale must be a number or a plain tensor of one element when x is a DTensor; "
            f"got a {type(input_scale).__name__} of shape {tuple(input_scale.shape)}."
        )
    mesh = weight.device_mesh
    layouts = [
        _layout(x_placement, weight_placement, x.ndim, weight.ndim)
        for x_placement, weight_placement in zip(x.placements, weight.placements, strict=True)
    ]
    local_x = _local(x, [each.x for each in layouts], [each.x_grad for each in layouts])
    local_weight = weight.to_local(grad_placements=[each.weight_grad for each in layouts])
    if isinstance(offsets, DTensor):
        offsets = offsets.to_local()
    if bias is not None:
        bias = _local(bias, [each.bias for each in layouts], [each.bias_grad for each in layouts])
        summed_axes = [axis for axis, each in enumerate(layouts) if each.out.is_partial()]
        if any(mesh.get_local_rank(axis) != 0 for axis in summed_axes):
            bias = _AddedElsewhere.apply(bias)

    shape = (*x.shape[:-1], weight.shape[-2])
    return DTensor.from_local(
        product(local_x, local_weight, offsets, bias, input_scale=input_scale),
        mesh,
        [each.out for each in layouts],
        shape=torch.Size(shape),  # uneven shards do not tell it
        stride=_contiguous_stride(shape),
    )


def _layout(x: Placement, weight: Placement, x_ndim: int, weight_ndim: int) -> _Layout:
    whole, summed, features = Replicate(), Partial(), Shard(x_ndim - 1)
    weight_axis = _split_axis(weight, weight_ndim)
    if weight_axis == weight_ndim - 2:  # column-wise
        return _Layout(whole, Shard(weight_axis), features, summed, weight, Shard(weight_axis))
    if weight_axis == weight_ndim - 1:  # row-wise
        return _Layout(features, whole, summed, features, weight, whole)
    if not weight.is_replicate():
        raise ValueError(
            f"weight must be replicated, or sharded along N or K; got {weight!r} for "
            f"{weight_ndim} dimensions. For experts on different ranks, send each its tokens and "
            "pass weight.to_local()."
        )
    if _split_axis(x, x_ndim) in (None, x_ndim - 1):
        return _Layout(whole, whole, whole, whole, whole, whole)
    if weight_ndim == 3:
        raise ValueError(
            f"x must not be sharded along its rows, which offsets count; got {x!r}. "
            "Pass local tensors, with each rank's own offsets."
        )
    return _Layout(x, whole, x, x, summed, summed)  # each rank has some of the tokens


def _split_axis(placement: Placement, ndim: int) -> int | None:
    return placement.dim % ndim if type(placement) is Shard else None


def _local(tensor: DTensor, placements: list[Placement], gradient: list[Placement]) -> Tensor:
    if tensor.placements != tuple(placements):
        tensor = tensor.redistribute(placements=placements)
    return tensor.to_local(grad_placements=gradient)


def _contiguous_stride(shape: tuple[int, ...]) -> tuple[int, ...]:
    stride = [1]
    for size in shape[:0:-1]:
        stride.append(stride[-1] * size)
    return tuple(stride[::-1])


def _check_operands(x: Any, weight: Any, offsets: Any, bias: Any) -> None:
    operands = {"weight": weight, "x": x} | ({} if bias is None else {"bias": bias})
    for name, operand in operands.items():
        if not isinstance(operand, DTensor):
            raise TypeError(
                f"{name} must be a DTensor when another operand is; got {type(operand).__name__}."
            )
        if operand.device_mesh != weight.device_mesh:
            raise ValueError(
                f"{name} must be on the weight's mesh, {weight.device_mesh}; "
                f"got {operand.device_mesh}."
            )
    if isinstance(offsets, DTensor) and not all(p.is_replicate() for p in offsets.placements):
        raise ValueError(f"offsets must be replicated; got {offsets.placements}.")
    weight_ndim = 2 if offsets is None else 3
    if weight.ndim != weight_ndim or x.ndim == 0:
        raise ValueError(
            f"weight must have {weight_ndim} dimensions and x at least one; "
            f"got {tuple(weight.shape)} and {tuple(x.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:-1]:
        raise ValueError(
            f"bias must have shape {tuple(weight.shape[:-1])}; got {tuple(bias.shape)}."
        )


class _AddedElsewhere(torch.autograd.Function):
    """Zeros for a bias that rank 0 adds. Every rank still finds its gradient, so none is sent."""

    @staticmethod
    def forward(ctx: Any, bias: Tensor) -> Tensor:
        return torch.zeros_like(bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad
