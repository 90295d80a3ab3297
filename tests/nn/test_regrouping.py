"""On a card without scaled matrix instructions, a frozen MXFP8 layer gets row scales."""

from dataclasses import replace

import pytest
import torch

import fp8kit
from fp8kit.check.oracles import oracle
from fp8kit.devices import architecture_of, known_gpu
from fp8kit.nn import Linear
from fp8kit.nn.frozen import regrouping
from fp8kit.recipes import RECIPES
from tests.support import E4M3, E4M3FNUZ, E8M0, name_of
from tests.support.moe import build, experts_of, logits

FIFTY_DB = 10**-2.5


@pytest.fixture
def card(monkeypatch):
    """Makes the CPU count as the card of a name."""
    return lambda name: monkeypatch.setattr(
        regrouping, "architecture_of", lambda _: known_gpu(name)
    )


def with_outliers(rows, cols, size):
    x = torch.randn(rows, cols)
    return x * torch.where(torch.rand(rows, cols) < 0.002, size, 1)


def frozen(weight, recipe="mxfp8", dtype=E4M3):
    return Linear.from_weight(weight, recipe=recipe, dtype=dtype)


def note_of(model):
    return fp8kit.conversion_report(model).converted[0].describe()


@pytest.mark.parametrize("dtype", [E4M3, E4M3FNUZ], ids=name_of)
@pytest.mark.parametrize("outliers", [1, 1000])
@pytest.mark.parametrize("rows", [1, 200])
def test_the_result_is_within_50_db_of_the_mx_product(default_device, card, rows, outliers, dtype):
    card("sm90")
    x, weight = with_outliers(rows, 4096, outliers), with_outliers(256, 4096, outliers)
    layer = frozen(weight.to(default_device), dtype=dtype)
    assert (layer.qweight.block, layer.recipe.input_block) == ("row", "row")
    left, right = (oracle.microscaled_values(each, dtype) for each in (x, weight))
    errors = (layer(x.to(default_device)).cpu() - left @ right.T).norm(dim=1)
    assert (errors < FIFTY_DB * (left @ right.T).norm(dim=1)).all()


def test_outliers_that_no_weight_reads_cost_less_than_50_db(default_device, card):
    card("sm90")
    x, weight = torch.randn(64, 1024), torch.randn(128, 1024)
    x[:, 5], weight[:, 5] = 1000, 0
    left, right = (oracle.microscaled_values(each, E4M3) for each in (x, weight))
    found = frozen(weight.to(default_device))(x.to(default_device))
    assert oracle.relative_error(found.cpu(), left @ right.T) < FIFTY_DB


@pytest.mark.parametrize(
    ("name", "block"),
    [
        ("gfx950", (1, 32)),
        ("sm100", (1, 32)),
        ("sm120", (1, 32)),
        ("gfx942", "row"),
        ("sm80", "row"),
    ],
)
def test_only_cards_that_need_it_regroup(card, name, block):
    card(name)
    layer = frozen(torch.randn(8, 64))
    assert layer.qweight.block == block
    assert ("regrouped" in note_of(layer)) == (block == "row")
    weight_only = frozen(torch.randn(8, 64), replace(RECIPES["mxfp8"], input_block=None))
    assert (weight_only.qweight.block, weight_only.recipe.input_block) == ("row", None)


@pytest.mark.parametrize("small", [(slice(None), slice(32, 64)), (3, slice(32, None))])
def test_a_weight_that_row_scales_would_harm_stays_as_it_is(card, small):
    """Inputs may be as large as the weights that they meet are small."""
    card("sm90")
    weight = torch.randn(8, 2**15 if small[0] == 3 else 96)
    weight[small] *= 2.0**-17
    layer = frozen(weight)
    assert torch.equal(oracle.values(layer.qweight), oracle.microscaled_values(weight, E4M3))
    assert "too wide a range" in note_of(layer)


def test_faint_rows_and_runs_of_zeros_lose_nothing(card, monkeypatch):
    card("sm90")
    monkeypatch.setattr(regrouping, "_PIECE", 200)
    weight = (torch.rand(9, 80) + 0.1) * 2.0**-30
    weight[2], weight[4], weight[:, 32:64] = weight[2] * 2.0**-60, 0, 0
    layer = frozen(weight)
    restored, recipe = regrouping.as_microscaled(layer.qweight, layer.recipe)
    assert (layer.qweight.block, restored.scale.dtype, recipe) == ("row", E8M0, RECIPES["mxfp8"])
    for each in (layer.qweight, restored):
        assert torch.equal(oracle.values(each), oracle.microscaled_values(weight, E4M3))


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_a_state_dict_is_regrouped_as_it_loads(card, name):
    source = fp8kit.quantize_model(build(name), recipe="mxfp8")
    state, expected = source.state_dict(), logits(source).double()
    card("sm90")
    model = fp8kit.quantize_model(build(name), recipe="mxfp8")
    addresses = [each.data_ptr() for each in (*model.parameters(), *model.buffers())]
    model.load_state_dict(state)
    assert addresses == [each.data_ptr() for each in (*model.parameters(), *model.buffers())]
    assert experts_of(model).qweight_of("down_proj").block == "row"
    assert oracle.relative_error(logits(model), expected) < FIFTY_DB
    assert torch.equal(logits(source).double(), expected)
    source.load_state_dict(model.state_dict())
    assert torch.equal(logits(source), logits(model))


@pytest.mark.gpu
def test_moving_to_a_card_regroups_for_it():
    model = fp8kit.quantize_model(build("mixtral"), recipe="mxfp8")
    expected = logits(model).double()
    blocks = {each.weight_block for each in fp8kit.conversion_report(model.cuda()).converted}
    assert blocks == {(1, 32) if architecture_of("cuda").scaled_mma else "row"}
    assert oracle.relative_error(logits(model).cpu(), expected) < 0.02
