"""A frozen model's state dict: its recipe, and what other libraries' loaders make of it."""

import copy

import accelerate
import diffusers
import huggingface_hub
import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

from fp8kit import Recipe, conversion_report, dequantize_model, quantize_model
from tests.support import E4M3, E4M3FNUZ, assert_same
from tests.support.diffusers_models import denoise, denoiser
from tests.support.moe import build, logits, tokens_for

OPTIONS = {
    "weight_only": {"recipe": "weight_only"},
    "amax_limit": {"recipe": Recipe(amax_limit=0.5)},
    "pow2": {"recipe": Recipe(pow2=True)},
    "input_block": {"recipe": Recipe("row", (1, 16))},
    "tensorwise": {"recipe": "tensorwise"},
    "blocks": {"recipe": Recipe((16, 16), (1, 16))},
    "e5m2": {"dtype": torch.float8_e5m2},
}


class Small(nn.Module, huggingface_hub.PyTorchModelHubMixin):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16, bias=False), nn.Linear(16, 8)

    def forward(self, x):
        return self.second(self.first(x))


def through_safetensors(state, folder):
    safetensors.torch.save_file(state, folder / "state.safetensors")
    return safetensors.torch.load_file(folder / "state.safetensors")


def through_torch(state, folder):
    torch.save(state, folder / "state.pt")
    return torch.load(folder / "state.pt", weights_only=True)


def without_recipes(state):
    """As fp8kit 0.1.0 wrote it."""
    return {key: each for key, each in state.items() if each.dtype != torch.uint8}


def calibrated(name):
    model = build(name)
    return quantize_model(model, calibration=[{"input_ids": tokens_for(model)}] * 3)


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


def test_an_offloaded_model_does_not_load_scales_without_their_codes():
    model, x = accelerate.cpu_offload(quantize_model(Small()), "cpu"), torch.randn(3, 16)
    expected = model(x).detach()
    with pytest.raises(ValueError, match=r"first\.weight is offloaded"):
        model.load_state_dict(quantize_model(Small()).state_dict())
    assert_same(model(x).detach(), expected)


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


@pytest.mark.parametrize("device_map", [None, {"": "cpu"}])
def test_accelerate_refuses_it_for_the_float_model(device_map, tmp_path):
    accelerate.Accelerator(cpu=True).save_model(quantize_model(Small()), tmp_path)
    with pytest.raises((RuntimeError, ValueError), match="shape"):
        accelerate.load_checkpoint_and_dispatch(Small(), tmp_path, device_map)


def test_diffusers_does_not_save_over_the_float_model_until_it_is_dequantised(tmp_path):
    model = denoiser()
    model.save_pretrained(tmp_path)
    expected = denoise(model)
    with pytest.raises(RuntimeError, match=r"state_dict.*fp8kit\.dequantize_model"):
        quantize_model(model).save_pretrained(tmp_path)
    assert_same(denoise(type(model).from_pretrained(tmp_path)), expected)

    other = quantize_model(denoiser())
    other.load_state_dict(through_safetensors(model.state_dict(), tmp_path))
    assert_same(denoise(other), denoise(model))
    dequantize_model(model).save_pretrained(tmp_path)
    assert_same(denoise(type(model).from_pretrained(tmp_path)), denoise(model))


def test_diffusers_does_not_save_a_model_of_which_a_part_was_converted(tmp_path):
    model = denoiser()
    quantize_model(model.transformer_blocks)
    with pytest.raises(RuntimeError, match="FP8 layers"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("low_cpu_mem_usage", [False, True])
def test_diffusers_refuses_a_state_dict_under_the_float_config(low_cpu_mem_usage, tmp_path):
    model = quantize_model(denoiser())
    model.save_config(tmp_path)
    safetensors.torch.save_file(
        model.state_dict(), tmp_path / "diffusion_pytorch_model.safetensors"
    )
    with pytest.raises((RuntimeError, ValueError), match="shape"):
        type(model).from_pretrained(tmp_path, low_cpu_mem_usage=low_cpu_mem_usage)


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


def test_a_diffusers_models_dtype_never_becomes_fp8():
    class Projector(diffusers.ModelMixin):
        def __init__(self):
            super().__init__()
            self.projection = nn.Linear(16, 16, bias=False)

    model = quantize_model(Projector().bfloat16())
    assert model.dtype == torch.bfloat16
    state = without_recipes(model.state_dict())
    del state["dtype_marker"]
    assert not model.load_state_dict(state).missing_keys


PLACES = {
    "cpu": {"device_map": {"": "cpu"}},
    "disk": {"device_map": {"model": "disk", "lm_head": "cpu"}},
    "buffers too": {"device_map": {"model": "disk", "lm_head": "cpu"}, "offload_buffers": True},
    "by way of disk": {"device_map": {"model": "cpu", "lm_head": "disk"}},
}


def dispatched(state, folder, place="cpu", dtype=None, recipe="rowwise", fp8_dtype=None):
    safetensors.torch.save_file(state, folder / "model.safetensors")
    with accelerate.init_empty_weights():
        model = quantize_model(build("mixtral", None), recipe=recipe, dtype=fp8_dtype)
    return accelerate.load_checkpoint_and_dispatch(
        model, folder, dtype=dtype, offload_folder=folder / "offload", **PLACES[place]
    )


@pytest.mark.parametrize("place", PLACES)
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
