"""Frozen models under accelerate's loader and its offloading."""

import accelerate
import pytest
import safetensors.torch
import torch

from fp8kit import Recipe, conversion_report, quantize_model
from fp8kit.devices import known_gpu
from tests.support import E4M3, E4M3FNUZ, assert_same, fails_before
from tests.support.moe import build, logits, tokens_for
from tests.support.state_dicts import Small, calibrated, without_recipes

PLACES = {
    "cpu": {"device_map": {"": "cpu"}},
    "disk": {"device_map": {"model": "disk", "lm_head": "cpu"}},
    "buffers too": {"device_map": {"model": "disk", "lm_head": "cpu"}, "offload_buffers": True},
    "by way of disk": {"device_map": {"model": "cpu", "lm_head": "disk"}},
}
LOSES_BUFFERS = fails_before("accelerate", "1.16", "loads no buffers of modules on disk")
each_place = pytest.mark.parametrize(
    "place", [pytest.param(each, marks=[LOSES_BUFFERS] * (each == "disk")) for each in PLACES]
)


def dispatched(state, folder, place="cpu", dtype=None, recipe="rowwise", fp8_dtype=None):
    safetensors.torch.save_file(state, folder / "model.safetensors")
    with accelerate.init_empty_weights():
        model = quantize_model(build("mixtral", None), recipe=recipe, dtype=fp8_dtype)
    return accelerate.load_checkpoint_and_dispatch(
        model, folder, dtype=dtype, offload_folder=folder / "offload", **PLACES[place]
    )


@each_place
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16])
def test_accelerate_casts_all_but_codes_and_scales_and_takes_the_recipe(place, dtype, tmp_path):
    source = quantize_model(build("mixtral"), recipe=Recipe(amax_limit=0.5), dtype=E4M3)
    model = dispatched(source.state_dict(), tmp_path, place, dtype, fp8_dtype=E4M3FNUZ)
    for parameter in source.parameters():
        if dtype and parameter.dtype == torch.float32:
            parameter.data = parameter.data.to(dtype)
    with torch.no_grad():
        assert_same(model(tokens_for(source)).logits, logits(source))
    assert model.model.layers[0].self_attn.q_proj.weight.dtype == (dtype or torch.float32)


def pretend_to_regroup(patch):
    patch.setattr("fp8kit.nn.frozen.regrouping.architecture_of", lambda _: known_gpu("sm90"))


def blocks_of(model):
    return {each.weight_block for each in conversion_report(model).converted}


@each_place
@pytest.mark.parametrize("was_regrouped", [False, True])
def test_accelerate_loads_mxfp8_as_any_card_saved_it(place, was_regrouped, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        if was_regrouped:
            pretend_to_regroup(patch)
        source = quantize_model(build("mixtral"), recipe="mxfp8")
    model = dispatched(source.state_dict(), tmp_path, place, torch.float32, "mxfp8")
    assert blocks_of(model) == blocks_of(source) == {"row" if was_regrouped else (1, 32)}
    with torch.no_grad():
        assert_same(model(tokens_for(source)).logits, logits(source))


@pytest.mark.parametrize("by", ["loading", "dispatching"])
def test_mxfp8_that_accelerate_puts_on_a_card_is_regrouped(by, tmp_path, monkeypatch):
    source = quantize_model(build("mixtral"), recipe="mxfp8")
    pretend_to_regroup(monkeypatch)
    if by == "loading":
        model = dispatched(source.state_dict(), tmp_path, recipe="mxfp8")
    else:
        model = accelerate.dispatch_model(source, {"": "cpu"}, force_hooks=True)
    assert blocks_of(model) == {"row"}


def test_an_mx_scale_that_is_nan_is_refused(tmp_path):
    model = quantize_model(build("mixtral"), recipe="mxfp8")
    state, key = model.state_dict(), "model.layers.0.self_attn.q_proj.weight_scale"
    state[key] = torch.full_like(state[key], 255)
    with pytest.raises(ValueError, match=f"{key} must hold numbers"):
        model.load_state_dict(state)
    with pytest.raises(ValueError, match=f"{key} must hold numbers"):
        dispatched(state, tmp_path, recipe="mxfp8")


def test_accelerate_loads_a_state_dict_without_recipes(tmp_path):
    source = quantize_model(build("mixtral"), recipe="blockwise")
    state = without_recipes(source.state_dict())
    model = dispatched(state, tmp_path, dtype=torch.float32, recipe="blockwise")
    assert_same(logits(model), logits(source))


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (lambda: build("mixtral"), "is a float weight"),
        (lambda: calibrated("mixtral"), "a static input scale"),
        (lambda: quantize_model(build("mixtral"), recipe="blockwise"), "another recipe"),
    ],
)
def test_accelerate_refuses_what_the_layers_have_no_place_for(source, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        dispatched(source().state_dict(), tmp_path)


def test_an_offloaded_model_does_not_load_scales_without_their_codes():
    model, x = accelerate.cpu_offload(quantize_model(Small()), "cpu"), torch.randn(3, 16)
    expected = model(x).detach()
    with pytest.raises(ValueError, match=r"first\.weight is offloaded"):
        model.load_state_dict(quantize_model(Small()).state_dict())
    assert_same(model(x).detach(), expected)


@pytest.mark.parametrize("device_map", [None, {"": "cpu"}])
def test_accelerate_refuses_it_for_the_float_model(device_map, tmp_path):
    accelerate.Accelerator(cpu=True).save_model(quantize_model(Small()), tmp_path)
    with pytest.raises((RuntimeError, ValueError), match="shape"):
        accelerate.load_checkpoint_and_dispatch(Small(), tmp_path, device_map)
