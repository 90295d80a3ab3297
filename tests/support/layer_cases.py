"""A layer's inputs, a training step on them, and what that step should give, in float64."""

import math
from typing import Any, NamedTuple

import torch

import fp8kit
from fp8kit import QTensor
from fp8kit.check.oracles import oracle
from tests.support import E4M3, expected_quantization, from_codes, group_slices, offsets_of

TRAINING_RECIPES = ["rowwise", "tensorwise", "blockwise"]
LEAST_DECIBELS = 27.5
# The blocks of the weight, of rows of the input and the gradient, and of their columns.
BLOCKS_OF = {
    "rowwise": ("row", "row", "column"),
    "tensorwise": ("tensor", "tensor", "tensor"),
    "blockwise": ((128, 128), (1, 128), (128, 1)),
}


class Case(NamedTuple):
    x: Any
    weight: Any
    bias: Any
    offsets: Any  # None for a dense layer
    grad: Any


class Results(NamedTuple):
    output: Any
    x: Any  # these three are gradients
    weight: Any
    bias: Any


def normal_case(sizes, n, k, device="cpu", dtype=torch.float32, unused=0):
    """`sizes` is a list of group sizes, or a dense layer's number of rows."""
    dense = isinstance(sizes, int)
    rows, stack = (sizes, ()) if dense else (sum(sizes) + unused, (len(sizes),))
    x, weight, bias, grad = (
        torch.randn(shape, device=device, dtype=dtype)
        for shape in [(rows, k), (*stack, n, k), (*stack, n), (rows, n)]
    )
    return Case(x, weight, bias, None if dense else offsets_of(sizes, device), grad)


def layer(x, weight, bias, offsets, **options):
    if offsets is None:
        return fp8kit.linear(x, weight, bias, **options)
    return fp8kit.grouped_linear(x, weight, offsets, bias, **options)


def leaves_of(case, trained=("x", "weight", "bias")):
    return [
        value.detach().requires_grad_(name in trained) if torch.is_tensor(value) else value
        for name, value in zip(("x", "weight", "bias"), case, strict=False)
    ]


def step(case, trained=("x", "weight", "bias"), call=layer, **options):
    """Forward and backward. A gradient that is not computed is None."""
    leaves = leaves_of(case, trained)
    output = call(*leaves, case.offsets, **options)
    output.backward(case.grad)
    return Results(output.detach(), *(getattr(leaf, "grad", None) for leaf in leaves))


def _for_each_group(case, products):
    """`products(x, weight, grad)` gives a dense layer's output and two gradients."""
    x, weight, bias, offsets, grad = case
    x, weight = oracle.values(x), oracle.values(weight)
    dense = offsets is None
    stack = weight[None] if dense else weight
    results = Results(
        *(
            torch.zeros(shape, dtype=torch.float64, device=x.device)
            for shape in (grad.shape, x.shape, stack.shape, stack.shape[:2])
        )
    )
    for group, rows in enumerate([slice(0, len(x))] if dense else group_slices(offsets, len(x))):
        if rows.stop > rows.start:
            found = products(x[rows], stack[group], grad[rows].double())
            results.output[rows], results.x[rows], results.weight[group] = found
            results.output[rows] += 0 if bias is None else bias.double() if dense else bias[group]
            results.bias[group] = grad[rows].double().sum(0)
    return results._replace(weight=results.weight[0], bias=results.bias[0]) if dense else results


def wide_results(case):
    return _for_each_group(case, lambda x, weight, grad: (x @ weight.T, grad @ weight, grad.T @ x))


def quantized(x, block, dtype=E4M3, **options):
    codes, scale = expected_quantization(x, dtype, block, **options)
    return QTensor(from_codes(codes, dtype, x.device), scale.to(x.device), block)


def quantized_results(case, recipe, dtype=E4M3, gradient_dtype=None, pow2=False):
    """Each group is a layer of its own, and each operand is rounded once."""
    weight_block, row_block, column_block = BLOCKS_OF[recipe]
    gradient_dtype = gradient_dtype or dtype

    def rounded(values, block, dtype):
        return oracle.values(quantized(values, block, dtype, pow2=pow2))

    def products(x, weight, grad):
        weight = quantized(weight, weight_block, dtype, pow2=pow2)
        values = oracle.values(weight)
        output = rounded(x, row_block, dtype) @ values.T
        if weight_block == "row":  # the scales change along the sum, so the gradient takes them
            folded = grad.float() * (weight.scale * (values != 0).any(1, keepdim=True)).T
            grad_x = rounded(folded, row_block, gradient_dtype) @ (values / weight.scale)
        else:
            grad_x = rounded(grad, row_block, gradient_dtype) @ values
        columns = rounded(grad, column_block, gradient_dtype), rounded(x, column_block, dtype)
        return output, grad_x, columns[0].T @ columns[1]

    return _for_each_group(case, products)


def decibels(actual, expected):
    assert actual.shape == expected.shape
    error = oracle.relative_error(actual, expected)
    return math.inf if error == 0 else -20 * math.log10(error)


def assert_decibels(actual, expected, least=LEAST_DECIBELS):
    for name, found, wanted in zip(Results._fields, actual, expected, strict=True):
        if found is not None:
            assert decibels(found, wanted) >= least, name


def assert_same_results(actual, expected):
    for name, found, wanted in zip(Results._fields, actual, expected, strict=True):
        torch.testing.assert_close(
            found,
            wanted,
            rtol=0,
            atol=0,
            equal_nan=True,
            msg=lambda text, name=name: f"{name}: {text}",
        )
