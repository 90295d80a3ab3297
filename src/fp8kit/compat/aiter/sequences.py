"""Sequences that lie end to end, between the bounds that AITER calls `cu_seqlens`."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from fp8kit.checks import INDEX_DTYPES, check_tensor_on


def check_bounds(name: str, bounds: Tensor, sequences: int | None, device: torch.device) -> None:
    check_tensor_on(name, bounds, INDEX_DTYPES, "the other tensors", device)
    if bounds.ndim != 1 or len(bounds) < 2 or sequences not in (None, len(bounds) - 1):
        raise ValueError(
            f"{name} must have the start of each sequence and the end of the last; got shape "
            f"{tuple(bounds.shape)}" + ("." if sequences is None else f" for {sequences}.")
        )


def check_indices(name: str, indices: Tensor, count: int | None, device: torch.device) -> None:
    check_tensor_on(name, indices, INDEX_DTYPES, "the other tensors", device)
    if indices.ndim != 1 or (count is not None and count != len(indices)):
        size = "" if count is None else f" of {count}"
        raise ValueError(f"{name} must be a vector{size}; got shape {tuple(indices.shape)}.")


def owners(bounds: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """For each of `count` rows: its sequence, its place there, and whether it has one at all."""
    rows = torch.arange(count, device=bounds.device)
    sequence = torch.searchsorted(bounds[1:-1].long().contiguous(), rows, right=True)
    return sequence, rows - bounds[sequence], (rows >= bounds[0]) & (rows < bounds[-1])


def padded(rows: Tensor, bounds: Tensor, longest: int) -> Tensor:
    """[sequences, longest, ...], with each sequence's rows last and zeros before them."""
    places = bounds[1:, None] - longest + torch.arange(longest, device=rows.device)
    is_spare = places < bounds[:-1, None]
    taken = rows[places.clamp(0, max(rows.shape[0] - 1, 0))]
    return taken.masked_fill(is_spare[..., None, None], 0)


def unpadded(batch: Tensor, bounds: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` rows again, and which of them belong to a sequence.

    Rows of a sequence longer than `batch` has room for are NaN, since they were cut off.
    """
    sequence, place, is_used = owners(bounds, count)
    lengths = bounds.diff()[sequence]
    rows = batch[sequence, (place + batch.shape[1] - lengths).clamp(0, batch.shape[1] - 1)]
    return rows.masked_fill((lengths > batch.shape[1])[:, None, None], math.nan), is_used


def rows_of(x: Tensor, *indices: Tensor) -> Tensor:
    """`x[indices]`, which PyTorch lacks for some one-byte floats."""
    return x[indices] if x.element_size() > 1 else x.view(torch.uint8)[indices].view(x.dtype)
