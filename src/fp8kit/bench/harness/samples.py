"""The inputs that suites draw, and the rows of a result that they check."""

from __future__ import annotations

import torch
from torch import Tensor

from fp8kit.bench.harness.shapes import Shape
from fp8kit.blocks import ceil_div


def normal_values(shape: Shape, device: torch.device, seed: int) -> Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, device=device, dtype=torch.bfloat16, generator=generator)


def shuffled_pages(
    sequences: int, keys: int, page_size: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """A block table and each key's slot, in random order as in a server that has run a while."""
    pages = sequences * ceil_div(keys, page_size)
    order = torch.randperm(pages, generator=torch.Generator().manual_seed(0))
    table = order.view(sequences, -1).to(device, torch.int32)
    places = torch.arange(keys, device=device)
    slots = table[:, places // page_size] * page_size + places % page_size
    return table, slots.flatten()


def spread_over(start: int, end: int, count: int) -> Tensor:
    """Up to `count` indices, with the first and the last among them."""
    return torch.linspace(start, end - 1, min(count, end - start), dtype=torch.float64).long()
