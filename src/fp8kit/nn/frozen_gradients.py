"""The gradients of a dense layer with a frozen weight, which are not quantised."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from fp8kit.blocks import Block
from fp8kit.ops.dispatch import detached
from fp8kit.tensor import QTensor


def needs_gradient(value: object) -> bool:
    return torch.is_grad_enabled() and isinstance(value, Tensor) and value.requires_grad


def with_wide_gradients(
    result: Tensor, x: Tensor | QTensor, weight: QTensor, bias: Tensor | None
) -> Tensor:
    if not (needs_gradient(x) or needs_gradient(bias)):
        return result
    weight, source = weight.unshuffle(), x if isinstance(x, Tensor) else None
    codes, scale = detached(weight.data), detached(weight.scale)
    result = _AttachGradients.apply(source, bias, result, codes, scale, weight.block)
    return result


def as_new_output(result: Tensor) -> Tensor:
    """A new tensor, so that it may be changed in place. Inductor drops the copy."""
    return result.clone() if torch.compiler.is_compiling() else result.detach()


class _AttachGradients(torch.autograd.Function):
    """Gives a finished product its gradients, which pass straight through the input's rounding.

    The product is made outside, because Dynamo in PyTorch 2.11 fails on its dynamic shapes here.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor | None,
        bias: Tensor | None,
        result: Tensor,
        codes: Tensor,
        scale: Tensor,
        block: Block,
    ) -> Tensor:
        ctx.save_for_backward(codes, scale)
        ctx.block = block
        return as_new_output(result)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            codes, scale = ctx.saved_tensors
            grad_x = grad @ QTensor(codes, scale, ctx.block).dequantize(grad.dtype)
        if ctx.needs_input_grad[1]:
            grad_bias = grad.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32)
        return grad_x, grad_bias, None, None, None, None
