"""A frozen model under diffusers' saving and loading."""

import diffusers
import pytest
import safetensors.torch
import torch
from torch import nn

from fp8kit import dequantize_model, quantize_model
from tests.support import assert_same
from tests.support.diffusers_models import denoise, denoiser
from tests.support.state_dicts import through_safetensors, without_recipes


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
