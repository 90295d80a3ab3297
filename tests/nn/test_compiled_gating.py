"""Compiled training of a gated MLP, whose quantisers compute its activation."""

import functools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint

import fp8kit
from fp8kit.backends import backend_for
from fp8kit.check.oracles import oracle
from fp8kit.ops.quantize.both_ways import gated_both_ways, quantize_both_ways
from fp8kit.scales import Scaling
from tests.support import INF, NAN
from tests.support.replay_cases import without_replays

FUNCTIONS = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
}


@pytest.fixture(autouse=True)
def _fresh_dynamo():
    torch.compiler.reset()


def gated_mlp(x, gate, up, down, function=F.silu, linear=fp8kit.linear):
    return linear(function(linear(x, gate)) * linear(x, up), down)


def up_first(x, gate, up, down, function=F.silu, linear=fp8kit.linear):
    return linear(linear(x, up) * function(linear(x, gate)), down)


def shared_product(x, gate, up, down, function=F.silu, linear=fp8kit.linear):
    product = function(linear(x, gate)) * linear(x, up)
    return linear(product, down) + product[..., :64]


def broadcast_up(x, gate, up, down, function=F.silu, linear=fp8kit.linear):
    return linear(function(linear(x, gate)) * linear(x[0], up), down)


def other_factor(x, gate, up, down, function=F.silu, linear=fp8kit.linear):
    """Its two gradients look like a gated activation's, but are those of different products."""
    gates, ups = linear(x, gate), linear(x, up)
    return linear(function(gates) * ups.detach().flip(-1), down) + linear(
        function(gates).detach() * ups, 2 * down
    )


def checkpointed(*tensors, **options):
    return torch.utils.checkpoint.checkpoint(gated_mlp, *tensors, use_reentrant=False, **options)


def with_biases(x, gate, up, down, function=F.silu, linear=fp8kit.linear):
    """Their gradients also read those of the gate and of up."""
    return linear(function(linear(x, gate, gate[:, 0])) * linear(x, up, up[:, 0]), down)


def both_passes(mlp, tensors, **options):
    *leaves, grad = (each.detach().requires_grad_() for each in tensors)
    result = mlp(*leaves, **options)
    return result.detach(), *torch.autograd.grad(result, leaves, grad)


def check(compiled, mlp, device, rows=150, **options):
    """Gives the number of inputs of each fused call."""
    shapes = (2, rows, 64), (208, 64), (208, 64), (64, 208), (2, rows, 64)
    tensors = [torch.randn(shape, device=device).bfloat16() for shape in shapes]
    tensors[1:4] = (each * torch.rand_like(each[:, :1]) / 4 for each in tensors[1:4])
    both_passes(compiled, tensors, **options)
    backend = backend_for(tensors[0].device)
    with (
        mock.patch.object(backend, "quantize_gated", wraps=backend.quantize_gated) as fused,
        without_replays(),
    ):
        found = both_passes(compiled, tensors, **options)
    exact = both_passes(mlp, [each.double() for each in tensors], linear=F.linear, **options)
    eager = both_passes(mlp, tensors, **options)
    for own, uncompiled, expected in zip(found, eager, exact, strict=True):
        error = oracle.relative_error(own, expected)
        assert error < min(0.1, 1.1 * oracle.relative_error(uncompiled, expected))
    return [len(call.args[0]) for call in fused.call_args_list]


@pytest.mark.parametrize("name", FUNCTIONS)
def test_both_passes_activate_in_their_quantisers(default_device, name):
    compiled = torch.compile(gated_mlp, fullgraph=True)
    assert check(compiled, gated_mlp, default_device, function=FUNCTIONS[name]) == [2, 3]


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "calls"), [("tensorwise", [2, 3]), ("blockwise", [])])
def test_other_recipes(default_device, recipe, calls):
    mlp = functools.partial(gated_mlp, linear=functools.partial(fp8kit.linear, recipe=recipe))
    assert check(torch.compile(mlp, fullgraph=True), mlp, default_device) == calls


@pytest.mark.slow
def test_under_activation_checkpointing():
    calls = check(torch.compile(checkpointed, fullgraph=True), checkpointed, "cpu")
    assert sorted(calls) == [2, 2, 3]


@pytest.mark.slow
def test_in_either_order_and_for_any_number_of_tokens():
    compiled = torch.compile(up_first, fullgraph=True, dynamic=True)
    assert [check(compiled, up_first, "cpu", rows) for rows in (150, 333)] == [[2, 3]] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mlp", "calls"),
    [(shared_product, [3]), (broadcast_up, []), (other_factor, [2, 2, 2]), (with_biases, [2])],
)
def test_what_only_looks_alike_keeps_its_values(mlp, calls):
    assert check(torch.compile(mlp, fullgraph=True), mlp, "cpu") == calls


@pytest.mark.ragged
@pytest.mark.parametrize("block", ["row", "tensor"])
@pytest.mark.parametrize(("rows", "columns"), [(True, True), (True, False), (False, True)])
def test_it_agrees_with_the_plain_quantiser(device, block, rows, columns):
    """The inputs are strided, and a NaN or an infinity among them sets no scale."""
    inputs = torch.randn(131, 3, 200, device=device).half().unbind(1)
    inputs[1][0, 0], inputs[1][5, 7], inputs[2][130, 199] = NAN, INF, 600
    gate, up, grad = (each.double().requires_grad_() for each in inputs)
    product = F.silu(gate) * up
    factors = [torch.rand(1, 200, device=device) for _ in range(2)]
    scaling = Scaling(fp8kit.fp8_dtype(device), block)
    forward = gated_both_ways(inputs[:2], "silu", factors[:1], scaling, rows, columns)
    backward = gated_both_ways(inputs, "silu", factors, scaling, rows, columns)
    for found, values, own in zip(
        (forward[:4], backward[:4], backward[4:]),
        (product, *torch.autograd.grad(product, (gate, up), grad)),
        (factors[0], *factors),
        strict=True,
    ):
        plain = quantize_both_ways(
            values.detach().half(), None, scaling, rows=rows, columns=columns, factors=own
        )
        for codes, scale, expected in ((*found[:2], plain[0]), (*found[2:], plain[1])):
            if expected is None:
                assert codes is scale is None
                continue
            torch.testing.assert_close(scale, expected.scale.expand_as(scale), rtol=1e-3, atol=0)
            actual, wanted = oracle.values(codes), oracle.values(expected.data)
            assert torch.equal(actual.isnan(), wanted.isnan())
            assert (~oracle.same_values(actual, wanted)).double().mean() < 0.01  # near a tie
