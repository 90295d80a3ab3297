import pytest
import torch
import torch.nn.functional as F

import fp8kit
from fp8kit import Activation, Recipe
from fp8kit.check.oracles import oracle
from tests.conftest import HAS_GPU
from tests.support import INF, NAN, RECIPES, assert_same, each_format, strided
from tests.support.expert_layers import (
    ACTIVATIONS,
    BLOCKS,
    GPT_OSS,
    assert_mixture,
    biases_for,
    expected,
    frozen,
    layer,
)

pytestmark = pytest.mark.usefixtures("poisoned_allocations")
MANY = 4400 if HAS_GPU else 70  # so that the first product ends in the activation
each_path = pytest.mark.parametrize("tokens", [1, 7, MANY])  # one token is left unsorted


def frozen_layer(tokens, device, block="row", fmt=None, **sizes):
    x, gate_up, down, ids, shares = layer(tokens, device, **sizes)
    return x, frozen(gate_up, block, fmt), frozen(down, block, fmt), ids, shares


@each_path
@pytest.mark.parametrize("recipe", RECIPES)
def test_each_recipe_rounds_where_it_says(device, recipe, tokens):
    weight_block, input_block = BLOCKS[recipe]
    arguments = frozen_layer(tokens, device, weight_block, inner=256 if tokens == MANY else 160)
    biases = biases_for(*arguments[1:3])
    result = fp8kit.fused_moe(*arguments, recipe=recipe, **biases)
    assert_mixture(result, expected(*arguments, input_block, **biases))


@pytest.mark.parametrize(("weight_block", "input_block"), [("row", "row"), ((32, 32), (1, 32))])
def test_the_recipe_follows_a_frozen_weight(device, weight_block, input_block):
    arguments = frozen_layer(5, device, weight_block, hidden=64, inner=96)
    assert_mixture(fp8kit.fused_moe(*arguments), expected(*arguments, input_block))


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize("block", [(1, 48), (1, 5), (1, 1024)], ids=str)
def test_inputs_may_have_any_block_within_a_row(device, block, tokens):
    arguments = frozen_layer(tokens, device, experts=2, hidden=80, inner=112)
    result = fp8kit.fused_moe(*arguments, recipe=Recipe("row", block))
    assert_mixture(result, expected(*arguments, block))


@each_path
@pytest.mark.parametrize("weight_block", ["row", (1, 128), (64, 128)], ids=str)
def test_scales_along_k_may_meet_scales_that_end_inside_a_tile(device, weight_block, tokens):
    x, gate_up, down, ids, shares = layer(tokens, device, hidden=256, inner=256)
    sizes = 2 ** (torch.arange(512, device=device)[:, None] / 64 % 3 - 1)
    arguments = x, frozen(gate_up * sizes, weight_block), frozen(down, weight_block), ids, shares
    result = fp8kit.fused_moe(*arguments, recipe=Recipe(weight_block, (1, 128)))
    assert_mixture(result, expected(*arguments, (1, 128)))


@pytest.mark.parametrize("block", ["column", (4, 32)], ids=str)
def test_blocks_over_several_rows_are_as_close_as_the_others(device, block):
    arguments = frozen_layer(12, device, hidden=64, inner=48)
    result = fp8kit.fused_moe(*arguments, recipe=Recipe("row", block))
    assert oracle.relative_error(result.cpu(), expected(*arguments, None)) < 0.06


@each_format
@pytest.mark.parametrize("tokens", [1, 9])
def test_inputs_take_the_format_of_the_weights(device, dtype, tokens):
    arguments = frozen_layer(tokens, device, fmt=dtype)
    assert_mixture(fp8kit.fused_moe(*arguments), expected(*arguments, "row"))


def test_dtype_names_another_format_for_the_inputs(device):
    arguments = frozen_layer(6, device)
    result = fp8kit.fused_moe(*arguments, dtype=torch.float8_e5m2)
    assert_mixture(result, expected(*arguments, "row", dtype=torch.float8_e5m2))


@pytest.mark.parametrize("tokens", [1, MANY])
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(device, name, tokens):
    activation = ACTIVATIONS[name]
    arguments = frozen_layer(tokens, device, parts=activation.parts)
    result = fp8kit.fused_moe(*arguments, activation=activation)
    assert_mixture(result, expected(*arguments, "row", activation))


def test_gpt_oss_has_a_name(device):
    x, *rest = frozen_layer(5, device)
    result = fp8kit.fused_moe(8 * x, *rest, activation="gpt_oss")
    assert_mixture(result, expected(8 * x, *rest, "row", GPT_OSS))


def test_the_activation_may_be_any_function(device):
    arguments = frozen_layer(7, device)
    result = fp8kit.fused_moe(*arguments, activation=lambda h: F.gelu(h[:, :160]) * h[:, 160:])
    assert_mixture(result, expected(*arguments, "row", Activation("gelu")))


@each_path
@pytest.mark.parametrize("kind", ["number", "one element", "each expert", "with a function"])
def test_static_scales_saturate(device, kind, tokens):
    arguments = frozen_layer(tokens, device)
    top = oracle.top_of(arguments[1].dtype)
    scales = [torch.tensor(each, device=device) / top for each in ([2.0, 1, 4], [0.5, 8, 1])]
    if kind in ("number", "one element"):
        scales = [float(each[0]) if kind == "number" else each[:1] for each in scales]
    function = (lambda h: F.silu(h[:, :160]) * h[:, 160:]) if kind == "with a function" else "silu"
    result = fp8kit.fused_moe(
        *arguments, activation=function, gate_up_input_scale=scales[0], down_input_scale=scales[1]
    )
    assert_mixture(result, expected(*arguments, "row", scales=scales))
    assert oracle.relative_error(result.cpu(), expected(*arguments, "row")) > 0.06


@each_path
@pytest.mark.parametrize(
    "recipe", [Recipe(pow2=True), Recipe(amax_limit=1.0)], ids=["pow2", "limit"]
)
def test_a_recipes_options_reach_both_inputs(device, recipe, tokens):
    x, gate_up, down, ids, shares = frozen_layer(tokens, device, experts=1, top_k=1)
    offsets = torch.tensor([tokens], dtype=torch.int32, device=device)
    gate, up = fp8kit.grouped_linear(x, gate_up, offsets, recipe=recipe).chunk(2, 1)
    rows = fp8kit.grouped_linear(F.silu(gate) * up, down, offsets, recipe=recipe)
    result = fp8kit.fused_moe(x, gate_up, down, ids, shares, recipe=recipe)
    assert_mixture(result, (rows * shares).double().cpu())


def test_each_weight_may_have_its_own_recipe(device):
    x, gate_up, down, _, shares = arguments = frozen_layer(6, device, experts=1, top_k=1)
    rows = oracle.quantized_values(x, gate_up.dtype, 1, 144) @ oracle.values(gate_up)[0].cpu().T
    rows = (F.silu(rows[:, :160]) * rows[:, 160:]) @ oracle.values(down)[0].cpu().T
    result = fp8kit.fused_moe(*arguments, recipe=("rowwise", "weight_only"))
    assert_mixture(result, rows * shares.cpu())


@pytest.mark.parametrize("top_k", [1, 3])
def test_the_routers_weight_may_go_on_the_input(device, top_k):
    arguments = frozen_layer(6, device, top_k=top_k)
    options = biases_for(*arguments[1:3]) | {"weigh_input": True}
    assert_mixture(fp8kit.fused_moe(*arguments, **options), expected(*arguments, "row", **options))


@each_path
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_sixteen_bit_tokens_keep_their_type(device, dtype, tokens):
    arguments = frozen_layer(tokens, device, dtype=dtype)
    result = fp8kit.fused_moe(*arguments)
    assert result.dtype == dtype
    assert oracle.relative_error(result.cpu(), expected(*arguments, "row")) < 0.03


def test_autocast_narrows_the_products_but_not_the_result(device):
    x, *rest = frozen_layer(5, device, top_k=1)
    x, rest[3] = x.bfloat16(), torch.ones_like(rest[3])
    with torch.autocast(device, torch.bfloat16):
        result = fp8kit.fused_moe(x.float(), *rest)
    assert result.dtype == torch.float32
    assert_same(result, fp8kit.fused_moe(x, *rest).float())


@each_path
@pytest.mark.parametrize("id_dtype", [torch.int32, torch.int64], ids=str)
def test_an_id_outside_the_experts_is_none(device, id_dtype, tokens):
    x, gate_up, down, ids, shares = frozen_layer(tokens, device, top_k=6)
    extremes = torch.iinfo(id_dtype)
    outside = [-1, 3, extremes.min, min(2**32 + 1, extremes.max)]
    ids[:, 1:5], shares[:, 1:5] = torch.tensor(outside), NAN
    ids[1::2] = -1
    biases = biases_for(gate_up, down)
    result = fp8kit.fused_moe(x, gate_up, down, ids.to(id_dtype), shares, **biases)
    assert_mixture(result, expected(x, gate_up, down, ids, shares, "row", **biases))
    assert not result[1::2].any()


@each_path
def test_expert_map_gives_this_ranks_ids(device, tokens):
    x, gate_up, down, _, shares = frozen_layer(tokens, device, top_k=8)
    ids = (torch.rand(tokens, 8).argsort() - 1).to(device)
    table = torch.tensor([2, -1, 0, 7, 1, 2], dtype=torch.int32, device=device)
    local = torch.tensor([-1, 2, -1, 0, -1, 1, 2, -1], device=device)[ids + 1]
    result = fp8kit.fused_moe(x, gate_up, down, ids, shares, expert_map=strided(table))
    assert_mixture(result, expected(x, gate_up, down, local, shares, "row"))


def test_a_few_tokens_among_many_experts(device):
    x, gate_up, down, ids, shares = frozen_layer(3, device, experts=24, hidden=48, inner=32)
    ids[1], ids[2, 0] = ids[0, 0], -1
    for recipe in ("rowwise", "tensorwise"):
        result = fp8kit.fused_moe(x, gate_up, down, ids, shares, recipe=recipe)
        assert_mixture(result, expected(x, gate_up, down, ids, shares, BLOCKS[recipe][1]))


@pytest.mark.parametrize("expert", [0, 2])
def test_all_tokens_on_one_expert(device, expert):
    x, gate_up, down, ids, shares = frozen_layer(150, device, hidden=48, inner=32)
    arguments = x, gate_up, down, ids.fill_(expert), shares
    assert_mixture(fp8kit.fused_moe(*arguments), expected(*arguments, "row"))


@pytest.mark.ragged
@pytest.mark.parametrize("tokens", [1, 35])
@pytest.mark.parametrize(("hidden", "inner", "top_k"), [(1, 1, 1), (131, 67, 3), (2100, 5, 11)])
def test_odd_sizes(device, tokens, hidden, inner, top_k):
    arguments = frozen_layer(
        min(tokens, 3) if hidden > 999 else tokens, device, hidden=hidden, inner=inner, top_k=top_k
    )
    assert_mixture(fp8kit.fused_moe(*arguments), expected(*arguments, "row"))


@pytest.mark.parametrize("empty", ["tokens", "experts", "top_k", "hidden", "inner"])
def test_any_size_may_be_zero(device, empty):
    sizes = {"tokens": 3, "hidden": 16, "inner": 16} | {empty: 0}
    x, gate_up, down, ids, shares = frozen_layer(device=device, **sizes)
    biases = biases_for(gate_up, down)
    result = fp8kit.fused_moe(x, gate_up, down, ids, shares, **biases)
    wanted = torch.zeros_like(x)
    if empty == "inner":
        wanted = (biases["down_bias"][ids] * shares[..., None]).sum(1)
    torch.testing.assert_close(result, wanted)


@each_path
@pytest.mark.parametrize("recipe", ["rowwise", "weight_only"])
def test_strided_and_preshuffled_arguments(device, recipe, tokens):
    x, gate_up, down, ids, shares = arguments = frozen_layer(tokens, device)
    biases = biases_for(gate_up, down)
    spread = fp8kit.QTensor(strided(down.data), strided(down.scale), "row")
    views = strided(x), gate_up.preshuffle(), spread, strided(ids), strided(shares)
    options = {name: strided(bias) for name, bias in biases.items()}
    result = fp8kit.fused_moe(*views, recipe=recipe, **options)
    assert_mixture(result, expected(*arguments, BLOCKS[recipe][1], **biases))


@pytest.mark.parametrize("tokens", [7, MANY])
@pytest.mark.parametrize("recipe", RECIPES)
def test_nan_spoils_only_what_depends_on_it(device, recipe, tokens):
    x, gate_up, down, ids, shares = frozen_layer(tokens, device, BLOCKS[recipe][0], inner=128)
    ids[:], ids[4, 1] = ids % 2, 2
    x[1, 3], x[2, 0] = NAN, INF
    down.data.view(torch.uint8)[2, 5, 0] = 0x80 if "fnuz" in str(down.dtype) else 0x7F
    spoilt = torch.zeros(tokens, 144, dtype=torch.bool, device=device)
    spoilt[1:3], spoilt[4, 5] = True, True
    result = fp8kit.fused_moe(x, gate_up, down, ids, shares, recipe=recipe)
    assert torch.equal(~result.isfinite(), spoilt)


def test_float_weights_without_gradients_are_quantised_for_the_call(device):
    x, gate_up, down, ids, shares = layer(5, device)
    result = fp8kit.fused_moe(x, gate_up, down, ids, shares)
    assert_same(result, fp8kit.fused_moe(x, frozen(gate_up), frozen(down), ids, shares))


class Layer(torch.nn.Module):
    def forward(self, x, gate_up, down, ids, shares, expert_map):
        return fp8kit.fused_moe(x, gate_up, down, ids, shares, expert_map=expert_map)


def test_an_exported_program_takes_other_strides(device):
    arguments = *layer(6, device, hidden=32, inner=16), torch.arange(3, device=device)
    program = torch.export.export(Layer(), arguments).module()
    assert_same(program(*arguments[:3], *map(strided, arguments[3:])), Layer()(*arguments))


def _arguments(**changes):
    x, gate_up, down, ids, shares = layer(4, "cpu", hidden=16, inner=8)
    named = {"x": x, "gate_up": gate_up, "down": down, "expert_ids": ids, "expert_weights": shares}
    return named | changes


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": torch.zeros(1, 4, 16)}, ValueError, r"x must have shape \(tokens, hidden\)"),
        ({"x": torch.zeros(4, 15)}, ValueError, "where x has hidden = 15"),
        ({"x": torch.zeros(4, 16).double()}, TypeError, "x.dtype"),
        ({"gate_up": torch.zeros(3, 8, 16)}, ValueError, "gated=False"),
        ({"gate_up": torch.zeros(2, 16, 16)}, ValueError, r"got \(2, 16, 16\) and \(3, 16, 8\)"),
        ({"down": torch.zeros(3, 8, 16)}, ValueError, r"down \(experts, hidden, inner\)"),
        ({"down": torch.zeros(3, 16, 8).to(torch.float8_e4m3fn)}, TypeError, "down.dtype"),
        ({"down": torch.zeros(3, 16, 8, device="meta")}, ValueError, "down must be on the same"),
        ({"expert_ids": torch.zeros(4, 2)}, TypeError, "expert_ids.dtype"),
        ({"expert_ids": torch.zeros(5, 2).long()}, ValueError, r"expert_ids \(tokens, top_k\)"),
        ({"expert_weights": torch.zeros(4, 3)}, ValueError, "expert_weights must have shape"),
        ({"expert_weights": None}, TypeError, "expert_weights must be a torch.Tensor"),
        ({"expert_map": torch.zeros(2, 2).int()}, ValueError, "expert_map must have one dim"),
        ({"gate_up_bias": torch.zeros(16)}, ValueError, r"gate_up_bias must have shape \(3, 16\)"),
        ({"down_input_scale": torch.ones(2)}, ValueError, "down_input_scale must have shape"),
        ({"down_input_scale": -1.0}, ValueError, "down_input_scale must be a positive"),
        ({"gate_up_input_scale": 1.0, "recipe": "weight_only"}, ValueError, "must be None"),
        ({"recipe": ("rowwise",)}, ValueError, "or a pair"),
        ({"recipe": "rows"}, ValueError, "recipe must be a Recipe"),
        ({"activation": "swish"}, ValueError, "activation must be one of silu"),
        ({"activation": Activation("tanh")}, ValueError, "activation.function"),
        ({"activation": Activation(limit=NAN)}, ValueError, "activation.limit"),
        ({"activation": Activation("gelu", alpha=2)}, ValueError, "activation.alpha"),
        ({"activation": Activation(gated=False, shift=1)}, ValueError, "activation.gated"),
        ({"activation": Activation(limit=1e300)}, ValueError, "activation.limit"),
        ({"activation": lambda h: h[:, :8].double()}, TypeError, "type that activation gives"),
        ({"activation": F.silu}, ValueError, r"activation must give a tensor of shape \(8, 8\)"),
    ],
)
def test_a_wrong_argument_is_named(changes, error, message):
    with pytest.raises(error, match=message):
        fp8kit.fused_moe(**_arguments(**changes))
