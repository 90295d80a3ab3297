"""Small operations on groups of rows, none of which reads the offsets on the host."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from fp8kit.backends import backend_for
from fp8kit.backends.arguments import Groups, Operand
from fp8kit.backends.reference.grouped import group_bounds, owners
from fp8kit.ops.gemm.grouped import k_grouped_gemm
from fp8kit.plans.grouped import padded_rows
from fp8kit.runtime import operator


def group_of_each_row(offsets: Tensor, rows: int) -> Tensor:
    """The number of groups for a row past them all."""
    return owners(group_bounds(Groups(offsets, rows)), rows)


@operator
def sum_groups(x: Tensor, offsets: Tensor) -> Iterator[Tensor]:
    """[E, C] float32 sums of the rows of `x`, [M, C], with the same bits on every run."""
    yield (out := x.new_empty((offsets.shape[0], x.shape[1]), dtype=torch.float32))
    if x.numel() and out.numel():
        backend_for(x.device).sum_groups(x, Groups(offsets, x.shape[0]), out)
    else:
        out.fill_(0)


@operator
def pad_groups(codes: Tensor, offsets: Tensor) -> Iterator[Tensor]:
    """`codes`, or floats, [R, K] with K in groups, as an operand of `k_grouped_gemm`."""
    yield (out := codes.new_empty((codes.shape[0], padded_rows(codes.shape[1], offsets.shape[0]))))
    if codes.numel() and offsets.shape[0]:
        backend_for(codes.device).pad_groups(codes, Groups(offsets, codes.shape[1]), out)
    else:
        out.view(torch.uint8).fill_(0)


def multiply_float_columns(a: Tensor, b: Tensor, groups: Groups, out_dtype: torch.dtype) -> Tensor:
    """`a.T @ b` for each group of rows, on floats of one type. PyTorch's needs aligned groups."""
    one = a.new_ones((), dtype=torch.float32).expand(groups.offsets.shape[0], 1, 1)
    left, right = [Operand(pad_groups(each.T, groups.offsets), one, None, None) for each in (a, b)]
    return k_grouped_gemm(left, right, groups, out_dtype)
