"""The numbers that `linear` and `grouped_linear` give, forward and backward."""

import math

import pytest
import torch

from fp8kit import Recipe
from fp8kit.check.oracles import oracle
from fp8kit.nn import forward_pass
from tests.support import (
    E4M3,
    E4M3FNUZ,
    E5M2,
    E5M2FNUZ,
    INF,
    NAN,
    assert_close,
    assert_same,
    each_block,
    group_slices,
    name_of,
    offsets_of,
    random_operand,
    strided,
)
from tests.support.layer_cases import (
    BLOCKS_OF,
    TRAINING_RECIPES,
    Case,
    Results,
    assert_decibels,
    assert_same_results,
    decibels,
    layer,
    normal_case,
    quantized,
    quantized_results,
    step,
    wide_results,
)

pytestmark = pytest.mark.usefixtures("poisoned_allocations")

RAGGED = [70, 0, 131, 1, 30]
each_recipe = pytest.mark.parametrize("recipe", TRAINING_RECIPES)
each_encoding = pytest.mark.parametrize("dtype", [E4M3, E4M3FNUZ], ids=name_of)


def dense_and_grouped(sizes):
    return pytest.mark.parametrize("sizes", [sum(sizes), sizes], ids=["dense", "grouped"])


@pytest.fixture
def keep(monkeypatch):
    """Sets whether "x" or its "codes" are kept for backward, which sizes otherwise decide."""

    def keep(what):
        size = {"x": math.inf, "codes": -math.inf}[what]
        monkeypatch.setattr(forward_pass, "columns_bytes", lambda *_: size)

    return keep


def uneven(case):
    """Rows and columns of different sizes, so that a misplaced scale shows."""

    def varied(values):
        for shape in [(*values.shape[:-1], 1), (*values.shape[:-2], 1, values.shape[-1])]:
            values = values * 2 ** (4 * torch.rand(shape, device=values.device)).to(values.dtype)
        return values / 16

    return case._replace(x=varied(case.x), weight=varied(case.weight), grad=varied(case.grad))


def with_garbage_after(case, row, garbage):
    x, grad = case.x.clone(), case.grad.clone()
    x[row:], grad[row:] = garbage, -garbage
    return case._replace(x=x, grad=grad)


def each_group(case, results):
    if case.offsets is None:
        return [results]
    parts = []
    for group, rows in enumerate(group_slices(case.offsets, len(case.grad))):
        pairs = zip(results, (rows, rows, group, group), strict=True)
        parts.append(Results(*(None if each is None else each[where] for each, where in pairs)))
    return parts


def assert_results(case, actual, expected):
    """As a whole, and then each group on its own, so that a small one cannot hide."""
    parts = zip(each_group(case, actual), each_group(case, expected), strict=True)
    for found, wanted in [(actual, expected), *parts]:
        for one, other in zip(found, wanted, strict=True):
            if one is not None:
                assert_close(one, other)


def check_step(case, recipe, dtype=E4M3):
    results = step(case, recipe=recipe, dtype=dtype)
    assert_results(case, results, quantized_results(case, recipe, dtype))
    return results


@each_recipe
@each_encoding
@dense_and_grouped(RAGGED)
def test_all_three_products_reach_27_5_decibels(fast_device, recipe, dtype, sizes):
    case = normal_case(sizes, 136, 200, fast_device, torch.bfloat16, unused=5)
    results = step(case, recipe=recipe, dtype=dtype)
    assert [each.dtype for each in results] == [torch.bfloat16] * 4
    assert_decibels(results, wide_results(case))
    assert decibels(results.output, wide_results(case).output) < 30  # it was FP8


@pytest.mark.ragged
@each_recipe
@pytest.mark.parametrize(
    ("sizes", "dtype"),
    [(133, E4M3), ([131, 0, 2], E4M3), ([3, 129], E4M3FNUZ)],
    ids=["dense", "grouped", "fnuz"],
)
def test_each_operand_is_quantized_once_as_its_recipe_says(fast_device, recipe, sizes, dtype):
    check_step(uneven(normal_case(sizes, 130, 131, fast_device, unused=3)), recipe, dtype)


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("recipe", "sizes", "shape", "dtype", "what"),
    [
        ("rowwise", [3, 0, 130], (9, 24), E4M3, "codes"),
        ("tensorwise", [2, 5], (9, 24), E4M3FNUZ, "x"),
        ("blockwise", [130], (9, 131), E4M3FNUZ, "codes"),
        ("rowwise", 5, (9, 24), E4M3FNUZ, "x"),
    ],
    ids=name_of,
)
def test_a_step_with_every_hazard_at_once(device, keep, recipe, sizes, shape, dtype, what):
    """Small enough for the interpreter. Later tests take the hazards one at a time."""
    keep(what)
    case = uneven(normal_case(sizes, *shape, device, unused=2))
    if case.offsets is not None:
        case = with_garbage_after(case, sum(sizes), 3e38)
        case.x[-1] = case.grad[-1] = NAN
    case.weight[..., 4, :] = 0
    check_step(Case(*(None if each is None else strided(each) for each in case)), recipe, dtype)


@pytest.mark.ragged
@each_recipe
@pytest.mark.parametrize("sizes", [385, [127, 1, 0, 128, 129]], ids=["dense", "grouped"])
@pytest.mark.parametrize(
    ("wide", "dtype"), [(torch.bfloat16, E4M3), (torch.float16, E4M3FNUZ)], ids=name_of
)
def test_16_bit_inputs_and_aligned_sizes(fast_device, recipe, dtype, sizes, wide):
    check_step(uneven(normal_case(sizes, 144, 160, fast_device, wide)), recipe, dtype)


@each_recipe
@dense_and_grouped([9, 0, 131])
def test_powers_of_two_reach_every_scale(fast_device, recipe, sizes):
    case = uneven(normal_case(sizes, 24, 144, fast_device))
    results = step(case, recipe=Recipe(*BLOCKS_OF[recipe][:2], pow2=True), dtype=E4M3)
    assert_results(case, results, quantized_results(case, recipe, pow2=True))


@pytest.mark.parametrize("dtypes", [(E5M2, E4M3), (E5M2FNUZ, E4M3FNUZ)], ids=name_of)
@dense_and_grouped([9, 0, 20])
def test_gradients_are_e4m3_whatever_the_format(fast_device, dtypes, sizes):
    case = uneven(normal_case(sizes, 24, 48, fast_device))
    assert_results(case, step(case, dtype=dtypes[0]), quantized_results(case, "rowwise", *dtypes))


@pytest.mark.ragged
@each_recipe
@dense_and_grouped([9, 0, 20])
def test_keeping_the_input_or_its_codes_gives_the_same_bits(fast_device, keep, recipe, sizes):
    case, results = uneven(normal_case(sizes, 24, 40, fast_device, torch.bfloat16, unused=2)), []
    for what in ("x", "codes"):
        keep(what)
        results.append(step(case, recipe=recipe))
    assert_same_results(*results)


@each_recipe
@pytest.mark.parametrize("what", ["x", "codes"])
def test_groups_of_very_different_sizes_keep_their_own_precision(fast_device, keep, recipe, what):
    keep(what)
    case = normal_case([70, 65, 0, 67], 72, 80, fast_device)._replace(bias=None)
    for group, rows in enumerate(group_slices(case.offsets, len(case.x))):
        case.x[rows] *= 2.0 ** [20, 0, 0, -20][group]
        case.grad[rows] *= 2.0 ** [-20, 20, 0, 0][group]
        case.weight[group] *= 2.0 ** [0, -20, 40, 20][group]
    results, expected = step(case, recipe=recipe), wide_results(case)
    for found, wanted in zip(each_group(case, results), each_group(case, expected), strict=True):
        assert_decibels(found, wanted)


@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
@each_encoding
def test_weight_rows_of_zeros_do_not_drown_small_ones(fast_device, frozen, dtype):
    case = normal_case([64], 48, 64, fast_device)._replace(bias=None)
    case.weight.mul_(2.0**-20)[:, ::5] = 0
    case.weight[:, 5] = -0.0
    given = case._replace(weight=quantized(case.weight, "row", dtype)) if frozen else case
    results = step(given, ["x"], dtype=dtype)
    assert_decibels(results, wide_results(case))
    assert_results(case, results, quantized_results(case, "rowwise", dtype))


@dense_and_grouped([70, 0, 60])
def test_weight_rows_of_very_different_sizes(fast_device, sizes):
    """Small rows get large gradients, so that every row counts in the input's."""
    case = normal_case(sizes, 72, 80, fast_device)._replace(bias=None)
    factors = 2.0 ** torch.randint(-20, 20, (72,), device=fast_device)
    case = case._replace(weight=case.weight * factors[:, None], grad=case.grad / factors)
    results, expected = (
        each._replace(output=each.output / factors, weight=each.weight * factors[:, None])
        for each in (step(case), wide_results(case))
    )
    assert_decibels(results, expected)


@each_block
@pytest.mark.parametrize("shuffled", [False, True], ids=["plain", "preshuffled"])
def test_a_frozen_weight_is_not_quantized_again(fast_device, block, shuffled):
    """Only the input or the gradient is rounded then, which gives 31.5 dB in place of 28.5."""
    case = normal_case([70, 0, 61], 130, 136, fast_device, unused=2)
    weight = random_operand(case.weight.shape, block, device=fast_device)
    case = case._replace(weight=weight.preshuffle() if shuffled else weight)
    assert_decibels(step(case), wide_results(case), least=31)


@pytest.mark.ragged
@each_recipe
def test_a_frozen_weight_gives_what_the_trained_one_does(fast_device, recipe):
    case = uneven(normal_case([5, 0, 9], 24, 40, fast_device, unused=1))
    block = "outer" if recipe == "tensorwise" else BLOCKS_OF[recipe][0]
    results = step(case._replace(weight=quantized(case.weight, block)), recipe=recipe, dtype=E4M3)
    assert_results(case, results, quantized_results(case, recipe))


@pytest.mark.parametrize("block", ["row", "outer", (128, 128)], ids=name_of)
@pytest.mark.parametrize("wide", [torch.bfloat16, torch.float16, torch.float32], ids=name_of)
def test_weight_only_leaves_input_and_gradient_as_they_are(fast_device, block, wide):
    case = normal_case([70, 0, 9], 130, 136, fast_device, wide, unused=2)
    case = case._replace(weight=random_operand(case.weight.shape, block, device=fast_device))
    assert_decibels(step(case, recipe="weight_only"), wide_results(case), least=48)


@pytest.mark.parametrize("wide", [torch.bfloat16, torch.float16, torch.float32], ids=name_of)
def test_weight_only_trains_groups(device, wide):
    case = normal_case([131, 0, 9], 72, 80, device, wide, unused=2)
    case.x[140:] = case.grad[140:] = NAN
    results = step(case, recipe="weight_only", dtype=E4M3)
    expected = wide_results(case._replace(weight=quantized(case.weight, "row")))
    assert_decibels(results, expected, least=48)
    assert not results.weight[1].any()


def test_weight_only_trains_a_dense_weight(fast_device):
    case = normal_case(70, 72, 80, fast_device)
    results = step(case, recipe="weight_only", dtype=E4M3)
    assert_results(case, results, wide_results(case._replace(weight=quantized(case.weight, "row"))))


EXACT_RECIPES = [Recipe(*blocks[:2], pow2=True) for blocks in BLOCKS_OF.values()]
each_exact_recipe = pytest.mark.parametrize("recipe", EXACT_RECIPES, ids=TRAINING_RECIPES)


def gradients_of_the_sum(x, weight, offsets, recipe):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    output = layer(x, weight, None, offsets, recipe=recipe)
    output.sum().backward()  # a gradient with strides of 0
    return output.detach(), x.grad, weight.grad


@pytest.mark.ragged
@each_exact_recipe
def test_unaligned_sizes_among_nans(fast_device, recipe):
    buffer = torch.full((12, 134), NAN, device=fast_device)
    x, weight = buffer[1:4, 1:131].fill_(1), buffer[5:10, 2:132].fill_(1)
    output, grad_x, grad_weight = gradients_of_the_sum(x, weight, None, recipe)
    assert_same(output, torch.full((3, 5), 130))
    assert_same(grad_x, torch.full((3, 130), 5))
    assert_same(grad_weight, torch.full((5, 130), 3))


@pytest.mark.ragged
@each_exact_recipe
def test_an_empty_group_and_a_row_past_the_last(fast_device, recipe):
    x = torch.tensor([[1, 1], [2, 2], [4, 4], [NAN, NAN]], device=fast_device)
    weight = (torch.eye(2) * torch.tensor([1, 2, 4]).view(3, 1, 1)).to(fast_device)
    offsets = offsets_of([2, 0, 1], fast_device)
    output, grad_x, grad_weight = gradients_of_the_sum(x, weight, offsets, recipe)
    assert_same(output, [[1, 1], [2, 2], [16, 16], [0, 0]])
    assert_same(grad_x, [[1, 1], [1, 1], [4, 4], [0, 0]])
    assert_same(grad_weight, torch.tensor([3, 0, 4]).view(3, 1, 1).expand(3, 2, 2))


@pytest.mark.ragged
@each_recipe
@pytest.mark.parametrize(
    ("sizes", "unused", "n", "k"),
    [
        (0, 0, 8, 128),
        (3, 0, 0, 8),
        (3, 0, 8, 0),
        ([0, 0], 0, 8, 8),
        ([0, 0], 3, 8, 8),
        ([], 3, 8, 8),
        ([], 0, 8, 8),
        ([1, 2], 1, 0, 8),
        ([1, 2], 1, 8, 0),
    ],
    ids=name_of,
)
def test_nothing_to_multiply_gives_the_bias_or_zeros(fast_device, recipe, sizes, unused, n, k):
    case = normal_case(sizes, n, k, fast_device, unused=unused)
    assert_results(case, step(case, recipe=recipe), wide_results(case))


@pytest.mark.ragged
@each_recipe
@dense_and_grouped([1])
def test_single_rows_and_columns(fast_device, recipe, sizes):
    for n, k in [(1, 1), (3, 1), (1, 17)]:
        case = normal_case(sizes, n, k, fast_device)
        case = Case(*(each if each is None else each.abs() for each in case))  # nothing cancels
        check_step(case, recipe)


@pytest.mark.ragged
@each_recipe
def test_many_small_groups(fast_device, recipe):
    check_step(normal_case([1, 0, 0, 0, 2] * 26, 8, 8, fast_device, unused=1), recipe)


@pytest.mark.ragged
@each_recipe
def test_huge_rows_past_the_last_group_set_no_scale(fast_device, recipe):
    check_step(
        with_garbage_after(normal_case([5, 4], 16, 24, fast_device, unused=3), 9, 3e38), recipe
    )


UNUSUAL_RECIPES = [
    Recipe("row", "tensor"),
    Recipe("tensor", "row"),
    Recipe("row", (1, 128)),
    Recipe((128, 128), "row"),
    Recipe("column", "column"),
    Recipe("outer", "outer"),
    Recipe((1, 128), (128, 128)),
    Recipe((1, 32), (1, 32)),
    Recipe((3, 5), (3, 5), pow2=True),
    Recipe(amax_limit=100),
]


def recipe_name(recipe):
    if isinstance(recipe, str):
        return recipe
    return name_of(f"{recipe.weight_block}-{recipe.input_block}")


@pytest.mark.parametrize("recipe", TRAINING_RECIPES + UNUSUAL_RECIPES, ids=recipe_name)
def test_rows_past_the_last_group_influence_nothing(fast_device, keep, recipe):
    case = normal_case([5, 0, 20], 24, 40, fast_device, unused=140)
    for what in ("x", "codes"):
        keep(what)
        expected = step(with_garbage_after(case, 25, 0), recipe=recipe)
        assert not expected.output[25:].any()
        assert not expected.x[25:].any()
        for garbage in (NAN, INF, 3e38):
            assert_same_results(
                step(with_garbage_after(case, 25, garbage), recipe=recipe), expected
            )


@pytest.mark.parametrize("recipe", UNUSUAL_RECIPES, ids=recipe_name)
@dense_and_grouped([70, 0, 61])
def test_any_recipe_trains(fast_device, keep, recipe, sizes):
    case, results = normal_case(sizes, 130, 136, fast_device), []
    for what in ("x", "codes"):
        keep(what)
        results.append(step(case, recipe=recipe))
    assert_decibels(results[0], wide_results(case))
    assert_same_results(*results)


@pytest.mark.ragged
@each_recipe
@pytest.mark.parametrize(
    "ends", [[9, 4, 2, 15], [-5, 7, -1, 500], [-(2**31), 5, 2**31 - 1, 0]], ids=name_of
)
def test_bad_offsets_mean_the_same_in_every_product(fast_device, recipe, ends):
    case = normal_case([5] * 4, 16, 24, fast_device)
    check_step(case._replace(offsets=case.offsets.new_tensor(ends)), recipe)


def check_isolation(case, bad, **options):
    """Bad values in `x`, the gradient and the weight act as zeros, but where they are used."""
    group = ... if case.offsets is None else 2
    rows = slice(None) if case.offsets is None else slice(5, None)
    places = [(case.x, (6, 3)), (case.grad, (8, 4)), (case.weight, (group, 9, 11))]
    for tensor, place in places:
        tensor[place] = 0
    expected = step(case, **options)
    for tensor, place in places:
        tensor[place] = bad
    expected.output[6] = expected.weight[group, :, 3] = NAN
    expected.x[8] = expected.weight[group, 4, :] = NAN
    expected.bias[group, 4] = bad
    expected.output[rows, 9] = expected.x[rows, 11] = NAN
    assert_same_results(step(case, **options), expected)


@each_recipe
@each_encoding
@dense_and_grouped([5, 0, 140])
@pytest.mark.parametrize("bad", [NAN, -INF])
def test_a_nan_or_an_infinity_reaches_only_what_depends_on_it(
    fast_device, keep, recipe, dtype, sizes, bad
):
    keep("codes")
    check_isolation(normal_case(sizes, 16, 24, fast_device), bad, recipe=recipe, dtype=dtype)


@each_encoding
def test_a_nan_in_a_weight_row_of_zeros_harms_no_other_column(fast_device, dtype):
    case = normal_case([5, 0, 9], 16, 24, fast_device)
    case.weight.mul_(2.0**-20)[2, 9] = 0
    check_isolation(case, NAN, dtype=dtype)


@each_recipe
def test_an_unused_experts_nans_reach_nothing(fast_device, recipe):
    case = normal_case([5, 0, 9, 0], 16, 24, fast_device, unused=2)
    expected = step(case, recipe=recipe)
    case.weight[1::2], case.bias[1::2] = NAN, NAN
    assert_same_results(step(case, recipe=recipe), expected)


@pytest.mark.ragged
@each_recipe
def test_strided_views_of_everything(fast_device, recipe):
    case = uneven(normal_case([5, 0, 9], 16, 24, fast_device, unused=1))
    check_step(Case(*map(strided, case)), recipe)


def transposed(tensor):
    return tensor.mT.contiguous().mT


@pytest.mark.ragged
@each_recipe
@dense_and_grouped([9, 0, 131])
@pytest.mark.parametrize("what", ["x", "codes"])
def test_views_give_the_bits_of_their_copies(fast_device, keep, recipe, sizes, what):
    keep(what)
    case = uneven(normal_case(sizes, 130, 144, fast_device, torch.bfloat16))
    expected = step(case, recipe=recipe)
    for view in (strided, transposed):
        views = case._replace(x=view(case.x), weight=view(case.weight), grad=view(case.grad))
        assert_same_results(step(views, recipe=recipe), expected)


@each_recipe
def test_experts_that_share_one_weight(fast_device, recipe):
    case = uneven(normal_case([5, 0, 9], 16, 24, fast_device))
    check_step(case._replace(weight=case.weight[:1].expand(3, -1, -1)), recipe)


@each_recipe
@pytest.mark.parametrize("shape", [(), (2, 3), (2, 1, 70)], ids=name_of)
def test_leading_dimensions_are_rows(fast_device, recipe, shape):
    case = uneven(normal_case(math.prod(shape), 16, 24, fast_device))
    expected = step(case, recipe=recipe)
    shaped = case._replace(x=case.x.view(*shape, 24), grad=case.grad.view(*shape, 16))
    assert_same_results(
        step(shaped, recipe=recipe),
        expected._replace(output=expected.output.view(*shape, 16), x=expected.x.view(*shape, 24)),
    )


@each_recipe
@dense_and_grouped([70, 0, 61])
def test_a_quantized_input_is_used_as_it_is_and_trains_the_weight(fast_device, recipe, sizes):
    case = normal_case(sizes, 72, 136, fast_device, torch.bfloat16, unused=2)
    case = case._replace(x=quantized(case.x, (1, 32)))
    results, expected = step(case, recipe=recipe), wide_results(case)
    assert results.output.dtype == torch.bfloat16
    assert decibels(results.output, expected.output) > 31
    assert_decibels(results, expected)


@each_recipe
@dense_and_grouped([9, 0, 20])
def test_what_a_static_scale_saturates_reaches_both_products(fast_device, recipe, sizes):
    case = uneven(normal_case(sizes, 16, 24, fast_device))
    results = step(case, recipe=recipe, dtype=E4M3, input_scale=0.001)  # so that some saturate
    x = quantized(case.x, "tensor", given=torch.tensor(0.001))
    block = "outer" if recipe == "tensorwise" and case.weight.ndim == 3 else BLOCKS_OF[recipe][0]
    output = wide_results(case._replace(x=x, weight=quantized(case.weight, block))).output
    limit = torch.tensor(0.001).item() * 448
    expected = quantized_results(case._replace(x=case.x.clamp(-limit, limit)), recipe)
    assert_results(case, results, expected._replace(output=output))


@dense_and_grouped([1, 0])
def test_amax_limit_saturates_the_input_and_no_gradient(fast_device, sizes):
    case = normal_case(sizes, 1, 2, fast_device)._replace(bias=None)
    case.x[0, 0], case.x[0, 1] = 1000, 1
    case.weight.fill_(14)
    case.grad.fill_(448)
    results = step(case, recipe=Recipe(amax_limit=7), dtype=E4M3)
    assert_same(results.output, [[8 * 14]])
    assert_same(results.x, [[448 * 14] * 2])


@each_recipe
@pytest.mark.parametrize("exponents", [(-45, -45, -45), (45, -45, 45), (40, 40, 40)], ids=name_of)
def test_extreme_magnitudes(fast_device, recipe, exponents):
    case = normal_case([9, 0, 131], 24, 144, fast_device, torch.bfloat16)
    x, weight, grad = (2.0**exponent for exponent in exponents)
    case = Case(case.x * x, case.weight * weight, None, case.offsets, case.grad * grad)
    check_step(case, recipe)


def test_float16_gradients_do_not_underflow_under_the_weights_scales(fast_device):
    case = normal_case([70, 61], 72, 80, fast_device, torch.float16)
    case = case._replace(weight=case.weight / 64, grad=case.grad / 256)
    assert_decibels(step(case), wide_results(case))


@pytest.mark.ragged
def test_bias_gradients_are_summed_in_float32(fast_device):
    case = normal_case([300, 0, 1], 3, 1, fast_device, torch.bfloat16, unused=2)
    results = step(case._replace(bias=case.bias.float(), grad=torch.ones_like(case.grad)), ["bias"])
    assert_same(results.bias, [[300] * 3, [0] * 3, [1] * 3])


@each_exact_recipe
@dense_and_grouped([1])
def test_an_update_that_bumps_no_version_is_seen(default_device, recipe, sizes):
    case = normal_case(sizes, 1, 16, default_device)
    x, weight = case.x.fill_(1).requires_grad_(), case.weight.fill_(1).requires_grad_()
    optimizer = torch.optim.AdamW([weight], lr=1, betas=(0.0, 0.0), weight_decay=0, fused=True)
    for update, value in [(list, 1), (lambda: weight.data.mul_(2), 2), (optimizer.step, 1)]:
        update()
        output = layer(x, weight, None, case.offsets, recipe=recipe)
        x.grad = weight.grad = None
        output.sum().backward()
        assert output.item() == 16 * value
        assert_same(x.grad, torch.full((1, 16), value))


@each_recipe
def test_every_run_gives_the_same_bits(fast_device, recipe):
    case = normal_case([700, 0, 300], 48, 64, fast_device)
    assert_same_results(step(case, recipe=recipe), step(case, recipe=recipe))


def test_the_oracle_tells_the_recipes_apart():
    case = uneven(normal_case([9, 140], 130, 131))
    answers = [quantized_results(case, recipe) for recipe in TRAINING_RECIPES]
    for one, other in zip(answers, answers[1:] + answers[:1], strict=True):
        assert all(oracle.relative_error(one[i], other[i]) > 0.01 for i in range(3))
