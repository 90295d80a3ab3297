"""linear and grouped_linear: a layer's differentiable product."""

from __future__ import annotations

from functools import partial

import torch
from torch import Tensor
from torch._C import _functorch
from torch.autograd import forward_ad

from fp8kit.checks import OUTPUT_DTYPES, check_tensor
from fp8kit.devices import format_on
from fp8kit.nn.backward_pass import AttachGradients, Setting
from fp8kit.nn.distributed.gathered_weight import GatheredWeight, gathered_codes
from fp8kit.nn.distributed.master_weight import MasterWeight
from fp8kit.nn.forward_pass import Forward, forward_pass
from fp8kit.nn.inputs import needs_gradient, working_dtype
from fp8kit.ops.gemm.checks import (
    check_bias_and_out_dtype,
    check_grouped_operands,
    check_offsets,
    check_operands,
)
from fp8kit.recipes import OWN_RULES, RECIPES, Recipe, TrainingRules, checked_recipe, recipe_for
from fp8kit.runtime import replayed
from fp8kit.tensor import QTensor


def linear(
    x: Tensor | QTensor,
    weight: Tensor | QTensor,
    bias: Tensor | None = None,
    *,
    recipe: Recipe | str | None = None,
    dtype: torch.dtype | None = None,
    input_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`x @ weight.T + bias`, with `x` quantised to `dtype` as `recipe` says.

    A Tensor `weight` is trained: it is quantised on each call, and both gradients are FP8 products.
    A QTensor is frozen and used as it is; `recipe=None` then follows its block, and the gradient of
    `x` is not quantised. `input_scale` is a static scale for `x`. A QTensor `x` is used as it is.
    The result has the type of `x`, or autocast's, or bfloat16 for a QTensor.

    In training, the input's block lies over the result's gradient too, with its second side along
    each product's sum. So `Recipe(w, (r, c))` scales r x c of that gradient for the input's, and c
    tokens of r columns for the weight's. Blocks other than a row, the tensor or (1, 128) take more
    passes. Where `amax_limit` or `input_scale` makes `x` saturate, the weight's gradient sees the
    saturated values, and that of `x` passes straight through. A NaN or infinity reaches only the
    results that depend on it, as NaN.

    The backward pass keeps `x` as transposed codes, and the weight's scales. Where that would be no
    smaller, or `x` has an `input_scale` or such another block, it keeps `x` itself, and the
    weight's scales only in a compiled layer. Under `torch.compile` the number of tokens may depend
    on data, unless the graph returns a tensor of that length. There are no second derivatives,
    forward-mode gradients or `torch.func` transforms.

    DTensors are multiplied shard by shard, each with its own scales, and the weight never moves.
    `x`, `weight` and `bias` must all be DTensors on one mesh, and `input_scale` one number. Along
    each axis of the mesh, a weight that is:

    - sharded along N gets `x` replicated, and gives a result that is sharded along N;
    - sharded along K gets `x` sharded along K, and gives a partial result, with the bias in rank
      0's part;
    - replicated takes an `x` that is sharded along tokens as it is, gives a result like it, and has
      a partial gradient. With any other `x`, all is replicated.

    Other placements and QTensors raise. Shards may be uneven, though PyTorch 2.11 then replicates
    the gradient of a weight that is sharded along K.
    """
    return project(
        x, weight, None, bias, recipe=recipe, dtype=dtype, input_scale=input_scale,
        out_dtype=out_dtype,
    )  # fmt: skip


def grouped_linear(
    x: Tensor | QTensor,
    weight: Tensor | QTensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    recipe: Recipe | str | None = None,
    dtype: torch.dtype | None = None,
    input_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """`linear` for each group of rows of `x`, [M, K], with `weight` [E, N, K] and `bias` [E, N].

    `offsets` is as in `grouped_gemm`. The named recipes scale each group as a layer of its own.
    Rows past the last group influence nothing; their results and gradients are zeros, as are the
    gradients of empty groups. The gradient of `x` is an FP8 product with a frozen weight too.

    So "tensorwise" has a scale for each expert and each group, and the runs of tokens that share a
    scale in the weight's gradient start anew in each group. An input block of your own that has
    several rows lies over all of `x`, whatever the groups.

    With DTensors, `offsets` is plain or replicated. A stack that is sharded along E raises, and so
    does a replicated one with `x` sharded along its rows.
    """
    check_tensor("offsets", offsets, (torch.int32,))
    return project(
        x, weight, offsets, bias, recipe=recipe, dtype=dtype, input_scale=input_scale,
        out_dtype=out_dtype,
    )  # fmt: skip


def project(
    x: Tensor | QTensor,
    weight: Tensor | QTensor,
    offsets: Tensor | None,
    bias: Tensor | None,
    *,
    recipe: Recipe | str | None = None,
    dtype: torch.dtype | None = None,
    input_scale: Tensor | float | None = None,
    out_dtype: torch.dtype | None = None,
    rules: TrainingRules = OWN_RULES,
) -> Tensor:
    """`grouped_linear`, or `linear` without `offsets`."""
    if any_dtensor(x, weight, bias, offsets):
        # Imported late: it is slow to load, and some builds of PyTorch lack it.
        from fp8kit.nn.distributed.tensor_parallel import project_shards

        local = partial(project, recipe=recipe, dtype=dtype, out_dtype=out_dtype, rules=rules)
        return project_shards(local, x, weight, offsets, bias, input_scale)
    weight, operand, recipe = unwrapped(weight, recipe, dtype, rules)
    in_fp8 = offsets is not None or not isinstance(weight, QTensor)
    settings = recipe, dtype, out_dtype, rules, in_fp8, needs_gradient(weight)
    forward = _replayed_forward(x, operand, offsets, bias, input_scale, *settings)
    return with_gradients(forward, x, weight, bias)


def unwrapped(
    weight: Tensor | QTensor,
    recipe: Recipe | str | None,
    dtype: torch.dtype | None,
    rules: TrainingRules = OWN_RULES,
) -> tuple[Tensor | QTensor, Tensor | QTensor, Recipe | str | None]:
    """What gets the gradient, what kernels read, and the recipe, for a weight under FSDP2."""
    if isinstance(weight, MasterWeight):
        weight = weight.expand_as(weight)  # a plain view, for which kernels skip the dispatcher
    if not isinstance(weight, GatheredWeight):
        return weight, weight, recipe
    dtype, recipe = format_on(weight.device, dtype).dtype, checked_recipe(recipe or "rowwise")
    return weight, gathered_codes(weight, recipe, dtype, rules), recipe


def recipe_or_default(recipe: Recipe | str | None, weight: Tensor | QTensor) -> Recipe:
    if recipe is None and isinstance(weight, QTensor):
        return recipe_for(weight.block, weight.scale.dtype)
    return RECIPES["rowwise"] if recipe is None else checked_recipe(recipe)


def checked_forward(
    x: Tensor | QTensor,
    weight: Tensor | QTensor,
    offsets: Tensor | None,
    bias: Tensor | None,
    input_scale: Tensor | float | None,
    recipe: Recipe | str | None,
    dtype: torch.dtype | None,
    out_dtype: torch.dtype | None,
    rules: TrainingRules = OWN_RULES,
    in_fp8: bool = False,
    is_trained: bool = False,
) -> Forward:
    if out_dtype is None:
        out_dtype = working_dtype(x) if isinstance(x, Tensor) else torch.bfloat16
    _check_arguments(x, weight, offsets, bias, out_dtype)
    recipe = recipe_or_default(recipe, weight)
    setting = Setting(recipe, rules, format_on(x.device, dtype).dtype, in_fp8)
    rows = x[None] if isinstance(x, Tensor) and x.ndim == 1 else x  # blocks lie over matrices
    arguments = offsets, bias, setting, input_scale, out_dtype, is_trained
    result, kept = forward_pass(rows, weight, *arguments)
    return result if rows is x else result[0], kept


_replayed_forward = replayed(checked_forward)


def with_gradients(forward: Forward, x: object, weight: object, bias: Tensor | None) -> Tensor:
    result, kept = forward
    if kept is not None:
        x, weight = [each if isinstance(each, Tensor) else None for each in (x, weight)]
        result = AttachGradients.apply(x, weight, bias, result, kept[0], *kept[1])
    return result


def _check_arguments(
    x: Tensor | QTensor,
    weight: Tensor | QTensor,
    offsets: Tensor | None,
    bias: Tensor | None,
    out_dtype: torch.dtype,
) -> None:
    if any_dtensor(x, bias):  # a frozen layer's; others multiply their shards
        raise TypeError("weight must be a DTensor when another operand is; got QTensor.")
    for name, value in (("x", x), ("weight", weight)):
        if not isinstance(value, QTensor):
            check_tensor(name, value, OUTPUT_DTYPES)
    if offsets is None:
        check_operands(x, weight, "x", "weight")
    else:
        check_grouped_operands(x, weight, "x", "weight")
        check_offsets(offsets, weight.shape[0], weight.device)
    check_bias_and_out_dtype(weight, bias, out_dtype)
    check_untransformed("x, weight and bias", x, weight, bias)


def check_untransformed(names: str, *values: object) -> None:
    if any([_is_transformed(each) for each in values]):  # noqa: C419 (for Dynamo)
        raise TypeError(
            f"{names} must not be dual tensors or come from torch.func: there is no forward-mode "
            "gradient, and no rule for its transforms."
        )


def any_dtensor(*values: object) -> bool:
    return "DTensor" in [type(each).__name__ for each in values if isinstance(each, Tensor)]


def _is_transformed(value: object) -> bool:
    if not isinstance(value, Tensor) or torch.compiler.is_compiling():
        return False
    if _functorch.is_gradtrackingtensor(value) or _functorch.is_batchedtensor(value):
        return True
    return forward_ad.unpack_dual(value).tangent is not None
