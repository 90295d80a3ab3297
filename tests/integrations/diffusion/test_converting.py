"""What the converters take of diffusers' models and pipelines, and what they leave."""

import copy

import accelerate
import diffusers
import pytest
import safetensors.torch
import torch

import fp8kit
from fp8kit import conversion_report, convert_attention, dequantize_model, quantize_model
from tests.support import E4M3, assert_same
from tests.support.diffusers_models import (
    DENOISERS,
    PROMPT,
    draw,
    flux,
    flux_pipeline,
    sd3_pipeline,
    step,
    wan,
)
from tests.support.state_dicts import without_recipes

LEFT = {
    "flux": {"time_text_embed", "context_embedder", "x_embedder", "norm_out", "proj_out"},
    "wan": {"condition_embedder", "proj_out"},
    "qwen": {"time_text_embed", "img_in", "txt_in", "norm_out", "proj_out"},
    "sd3": {"time_text_embed", "context_embedder", "norm_out", "proj_out"},
    "sdxl": {"time_embedding", "add_embedding"},
}


def linear_layers(model, frozen):
    return {
        name
        for name, each in model.named_modules()
        if isinstance(each, torch.nn.Linear) and isinstance(each, fp8kit.nn.Linear) == frozen
    }


def tops(names):
    return {name.partition(".")[0] for name in names}


@pytest.mark.parametrize("name", DENOISERS)
def test_all_of_the_blocks_are_converted_and_nothing_around_them(name):
    model = DENOISERS[name]()
    expected = step(model)
    quantize_model(model)
    assert tops(linear_layers(model, frozen=False)) == LEFT[name]
    assert tops(linear_layers(model, frozen=True)).isdisjoint(LEFT[name])
    assert 0 < (step(model) - expected).norm() < 0.05 * expected.norm()


def test_the_report_says_why_and_convert_head_takes_the_output_projection():
    model = quantize_model(wan())
    reasons = {each.module: each.reason for each in conversion_report(model).left}
    assert "float32" in reasons["condition_embedder.time_embedder.linear_1"]
    assert reasons["condition_embedder.time_proj"] == "an embedder"
    assert "output projection" in reasons["proj_out"]
    quantize_model(model, convert_head=True)
    assert tops(linear_layers(model, frozen=False)) == {"condition_embedder"}


def test_flux_dev_takes_about_half_of_its_memory():
    with torch.device("meta"):
        model = diffusers.FluxTransformer2DModel(guidance_embeds=True).bfloat16()
    before = sum(each.nbytes for each in model.state_dict().values())
    quantize_model(model)
    assert sum(each.nbytes for each in model.state_dict().values()) < 0.51 * before


def all_converted(model):
    for name in linear_layers(model, frozen=False):
        model.set_submodule(name, fp8kit.nn.Linear.from_float(model.get_submodule(name)))
    return model


def flux_without_biases():
    """As in Flux.2, its first parameter is a weight, which `dtype` must not come from."""
    model = flux()
    model.time_text_embed.timestep_embedder.linear_1.bias = None
    return model


@pytest.mark.parametrize("make", [flux, wan, flux_without_biases])
@pytest.mark.parametrize("loader", ["load_state_dict", "accelerate"])
def test_a_state_dict_with_every_layer_in_fp8_and_no_recipes_loads_whole(make, loader, tmp_path):
    saved, model = all_converted(make()), copy.deepcopy(quantize_model(make()))
    state = without_recipes(quantize_model(saved).state_dict())
    if loader == "accelerate":
        safetensors.torch.save_file(state, tmp_path / "model.safetensors")
        accelerate.load_checkpoint_and_dispatch(model, str(tmp_path), device_map={"": "cpu"})
    else:
        model.load_state_dict(state)
    assert_same(step(model), step(saved))


def test_a_pipelines_denoiser_and_text_encoders_are_converted_and_dequantised():
    pipeline = flux_pipeline()
    expected = draw(pipeline)
    assert quantize_model(pipeline, recipe="weight_only", skip="text_encoder") is pipeline
    report = conversion_report(pipeline)
    assert tops(each.module for each in report.converted) == {"transformer", "text_encoder_2"}
    reasons = {each.module: each.reason for each in report.left}
    assert "VAE" in reasons["vae.decoder.mid_block.attentions.0.to_q"]
    assert reasons["transformer.x_embedder"] == "an embedder"
    image = draw(pipeline)
    assert 0 < (image - expected).abs().max() < 0.1

    assert dequantize_model(pipeline) is pipeline
    assert not conversion_report(pipeline).converted
    torch.testing.assert_close(draw(pipeline), image, atol=1e-4, rtol=0)


def test_a_pipeline_is_calibrated_by_its_own_calls():
    pipeline = flux_pipeline()
    batch = {**PROMPT, "num_inference_steps": 1, "latents": torch.randn(1, 16, 4)}
    report = conversion_report(quantize_model(pipeline, calibration=[batch]))
    assert {each.input_scale for each in report.converted} == {"static"}


@pytest.mark.parametrize("batch", ["a cat", ["a cat", "a"], {"prompt": ["a cat", "a"]}])
def test_a_pipeline_is_calibrated_by_prompts_alone(batch):
    pipeline, seen = sd3_pipeline(), []
    pipeline.set_progress_bar_config(disable=True)
    name = "encoder.block.0.layer.0.SelfAttention.q"
    pipeline.text_encoder_3.get_submodule(name).register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0])
    )
    quantize_model(pipeline, dtype=E4M3, calibration=[batch])
    assert len(seen[0]) == (1 if batch == "a cat" else 2)
    scale = pipeline.text_encoder_3.get_submodule(name).input_scale
    torch.testing.assert_close(scale, torch.stack(seen).abs().max() / 448)


def test_a_list_of_controlnets_is_dequantised_and_is_not_saved(tmp_path):
    parts = flux_pipeline().components
    nets = [diffusers.FluxControlNetModel.from_transformer(flux(), 1, 1, 16, 2) for _ in range(2)]
    pipeline = quantize_model(diffusers.FluxControlNetPipeline(**parts, controlnet=nets))
    assert all(conversion_report(each).converted for each in nets)
    with pytest.raises(ValueError, match="FluxMultiControlNetModel has no config"):
        fp8kit.save_pretrained(pipeline, tmp_path / "out")
    assert not conversion_report(dequantize_model(pipeline)).converted


def test_only_a_pipelines_denoiser_gets_fp8_attention():
    pipeline = quantize_model(flux_pipeline())
    before = draw(pipeline)
    image = draw(convert_attention(pipeline))
    features = conversion_report(pipeline).features
    assert tops(each.module for each in features if not each.reason) == {"transformer"}
    assert 0 < (image - before).abs().max() < 0.1


def test_a_model_that_is_offloaded_in_groups_is_not_converted():
    model = flux()
    model.enable_group_offload("cpu", num_blocks_per_group=1)
    with pytest.raises(ValueError, match="before enabling group offloading"):
        quantize_model(model)
    assert not conversion_report(model).converted
