import copy
import json

import accelerate
import pytest
import torch
import transformers

from fp8kit import Recipe, dequantize_model, from_pretrained, quantize_model, save_pretrained
from fp8kit.checkpoints.shard import ShardWriter
from tests.support import E4M3, E4M3FNUZ, E5M2, RECIPES, assert_close, assert_same
from tests.support.pretrained import (
    Written,
    build,
    fp8_keys,
    logits,
    places,
    pretend_to_be_gfx942,
    stored_tensors,
    weight_at,
    word_tokenizer,
)

SMALL_BLOCKS = Recipe((16, 16), (1, 16))
pytestmark = pytest.mark.filterwarnings("ignore:Plain transformers does not load")


def assert_same_tensors(found, expected):
    """By value, because FNUZ has no -0."""
    assert found.keys() == expected.keys()
    for key, tensor in found.items():
        assert (tensor.dtype == E4M3) == (expected[key].dtype == E4M3)
        assert_same(tensor.float().squeeze(), expected[key].float().squeeze())


def files_of(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize(
    ("name", "recipe", "convention", "dtype"),
    [
        *[("mixtral", recipe, "compressed-tensors", E4M3) for recipe in RECIPES],
        ("mixtral", "tensorwise", "fp8", E4M3FNUZ),
        ("qwen3_moe", SMALL_BLOCKS, "fp8", E4M3FNUZ),
        ("llama", "rowwise", "compressed-tensors", E4M3FNUZ),
        ("bert", "rowwise", "compressed-tensors", E4M3),
        ("nomic", "tensorwise", "compressed-tensors", E4M3),
    ],
    ids=str,
)
def test_save_load_save_changes_no_value(tmp_path, name, recipe, convention, dtype):
    twin = build(name)
    model = quantize_model(copy.deepcopy(twin), recipe=recipe, dtype=dtype)
    save_pretrained(model, tmp_path / "first", convention=convention)
    loaded = from_pretrained(tmp_path / "first", device_map="cpu")
    save_pretrained(loaded, tmp_path / "second", convention=convention)

    assert fp8_keys(loaded) == fp8_keys(model)
    for key in twin.state_dict():
        assert_same(weight_at(loaded, key), weight_at(model, key))
    assert_same(logits(loaded), logits(model))
    assert files_of(tmp_path / "second") == files_of(tmp_path / "first")
    assert config_of(tmp_path / "first")["quantization_config"]["quant_method"] == convention
    assert {each.dtype for each in stored_tensors(tmp_path / "first").values()} == {
        E4M3,
        torch.float32,
    }


@pytest.mark.parametrize(
    ("name", "form", "convention"),
    [
        ("llama", "quark-static", "fp8"),
        ("llama", "modelopt-row", "compressed-tensors"),
        ("mixtral", "fp8-dynamic", "compressed-tensors"),
        ("qwen3_moe", "fp8-block", "fp8"),
    ],
)
def test_a_checkpoint_comes_back_from_gfx942_as_it_was(
    tmp_path, monkeypatch, name, form, convention
):
    pretend_to_be_gfx942(monkeypatch)
    written = Written(tmp_path, name, form)
    model = from_pretrained(written.folder, device_map="cpu")
    assert model.get_parameter(fp8_keys(model)[0]).dtype == E4M3FNUZ
    save_pretrained(model, tmp_path / "out", convention=convention, max_shard_bytes=10_000)
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1
    assert_same_tensors(stored_tensors(tmp_path / "out"), written.tensors)


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_an_offloaded_model_is_saved_whole(tmp_path, offload_buffers):
    written = Written(tmp_path, "mixtral")
    options = {"offload_folder": tmp_path / "disk", "offload_buffers": offload_buffers}
    model = from_pretrained(written.folder, device_map=places("disk", "cpu"), **options)
    save_pretrained(model, tmp_path / "out")
    assert_same_tensors(stored_tensors(tmp_path / "out"), written.tensors)
    assert model.get_parameter(fp8_keys(model)[0]).is_meta


def test_a_tied_head_may_be_offloaded(tmp_path):
    written = Written(tmp_path, form="compressed-weights")
    options = {"device_map": places("cpu", "disk"), "offload_folder": tmp_path / "disk"}
    model = from_pretrained(written.folder, **options)
    assert_close(logits(model), logits(written.twin()), 1e-5)
    save_pretrained(model, tmp_path / "out")
    assert_same_tensors(stored_tensors(tmp_path / "out"), written.tensors)


def test_a_model_offloaded_to_main_memory_runs_and_is_saved(tmp_path):
    written = Written(tmp_path, "mixtral")
    model = from_pretrained(written.folder, device_map="cpu")
    expected = logits(model)
    assert_same(logits(accelerate.cpu_offload(model, "cpu")), expected)
    save_pretrained(model, tmp_path / "out")
    assert_same_tensors(stored_tensors(tmp_path / "out"), written.tensors)


@pytest.mark.gpu
@pytest.mark.parametrize("place", [0, "cpu"])
def test_a_model_on_the_gpu_is_saved_as_it_was_loaded(tmp_path, place):
    written = Written(tmp_path, "mixtral", "fp8-block")
    model = from_pretrained(written.folder, device_map=places(place, 0))
    save_pretrained(model, tmp_path / "out", convention="fp8")
    assert_same_tensors(stored_tensors(tmp_path / "out"), written.tensors)


def test_gpt2_comes_back_with_its_fp8_head_and_a_warning(tmp_path):
    model = quantize_model(build("gpt2"), convert_head=True)
    with pytest.warns(UserWarning, match="Only fp8kit loads"):
        save_pretrained(model, tmp_path)
    loaded = from_pretrained(tmp_path, device_map="cpu")
    loaded.tie_weights()
    assert "lm_head.weight_data" in fp8_keys(loaded)
    assert_same(logits(loaded), logits(model))
    other = build("gpt2")
    assert other.lm_head.weight is other.transformer.wte.weight


@pytest.mark.parametrize(
    ("name", "recipe", "convention"),
    [
        *[("gpt_oss", recipe, "compressed-tensors") for recipe in RECIPES],
        ("gpt_oss", SMALL_BLOCKS, "fp8"),
        ("gpt_oss", Recipe((1, 8), (1, 8)), "compressed-tensors"),
        *[("granitemoe", recipe, "compressed-tensors") for recipe in ("rowwise", "tensorwise")],
    ],
    ids=str,
)
def test_experts_with_no_layers_of_their_own_on_disk_stay_stacked(
    tmp_path, name, recipe, convention
):
    model = quantize_model(build(name), recipe=recipe)
    with pytest.warns(UserWarning, match="stored in stacks"):
        save_pretrained(model, tmp_path, convention=convention)
    stacks = [each for each in stored_tensors(tmp_path).values() if each.dtype == E4M3]
    assert [stack.ndim for stack in stacks].count(3) == 2 * model.config.num_hidden_layers
    assert_same(logits(from_pretrained(tmp_path, device_map="cpu")), logits(model))


def test_a_limit_on_the_inputs_is_saved(tmp_path):
    model = quantize_model(build("llama"), recipe=Recipe(amax_limit=0.5, pow2=True))
    save_pretrained(model, tmp_path)
    assert_same(logits(from_pretrained(tmp_path, device_map="cpu")), logits(model))


def test_layers_may_differ_in_recipe_or_stay_float(tmp_path):
    model = build("mixtral")
    quantize_model(model, recipe="weight_only", skip=["q_proj", "k_proj", "experts"])
    quantize_model(model, recipe=SMALL_BLOCKS, skip=["k_proj", "experts"])
    save_pretrained(model, tmp_path)
    loaded = from_pretrained(tmp_path, device_map="cpu")
    assert len(fp8_keys(loaded)) == 3
    assert_same(logits(loaded), logits(model))


def test_kv_cache_scales_are_reported_and_kept(tmp_path):
    written, attention = Written(tmp_path, form="modelopt-static"), "model.layers.0.self_attn"
    scales = {"k": torch.tensor(0.25), "v": torch.tensor(0.75)}
    written.tensors |= {f"{attention}.{k}_proj.{k}_scale": each for k, each in scales.items()}
    with pytest.warns(UserWarning, match=f"{attention}.k_proj.k_scale.*KV-cache scales are kept"):
        model = from_pretrained(written.write())
    save_pretrained(model, tmp_path / "out")
    stored = stored_tensors(tmp_path / "out")
    assert {k: stored[f"{attention}.{k}_scale"] for k in scales} == scales


def test_the_tokenizer_and_configs_travel(tmp_path, monkeypatch):
    written, tokenizer = Written(tmp_path), word_tokenizer()
    for folder in (written.folder, tmp_path / "float"):
        tokenizer.save_pretrained(folder)
    loaded = from_pretrained(written.folder)
    loaded.generation_config.max_new_tokens = 9
    save_pretrained(loaded, written.folder)  # over its own source
    assert from_pretrained(written.folder).generation_config.max_new_tokens == 9
    save_pretrained(loaded, tmp_path / "loaded")
    save_pretrained(quantize_model(written.twin()), tmp_path / "converted")
    save_pretrained(quantize_model(build("llama")), tmp_path / "given", tokenizer=tokenizer)
    for name in ("fp8", "loaded", "converted", "given"):
        found = transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / name)
        assert found.encode("w5 w9") == [5, 9]
    monkeypatch.chdir(written.folder)  # a model from nowhere takes nothing from here
    save_pretrained(quantize_model(build("llama")), tmp_path / "bare")
    assert not (tmp_path / "bare" / "tokenizer.json").exists()


def test_a_folder_with_an_adapter_is_refused(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="holds an adapter"):
        save_pretrained(quantize_model(build("llama")), tmp_path)
    assert files_of(tmp_path) == {"adapter_config.json": b"{}"}


def test_a_failure_leaves_the_earlier_output(tmp_path, monkeypatch):
    def fill_the_disk(*_, **__):
        raise OSError("No space left on device")

    save_pretrained(quantize_model(build("llama")), tmp_path / "out")
    before = files_of(tmp_path / "out")
    model = quantize_model(build("llama"))
    with pytest.raises(ValueError, match="fp8 convention holds only"):
        save_pretrained(model, tmp_path / "out", convention="fp8")
    monkeypatch.setattr(ShardWriter, "save", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        save_pretrained(model, tmp_path / "out")
    assert files_of(tmp_path / "out") == before
    assert [path.name for path in tmp_path.iterdir()] == ["out"]


@pytest.mark.parametrize(
    ("make", "options", "error", "message"),
    [
        (lambda: build("llama"), {}, ValueError, "quantize_model first"),
        (lambda: quantize_model(torch.nn.Linear(4, 4)), {}, TypeError, "transformers model"),
        (lambda: quantize_model(build("llama"), dtype=E5M2), {}, ValueError, "hold E4M3"),
        (lambda: quantize_model(build("llama")), {"convention": None}, ValueError, "convention"),
        (lambda: quantize_model(build("llama")), {"tokenizer": "gpt2"}, TypeError, "tokenizer"),
    ],
)
def test_what_cannot_be_saved_is_refused(tmp_path, make, options, error, message):
    with pytest.raises(error, match=message):
        save_pretrained(make(), tmp_path / "out", **options)
    assert not list(tmp_path.iterdir())


def test_transformers_own_save_raises_unless_it_saves_only_adapters(tmp_path):
    peft = pytest.importorskip("peft")
    model = from_pretrained(Written(tmp_path).folder)
    for each in (model, model.model):
        with pytest.raises(RuntimeError, match=r"fp8kit\.save_pretrained"):
            each.save_pretrained(tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))

    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    transformers.trainer_utils.validate_quantization_for_training(model)
    with pytest.raises(ValueError, match="q_proj has an adapter"):
        save_pretrained(model, tmp_path / "out")
    model.save_pretrained(tmp_path / "out")
    assert [key.split(".")[-2] for key in stored_tensors(tmp_path / "out")] == ["lora_A", "lora_B"]


def test_an_adapter_beside_the_weights_is_loaded(tmp_path):
    peft = pytest.importorskip("peft")
    folder = Written(tmp_path).folder
    model = from_pretrained(folder, device_map="cpu")
    without = logits(model)
    model.add_adapter(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    model.save_pretrained(folder)
    found = logits(from_pretrained(folder, device_map="cpu"))
    assert_same(found, logits(model))
    assert not found.equal(without)


def test_a_dequantised_model_is_an_ordinary_one_again(tmp_path):
    written = Written(tmp_path, "mixtral")
    model = dequantize_model(from_pretrained(written.folder))
    model.save_pretrained(tmp_path / "out")
    assert "quantization_config" not in config_of(tmp_path / "out")
    assert_same_tensors(stored_tensors(tmp_path / "out"), stored_tensors(tmp_path / "float"))


# The real compressed-tensors package


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK"])
def test_what_compressed_tensors_writes_loads_here(tmp_path, preset):
    package = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization

    model = build("wide")
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in model.modules():  # in place of calibration, which is another package's job
        for name, scale in module.named_parameters(recurse=False):
            if name.endswith("_scale"):
                scale.data.uniform_(1, 2).mul_(3e-4 if name == "weight_scale" else 1e-2)
            elif name.endswith("_zero_point"):
                scale.data.zero_()
    expected = logits(model)  # it rounds weights and inputs as it goes
    compressor = package.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    loaded = from_pretrained(tmp_path, device_map="cpu")
    assert len(fp8_keys(loaded)) == 7
    assert_close(logits(loaded), expected, 2e-3)
    compressor.decompress_model(model)
    for key in build("wide").state_dict():
        assert_same(weight_at(loaded, key), weight_at(model, key))


@pytest.mark.parametrize(
    ("name", "recipe"), [*[("wide", each) for each in RECIPES], ("mixtral", "weight_only")]
)
def test_what_we_write_loads_in_plain_transformers(tmp_path, name, recipe):
    pytest.importorskip("compressed_tensors")
    model = quantize_model(build(name), recipe=recipe, dtype=E4M3FNUZ)
    save_pretrained(model, tmp_path)
    plain, info = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert not any(type(each).__module__.startswith("fp8kit") for each in plain.modules())
    assert_close(logits(plain), logits(model), 2e-3)
    for key in build(name).state_dict():
        assert_same(weight_at(plain, key), weight_at(model, key))
