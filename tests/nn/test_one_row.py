"""A frozen layer's single row, which Hopper quantises and multiplies in one launch."""

from dataclasses import replace

import pytest
import torch

import fp8kit
from fp8kit import QTensor, Recipe
from fp8kit.check.oracles import oracle
from fp8kit.ops.gemm import quantizing
from fp8kit.plans.gemm import PlanContext
from fp8kit.plans.gemv import plan_dense_gemv
from tests.conftest import HAS_GPU, ON_HOPPER, ON_PORTABLE
from tests.support import (
    E4M3,
    INF,
    NAN,
    assert_close,
    assert_same,
    each_format,
    expected_quantization,
    inside_nans,
    random_operand,
    strided,
)


@pytest.fixture(params=[ON_HOPPER, *[ON_PORTABLE] * (not HAS_GPU)])
def device(request, monkeypatch):
    """Triton's interpreter gets Hopper's plan. Each test must reach the GEMV."""
    tiles = []

    def plan(problem, scaling, is_static, context):
        context = PlanContext(replace(context.architecture, measured=True))
        tiles.append(plan_dense_gemv(problem, scaling, is_static, context))
        return tiles[-1]

    monkeypatch.setattr(quantizing, "plan_dense_gemv", plan)
    with fp8kit.use_backend(request.param[0]):
        yield request.param[2]
    assert tiles
    assert all(tiles)


def identity(k, device):
    return QTensor(torch.eye(k).to(E4M3), torch.ones(()), "tensor").to(device)


def quantized_values(x, dtype, block, **options):
    codes, scales = expected_quantization(x, dtype, block, **options)
    width = block[1] if isinstance(block, tuple) else x.shape[1]
    return codes.view(dtype).float() * scales.repeat_interleave(width, 1)[:, : x.shape[1]]


@each_format
@pytest.mark.parametrize(("block", "pow2"), [("row", False), ((1, 32), False), ((1, 128), True)])
def test_the_row_gets_the_quantisers_codes_and_scales(device, dtype, block, pow2):
    x = torch.randn(1, 144, device=device) * 2 ** torch.linspace(-18, 6, 144, device=device)
    recipe = Recipe("tensor", block, pow2=pow2)
    result = fp8kit.linear(x, identity(144, device), recipe=recipe, dtype=dtype)
    assert_same(result, quantized_values(x, dtype, block, pow2=pow2))


@pytest.mark.parametrize("options", [{"input_scale": 2**-8}, {"recipe": Recipe(amax_limit=1.75)}])
def test_a_static_scale_and_a_limit_saturate(device, options):
    x = torch.randn(1, 32, device=device) * 2
    result = fp8kit.linear(x, identity(32, device), **options)
    assert_same(result, quantized_values(x, E4M3, "row", given=torch.tensor(2**-8)))


@pytest.mark.parametrize("value", [NAN, INF])
@pytest.mark.parametrize("recipe", ["rowwise", "blockwise"])
def test_an_element_that_is_not_finite_spoils_every_result(device, recipe, value):
    x = torch.randn(1, 2304, device=device)
    x[0, -1] = value
    assert fp8kit.linear(x, random_operand((9, 2304), device=device), recipe=recipe).isnan().all()


@pytest.mark.parametrize("block", ["row", "tensor", (128, 128), (3, 16), (1, 48)], ids=str)
@pytest.mark.parametrize("recipe", ["rowwise", "weight_only"])
def test_weights_of_any_block_are_read_within_their_bounds(device, recipe, block):
    weight = random_operand((13, 2064), block, device=device)
    framed = QTensor(inside_nans(weight.data, 1, 16), weight.scale, block)
    x, bias = torch.randn(1, 2064, device=device), torch.randn(13, device=device)
    rounded = x if recipe == "weight_only" else quantized_values(x, E4M3, "row").to(device)
    for stored in (framed, weight.preshuffle()):
        result = fp8kit.linear(strided(x), stored, strided(bias), recipe=recipe)
        assert_close(result, oracle.product(rounded, weight, bias), 1e-5)


@pytest.mark.parametrize("shape", [(64,), (1, 1, 64)], ids=str)
def test_a_layer_keeps_its_inputs_shape_and_passes_gradients(device, shape):
    layer = fp8kit.nn.Linear(random_operand((24, 64), device=device))
    x = torch.randn(65, device=device, dtype=torch.bfloat16)[1:].view(shape).requires_grad_()
    result = layer(x)
    result.backward(grad := torch.randn_like(result))
    assert (result.shape, result.dtype) == ((*shape[:-1], 24), torch.bfloat16)
    rounded = quantized_values(x.detach().view(1, 64), E4M3, "row").to(device)
    assert_close(result.detach().view(1, 24), oracle.product(rounded, layer.qweight))
    assert_close(x.grad, grad.double() @ oracle.values(layer.qweight), 4e-3)
