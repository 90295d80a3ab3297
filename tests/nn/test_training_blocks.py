"""Both gradients are quantised in the blocks that the recipe names."""

import pytest
import torch

from fp8kit import Recipe
from fp8kit.check.oracles import oracle
from tests.support import E4M3, E4M3FNUZ, assert_close, group_slices, name_of, random_operand
from tests.support.layer_cases import (
    Results,
    assert_same_results,
    layer,
    normal_case,
    quantized,
    step,
    wide_results,
)

pytestmark = pytest.mark.usefixtures("poisoned_allocations")

RECIPES = [
    Recipe((1, 32), (1, 32)),
    Recipe((64, 64), (1, 64), pow2=True),
    Recipe("row", (1, 32)),
    Recipe("tensor", (1, 96)),
    Recipe((128, 128), (1, 256)),
    Recipe((1, 128), (128, 128)),
    Recipe((3, 5), (3, 5)),
    Recipe("row", "column"),
]
each_recipe = pytest.mark.parametrize(
    "recipe", RECIPES, ids=lambda each: name_of(f"{each.weight_block}-{each.input_block}")
)


def expected_results(case, recipe, dtype=E4M3):
    """Each operand lies as [rows, sum] under its block. Runs of tokens restart in each group."""

    def rounded(values):
        return oracle.values(quantized(values, recipe.input_block, dtype, pow2=recipe.pow2))

    dense = case.offsets is None
    x, grad = case.x.flatten(0, -2).float(), case.grad.flatten(0, -2).float()
    groups = [slice(0, len(x))] if dense else group_slices(case.offsets, len(x))
    used = (torch.arange(len(x), device=x.device) < groups[-1].stop)[:, None]
    x, grad, folded, weights = x * used, grad * used, grad * used, []
    for rows, weight in zip(groups, case.weight[None] if dense else case.weight, strict=True):
        weight = quantized(weight, recipe.weight_block, dtype, pow2=recipe.pow2)
        factors = weight.scale if recipe.weight_block == "row" else torch.ones_like(x[:1, :1])
        folded[rows] *= factors.T
        weights.append((oracle.values(weight), factors))

    left_x = rounded(x.view_as(case.x)).view_as(x)
    left_grad = rounded(folded.view_as(case.grad)).view_as(grad)
    output, grad_x, grad_weight = torch.zeros_like(left_grad), torch.zeros_like(left_x), []
    for rows, (weight, factors) in zip(groups, weights, strict=True):
        output[rows] = left_x[rows] @ weight.T
        grad_x[rows] = left_grad[rows] @ (weight / factors)
        is_empty = rows.start == rows.stop
        grad_weight.append(0 * weight if is_empty else rounded(grad[rows].T) @ rounded(x[rows].T).T)
    grad_weight = torch.stack(grad_weight).view_as(case.weight)
    return Results(output.view_as(case.grad), grad_x.view_as(case.x), grad_weight, None)


def check(case, recipe, dtype=E4M3, **options):
    case = case._replace(bias=None)
    results = step(case, recipe=recipe, dtype=dtype, **options)
    for found, wanted in zip(results[:3], expected_results(case, recipe, dtype), strict=False):
        assert_close(found, wanted)


@each_recipe
@pytest.mark.parametrize("sizes", [261, [70, 0, 261, 1]], ids=["dense", "grouped"])
def test_every_product_has_the_recipes_blocks(fast_device, recipe, sizes):
    case = normal_case(sizes, 144 if recipe.input_block != (1, 256) else 272, 48, fast_device)
    check(case, recipe)


@pytest.mark.parametrize("block", [(1, 32), (2, 48)], ids=name_of)
def test_groups_in_small_blocks_on_the_kernels(device, block):
    case = normal_case([35, 0, 50], 40, 16, device, torch.bfloat16, unused=3)
    case.x[-3:] = case.grad[-3:] = 1e30
    check(case, Recipe((32, 32), block), E4M3FNUZ)


@pytest.mark.parametrize("block", [(1, 32), (4, 32)], ids=name_of)
def test_blocks_of_a_gradient_restart_in_each_matrix_as_the_inputs_do(fast_device, block):
    case = normal_case(3 * 23, 48, 40, fast_device)
    case = case._replace(x=case.x.view(3, 23, 40), grad=case.grad.view(3, 23, 48))
    check(case, Recipe("row", block))


def test_outer_gives_each_matrix_of_a_gradient_one_scale(fast_device):
    case = normal_case(2 * 9, 16, 24, fast_device)._replace(bias=None)
    case = case._replace(x=case.x.view(2, 9, 24), grad=case.grad.view(2, 9, 16))
    recipe = Recipe("tensor", "outer")
    assert_close(step(case, recipe=recipe, dtype=E4M3).x, expected_results(case, recipe).x)


@pytest.mark.parametrize("sizes", [64, [64]], ids=["dense", "grouped"])
def test_a_large_block_does_not_flush_its_small_neighbour(fast_device, sizes):
    case = normal_case(sizes, 64, 64, fast_device)._replace(bias=None)
    case.x.zero_()[32:] = 1
    case.weight.zero_()[..., 32:, :] = 1
    case.grad.fill_(2.0**20)[32:, 32:] = 2.0**-10
    results = step(case, recipe=Recipe((1, 32), (1, 32), pow2=True))
    assert results.x[32:].unique().tolist() == [2.0**-5]
    assert results.weight[..., 32:, :].unique().tolist() == [2.0**-5]


@pytest.mark.parametrize("sizes", [0, [0, 0]], ids=["dense", "grouped"])
@pytest.mark.parametrize("block", [(1, 32), (3, 5), "column"], ids=name_of)
def test_no_tokens_give_a_gradient_of_zeros(fast_device, sizes, block):
    results = step(normal_case(sizes, 8, 8, fast_device), recipe=Recipe("row", block))
    assert results.weight.unique().tolist() == [0]


@pytest.mark.parametrize(
    ("block", "batches"),
    [((1, 32), [70, 261]), ((3, 96), [[70, 0, 131], [200, 5, 100]])],
    ids=["dense", "grouped"],
)
@pytest.mark.slow
def test_a_compiled_step_has_the_same_blocks(default_device, block, batches):
    torch._dynamo.reset()
    backend = "aot_eager" if default_device == "cpu" else "inductor"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for sizes in batches:
        case, recipe = normal_case(sizes, 80, 48, default_device), Recipe("row", block)
        check(case, recipe, call=compiled)
        case = case._replace(bias=None)
        assert_same_results(step(case, call=compiled, recipe=recipe), step(case, recipe=recipe))


@pytest.mark.gpu
def test_compiled_frozen_experts_fold_their_own_scales_into_a_wide_gradient():
    torch._dynamo.reset()
    case = normal_case([70, 0, 131], 80, 48, "cuda", unused=2)._replace(bias=None)
    case = case._replace(weight=random_operand(case.weight.shape, device="cuda"))
    results = step(case, call=torch.compile(layer, fullgraph=True), recipe="weight_only")
    assert_close(results.x, wide_results(case).x)


@pytest.mark.gpu
@pytest.mark.parametrize("block", [(1, 32), (1, 256), (3, 5)], ids=name_of)
def test_a_grouped_step_in_any_blocks_does_not_wait_for_the_device(block):
    case, recipe = normal_case([70, 0, 261], 144, 48, "cuda"), Recipe("row", block)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step(case, recipe=recipe)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(results.weight, expected_results(case, recipe).weight)
