"""A frozen model's state dict: its recipe, and what other libraries' loaders make of it."""

import copy

import accelerate
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from fp8kit import Recipe, conversion_report, quantize_model
from tests.support import assert_same
from tests.support.moe import build, logits, tokens_for
from tests.support.state_dicts import Small, calibrated, through_safetensors, without_recipes

OPTIONS = {
    "weight_only": {"recipe": "weight_only"},
    "amax_limit": {"recipe": Recipe(amax_limit=0.5)},
    "pow2": {"recipe": Recipe(pow2=True)},
    "input_block": {"recipe": Recipe("row", (1, 16))},
    "tensorwise": {"recipe": "tensorwise"},
    "blocks": {"recipe": Recipe((16, 16), (1, 16))},
    "e5m2": {"dtype": torch.float8_e5m2},
}


def through_torch(state, folder):
    torch.save(state, folder / "state.pt")
    return torch.load(folder / "state.pt", weights_only=True)


@pytest.mark.parametrize("options", OPTIONS)
@pytest.mark.parametrize(
    ("name", "store"), [("mixtral", through_safetensors), ("gpt_oss", through_torch)]
)
def test_a_state_dict_brings_its_recipe(name, store, options, tmp_path):
    source, target = quantize_model(build(name), **OPTIONS[options]), quantize_model(build(name))
    default = copy.deepcopy(target)
    target.load_state_dict(store(source.state_dict(), tmp_path))
    assert_same(logits(target), logits(source))
    assert conversion_report(target) == conversion_report(source)
    target.load_state_dict(default.state_dict())
    assert_same(logits(target), logits(default))


def test_a_model_built_on_meta_takes_other_blocks_and_static_scales():
    source = build("mixtral")
    batches = [{"input_ids": tokens_for(source)}] * 3
    quantize_model(source, recipe="blockwise", calibration=batches)
    with accelerate.init_empty_weights():
        target = quantize_model(build("mixtral", None))
    target.load_state_dict(source.state_dict(), assign=True)
    assert_same(logits(target), logits(source))


def test_a_state_dict_with_dynamic_inputs_replaces_static_scales():
    source, target = quantize_model(build("mixtral")), calibrated("mixtral")
    target.load_state_dict(source.state_dict())
    assert_same(logits(target), logits(source))


@pytest.mark.parametrize("options", OPTIONS)
def test_a_state_dict_without_recipes_loads_under_the_models_own(options):
    source, target = (quantize_model(build("mixtral"), **OPTIONS[options]) for _ in range(2))
    target.load_state_dict(without_recipes(source.state_dict()))
    assert_same(logits(target), logits(source))


@pytest.mark.parametrize("text", [b"\xff\xfe", b"[]", b'{"recipe": {"new_field": 1}}'])
def test_a_recipe_that_cannot_be_read_is_refused(text):
    model = quantize_model(Small())
    state = model.state_dict() | {"first.weight": torch.tensor(list(text), dtype=torch.uint8)}
    with pytest.raises(ValueError, match=r"first\.weight must hold an FP8 layer's recipe"):
        model.load_state_dict(state, strict=False)


def test_functional_call_takes_a_state_dict_with_the_same_recipe():
    source, target, x = quantize_model(Small()), quantize_model(Small()), torch.randn(3, 16)
    assert_same(torch.func.functional_call(target, source.state_dict(), x), source(x).detach())
    other = quantize_model(Small(), recipe="weight_only")
    with pytest.raises(ValueError, match="another recipe"):
        torch.func.functional_call(target, other.state_dict(), x)


@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
@pytest.mark.parametrize("assign", [False, True])
def test_the_float_model_refuses_it_even_when_not_strict(name, assign):
    skip = "self_attn" if name == "mixtral" else None  # so that the experts alone refuse
    state = quantize_model(build(name), skip=skip).state_dict()
    with pytest.raises(RuntimeError, match="size mismatch"):
        build(name).load_state_dict(state, strict=False, assign=assign)


def test_the_hubs_mixin_refuses_it(tmp_path):
    quantize_model(Small()).save_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match=r"size mismatch for first\.weight"):
        Small.from_pretrained(tmp_path)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("has_recipes", [True, False])
def test_a_distributed_checkpoint_loads(tmp_path, has_recipes):
    saved, model = (quantize_model(build("mixtral")) for _ in range(2))
    state = saved.state_dict()
    dcp.save(state if has_recipes else without_recipes(state), checkpoint_id=tmp_path)
    planner = dcp.DefaultLoadPlanner(allow_partial_load=not has_recipes)
    dcp.load(state := model.state_dict(), checkpoint_id=tmp_path, planner=planner)
    model.load_state_dict(state)
    assert_same(logits(model), logits(saved))


def test_a_state_dict_on_the_meta_device_can_be_assigned():
    model = quantize_model(nn.Sequential(nn.Linear(4, 4)))
    state = {key: each.to("meta") for key, each in model.state_dict().items()}
    model.load_state_dict(state, assign=True)
    assert model[0].qweight.data.is_meta
