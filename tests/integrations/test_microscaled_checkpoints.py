"""Whole models in MXFP8 and MXFP4: loaded, regrouped, saved and converted."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from fp8kit import conversion_report, from_pretrained, quantize_model, save_pretrained
from fp8kit.devices import architecture_of, known_gpu
from tests.support import assert_close, assert_same
from tests.support.checkpoint_files import snapshot, stored_config, stored_tensors, write_folder
from tests.support.diffusers_models import flux_pipeline
from tests.support.microscaled import MINIMAX, MXFP4, random_mx
from tests.support.pretrained import (
    BLOCK,
    Form,
    assert_same_weights,
    build,
    logits,
    places,
    pretend_to_be_gfx942,
    random_layer,
)

pytestmark = pytest.mark.filterwarnings("ignore:(Plain transformers does not|Only fp8kit) load")
WIDE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
DEEPSEEK = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": list(BLOCK)}


def as_minimax(name, weight):
    if re.search(r"(_proj|\.w\d)\.weight$", name):
        codes, scale, values = random_mx(weight.shape, 8)
        return {name: codes, f"{name}_scale_inv": scale}, values


def as_gpt_oss(name, weight):
    if name.endswith("_proj"):
        codes, scale, values = random_mx(weight.mT.shape, 4)
        return {f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": scale}, values.mT


def as_deepseek(name, weight):
    module = name.removesuffix(".weight")
    if re.search(r"\.experts\.\d+\.w\d$", module):
        codes, scale, values = random_mx(weight.shape, 4)
        scale = scale.view(torch.float8_e8m0fnu)
        return {name: codes.view(torch.int8), f"{module}.scale": scale}, values
    if re.search(r"\.(w\d|wq_a|wo_b)$", module):
        return random_layer(module, weight.shape, Form(DEEPSEEK, BLOCK, (1, 16), "scale"))


def deepseek_v4():
    config = transformers.DeepseekV4Config(
        vocab_size=96, hidden_size=64, moe_intermediate_size=32, num_hidden_layers=1,
        num_attention_heads=2, head_dim=32, q_lora_rank=16, o_groups=2, o_lora_rank=16,
        n_routed_experts=3, num_experts_per_tok=3, index_n_heads=2, index_head_dim=16,
        mlp_layer_types=["moe"], layer_types=["sliding_attention"], expert_dtype="fp4",
    )  # fmt: skip
    return transformers.DeepseekV4ForCausalLM(config)


MODELS = {
    "MiniMax's form": (lambda: build("mixtral", **WIDE), MINIMAX, as_minimax),
    "gpt-oss": (lambda: build("gpt_oss", **WIDE), MXFP4, as_gpt_oss),
    "DeepSeek-V4": (deepseek_v4, DEEPSEEK, as_deepseek),
}


def written(root, name):
    """The folder, and a float model of the same values."""
    make, settings, store = MODELS[name]
    (model := make()).save_pretrained(root / "float")
    file = root / "float" / "model.safetensors"
    values, tensors = {key: each.clone() for key, each in load_file(file).items()}, {}
    for key, weight in values.items():
        stored, weight = store(key, weight) or ({key: weight}, weight)
        tensors, values[key] = tensors | stored, weight.contiguous()
    save_file(values, file)
    folder = write_folder(root / "mx", tensors, settings, 2, **stored_config(root / "float"))
    return folder, type(model).from_pretrained(root / "float")


@pytest.mark.parametrize("name", MODELS)
def test_a_model_loads_exactly_and_is_saved_again(tmp_path, run, name):
    folder, twin = written(tmp_path, name)
    model = from_pretrained(folder, device_map="cpu")
    assert_same_weights(model, twin)
    assert_close(logits(model), logits(twin), 0.1)
    experts = [each for each in conversion_report(model).converted if each.weight != "weight"]
    assert [each.weight_block for each in experts] == [(1, 32)] * 2
    assert {"widened from MXFP4" in each.describe() for each in experts} == {"MiniMax" not in name}

    save_pretrained(model, tmp_path / "saved")
    assert run("quantize", folder, tmp_path / "copy")[0] == 0
    for each in (tmp_path / "saved", tmp_path / "copy"):
        assert_same(logits(from_pretrained(each, device_map="cpu")), logits(model))
        assert stored_config(each).get("expert_dtype", "fp8") == "fp8"


def test_an_mxfp4_model_is_not_written_over_unasked(tmp_path):
    folder, _ = written(tmp_path, "gpt-oss")
    model, before = from_pretrained(folder, device_map="cpu"), snapshot(folder)
    for each in (model, quantize_model(flux_pipeline())):
        with pytest.raises(ValueError, match="a model in MXFP4"):
            save_pretrained(each, folder)
    assert snapshot(folder) == before


def test_the_command_gives_the_cost_of_widening(tmp_path, run):
    folder, twin = written(tmp_path, "gpt-oss")
    report = json.loads(run("quantize", folder, tmp_path / "out", "--json")[1])
    weights = sum(each.numel() for key, each in twin.state_dict().items() if key.endswith("_proj"))
    assert report["output_bytes"] - report["source_bytes"] == weights // 2
    assert run("quantize", folder, tmp_path / "wide", "--to", "bf16")[0] == 0
    assert_same_weights(type(twin).from_pretrained(tmp_path / "wide", dtype=twin.dtype), twin)


@pytest.mark.parametrize("name", ["MiniMax's form", "gpt-oss"])
@pytest.mark.parametrize("is_fnuz", [False, True])
def test_a_regrouped_model_is_saved_as_mxfp8(tmp_path, monkeypatch, name, is_fnuz):
    folder, twin = written(tmp_path, name)
    with monkeypatch.context() as patch:
        if is_fnuz:
            pretend_to_be_gfx942(patch)
        patch.setattr("fp8kit.nn.frozen.regrouping.architecture_of", lambda _: known_gpu("sm90"))
        model = from_pretrained(folder, device_map="cpu")
    assert {each.weight_block for each in conversion_report(model).converted} == {"row"}
    assert_close(logits(model), logits(twin), 0.1)
    save_pretrained(model, tmp_path / "saved")
    again = from_pretrained(tmp_path / "saved", device_map="cpu")
    assert {each.weight_block for each in conversion_report(again).converted} == {(1, 32)}
    if name == "gpt-oss":  # FP4 has so few digits that a row's scale keeps them all
        assert_same_weights(again, twin)
    for key in ("gate_up_proj", "down_proj"):
        pair = (getattr(each.model.layers[0].mlp.experts, key).clone() for each in (again, model))
        assert_same(*pair)


@pytest.mark.parametrize("name", ["llama", "mixtral", "gpt_oss", "granitemoe", "llama4", "gpt2"])
def test_the_command_writes_what_quantize_model_makes(tmp_path, run, name):
    model = build(name, **({} if name == "gpt2" else WIDE | {"intermediate_size": 40}))
    model.save_pretrained(tmp_path / "float")
    status, _, errors = run("quantize", tmp_path / "float", tmp_path / "out", "--recipe", "mxfp8")
    assert status == 0, errors
    save_pretrained(quantize_model(model, recipe="mxfp8"), tmp_path / "saved")
    for folder in (tmp_path / "out", tmp_path / "saved"):
        scales = [each for key, each in stored_tensors(folder).items() if key.endswith("_scale")]
        assert {each.dtype for each in scales} == {torch.uint8}
        assert_same(logits(from_pretrained(folder, device_map="cpu")), logits(model))


def test_offloaded_layers_run(tmp_path):
    folder, _ = written(tmp_path, "MiniMax's form")
    model = from_pretrained(folder, device_map=places("disk", "cpu"), offload_folder=tmp_path / "d")
    assert_same(logits(model), logits(from_pretrained(folder, device_map="cpu")))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["MiniMax's form", "gpt-oss"])
def test_a_model_loads_onto_a_card_in_the_form_that_it_runs_fast(tmp_path, name):
    folder, twin = written(tmp_path, name)
    model = from_pretrained(folder, device_map="cuda")
    stays = architecture_of(model.device).scaled_mma and name != "gpt-oss"
    blocks = {each.weight_block for each in conversion_report(model).converted}
    assert blocks == {(1, 32) if stays else "row"}
    assert_close(logits(model), logits(twin), 0.1)
    save_pretrained(model, tmp_path / "saved")
    assert_close(
        logits(from_pretrained(tmp_path / "saved", device_map="cuda")), logits(model), 1e-3
    )
