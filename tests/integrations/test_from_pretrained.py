import copy
import cProfile
import json
import pstats
from pathlib import Path

import pytest
import torch
import transformers

import fp8kit
from fp8kit import from_pretrained
from fp8kit.check.oracles import oracle
from tests.support import E4M3, E4M3FNUZ, INF, NAN, assert_close, assert_same
from tests.support.pretrained import (
    FORMS,
    LAYERS,
    TOKENS,
    Form,
    Written,
    arguments,
    assert_same_weights,
    build,
    compressed,
    fp8,
    fp8_keys,
    logits,
    modelopt,
    places,
    pretend_to_be_gfx942,
    random_layer,
    weight_at,
    word_tokenizer,
)

UP = "model.layers.0.mlp.up_proj"
EXPERTS = "model.layers.0.mlp.experts"


def assert_layer_follows(form, written, model, twin):
    """Its input is rounded as the convention says."""
    x = torch.randn(5, twin.config.hidden_size)
    if form.inputs == "static":
        scale = written.tensors[f"{UP}.{form.input_name}"]
        rounded = oracle.nearest_values(x / scale, E4M3) * scale.double()
    else:
        rounded = oracle.quantized_values(x, E4M3, *form.inputs) if form.inputs else x
    expected = oracle.product(rounded, weight_at(twin, f"{UP}.weight"))
    assert_close(model.get_submodule(UP)(x), expected, 1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_each_convention_loads_exactly(tmp_path, form):
    written = Written(tmp_path, form=form, shards=1 + 2 * ("static" in form))
    model, twin = from_pretrained(written.folder), written.twin()
    assert type(model) is transformers.LlamaForCausalLM
    assert len(fp8_keys(model)) == 7
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same_weights(model, twin)
    assert_layer_follows(FORMS[form], written, model, twin)
    assert_close(logits(model), logits(twin), 0.15 if FORMS[form].inputs else 1e-5)


@pytest.mark.parametrize(
    "form",
    [
        Form(fp8("dynamic", weight_block_size=[128, 128]), (128, 128), None, "weight_scale_inv"),
        Form(modelopt("FP8_PB_WO"), (128, 128), None, store=lambda grid: grid[:, None, :, None]),
    ],
    ids=["fp8", "modelopt"],
)
def test_blocks_at_the_edges_are_short(tmp_path, form):
    written = Written(tmp_path, "ragged", form)
    assert_same_weights(from_pretrained(written.folder), written.twin())


@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("mixtral", "fp8-static"),
        ("mixtral", "compressed-weights"),
        ("qwen3_moe", "fp8-block"),
        ("qwen3_moe", "quark-row"),
    ],
)
def test_experts_are_stacked_without_loss(tmp_path, name, form):
    written = Written(tmp_path, name, form, shards=2)
    model, twin = from_pretrained(written.folder), written.twin()
    assert {f"{EXPERTS}.gate_up_proj_data", f"{EXPERTS}.down_proj_data"} < set(fp8_keys(model))
    assert_same_weights(model, twin)
    assert_close(logits(model), logits(twin), 0.15 if FORMS[form].inputs else 1e-5)


def test_each_expert_keeps_its_input_scale(tmp_path):
    written = Written(tmp_path, "mixtral", "fp8-static")
    experts = from_pretrained(written.folder).get_submodule(EXPERTS)
    key = "model.layers.0.block_sparse_moe.experts.{}.w{}.input_scale".format
    gate, down, up = (torch.stack([written.tensors[key(e, w)] for e in range(3)]) for w in "123")
    assert_same(experts.gate_up_proj_input_scale, torch.maximum(gate, up))
    assert_same(experts.down_proj_input_scale, down)


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_experts_may_be_stacked_on_disk(tmp_path, name):
    written = Written(tmp_path, name, "fp8-block", layers="self_attn.*_proj.weight")
    twin = written.twin()
    written.tensors = {k: t for k, t in written.tensors.items() if "_moe.experts." not in k}
    for key in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
        stack = twin.get_parameter(key).data
        layers = [random_layer("x", stack.shape[1:], written.form) for _ in stack]
        stack.copy_(torch.stack([values for _, values in layers]))
        for suffix in ("", "_scale_inv"):
            written.tensors[key + suffix] = torch.stack([t["x.weight" + suffix] for t, _ in layers])
    model = from_pretrained(written.write())
    assert f"{EXPERTS}.down_proj_data" in fp8_keys(model)
    assert_same_weights(model, twin)


@pytest.mark.parametrize("form", ["fp8-static", "compressed-weights"])
def test_a_fused_layer_is_split_without_loss(tmp_path, form):
    form = FORMS[form]
    if form.inputs is None:  # so that the cuts, at rows 32 and 64, fall inside blocks
        form = Form(compressed(arguments("block", block_structure=[24, 16]), None), (24, 16), None)
    written = Written(tmp_path, "nomic", form, layers="Wqkv.weight")
    model = from_pretrained(written.folder)
    assert [key.split(".")[-2] for key in fp8_keys(model)] == ["q_proj", "k_proj", "v_proj"]
    assert_same_weights(model, written.twin())


@pytest.mark.parametrize("name", ["bert", "whisper"])
def test_the_class_is_the_one_that_the_config_names(tmp_path, name):
    written = Written(tmp_path, name, "compressed-weights")
    model, twin = from_pretrained(written.folder), written.twin()
    assert type(model) is type(twin)
    assert_same_weights(model, twin)
    audio = {"input_features": torch.randn(2, 4, 16), "decoder_input_ids": TOKENS}
    inputs = audio if name == "whisper" else {"input_ids": TOKENS}
    assert_close(model(**inputs).logits.detach(), twin(**inputs).logits.detach(), 1e-5)


def test_another_class_and_config_may_be_asked_for(tmp_path):
    written = Written(tmp_path)
    auto = transformers.AutoModelForSequenceClassification
    model, info = from_pretrained(
        written.folder, model_class=auto, num_labels=5, output_loading_info=True
    )
    assert set(info["missing_keys"]) == {"score.weight"}
    assert model.score.out_features == 5
    assert_same_weights(model.model, written.twin().model)
    config = transformers.AutoConfig.from_pretrained(written.folder, rms_norm_eps=0.5)
    base = from_pretrained(written.folder, model_class=transformers.LlamaModel, config=config)
    assert base.norm.variance_epsilon == 0.5
    assert_same_weights(base, written.twin().model)


@pytest.mark.parametrize(("name", "dtype"), [("mixtral", torch.bfloat16), ("t5", torch.float16)])
def test_dtype_reaches_all_but_codes_and_scales(tmp_path, name, dtype):
    written = Written(tmp_path, name, "fp8-static")
    model = from_pretrained(written.folder, dtype=dtype, device_map="cpu")
    assert model.dtype == dtype
    for key, tensor in model.state_dict(keep_vars=True).items():
        if tensor.dtype == torch.uint8:  # a recipe
            continue
        kept = {"data": E4M3, "scale": torch.float32}.get(key.rpartition("_")[2])
        assert tensor.dtype == (kept or dtype), key
        assert tensor.requires_grad == (kept is None), key


def test_a_weight_without_an_fp8_layer_is_dequantised_with_a_warning(tmp_path):
    written = Written(tmp_path, "mixtral", layers=rf"{LAYERS}|gate\.weight|embed_tokens")
    with pytest.warns(UserWarning, match=r"no FP8 layer for model.embed_tokens.weight, .*mlp.gate"):
        model = from_pretrained(written.folder)
    assert_same_weights(model, written.twin())


@pytest.mark.parametrize(("name", "form"), [("llama", "fp8-static"), ("mixtral", "fp8-block")])
def test_weights_move_to_the_encoding_of_gfx942(tmp_path, monkeypatch, name, form):
    pretend_to_be_gfx942(monkeypatch)
    written = Written(tmp_path, name, form)
    model, twin = from_pretrained(written.folder, device_map="cpu"), written.twin()
    assert {model.get_parameter(key).dtype for key in fp8_keys(model)} == {E4M3FNUZ}
    assert_same_weights(model, twin)
    if name == "llama":
        assert model.get_submodule(UP).input_scale == 2 * written.tensors[f"{UP}.input_scale"]


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_offloading_to_disk_changes_nothing(tmp_path, monkeypatch, offload_buffers):
    pretend_to_be_gfx942(monkeypatch)
    folder = Written(tmp_path, "mixtral", "fp8-static").folder
    options = {"offload_folder": tmp_path / "disk", "offload_buffers": offload_buffers}
    model = from_pretrained(folder, device_map=places("disk", "cpu"), **options)
    assert model.get_submodule(EXPERTS).down_proj_data.is_meta
    assert_same(logits(model), logits(from_pretrained(folder, device_map="cpu")))


def test_an_automatic_map_counts_a_byte_for_each_code(tmp_path):
    folder = Written(tmp_path, "wide").folder
    size = (folder / "model.safetensors").stat().st_size
    model = from_pretrained(folder, device_map="auto", max_memory={"cpu": int(2.2 * size)})
    assert {each.device.type for each in model.parameters()} == {"cpu"}


@pytest.mark.gpu
@pytest.mark.parametrize("place", [0, "cpu", "disk"])
@pytest.mark.parametrize("form", ["fp8-static", "fp8-block", "compressed-row"])
def test_a_model_runs_on_the_gpu_whole_or_offloaded(tmp_path, place, form):
    written = Written(tmp_path, "mixtral", form)
    model = from_pretrained(
        written.folder, device_map=places(place, 0), offload_folder=tmp_path / "disk"
    )
    assert model.get_submodule(EXPERTS).down_proj_data.dtype == fp8kit.fp8_dtype("cuda")
    assert_close(logits(model), logits(written.twin()), 0.15)
    assert model.generate(TOKENS.cuda(), min_new_tokens=2, max_new_tokens=2).shape == (2, 14)


def test_generate_and_pipeline_give_the_float_models_tokens(tmp_path):
    written, tokenizer = Written(tmp_path, form="compressed-weights"), word_tokenizer()
    settings = json.dumps({"max_new_tokens": 4, "min_new_tokens": 4, "do_sample": False})
    (written.folder / "generation_config.json").write_text(settings)
    model = from_pretrained(written.folder)
    prompt = torch.tensor([[5, 9]])
    expected = written.twin().generate(prompt, min_new_tokens=4, max_new_tokens=4)
    assert_same(model.generate(prompt), expected)
    generate = transformers.pipeline("text-generation", model, tokenizer=tokenizer, device="cpu")
    (result,) = generate("w5 w9", max_new_tokens=4, do_sample=False, return_tensors=True)
    assert result["generated_token_ids"] == expected[0].tolist()


def test_a_hub_name_is_found_in_the_cache(tmp_path):
    written, commit = Written(tmp_path, shards=2), "a" * 40
    snapshot = tmp_path / "cache" / "models--someone--tiny" / "snapshots" / commit
    snapshot.parent.mkdir(parents=True)
    written.folder.rename(snapshot)
    options = {"cache_dir": tmp_path / "cache", "revision": commit, "local_files_only": True}
    model = from_pretrained("someone/tiny", **options)
    assert model.name_or_path == model.config.name_or_path == "someone/tiny"
    assert_same_weights(model, written.twin())


def test_a_config_that_transformers_reads_as_another_type_gets_that_types_class(tmp_path):
    written = Written(tmp_path, "mistral")
    written.config["layer_types"] = ["full_attention"]
    assert type(from_pretrained(written.write())) is transformers.MinistralForCausalLM


def test_a_loaded_model_can_be_copied_and_pickled(tmp_path):
    model = from_pretrained(Written(tmp_path).folder)
    torch.save(model, tmp_path / "model.pt")
    for each in (copy.deepcopy(model), torch.load(tmp_path / "model.pt", weights_only=False)):
        assert_same(logits(each), logits(model))


def test_plain_transformers_keeps_its_own_quantisers(tmp_path):
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    written = Written(tmp_path)
    from_pretrained(written.folder)
    ours = [name for name, each in AUTO_QUANTIZER_MAPPING.items() if "fp8kit" in each.__module__]
    assert ours == ["fp8kit"]
    assert not fp8_keys(written.twin())


# Bad input


@pytest.mark.parametrize(
    ("key", "tensor", "message"),
    [
        (f"{UP}.weight_scale", None, f"{UP} is missing its scale"),
        (f"{UP}.input_scale", None, f"{UP} is missing its scale"),
        (f"{UP}.weight_scale", torch.tensor(NAN), f"{UP}.weight_scale must hold positive"),
        (f"{UP}.input_scale", torch.tensor(INF), f"{UP}.input_scale must hold positive"),
        (f"{UP}.weight_scale", torch.ones(24, 1), f"{UP}.weight_scale must have shape"),
        (f"{UP}.weight", torch.ones(24, 32), f"{UP}.*_scale would go unused"),
        (f"{UP}.weight", torch.ones(32, 24).to(E4M3), rf"{UP}.weight must have shape \(24, 32\)"),
        ("model.embed_tokens.weight", torch.ones(96, 32).char(), "embed_tokens.weight .*int8"),
        ("model.norm.weight", None, "lacks model.norm.weight"),
    ],
)
def test_a_bad_tensor_is_named(tmp_path, key, tensor, message):
    written = Written(tmp_path, form="fp8-static")
    del written.tensors[key]
    if tensor is not None:
        written.tensors[key] = tensor
    with pytest.raises(ValueError, match=message):
        from_pretrained(written.write())


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("experts.1.w3.", "gate_up_proj do not fit together"),
        ("experts.1.w2.", r"down_proj must have shape \(3, 32, 24\)"),
        (".w3.", r"gate_up_proj"),
    ],
)
def test_a_missing_expert_is_named(tmp_path, lost, message):
    written = Written(tmp_path, "mixtral")
    written.tensors = {key: each for key, each in written.tensors.items() if lost not in key}
    with pytest.raises(ValueError, match=f"{EXPERTS}.{message}"):
        from_pretrained(written.write())


def test_a_layer_that_the_model_lacks_is_an_error_unless_its_class_ignores_it(
    tmp_path, monkeypatch
):
    written = Written(tmp_path)
    written.tensors.update(random_layer("mtp.proj", (8, 8), written.form)[0])
    with pytest.raises(ValueError, match=r"mtp\.proj and its scales would go unused"):
        from_pretrained(written.write())
    model_class = transformers.LlamaForCausalLM
    monkeypatch.setattr(model_class, "_keys_to_ignore_on_load_unexpected", ["^mtp"])
    assert_same_weights(from_pretrained(written.folder), written.twin())


def test_what_is_not_fp8_is_refused(tmp_path):
    written = Written(tmp_path)
    with pytest.raises(ValueError, match=r"no FP8 weights.*quantize_model"):
        from_pretrained(tmp_path / "float")
    for name in ("quantization_config", "tp_plan", "variant"):
        with pytest.raises(ValueError, match=f"does not take {name}"):
            from_pretrained(written.folder, **{name: "x"})
    written.config["quantization_config"] = {"quant_method": "awq", "bits": 4}
    with pytest.raises(ValueError, match="awq"):
        from_pretrained(written.write())


def test_a_damaged_or_missing_shard_is_named(tmp_path):
    folder = Written(tmp_path, shards=2).folder
    shard = folder / "model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{shard.name} is truncated"):
        from_pretrained(folder)
    shard.unlink()
    with pytest.raises(ValueError, match=f"{shard.name} is missing"):
        from_pretrained(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_configs_may_be_saved_by_any_editor(tmp_path, encoding):
    written = Written(tmp_path, shards=2)
    (written.folder / "generation_config.json").write_text('{"max_new_tokens": 7}')
    for path in written.folder.glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=1).replace("\n", "\r\n\r\n")
        path.write_bytes(text.encode(encoding))
    model = from_pretrained(written.folder)
    assert model.generation_config.max_new_tokens == 7
    assert_same_weights(model, written.twin())


def test_a_pickle_is_read_only_on_request(tmp_path):
    written = Written(tmp_path)
    (written.folder / "model.safetensors").unlink()
    torch.save(written.tensors, written.folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="allow_pickle=True"):
        from_pretrained(written.folder)
    assert_same_weights(from_pretrained(written.folder, allow_pickle=True), written.twin())


OWN_CODE = """
import transformers
class OwnConfig(transformers.LlamaConfig):
    model_type = "own"
class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_models_own_code_runs_only_on_request(tmp_path, monkeypatch):
    modules = tmp_path / "modules"
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(modules))
    monkeypatch.syspath_prepend(modules)
    written = Written(tmp_path)
    (written.folder / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    written.config.update(auto_map=classes, architectures=["OwnModel"])
    for model_type in ("llama", "own"):
        written.config["model_type"] = model_type
        with pytest.raises(ValueError, match="trust_remote_code=True"):
            from_pretrained(written.write())
    assert not list(modules.rglob("own.py"))
    model = from_pretrained(written.folder, trust_remote_code=True)
    fp8kit.save_pretrained(model, tmp_path / "again")
    again = from_pretrained(tmp_path / "again", trust_remote_code=True)
    assert type(again).__name__ == "OwnModel"
    assert_same_weights(again, written.twin())


def test_ten_times_the_layers_take_ten_times_the_work(tmp_path):
    def calls(layers):
        fp8kit.save_pretrained(
            fp8kit.quantize_model(build("llama", num_hidden_layers=layers)), tmp_path
        )
        with cProfile.Profile() as profile:
            from_pretrained(tmp_path, device_map="cpu")
        stats = pstats.Stats(profile).stats.items()
        return sum(count for (file, *_), (count, *_) in stats if "fp8kit" in Path(file).parts)

    assert calls(40) < 11 * calls(4)


def test_a_config_that_cannot_be_built_is_named(tmp_path):
    written = Written(tmp_path)
    written.config["hidden_act"] = "SiLU"
    with pytest.raises(ValueError, match=r"config\.json.*hidden_act is 'SiLU'"):
        from_pretrained(written.write())
