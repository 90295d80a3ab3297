"""Groups of rows in plain PyTorch: where they lie, their products and their sums."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from fp8kit.backends.arguments import Groups, Operand, as_integers
from fp8kit.backends.reference.dense import float32_gemm, unshuffled
from fp8kit.blocks import spread
from fp8kit.plans.grouped import BLOCK
from fp8kit.plans.plan import Plan


def group_bounds(groups: Groups) -> Tensor:
    """Where each group starts, and then where the last ends."""
    ends = groups.offsets.long().clamp(0, groups.rows).cummax(0).values
    return torch.cat([ends.new_zeros(1), ends])


def padded_bounds(bounds: Tensor) -> Tensor:
    blocks = ((bounds.diff() + BLOCK - 1) // BLOCK).clamp(min=1)
    return torch.cat([bounds[:1], blocks.cumsum(0) * BLOCK])


def owners(bounds: Tensor, length: int) -> Tensor:
    """Each index's group; the number of groups for an index past them all."""
    # Not in `bounds[1:]`: on a GPU, PyTorch 2.11's Inductor searches a slice from its base.
    return torch.searchsorted(bounds, torch.arange(length, device=bounds.device), right=True) - 1


def padded_rows_of(x: Tensor, bounds: Tensor, length: int) -> Tensor:
    """The rows of `x` in their padded places, with zeros between."""
    padded = padded_bounds(bounds)
    owner = owners(padded, length).clamp(max=len(bounds) - 2)
    source = torch.arange(length, device=x.device) - padded[owner] + bounds[owner]
    source = source.masked_fill(source >= bounds[owner + 1], len(x))
    return torch.cat([x, x.new_zeros(1, x.shape[1])])[source]


def _each_group(bounds: Tensor, length: int) -> Iterator[tuple[int, slice, Tensor]]:
    """A group, a slice that covers it, and which indices of the slice are its own.

    On a GPU the slice takes everything, because reading the bounds would wait for the device.
    """
    owner, known = owners(bounds, length), bounds.tolist() if bounds.is_cpu else None
    for group in range(len(bounds) - 1):
        span = slice(0, length) if known is None else slice(known[group], known[group + 1])
        yield group, span, owner[span] == group


def grouped_gemm(
    a: Operand,
    b: Operand,
    groups: Groups,
    bias: Tensor | None,
    out: Tensor,
    plan: Plan,
    fast_accum: bool,
) -> None:
    if out.ndim == 3:
        for group, span, own in _each_group(padded_bounds(group_bounds(groups)), a.data.shape[1]):
            out[group] = float32_gemm(*(_columns(side, group, span, own) for side in (a, b)))
        return
    a, b = unshuffled(a), unshuffled(b)
    assert b.scale is not None
    if a.scale is not None:  # a group may start inside a block
        scale = spread(a.scale, (a.block_rows, None), a.data.shape).expand(len(a.data), -1)
        a = a._replace(scale=scale, block_rows=1)
    out.zero_()
    for group, span, own in _each_group(group_bounds(groups), groups.rows):
        if span.start == span.stop:
            continue
        rows = a._replace(data=a.data[span], scale=None if a.scale is None else a.scale[span])
        total = float32_gemm(rows, b._replace(data=b.data[group], scale=b.scale[group]))
        if bias is not None:
            total += bias[group].float()
        out[span] = torch.where(own[:, None], total, out[span])


def _columns(operand: Operand, group: int, span: slice, own: Tensor) -> Operand:
    assert operand.scale is not None
    codes = as_integers(operand.data[:, span]).masked_fill(~own, 0)
    scale = operand.scale[group].float()
    if (depth := operand.block_cols) is not None:
        scale = scale[:, span.start // depth : span.stop // depth].masked_fill(~own[::depth], 1)
    return operand._replace(data=codes.view(operand.data.dtype), scale=scale)


def pad_groups(codes: Tensor, groups: Groups, out: Tensor) -> None:
    rows = padded_rows_of(as_integers(codes).T, group_bounds(groups), out.shape[1])
    as_integers(out).copy_(rows.T)


def sum_groups(x: Tensor, groups: Groups, out: Tensor) -> None:
    for group, span, own in _each_group(group_bounds(groups), groups.rows):
        out[group] = x[span].masked_fill(~own[:, None], 0).sum(0, dtype=torch.float32)
