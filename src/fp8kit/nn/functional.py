"""linear: a layer's product with a frozen FP8 weight."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fp8kit.blocks import Block
from fp8kit.checks import OUTPUT_DTYPES, check_tensor
from fp8kit.formats import format_of
from fp8kit.ops.dispatch import detached
from fp8kit.ops.gemm import check_epilogue, multiply
from fp8kit.ops.operands import check_operands, check_quantized
from fp8kit.ops.quantize import given_scale, quantize
from fp8kit.recipes import Recipe, checked_recipe, recipe_for
from fp8kit.tensor import QTensor


def linear(
    x: Tensor | QTensor,
    weight: QTensor,
    bias: Tensor | None = None,
    *,
    recipe: Recipe | str | None = None,
    dtype: torch.dtype | None = None,
    input_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x @ weight.T + bias`, with `x` quantised to `dtype` as `recipe` says.

    `weight` is used as it is, and `recipe=None` follows its block. `input_scale` is a static scale
    for `x`. A QTensor `x` is used as it is too. The result has the type of `x`, or autocast's, or
    bfloat16 for a QTensor. Gradients reach `x` and `bias`; they are not quantised.
    """
    check_quantized("weight", weight)
    if not isinstance(x, QTensor):
        check_tensor("x", x, OUTPUT_DTYPES)
    check_operands(x, weight, "x", "weight")
    if out_dtype is None:
        out_dtype = _natural_dtype(x)
    check_epilogue(weight, bias, out_dtype)
    if dtype is not None:
        format_of(dtype)
    recipe = recipe_for(weight.block) if recipe is None else checked_recipe(recipe)

    if _has_tangent(x) or _has_tangent(bias):
        raise TypeError("x and bias must not be dual tensors: linear has no forward-mode gradient.")
    if isinstance(x, Tensor) and x.ndim == 1:  # blocks are laid over matrices
        return linear(
            x[None],
            weight,
            bias,
            recipe=recipe,
            dtype=dtype,
            input_scale=input_scale,
            out_dtype=out_dtype,
        )[0]

    result = multiply(quantize_input(x, recipe, dtype, input_scale), weight, bias, out_dtype)
    source = x if isinstance(x, Tensor) else None
    if torch.is_grad_enabled() and (_needs_gradient(source) or _needs_gradient(bias)):
        weight = weight.unshuffle()
        codes, scale = detached(weight.data), detached(weight.scale)
        result = _AttachGradients.apply(source, bias, result, codes, scale, weight.block)
    return result


def quantize_input(
    x: Tensor | QTensor,
    recipe: Recipe,
    dtype: torch.dtype | None,
    input_scale: Tensor | float | None,
) -> Tensor | QTensor:
    """The left operand that `linear` makes of `x`."""
    block = recipe.input_block
    if isinstance(x, QTensor) or block is None:
        if input_scale is not None:
            cause = "x is quantised already" if isinstance(x, QTensor) else "x is not quantised"
            raise ValueError(f"input_scale must be None when {cause}.")
        return x
    if input_scale is None:
        return quantize(x, dtype, block=block, pow2=recipe.pow2, amax_limit=recipe.amax_limit)
    scale = given_scale("input_scale", input_scale, x, block, recipe.pow2)
    return quantize(x, dtype, block=block, scale=scale, pow2=recipe.pow2)


def _natural_dtype(x: Tensor | QTensor) -> torch.dtype:
    if isinstance(x, QTensor):
        return torch.bfloat16
    device_type = x.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return x.dtype


def _has_tangent(value: object) -> bool:
    if not isinstance(value, Tensor) or torch.compiler.is_compiling():
        return False
    return forward_ad.unpack_dual(value).tangent is not None


def _needs_gradient(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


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
        # A new tensor, so that it may be changed in place. Inductor drops the copy.
        return result.clone() if torch.compiler.is_compiling() else result.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_x = grad_bias = None
        if ctx.needs_input_grad[0]:
            codes, scale = ctx.saved_tensors
            grad_x = grad @ QTensor(codes, scale, ctx.block).dequantize(grad.dtype)
        if ctx.needs_input_grad[1]:
            grad_bias = grad.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32)
        return grad_x, grad_bias, None, None, None, None
