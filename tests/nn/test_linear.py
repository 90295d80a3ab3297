import pytest
import torch
from torch.autograd import forward_ad

import fp8kit
from fp8kit import QTensor, Recipe
from fp8kit.check.oracles import oracle
from tests.support import (
    E4M3,
    E4M3FNUZ,
    E5M2,
    RECIPES,
    assert_product,
    assert_same,
    exact_operand,
    expected_quantization,
    from_codes,
    name_of,
    random_operand,
)

BLOCKS_OF = {
    "rowwise": ("row", "row"),
    "tensorwise": ("tensor", "tensor"),
    "blockwise": ((1, 128), (128, 128)),
    "weight_only": (None, "row"),
}


def expected_input(x, block, dtype=E4M3, **options):
    if block is None:
        return x
    codes, scale = expected_quantization(x, dtype, block, **options)
    return QTensor(from_codes(codes, dtype, x.device), scale.to(x.device), block)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=name_of)
def test_each_recipe_quantizes_the_input_as_it_says(device, recipe, dtype):
    input_block, weight_block = BLOCKS_OF[recipe]
    x = torch.randn(2, 9, 272, device=device, dtype=dtype)
    weight = random_operand((144, 272), weight_block, device=device)
    bias = torch.randn(144, device=device, dtype=dtype)
    result = fp8kit.linear(x, weight, bias, recipe=recipe, dtype=E4M3)
    assert result.dtype == dtype
    assert_product(result, expected_input(x, input_block), weight, bias)


@pytest.mark.parametrize("recipe", RECIPES[:3])
def test_without_a_recipe_the_weights_block_decides(recipe):
    x, weight = torch.randn(9, 272), random_operand((144, 272), BLOCKS_OF[recipe][1])
    assert_same(fp8kit.linear(x, weight), fp8kit.linear(x, weight, recipe=recipe))


@pytest.mark.parametrize("block", ["tensor", (128, 128), "column"], ids=name_of)
@pytest.mark.parametrize("dtype", [E5M2, E4M3FNUZ], ids=name_of)
def test_weight_only_takes_any_weight_and_keeps_the_inputs_range(device, block, dtype):
    x = torch.randn(5, 272, device=device, dtype=torch.bfloat16) * 2.0**40
    weight = random_operand((144, 272), block, dtype, device)
    result = fp8kit.linear(x, weight, recipe="weight_only", out_dtype=torch.float32)
    assert_product(result, x, weight, tolerance=1e-5)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("shape", [(48,), (0, 48), (2, 0, 48)], ids=name_of)
def test_vectors_and_empty_batches(device, recipe, shape):
    input_block, weight_block = BLOCKS_OF[recipe]
    x, weight = (
        torch.randn(shape, device=device),
        random_operand((16, 48), weight_block, device=device),
    )
    result = fp8kit.linear(x, weight, recipe=recipe, dtype=E4M3)
    assert result.shape == (*shape[:-1], 16)
    assert_product(result[None], expected_input(x[None], input_block), weight)


def test_static_scale_format_and_pow2_reach_the_input(device):
    x, weight = torch.randn(5, 64, device=device), random_operand((16, 64), device=device)
    recipe = Recipe("row", "tensor", pow2=True)
    result = fp8kit.linear(x, weight, recipe=recipe, dtype=E5M2, input_scale=1e-5)
    quantized = expected_input(x, "tensor", E5M2, pow2=True, given=torch.tensor(1e-5))
    assert_product(result, quantized, weight)


def test_amax_limit_reaches_the_input():
    recipe = Recipe("tensor", "row", amax_limit=7)
    result = fp8kit.linear(torch.tensor([[1000.0, 1]]), exact_operand([[1, 1]]), recipe=recipe)
    assert result.item() == 8


def test_a_quantized_input_is_used_as_it_is(device):
    x, weight = (
        random_operand((5, 64), (1, 32), device=device),
        random_operand((16, 64), device=device),
    )
    result = fp8kit.linear(x, weight)
    assert result.dtype == torch.bfloat16
    assert_product(result, x, weight)


def test_autocast_sets_the_output_type(default_device):
    x, weight = (
        torch.randn(5, 64, device=default_device),
        random_operand((16, 64), device=default_device),
    )
    with torch.autocast(default_device, torch.bfloat16):
        result = fp8kit.linear(x, weight)
    assert result.dtype == torch.bfloat16
    assert_same(result, fp8kit.linear(x, weight, out_dtype=torch.bfloat16))


def test_forward_mode_gradients_are_refused_not_dropped():
    with forward_ad.dual_level(), pytest.raises(TypeError, match="no forward-mode gradient"):
        fp8kit.linear(
            forward_ad.make_dual(torch.ones(2, 8), torch.ones(2, 8)), random_operand((4, 8))
        )


def test_unaligned_sizes_work_forward_and_backward(device):
    x = torch.ones(3, 130, device=device, requires_grad=True)
    bias = torch.zeros(5, device=device, requires_grad=True)
    result = fp8kit.linear(x, exact_operand(torch.ones(5, 130), device), bias, input_scale=1)
    result.sum().backward()
    assert_same(result.detach(), torch.full((3, 5), 130))
    assert_same(x.grad, torch.full((3, 130), 5))
    assert_same(bias.grad, torch.full((5,), 3))


@pytest.mark.parametrize("recipe", RECIPES)
def test_gradients_are_those_of_the_dequantized_weight(default_device, recipe):
    x = torch.randn(2, 9, 272, device=default_device, requires_grad=True)
    weight = random_operand((144, 272), BLOCKS_OF[recipe][1], device=default_device)
    bias = torch.randn(144, device=default_device, requires_grad=True)
    grad = torch.randn(2, 9, 144, device=default_device)
    fp8kit.linear(x, weight, bias, recipe=recipe).add_(1).backward(grad)
    assert oracle.relative_error(x.grad, grad.double() @ oracle.values(weight)) < 1e-6
    assert oracle.relative_error(bias.grad, grad.double().sum((0, 1))) < 1e-6
