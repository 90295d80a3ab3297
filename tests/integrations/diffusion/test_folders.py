"""Saving, loading and quantising the folders of diffusers' models and pipelines."""

import json

import diffusers
import pytest
import safetensors.torch
import torch

import fp8kit
from fp8kit import conversion_report, from_pretrained, quantize_model, save_pretrained
from fp8kit.devices import architecture_of
from tests.support import assert_same
from tests.support.checkpoint_files import snapshot
from tests.support.diffusers_models import (
    DENOISERS,
    assert_near,
    draw,
    flux,
    flux_pipeline,
    qwen_image_pipeline,
    sd3_pipeline,
    step,
    wan,
)
from tests.support.pretrained import pretend_to_be_gfx942

WEIGHTS = "diffusion_pytorch_model.safetensors"


def converted(model):
    return {each.module for each in conversion_report(model).converted}


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    torch.manual_seed(0)
    folder = tmp_path_factory.mktemp("pipeline")
    flux_pipeline().save_pretrained(folder)
    (folder / "LICENSE").write_text("terms")
    return folder


@pytest.mark.parametrize("name", DENOISERS)
def test_saving_and_the_command_both_give_the_converted_model(name, tmp_path, run):
    model = DENOISERS[name]()
    model.save_pretrained(tmp_path / "float", max_shard_size="20KB")
    assert run("quantize", tmp_path / "float", tmp_path / "command", "--shard-gb", 2e-5)[0] == 0
    save_pretrained(quantize_model(model), tmp_path / "saved")
    for folder in (tmp_path / "command", tmp_path / "saved"):
        loaded = from_pretrained(folder)
        assert (type(loaded), converted(loaded)) == (type(model), converted(model))
        assert_same(step(loaded), step(model))


@pytest.mark.parametrize(
    ("recipe", "convention"),
    [
        ("rowwise", "compressed-tensors"),
        ("tensorwise", "fp8"),
        ("blockwise", "fp8"),
        ("mxfp8", "compressed-tensors"),
    ],
)
def test_plain_diffusers_refuses_the_folder_and_its_file(recipe, convention, tmp_path):
    model = quantize_model(flux(), recipe=recipe)
    save_pretrained(model, tmp_path, convention=convention)
    assert_same(step(from_pretrained(tmp_path)), step(model))
    with pytest.raises(ValueError, match=convention):
        type(model).from_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="__contains__"):
        type(model).from_single_file(str(tmp_path / WEIGHTS), config=str(tmp_path))
    with pytest.raises(ValueError, match="give the folder"):
        from_pretrained(tmp_path / WEIGHTS, model_class=type(model))


def test_a_dtype_leaves_what_the_model_keeps_in_float32_as_diffusers_does(tmp_path):
    wan().save_pretrained(tmp_path / "float")
    load = diffusers.WanTransformer3DModel.from_pretrained
    save_pretrained(quantize_model(load(tmp_path / "float")), tmp_path / "fp8")
    plain = load(tmp_path / "float", torch_dtype=torch.bfloat16)
    loaded = from_pretrained(tmp_path / "fp8", dtype=torch.bfloat16, device_map="auto")
    own = dict(loaded.named_parameters())
    assert all(own[key].equal(each) for key, each in plain.named_parameters() if key in own)
    assert (loaded.dtype, loaded.scale_shift_table.dtype) == (torch.bfloat16, torch.float32)
    save_pretrained(loaded, tmp_path / "fp8")
    assert_same(step(from_pretrained(tmp_path / "fp8")), step(loaded))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"num_layers": 2}, "lacks transformer_blocks.1"),
        ({"num_single_layers": 0}, "has the FP8 layers single_transformer_blocks.0"),
        ({"in_channels": 8}, r"x_embedder.weight has shape \(32, 4\)"),
        ({"num_layers": "two"}, "cannot be built"),
        ({"_class_name": "Unknown"}, "no class 'Unknown'"),
    ],
)
def test_a_config_that_does_not_fit_the_weights_is_named(change, message, tmp_path):
    save_pretrained(quantize_model(flux()), tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        from_pretrained(tmp_path)


def test_a_model_that_would_not_load_again_is_not_saved(tmp_path):
    model = quantize_model(flux())
    model.encoder_hid_proj = torch.nn.Linear(4, 4)
    with pytest.raises(ValueError, match=r"differs from its config in encoder_hid_proj\.weight"):
        save_pretrained(model, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_float_model_is_not_written_over(tmp_path):
    (model := flux()).save_pretrained(tmp_path)
    before = snapshot(tmp_path)
    with pytest.raises(ValueError, match="not quantised"):
        save_pretrained(quantize_model(model), tmp_path)
    assert snapshot(tmp_path) == before


def test_a_pipeline_is_the_same_by_saving_and_by_the_command(source, tmp_path, run):
    skip = "text_encoder_2"
    pipeline = quantize_model(diffusers.FluxPipeline.from_pretrained(source), skip=skip)
    save_pretrained(pipeline, tmp_path / "saved")
    status, output, errors = run("quantize", source, tmp_path / "command", "--skip", skip, "--json")
    assert (status, "warning" in errors.lower()) == (0, False)
    assert "VAE" in json.loads(output)["left"]["vae"]
    assert (tmp_path / "command" / "LICENSE").read_text() == "terms"
    for folder in (tmp_path / "saved", tmp_path / "command"):
        loaded = from_pretrained(folder)
        assert (type(loaded), converted(loaded)) == (type(pipeline), converted(pipeline))
        assert_near(draw(loaded), draw(pipeline))
        for name in ("transformer", "text_encoder", "text_encoder_2", "vae"):
            state = getattr(loaded, name).state_dict()
            for key, tensor in getattr(pipeline, name).state_dict().items():
                assert_same(state[key].float(), tensor.float())
        with pytest.raises(ValueError, match="compressed-tensors"):
            diffusers.FluxPipeline.from_pretrained(folder)
    part = from_pretrained(tmp_path / "command", subfolder="transformer")
    assert_near(step(part), step(pipeline.transformer))
    given = from_pretrained(tmp_path / "saved", transformer=part, vae=None, dtype=torch.bfloat16)
    assert (given.transformer, given.vae, given.text_encoder_2.dtype) == (
        part,
        None,
        torch.bfloat16,
    )


@pytest.mark.parametrize(
    ("make", "dtype", "recipe"),
    [(sd3_pipeline, torch.float16, "blockwise"), (qwen_image_pipeline, torch.bfloat16, "mxfp8")],
)
def test_pipelines_in_16_bits_are_the_same_by_each_route(make, dtype, recipe, tmp_path, run):
    (pipeline := make()).save_pretrained(tmp_path / "float32")
    pipeline = type(pipeline).from_pretrained(tmp_path / "float32", dtype=dtype)
    pipeline.save_pretrained(tmp_path / "float")
    exact = draw(pipeline).float()
    expected = draw(quantize_model(pipeline, recipe=recipe))
    assert 0 < (expected - exact).norm() < 0.05 * exact.norm()
    save_pretrained(pipeline, tmp_path / "saved")
    assert run("quantize", tmp_path / "float", tmp_path / "command", "--recipe", recipe)[0] == 0
    for folder in (tmp_path / "saved", tmp_path / "command"):
        loaded = from_pretrained(folder)
        assert converted(loaded) == converted(pipeline)
        assert_same(draw(loaded), expected)


def test_t5_in_float16_keeps_in_float32_what_would_overflow(tmp_path):
    encoder, tokens = flux_pipeline().text_encoder_2, torch.tensor([[3, 4, 1]])
    layers = encoder.encoder.block[0].layer[1].DenseReluDense
    layers.wi.weight.data *= 1000
    layers.wo.weight.data *= 1000
    save_pretrained(quantize_model(encoder), tmp_path)
    expected = encoder(tokens).last_hidden_state
    found = from_pretrained(tmp_path, dtype=torch.float16)(tokens).last_hidden_state
    assert (found - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("skip", ["text_encoder", "transformer"])
def test_models_that_are_stored_in_several_types_follow_the_denoiser(skip, tmp_path, run):
    pipeline = sd3_pipeline().to(torch.float16)
    pipeline.transformer.bfloat16()
    pipeline.vae.float()
    pipeline.save_pretrained(tmp_path / "float")
    assert run("quantize", tmp_path / "float", tmp_path / "fp8", "--skip", skip)[0] == 0
    expected = from_pretrained(tmp_path / "fp8", dtype=torch.bfloat16)
    for given in ({}, {"transformer": expected.transformer}):
        assert_same(draw(from_pretrained(tmp_path / "fp8", **given)), draw(expected))

    loaded = from_pretrained(tmp_path / "fp8", dtype={"vae": torch.float32})
    save_pretrained(loaded, tmp_path / "saved")
    again = from_pretrained(tmp_path / "saved")
    assert (again.vae.dtype, again.text_encoder.dtype) == (torch.float32, torch.bfloat16)


@pytest.mark.parametrize("is_auto", [False, True])
def test_a_pipeline_with_a_shared_model_and_a_missing_one_comes_back(is_auto, tmp_path):
    model_class = diffusers.AutoPipelineForText2Image if is_auto else None
    pipeline = sd3_pipeline()
    pipeline.register_modules(
        text_encoder_2=pipeline.text_encoder, text_encoder_3=None, tokenizer_3=None
    )
    save_pretrained(quantize_model(pipeline), tmp_path)
    assert_near(draw(from_pretrained(tmp_path, model_class=model_class)), draw(pipeline))
    (tmp_path / "vae" / "config.json").unlink()
    with pytest.raises(ValueError, match=r"vae must hold a config\.json"):
        from_pretrained(tmp_path)


@pytest.mark.parametrize("recipe", ["rowwise", "mxfp8"])
def test_a_model_loads_in_fnuz_and_is_saved_from_it(recipe, tmp_path, monkeypatch):
    save_pretrained(model := quantize_model(flux(), recipe=recipe), tmp_path / "ocp")
    with monkeypatch.context() as patch:
        pretend_to_be_gfx942(patch)
        loaded = from_pretrained(tmp_path / "ocp", device_map="cpu")
    assert loaded.transformer_blocks[0].attn.to_q.qweight.dtype == torch.float8_e4m3fnuz
    assert_near(step(loaded), step(model))
    save_pretrained(loaded, tmp_path / "again")
    assert_near(step(from_pretrained(tmp_path / "again", device_map="cpu")), step(model))


@pytest.mark.gpu
@pytest.mark.parametrize("device_map", ["cuda", "auto"])
@pytest.mark.parametrize("recipe", ["rowwise", "mxfp8"])
def test_a_model_loads_onto_a_card_in_the_form_that_it_runs_fast(recipe, device_map, tmp_path):
    save_pretrained(model := quantize_model(flux(), recipe=recipe), tmp_path)
    loaded, expected = from_pretrained(tmp_path, device_map=device_map), step(model)
    assert all(each.is_cuda for each in (*loaded.parameters(), *loaded.buffers()))
    stays = recipe == "mxfp8" and architecture_of(loaded.device).scaled_mma
    blocks = {each.weight_block for each in conversion_report(loaded).converted}
    assert blocks == {(1, 32) if stays else "row"}
    assert (step(loaded).cpu() - expected).norm() < 0.02 * expected.norm()


@pytest.mark.gpu
def test_a_pipeline_loads_onto_a_card(tmp_path):
    save_pretrained(pipeline := quantize_model(flux_pipeline()), tmp_path)
    loaded, expected = from_pretrained(tmp_path, device_map="cuda"), draw(pipeline)
    assert converted(loaded) == converted(pipeline)
    models = [each for each in loaded.components.values() if isinstance(each, torch.nn.Module)]
    assert all(each.is_cuda for model in models for each in (*model.parameters(), *model.buffers()))
    assert (draw(loaded).cpu() - expected).norm() < 0.05 * expected.norm()


def test_plain_diffusers_reads_a_pipelines_fp8_text_encoders_rightly(source, tmp_path, run):
    assert run("quantize", source, tmp_path / "fp8", "--skip", "transformer")[0] == 0
    ours = fp8kit.dequantize_model(from_pretrained(tmp_path / "fp8"))
    plain = diffusers.FluxPipeline.from_pretrained(tmp_path / "fp8")
    for name in ("text_encoder", "text_encoder_2"):
        weights = dict(getattr(plain, name).named_parameters())
        for key, weight in getattr(ours, name).named_parameters():
            torch.testing.assert_close(weights[key], weight)


def test_a_pipeline_goes_back_to_floats_that_plain_diffusers_reads(source, tmp_path, run):
    assert run("quantize", source, tmp_path / "fp8")[0] == 0
    assert run("quantize", tmp_path / "fp8", tmp_path / "bf16", "--to", "bf16")[0] == 0
    plain = diffusers.FluxPipeline.from_pretrained(tmp_path / "bf16")
    layer = from_pretrained(tmp_path / "fp8").transformer.transformer_blocks[0].attn.to_q
    weight = plain.transformer.transformer_blocks[0].attn.to_q.weight
    assert_same(weight.data, layer.qweight.dequantize(torch.bfloat16).float())
    assert "not quantised" in run("quantize", source, tmp_path / "bf16")[2]


def test_a_pipeline_whose_denoiser_is_optional_loads_by_name_from_the_hubs_cache(tmp_path):
    model, commit = quantize_model(wan()), "0" * 40
    vae = diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    parts = flux_pipeline()
    pipeline = diffusers.WanPipeline(
        parts.tokenizer_2, parts.text_encoder_2, vae, parts.scheduler, model
    )
    repository = tmp_path / "models--some--wan"
    save_pretrained(pipeline, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    loaded = from_pretrained("some/wan", cache_dir=tmp_path, local_files_only=True)
    assert loaded.transformer_2 is None
    assert_same(step(loaded.transformer), step(model))


def test_verify_says_that_it_takes_no_pipeline(source, run):
    for folder in (source, source / "transformer"):
        assert "of diffusers" in run("verify", folder, "--recipe", "rowwise")[2]


def test_a_variant_is_read_when_it_is_named(tmp_path, run):
    flux_pipeline().save_pretrained(tmp_path / "float", variant="fp16", max_shard_size="20KB")
    assert "--variant" in run("quantize", tmp_path / "float", tmp_path / "fp8")[2]
    assert run("quantize", tmp_path / "float", tmp_path / "fp8", "--variant", "fp16")[0] == 0
    assert not list((tmp_path / "fp8").rglob("*fp16*"))
    assert draw(from_pretrained(tmp_path / "fp8")).isfinite().all()


def test_writing_a_pipeline_again_loses_no_file_of_the_users(source, tmp_path, run):
    out = tmp_path / "out"
    assert run("quantize", source, out)[0] == 0
    (out / "notes.txt").write_text("mine")
    (out / "transformer" / "style.safetensors").write_text("mine too")
    assert run("quantize", source, out, "--shard-gb", 2e-5)[0] == 0
    assert (out / "notes.txt").exists()
    assert (out / "transformer" / "style.safetensors").exists()
    assert not (out / "transformer" / WEIGHTS).exists()

    for name in (f"vae/{WEIGHTS}", "scheduler/scheduler_config.json"):
        (out / name).write_text("edited")
        before = files(out)
        status, _, errors = run("quantize", source, out)
        assert (status, name in errors, files(out) == before) == (1, True, True)
        assert run("quantize", source, out, "--overwrite")[0] == 0
    assert (out / "notes.txt").exists()
    assert draw(from_pretrained(out)).isfinite().all()


def test_a_float_pipeline_is_not_written_over_by_a_pipeline_or_a_model(source, run):
    before, pipeline = files(source), quantize_model(flux_pipeline())
    for model in (pipeline, pipeline.transformer):
        with pytest.raises(ValueError, match=r"model_index\.json"):
            save_pretrained(model, source)
    assert "must not be the source" in run("quantize", source, source, "--overwrite")[2]
    with pytest.raises(ValueError, match="no FP8 weights"):
        from_pretrained(source)
    assert files(source) == before


def test_a_pipeline_that_fails_at_its_last_model_leaves_nothing(tmp_path, run):
    flux_pipeline().save_pretrained(tmp_path / "float")
    state = safetensors.torch.load_file(file := tmp_path / "float" / "transformer" / WEIGHTS)
    state["transformer_blocks.0.attn.to_q.weight"][0, 0] = torch.nan
    safetensors.torch.save_file({key: each.clone() for key, each in state.items()}, file)
    assert "must be finite" in run("quantize", tmp_path / "float", tmp_path / "out")[2]
    assert [path.name for path in tmp_path.iterdir()] == ["float"]


def test_the_pipelines_own_saving_is_refused_before_it_writes(tmp_path):
    with pytest.raises(RuntimeError, match=r"fp8kit\.save_pretrained"):
        fp8kit.quantize_model(flux_pipeline()).save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
