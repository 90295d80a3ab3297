"""recipe="mxfp8": every product is scaled in runs of 32 along its own sum."""

import copy

import pytest
import torch

import fp8kit
from fp8kit import Recipe
from fp8kit.check.oracles import oracle
from fp8kit.nn import Linear
from tests.support import E4M3, E4M3FNUZ, E8M0, assert_close, name_of, offsets_of
from tests.support.moe import build, expected_mixture, logits

pytestmark = pytest.mark.usefixtures("poisoned_allocations")


def uneven(*shape):
    """Magnitudes vary along both axes, so that runs along the wrong one round otherwise."""
    return torch.randn(shape) * torch.exp2(torch.randint(-9, 9, shape).float())


def mx_product(a, b, dtype=E4M3):
    left, right = (oracle.microscaled_values(each.detach(), dtype) for each in (a, b))
    return left @ right.T


def wide_range(*shape):
    """Rows that only microscaling can hold: whole runs are 2^24 times smaller than others."""
    x = torch.randn(shape)
    x[..., :32] *= 2.0**24
    return x


@pytest.mark.parametrize("dtype", [E4M3, E4M3FNUZ], ids=name_of)
@pytest.mark.parametrize("sizes", [None, (37, 0, 33)], ids=["dense", "groups"])
def test_three_products(device, sizes, dtype):
    x, grad, weight = uneven(70, 80), uneven(70, 48), uneven(len(sizes or [0]), 48, 80)
    leaves = [each.to(device).requires_grad_() for each in (x, weight if sizes else weight[0])]
    if sizes:
        offsets = offsets_of(sizes, device)
        result = fp8kit.grouped_linear(*leaves, offsets, recipe="mxfp8", dtype=dtype)
    else:
        result = fp8kit.linear(*leaves, recipe="mxfp8", dtype=dtype)
    grad_x, grad_weight = torch.autograd.grad(result, leaves, grad.to(device))
    parts = [each.detach().cpu().split(sizes or 70) for each in (x, grad, result, grad_x)]
    for own, of_own, rows, of_rows, found, of_x in zip(
        weight, grad_weight.cpu().view_as(weight), *parts, strict=True
    ):
        if len(rows):
            assert_close(found, mx_product(rows, own, dtype))
            assert_close(of_x, mx_product(of_rows, own.T, dtype))
            assert_close(of_own, mx_product(of_rows.T, rows.T, dtype))
        else:
            assert not of_own.any()


@pytest.mark.parametrize("rows", [1, 19])
def test_a_frozen_weight_brings_its_recipe(device, rows):
    x, weight = wide_range(rows, 96), torch.randn(24, 96)
    weight[:, :32] = 0
    codes = fp8kit.quantize(weight.to(device), E4M3, block=(1, 32), scale_dtype=E8M0)
    result = fp8kit.linear(leaf := x.to(device).requires_grad_(), codes, dtype=E4M3)
    assert_close(result.detach().cpu(), mx_product(x, weight))
    (grad_x,) = torch.autograd.grad(result, leaf, torch.ones_like(result))
    assert_close(grad_x.cpu(), oracle.microscaled_values(weight, E4M3).sum(0).expand(rows, -1))


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("inner", [32, 80])
@pytest.mark.parametrize("is_trained", [False, True], ids=["frozen", "trained"])
def test_experts(device, tokens, inner, is_trained):
    x, ids, shares = torch.randn(tokens, 64), torch.randint(3, (tokens, 2)), torch.rand(tokens, 2)
    stacks = torch.randn(3, 2 * inner, 64) / 8, torch.randn(3, 64, inner)
    weights = [
        each.to(device).requires_grad_()
        if is_trained
        else fp8kit.quantize(each.to(device), E4M3, block=(1, 32), scale_dtype=E8M0)
        for each in stacks
    ]
    routing, recipe = (ids.to(device), shares.to(device)), "mxfp8" if is_trained else None
    found = fp8kit.fused_moe(x.to(device), *weights, *routing, recipe=recipe, dtype=E4M3)
    values = [oracle.microscaled_values(each.flatten(0, 1), E4M3).view_as(each) for each in stacks]
    expected = expected_mixture(
        x, ids, shares, *values, lambda rows, *_: oracle.microscaled_values(rows, E4M3)
    )
    assert oracle.relative_error(found.detach().cpu(), expected) < 4e-3  # a code may tip over
    if is_trained:
        leaves = [each.double().requires_grad_() for each in stacks]
        exact = torch.autograd.grad(expected_mixture(x, ids, shares, *leaves).sum(), leaves)
        for own, wanted in zip(torch.autograd.grad(found.sum(), weights), exact, strict=True):
            assert oracle.relative_error(own.cpu(), wanted) < 0.1


def test_a_layer_stores_a_byte_for_each_run_and_casts_leave_it():
    x, weight = wide_range(5, 80), torch.randn(8, 80)
    layer = Linear.from_weight(weight, recipe="mxfp8").half().float()
    state = layer.state_dict()
    assert (state["weight_scale"].dtype, state["weight_scale"].shape) == (torch.uint8, (8, 3))
    other = Linear.from_weight(torch.zeros(8, 80))
    other.load_state_dict(state)
    for each in (layer, other, copy.deepcopy(layer), Linear(layer.qweight)):
        assert each.qweight.scale.dtype == E8M0
        assert_close(each(x).float(), mx_product(x, weight))
    layer.load_state_dict(Linear.from_weight(weight).state_dict())
    assert (layer.weight_scale.dtype, layer.recipe) == (torch.float32, Recipe())


@pytest.mark.parametrize("name", ["llama", "mixtral", "gpt_oss"])
def test_a_model_is_converted_saved_and_trained(default_device, name):
    original = build(name, default_device)
    frozen, again = (
        fp8kit.quantize_model(each, recipe="mxfp8")
        for each in (copy.deepcopy(original), build(name, default_device))
    )
    assert oracle.relative_error(logits(frozen), logits(original).double()) < 0.1
    again.load_state_dict(frozen.state_dict())
    assert torch.equal(logits(again), logits(frozen))
    trained = fp8kit.prepare_training(copy.deepcopy(original), recipe="mxfp8")
    tokens = torch.arange(40, device=default_device)[None]
    for model in (original, trained):
        model(tokens, labels=tokens).loss.backward()
    own, exact = (
        torch.cat([each.grad.flatten() for each in model.parameters()])
        for model in (trained, original)
    )
    assert 0 < oracle.relative_error(own, exact.double()) < 0.1


def test_it_compiles_to_the_same_bits(default_device):
    x, weight = (uneven(rows, 80).to(default_device).requires_grad_() for rows in (40, 48))
    layer = Linear.from_weight(weight.detach(), recipe="mxfp8")
    codes = fp8kit.quantize(weight.detach(), block=(1, 32), scale_dtype=E8M0)

    def forward(x, weight):
        return fp8kit.linear(x, weight, recipe="mxfp8"), layer(x.detach()), codes.dequantize()

    def step(call):
        results = call(x, weight)
        return *results, *torch.autograd.grad(results[0].sum(), (x, weight))

    assert all(map(torch.equal, step(torch.compile(forward, fullgraph=True)), step(forward)))


def test_what_is_not_microscaling_is_refused():
    weight = torch.randn(8, 64)
    with pytest.raises(ValueError, match="must hold powers of two"):
        Linear(fp8kit.quantize(weight, block=(1, 32)), recipe="mxfp8")
    with pytest.raises(ValueError, match="no static scales"):
        Linear(fp8kit.quantize(weight, block=(1, 32), scale_dtype=E8M0), input_scale=1.0)
    with pytest.raises(ValueError, match="no static scales"):
        fp8kit.quantize_model(torch.nn.Linear(64, 8), recipe="mxfp8", calibration=[weight])
    with pytest.raises(ValueError, match="FP8 all-gather"):
        fp8kit.prepare_training(torch.nn.Linear(64, 8), recipe="mxfp8", fp8_all_gather=True)
    with pytest.raises(ValueError, match="microscaling needs"):
        Recipe((1, 32), (1, 128), pow2=True, microscaling=True)
