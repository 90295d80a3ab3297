import json
import math
import resource
import sys

import pytest
import torch
import transformers
from safetensors.torch import save_file

import fp8kit
from fp8kit.checkpoints import open_checkpoint, pieces
from tests.support.checkpoint_files import (
    FP8,
    snapshot,
    stored_config,
    stored_tensors,
    write_folder,
)

SIZES = {
    "vocab_size": 96,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.1,
}
TOKENS = torch.arange(3, 35)[None]
ATTENTION = [f"model.layers.0.self_attn.{name}_proj" for name in "qkvo"]
MLP = [f"model.layers.0.mlp.{name}_proj" for name in ("gate", "up", "down")]


def build(kind, **sizes):
    config = transformers.AutoConfig.for_model(kind, **{**SIZES, **sizes})
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()


def load(folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(info.values())
    return model


@torch.no_grad()
def error(model, reference):
    expected = reference(TOKENS).logits
    return (model(TOKENS).logits - expected).norm() / expected.norm()


@pytest.fixture
def quantize(run):
    def quantize(*arguments):
        status, output, errors = run("quantize", *arguments, "--json")
        assert status == 0, errors
        return json.loads(output)

    return quantize


@pytest.fixture
def source(tmp_path):
    build("llama", tie_word_embeddings=True).save_pretrained(tmp_path / "source")
    return tmp_path / "source"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_the_linear_layers_are_quantised_and_all_else_is_copied(
    source, out, quantize, default_device
):
    (source / "tokenizer_config.json").write_text('{"a": "é"}', encoding="utf-16")
    (source / "merges.txt").write_bytes(b"\r \n")
    (source / "LICENSE.txt").write_text("© é\r\n", encoding="latin-1")
    report = quantize(
        source, out, "--skip", "k_proj", "--shard-gb", 5e-5, "--device", default_device
    )

    assert report["left"] == {f"{ATTENTION[1]}.weight": "skipped"}
    assert sorted([*report["converted"], ATTENTION[1]]) == sorted(ATTENTION + MLP)
    assert {"lm_head", ATTENTION[1]} <= set(stored_config(out)["quantization_config"]["ignore"])
    expected = stored_tensors(source)
    for module in report["converted"]:
        weight = expected[f"{module}.weight"]
        scale = weight.abs().amax(1, keepdim=True) / torch.tensor([448.0])
        expected |= {f"{module}.weight": (weight / scale).to(FP8), f"{module}.weight_scale": scale}
    torch.testing.assert_close(stored_tensors(out), expected, rtol=0, atol=0)
    assert (out / "model.safetensors.index.json").exists()
    assert (out / "tokenizer_config.json").read_bytes() == '{"a": "é"}'.encode()
    assert (out / "merges.txt").read_bytes() == b"\r \n"
    assert (out / "LICENSE.txt").read_bytes() == b"\xa9 \xe9\r\n"


@pytest.mark.parametrize("block", ["tensor", "row", "column", (16, 32), (1, 32)])
@pytest.mark.parametrize("pow2", [False, True])
def test_pieces_give_the_bytes_of_the_whole(monkeypatch, block, pow2):
    monkeypatch.setattr(pieces, "PIECE_ELEMENTS", 1500)
    weight = torch.randn(75, 45).bfloat16()
    found = pieces.quantize_in_pieces("w", weight, block, pow2, torch.device("cpu"))
    whole = fp8kit.quantize(weight, FP8, block=block, pow2=pow2)
    torch.testing.assert_close((found.data, found.scale), (whole.data, whole.scale), rtol=0, atol=0)
    assert pieces.dequantize_in_pieces(found, torch.float32).equal(whole.dequantize())


@pytest.mark.parametrize("recipe", ["blockwise", "tensorwise"])
def test_converting_changes_no_value(source, tmp_path, quantize, recipe):
    first, second, third, wide = (tmp_path / name for name in "abcd")
    quantize(source, first, "--to", "fp8", "--recipe", recipe)
    quantize(first, second)
    quantize(second, third, "--to", "fp8")
    assert snapshot(third) == snapshot(first)

    quantize(second, wide, "--to", "bf16")
    stored = stored_tensors(second)
    for module in ATTENTION + MLP:
        values = stored[f"{module}.weight"].float() * stored.pop(f"{module}.weight_scale")
        stored[f"{module}.weight"] = values.bfloat16()
    torch.testing.assert_close(stored_tensors(wide), stored, rtol=0, atol=0)
    assert stored_config(wide) == stored_config(source) | {"fp8kit_dequantized": True}


def test_static_and_kv_cache_scales_are_carried_over(source, out, run):
    scales = {"weight_scale": 0.5, "input_scale": 0.25, "k_scale": 0.125}
    tensors = {f"{ATTENTION[1]}.{name}": torch.tensor(value) for name, value in scales.items()}
    tensors[f"{ATTENTION[1]}.weight"] = torch.ones(64, 128).to(FP8)
    write_folder(source, stored_tensors(source) | tensors, **stored_config(source))
    (source / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')

    assert "1 KV-cache scales were kept" in run("quantize", source, out)[1]
    assert stored_tensors(out)["model.layers.0.self_attn.k_scale"] == 0.125
    assert stored_config(out)["quantization_config"]["kv_cache_scheme"]["strategy"] == "tensor"
    assert open_checkpoint(out).read_layer(ATTENTION[1]).input_scale == 0.25
    assert not (out / "hf_quant_config.json").exists()


def test_conv1d_is_stored_as_a_linear_layer_and_turned_back(source, out, tmp_path, quantize, run):
    model = build("gpt2")
    # As in the published GPT-2, the names lack the model's prefix.
    write_folder(
        source,
        model.transformer.state_dict(),
        **model.config.to_dict() | {"architectures": ["GPT2LMHeadModel"]},
    )
    assert "Only fp8kit loads" in run("quantize", source, out)[2]
    stored = stored_tensors(out)
    assert stored["h.0.attn.c_attn.weight"].shape == (384, 128)
    assert stored["wpe.weight"].dtype == torch.float32
    quantize(out, tmp_path / "wide", "--to", "bf16")
    assert 0 < error(load(tmp_path / "wide"), model) < 0.1


@pytest.mark.parametrize("stacked", [False, True])
def test_experts_are_quantised_and_their_router_is_not(out, tmp_path, quantize, stacked):
    model = build("qwen3_moe", num_experts=2, num_experts_per_tok=2, moe_intermediate_size=48)
    model.save_pretrained(tmp_path / "moe", save_original_format=not stacked)
    quantize(tmp_path / "moe", out)
    experts = [name.replace("mlp", f"mlp.experts.{index}") for name in MLP for index in (0, 1)]
    assert sorted(open_checkpoint(out).layers) == sorted(ATTENTION + experts)
    quantize(out, tmp_path / "wide", "--to", "bf16")
    assert 0 < error(load(tmp_path / "wide"), model) < 0.1


@pytest.mark.parametrize("to", ["compressed-tensors", "fp8"])
@pytest.mark.parametrize("kind", ["gpt_oss", "granitemoe"])
def test_experts_that_exist_only_as_stacks_stay_so(out, tmp_path, run, kind, to):
    model = build(kind, num_local_experts=2, num_experts_per_tok=2)
    model.save_pretrained(tmp_path / "moe")
    assert "stored in stacks" in run("quantize", tmp_path / "moe", out, "--to", to)[2]
    stacks = [tensor for tensor in stored_tensors(out).values() if tensor.dtype == FP8]
    assert [stack.ndim for stack in stacks].count(3) == 2
    recipe = "blockwise" if to == "fp8" else "rowwise"
    twin = fp8kit.quantize_model(load(tmp_path / "moe"), recipe=recipe)
    assert error(fp8kit.from_pretrained(out, device_map="cpu"), twin) == 0
    run("quantize", out, tmp_path / "wide", "--to", "bf16")
    assert 0 < error(load(tmp_path / "wide"), model) < 0.15


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [
        *[("llama", recipe) for recipe in ("rowwise", "tensorwise", "blockwise", "weight_only")],
        ("mixtral", "rowwise"),  # its experts and router are renamed on loading
        ("gpt_neox", "rowwise"),
    ],
)
def test_plain_transformers_loads_the_output(out, tmp_path, quantize, kind, recipe):
    pytest.importorskip("compressed_tensors")
    model = build(kind, num_local_experts=2)
    model.save_pretrained(tmp_path / "source")
    quantize(
        tmp_path / "source",
        out,
        "--recipe",
        recipe,
        "--skip",
        "o_proj" if kind != "gpt_neox" else "dense",
    )
    loaded = load(out)
    assert not any(type(each).__module__.startswith("fp8kit") for each in loaded.modules())
    assert 0 < error(loaded, model) < 0.15


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_what_the_compressed_tensors_package_writes_is_read(out, preset):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import ModelCompressor, quantization

    model = build("llama", intermediate_size=256)
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith("_scale"):
            parameter.data.uniform_(0.002, 0.004)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(out)
    compressor.update_config(out)
    compressor.decompress_model(model)

    checkpoint = open_checkpoint(out)
    assert sorted(checkpoint.layers) == sorted(ATTENTION + MLP)
    for name in checkpoint.layers:
        layer, theirs = checkpoint.read_layer(name), model.get_submodule(name)
        assert layer.weight.dequantize().equal(theirs.weight)
        assert layer.input_scale == (theirs.input_scale if preset == "FP8" else None)


def test_a_full_disk_leaves_the_source_and_the_earlier_output(source, out, tmp_path, quantize, run):
    quantize(source, out, "--recipe", "tensorwise")
    before, limits = snapshot(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, limits[1]))
    try:
        status, _, errors = run("quantize", source, out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (status, f"{out}: File too large." in errors) == (1, True)
    assert snapshot(tmp_path) == before
    assert sorted(tmp_path.iterdir()) == [out, source]


def test_remote_code_runs_only_on_request(source, out, run, monkeypatch, tmp_path):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.setattr("sys.path", [*sys.path])
    (source / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class OwnConfig(LlamaConfig): model_type = 'own'\n"
        "class Own(LlamaForCausalLM): config_class = OwnConfig\n"
    )
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.Own"}
    changes = {"model_type": "own", "architectures": ["Own"], "auto_map": classes}
    (source / "config.json").write_text(json.dumps(stored_config(source) | changes))
    assert "--trust-remote-code" in run("quantize", source, out)[2]
    assert not (tmp_path / "code").exists()
    assert "7 weights converted" in run("quantize", source, out, "--trust-remote-code")[1]
    assert (out / "own.py").exists()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"intermediate_size": 64}, "down_proj.weight must have shape (128, 64)"),
        ({"vocab_size": 100}, "embed_tokens.weight must have shape (100, 128)"),
        ({"num_hidden_layers": 1}, "no layer for model.layers.1."),
        ({"num_hidden_layers": 3}, "needs model.layers.2."),
        ({"tie_word_embeddings": False}, "needs lm_head.weight"),
        ({"attention_bias": False}, "k_proj no bias"),
        ({"mlp_bias": True}, "needs model.layers.0.mlp.gate_proj.bias"),
        ({"hidden_act": "SiLU"}, "its hidden_act is 'SiLU'"),
        ({"hidden_size": "128"}, "hidden_size"),
    ],
    ids=str,
)
def test_a_config_that_does_not_fit_is_named(out, tmp_path, run, quantize, changes, cause):
    source, good = tmp_path / "source", tmp_path / "good"
    sizes = {"num_hidden_layers": 2, "attention_bias": True, "tie_word_embeddings": True}
    for folder in (source, good):
        build("llama", **sizes).save_pretrained(folder)
    quantize(source, out)
    save_file({"input_ids": TOKENS}, inputs := tmp_path / "inputs.safetensors")
    for folder in (source, out):
        (folder / "config.json").write_text(json.dumps(stored_config(folder) | changes))
    for arguments in [
        ("quantize", source, tmp_path / "new"),
        ("quantize", out, tmp_path / "new", "--to", "bf16"),
        ("verify", source, "--recipe", "rowwise", "--inputs", inputs),
        ("verify", good, out, "--inputs", inputs),
    ]:
        status, _, errors = run(*arguments)
        assert (status, cause in errors, "config.json" in errors) == (1, True, True), errors
    assert not (tmp_path / "new").exists()


def test_layers_for_multi_token_prediction_are_no_contradiction(out, tmp_path, quantize):
    build("llama", num_hidden_layers=2).save_pretrained(source := tmp_path / "source")
    changes = {"num_hidden_layers": 1, "num_nextn_predict_layers": 1}
    (source / "config.json").write_text(json.dumps(stored_config(source) | changes))
    assert "does not use it" in quantize(source, out)["left"]["model.layers.1.mlp.up_proj.weight"]


def test_a_bare_model_may_name_a_class_with_a_head(out, tmp_path, quantize):
    """As all-mpnet-base-v2 does."""
    model = build("llama")
    config = model.config.to_dict() | {"architectures": ["LlamaForCausalLM"]}
    source = write_folder(tmp_path / "bare", model.model.state_dict(), **config)
    assert len(quantize(source, out)["converted"]) == 7


@pytest.mark.parametrize("dequantised", ["after the merge", "before it", "by the command"])
def test_a_merged_adapter_survives(source, out, tmp_path, quantize, dequantised):
    peft = pytest.importorskip("peft")
    model = fp8kit.quantize_model(load(source))
    if dequantised == "before it":
        fp8kit.dequantize_model(model)
    elif dequantised == "by the command":
        quantize(source, out)
        quantize(out, tmp_path / "wide", "--to", "bf16")
        model = load(tmp_path / "wide")
    before = model.get_submodule(MLP[0]).weight.detach().clone()
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["gate_proj"]))
    torch.nn.init.normal_(model.get_submodule(MLP[0]).lora_B.default.weight, std=0.003)
    if dequantised == "after the merge":
        merged = fp8kit.dequantize_model(fp8kit.merge_adapters(adapted))
    else:
        merged = adapted.merge_and_unload()
    change = merged.get_submodule(MLP[0]).weight.detach() - before
    merged.save_pretrained(tmp_path / "merged")

    quantize(tmp_path / "merged", out)
    stored = stored_tensors(out)
    after = stored[f"{MLP[0]}.weight"].float() * stored[f"{MLP[0]}.weight_scale"]
    assert 0.9 < ((after - before) * change).sum() / change.square().sum() < 1.1


def test_unchanged_weights_come_back_from_bf16_to_their_codes(source, out, tmp_path, quantize):
    quantize(source, out)
    quantize(out, tmp_path / "wide", "--to", "bf16")
    quantize(tmp_path / "wide", tmp_path / "again")
    first, again = stored_tensors(out), stored_tensors(tmp_path / "again")
    for module in ATTENTION + MLP:
        assert again[f"{module}.weight"].float().equal(first[f"{module}.weight"].float())
    assert "fp8kit_dequantized" not in stored_config(tmp_path / "again")


FORGED = "x\x1b[2J\x9b\r\u202e\nPassed."


def test_names_from_a_file_reach_the_terminal_as_text(source, out, tmp_path, run):
    tensors = stored_tensors(source) | {f"{FORGED}.weight": torch.ones(2, 2)}
    write_folder(source, tensors, **stored_config(source))
    (source / FORGED).write_text("left behind")
    status, *printed = run("quantize", source, out)
    write_folder(source, tensors | {f"{FORGED}.weight_scale": torch.ones(2)}, **stored_config(out))
    refused, *more = run("quantize", source, tmp_path / "new")
    text = "".join([*printed, *more]).partition("Wrote")[2]
    assert (status, refused, text.count(r"x\x1b[2J\x9b")) == (0, 1, 3)
    assert not any(each in text for each in ("\x1b", "\x9b", "\u202e", "\nPassed"))


def test_a_bad_request_is_refused_and_changes_nothing(source, out, tmp_path, quantize, run):
    quantize(source, out)
    tensors = stored_tensors(source)
    tensors[f"{MLP[0]}.weight"][3, 3] = math.nan
    broken = write_folder(tmp_path / "broken", tensors, **stored_config(source))
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "mine.txt").write_text("mine")
    before = snapshot(tmp_path)
    for arguments, message in [
        ((source, source), "must not be the source"),
        ((source, tmp_path), "must not be the source"),
        ((out, source), "not quantised, which would be lost"),
        ((source, tmp_path / "notes"), "holds other files"),
        ((source, tmp_path / "notes" / "mine.txt"), "is a file"),
        ((tmp_path / "absent", out), "does not exist"),
        ((source, out, "--to", "gguf"), "gguf"),
        ((source, out, "--to", "bf16"), "no FP8 layer"),
        ((source, out, "--recipe", "best"), "best"),
        ((source, out, "--to", "fp8", "--recipe", "rowwise"), "per tensor or in blocks"),
        ((source, out, "--skip", "layers"), "no linear layer"),
        ((source, out, "--shard-gb", 0), "positive"),
        ((out, tmp_path / "new", "--recipe", "blockwise"), "FP8 already"),
        ((out, tmp_path / "new", "--to", "fp8"), "per tensor or in blocks"),
        ((broken, out), f"{MLP[0]}.weight must be finite"),
    ]:
        status, _, errors = run("quantize", *arguments)
        assert (status, message in errors) == (1, True), errors
    assert snapshot(tmp_path) == before
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("name", ["model.onnx", "model.safetensors", "model.GGUF"])
def test_a_folder_is_not_written_under_a_files_name(run, quantize, tmp_path, name):
    build("llama").save_pretrained(source := tmp_path / "source")
    status, _, errors = run("quantize", source, out := tmp_path / name)
    assert (status, out.exists()) == (1, False)
    assert "must be a folder" in errors
    out.mkdir()
    assert quantize(source, out)["converted"]
