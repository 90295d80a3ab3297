"""diffusers' LoRA, offloading, fused projections and compiling, on frozen layers."""

import copy

import accelerate
import diffusers
import pytest
import torch

import fp8kit
from fp8kit import conversion_report, from_pretrained, quantize_model, save_pretrained
from fp8kit.devices import known_gpu
from fp8kit.nn.frozen import regrouping
from fp8kit.nn.frozen.module import fit_to_cards
from tests.support import assert_same
from tests.support.diffusers_models import DENOISERS, assert_near, draw, flux, flux_pipeline, step

ADAPTED = (
    "transformer.transformer_blocks.0.attn.to_q",
    "transformer.single_transformer_blocks.0.proj_mlp",
    "transformer.x_embedder",
)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    save_pretrained(quantize_model(flux_pipeline()), folder := tmp_path_factory.mktemp("fp8"))
    return folder


@pytest.fixture(params=["converted", "loaded"])
def pipeline(request, saved):
    return from_pretrained(saved) if request.param == "loaded" else quantize_model(flux_pipeline())


def layer_of(pipeline, name):
    model, _, path = name.partition(".")
    return getattr(pipeline, model).get_submodule(path)


def load_lora(pipeline):
    """It gives each layer's weight, and the adapter's change to it."""
    queries = [name for name, _ in pipeline.text_encoder.named_modules() if "q_proj" in name]
    state, changes = {}, {}
    for name in (*ADAPTED, f"text_encoder.{queries[0]}"):
        weight = layer_of(pipeline, name).weight.detach().clone()
        down, up = torch.randn(4, weight.shape[1]) / 4, torch.randn(weight.shape[0], 4) / 4
        state |= {f"{name}.lora_A.weight": down, f"{name}.lora_B.weight": up}
        changes[name] = weight, up @ down
    pipeline.load_lora_weights(state)
    return changes


def assert_merged(pipeline, changes, scale=1.0):
    for name, (weight, change) in changes.items():
        layer, expected = layer_of(pipeline, name), weight + scale * change
        assert (layer.weight - expected).norm() < 0.05 * expected.norm()
        assert isinstance(layer, fp8kit.nn.Linear) == ("embedder" not in name)


def test_a_lora_is_loaded_fused_and_unfused_with_no_trace(pipeline):
    before, changes = draw(pipeline), load_lora(pipeline)
    adapted = draw(pipeline)
    assert not adapted.equal(before)
    pipeline.fuse_lora(components=["transformer", "text_encoder"])
    assert (draw(pipeline) - adapted).norm() < 0.5 * (before - adapted).norm()
    pipeline.unfuse_lora()
    torch.testing.assert_close(draw(pipeline), adapted, atol=0.02, rtol=0)
    pipeline.unload_lora_weights()
    for name, (weight, _) in changes.items():
        if "embedder" not in name:
            assert_same(layer_of(pipeline, name).weight.clone(), weight)


def test_a_lora_is_unfused_from_layers_that_were_regrouped_since(monkeypatch):
    pipeline = quantize_model(flux_pipeline(), recipe="mxfp8")
    never_fused = copy.deepcopy(pipeline.transformer)
    load_lora(pipeline)
    pipeline.fuse_lora()
    monkeypatch.setattr(regrouping, "architecture_of", lambda _: known_gpu("sm90"))
    for model in (pipeline.transformer, never_fused):
        fit_to_cards(model)
    pipeline.unfuse_lora()
    pipeline.unload_lora_weights()
    for name in ADAPTED[:2]:
        layer = layer_of(pipeline, name)
        expected = never_fused.get_submodule(name.removeprefix("transformer."))
        assert layer.recipe.is_regrouped
        assert_same(layer.weight.clone(), expected.weight.clone())


def test_a_lora_is_not_unfused_from_codes_that_lie_on_disk(tmp_path):
    load_lora(pipeline := quantize_model(flux_pipeline()))
    pipeline.fuse_lora()
    pipeline.transformer.enable_group_offload(
        "cpu", num_blocks_per_group=1, offload_to_disk_path=str(tmp_path)
    )
    with pytest.raises(ValueError, match="offloaded to disk"):
        pipeline.unfuse_lora()


@pytest.mark.parametrize("by", ["diffusers", "fp8kit"])
def test_a_merged_lora_stays_in_fp8_and_is_saved(pipeline, by, tmp_path):
    changes = load_lora(pipeline)
    with pytest.raises(ValueError, match="has an adapter"):
        save_pretrained(pipeline, tmp_path)
    if by == "diffusers":
        pipeline.fuse_lora(components=["transformer", "text_encoder"], lora_scale=0.5)
        pipeline.unload_lora_weights()
    else:
        assert fp8kit.merge_adapters(pipeline, keep_fp8=True) is pipeline
    save_pretrained(pipeline, tmp_path)
    assert_merged(from_pretrained(tmp_path), changes, 0.5 if by == "diffusers" else 1.0)


def offload_sequentially(pipeline):
    """As `enable_sequential_cpu_offload`, less CLIP, which accelerate cannot run so on a CPU."""
    accelerate.cpu_offload(pipeline.transformer, "cpu", offload_buffers=True)
    accelerate.cpu_offload(pipeline.text_encoder_2, "cpu")


OFFLOADING = {
    "model": lambda each, _: each.enable_model_cpu_offload(device="cpu"),
    "sequential": lambda each, _: offload_sequentially(each),
    "blocks": lambda each, _: each.enable_group_offload("cpu", num_blocks_per_group=1),
    "leaves": lambda each, _: each.enable_group_offload("cpu", offload_type="leaf_level"),
    "disk": lambda each, folder: each.transformer.enable_group_offload(
        "cpu", offload_type="leaf_level", offload_to_disk_path=folder
    ),
}


@pytest.mark.parametrize("kind", OFFLOADING)
def test_offloading_changes_no_value_and_what_is_saved_is_whole(pipeline, kind, tmp_path):
    expected = draw(pipeline)
    OFFLOADING[kind](pipeline, str(tmp_path / "offloaded"))
    assert_near(draw(pipeline), expected)
    if kind == "disk":
        with pytest.raises(ValueError, match="offloaded to disk"):
            save_pretrained(pipeline, tmp_path / "out")
    else:
        save_pretrained(pipeline, tmp_path / "out")
        assert_near(draw(from_pretrained(tmp_path / "out")), expected)


@pytest.mark.parametrize("skip", [None, "text_encoder_2"])
def test_a_text_encoder_that_lies_on_disk_is_not_saved(skip, tmp_path):
    pipeline = quantize_model(flux_pipeline(), skip=skip)
    diffusers.hooks.apply_group_offloading(
        pipeline.text_encoder_2,
        "cpu",
        offload_type="leaf_level",
        offload_to_disk_path=str(tmp_path / "offloaded"),
    )
    for model in [pipeline] if skip else [pipeline, pipeline.text_encoder_2]:
        with pytest.raises(ValueError, match="offloaded to disk"):
            save_pretrained(model, tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "recipe"),
    [
        *((name, "rowwise") for name in ("flux", "wan", "sd3", "sdxl")),
        *(("flux", recipe) for recipe in ("tensorwise", "blockwise", "mxfp8")),
    ],
)
def test_fused_projections_have_the_codes_of_their_parts(name, recipe, tmp_path):
    model = quantize_model(DENOISERS[name](), recipe=recipe)
    expected, left = step(model), conversion_report(model).left
    model.fuse_qkv_projections()
    assert conversion_report(model).left == left
    layer = next(each for each in model.modules() if hasattr(each, "to_qkv"))
    parts = [each.qweight.dequantize() for each in (layer.to_q, layer.to_k, layer.to_v)]
    assert_same(layer.to_qkv.qweight.dequantize(), torch.cat(parts))
    assert_near(step(model), expected)
    save_pretrained(model, tmp_path)
    assert_same(step(from_pretrained(tmp_path)), expected)


def test_projections_of_which_one_is_in_floats_are_fused_in_floats_with_a_warning():
    model = quantize_model(flux(), skip="add_v_proj")
    with pytest.warns(UserWarning, match="to_added_qkv is a float layer"):
        model.fuse_qkv_projections()
    assert isinstance(model.transformer_blocks[0].attn.to_qkv, fp8kit.nn.Linear)


@pytest.mark.slow
def test_a_loaded_model_compiles_into_one_graph_with_fp8_attention(saved):
    model = fp8kit.convert_attention(from_pretrained(saved, subfolder="transformer"))
    model.fuse_qkv_projections()
    compiled = copy.deepcopy(model)
    compiled.compile(backend="aot_eager", fullgraph=True)
    assert_near(step(compiled), step(model))
