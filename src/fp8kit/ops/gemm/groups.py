"""Small operations on groups of rows, none of which reads the offsets on the host."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.backends.arguments import Groups
from fp8kit.backends.reference.grouped import group_bounds, owners
from fp8kit.ops.dispatch import backend_for, detached, is_traced, on_device
from fp8kit.plans.grouped import padded_rows


def group_of_each_row(offsets: Tensor, rows: int) -> Tensor:
    """The number of groups for a row past them all."""
    return owners(group_bounds(Groups(offsets, rows)), rows)


def sum_groups(x: Tensor, offsets: Tensor) -> Tensor:
    """[E, C] float32 sums of the rows of `x`, [M, C], with the same bits on every run."""
    sums: Tensor = (_traced_sum if is_traced(x, offsets) else _sum)(detached(x), offsets)
    return sums


def pad_groups(codes: Tensor, offsets: Tensor) -> Tensor:
    """`codes`, [R, K] with K in groups, as an operand of `multiply_along_groups`."""
    padded: Tensor = (_traced_pad if is_traced(codes, offsets) else _pad)(detached(codes), offsets)
    return padded


def _allocate_sums(x: Tensor, offsets: Tensor) -> Tensor:
    return x.new_empty((offsets.shape[0], x.shape[1]), dtype=torch.float32)


def _sum(x: Tensor, offsets: Tensor) -> Tensor:
    backend, out = backend_for(x.device), _allocate_sums(x, offsets)
    if x.numel() == 0 or out.numel() == 0:
        return out.zero_()
    with on_device(x.device):
        backend.sum_groups(x, Groups(offsets, len(x)), out)
    return out


def _allocate_padded(codes: Tensor, offsets: Tensor) -> Tensor:
    return codes.new_empty((codes.shape[0], padded_rows(codes.shape[1], offsets.shape[0])))


def _pad(codes: Tensor, offsets: Tensor) -> Tensor:
    backend, out = backend_for(codes.device), _allocate_padded(codes, offsets)
    if codes.numel() == 0 or len(offsets) == 0:
        return out.zero_()
    with on_device(codes.device):
        backend.pad_groups(codes, Groups(offsets, codes.shape[1]), out)
    return out


_traced_sum = torch.library.custom_op("fp8kit::sum_groups", _sum, mutates_args=())
_traced_sum.register_fake(_allocate_sums)
_traced_pad = torch.library.custom_op("fp8kit::pad_groups", _pad, mutates_args=())
_traced_pad.register_fake(_allocate_padded)
