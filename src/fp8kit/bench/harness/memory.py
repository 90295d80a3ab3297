"""The memory that one call takes. Only a GPU's allocator tells, so elsewhere it is None."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor


def spare_bytes(call: Callable[[], Tensor], device: torch.device) -> int | None:
    """The most that it asks the allocator for beyond its result."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
    result_bytes = call().nbytes
    return int(torch.cuda.memory_stats(device)["requested_bytes.all.peak"] - before - result_bytes)


def kept_bytes(layer: Callable[..., Tensor], x: Tensor, *others: Tensor) -> int | None:
    """What a forward pass leaves allocated besides its result, for an input made just for it."""
    if x.device.type != "cuda":
        return None
    leaves = [each.detach().requires_grad_() for each in (x, *others)]
    before = torch.cuda.memory_allocated()
    result = layer(leaves[0].clone(), *leaves[1:])
    return torch.cuda.memory_allocated() - before - result.nbytes


def weight_bytes(module: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in (*module.parameters(), *module.buffers()))
