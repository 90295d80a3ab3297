"""What the layers' `autograd.Function`s share. Each is given a result that was made outside it,
because Dynamo in PyTorch 2.11 fails on that result's dynamic shapes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from fp8kit.plans.selection import current_preference, preferring


def remember_backend(ctx: Any, result: Tensor) -> Tensor:
    """The result as a new tensor, so that it may be changed in place. Inductor drops the copy."""
    is_compiling = torch.compiler.is_compiling()
    ctx.preference = None if is_compiling else current_preference()
    return result.clone() if is_compiling else result.detach()


def on_forward_backend(
    find: Callable[[Any, Tensor], Any], ctx: Any, grad: Tensor, is_differentiable: bool = False
) -> Any:
    """A GPU's backward pass runs on another thread, which `use_backend` does not reach."""
    if not is_differentiable and torch.is_grad_enabled():
        find = once_differentiable(find)
    if ctx.preference is None or ctx.preference == current_preference():
        return find(ctx, grad)
    with preferring(ctx.preference):
        return find(ctx, grad)
