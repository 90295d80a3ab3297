"""Tensors whose memory does not hold their values."""

import pytest
import torch
from torch.testing._internal.two_tensor import TwoTensor

import fp8kit
from fp8kit import QTensor
from tests.support import assert_product, assert_same, random_operand
from tests.support.operator_calls import OPERATORS, operator_calls

each_operator = pytest.mark.parametrize("name", OPERATORS)


def twins(x):
    """Two tensors of the values and layout of `x`. The second one's memory holds `-x`."""
    return torch.complex(x, x).imag, torch.complex(x, -x).conj().imag


@each_operator
@pytest.mark.slow
def test_a_lazily_negated_argument_has_its_value(device, name):
    call, *tensors = operator_calls(device)[name]
    plain, lazy = zip(*map(twins, tensors), strict=True)
    assert all(each.is_neg() for each in lazy)
    with torch.no_grad() if name == "layer" else torch.enable_grad():
        call(*plain)  # which a GPU records, and would repeat
        for place, tensor in enumerate(tensors):
            before, after = plain[:place], plain[place + 1 :]
            assert_same(call(*before, lazy[place], *after), call(*before, tensor, *after))


def test_a_lazily_negated_out_gets_the_result(device):
    a, b = (random_operand((16, 32), device=device) for _ in range(2))
    _, out = twins(torch.zeros(16, 16, device=device))
    fp8kit.gemm(a, b, out_dtype=torch.float32, out=out)
    assert_product(out, a, b)


def test_a_traced_layer_reads_a_lazily_negated_input(default_device):
    """Not with Inductor, which drops the sign of any graph's input, even for `2 * x`."""
    layer, x = operator_calls(default_device)["layer"]
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        for each in twins(x):
            assert_same(compiled(each), layer(x))


def test_a_gradient_of_zeros_that_has_no_memory(device):
    x, weight = (torch.randn(16, 32, device=device, requires_grad=True) for _ in range(2))
    result = fp8kit.linear(x, weight)
    result.register_hook(lambda grad: seen.append(grad._is_zerotensor()))
    seen = []
    gradients = torch.autograd.grad(result.sgn().sum(), (x, weight))
    assert seen == [True]
    assert [each.unique().tolist() for each in gradients] == [[0], [0]]


def test_an_input_of_zeros_that_has_no_memory(device):
    layer, x = operator_calls(device)["layer"]
    (zeros,) = torch.autograd.grad(x.requires_grad_().sgn().sum(), x)
    assert zeros._is_zerotensor()
    with torch.no_grad():
        layer(x[1:])
        assert layer(zeros[1:]).unique().tolist() == [0]


def test_scales_that_are_a_subclass_without_memory(device):
    a, b = (random_operand((16, 32), device=device) for _ in range(2))
    result = fp8kit.gemm(a, QTensor(b.data, TwoTensor(b.scale, 2 * b.scale), "row"))
    assert_product(result.a, a, b)
    assert_same(result.b, 2 * result.a)


def test_functionalized_tensors(device):
    layer, x = operator_calls(device)["layer"]
    with torch.no_grad():
        expected = layer(x)
        assert_same(torch.func.functionalize(layer)(x), expected)
