"""Plain transformers reads what fp8kit writes rightly, or refuses it."""

import json

import pytest
import torch
import transformers
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from fp8kit import Recipe, from_pretrained, quantize_model, save_pretrained
from tests.support import assert_close, assert_same, fails_before
from tests.support.checkpoint_files import stored_config
from tests.support.pretrained import TOKENS, build, logits, weight_at

pytest.importorskip("compressed_tensors")
pytestmark = pytest.mark.filterwarnings("ignore:(Plain transformers does not|Only fp8kit) load")
BLOCKS = Recipe((8, 8), (1, 8))
ROUNDS_EXPERTS = fails_before("transformers", "5.27", "may decode experts to bf16 in any model")
REFUSES_HEAD = fails_before("transformers", "5.27", "may raise on a tied FP8 head")


@pytest.fixture(params=["command", "save_pretrained"])
def write(request, run, tmp_path):
    """Quantises a model in one of the two ways, and gives the folder."""

    def write(model, convention="compressed-tensors", recipe="rowwise", skip=()):
        out = tmp_path / "out"
        if request.param == "save_pretrained":
            model = quantize_model(model, recipe=recipe, skip=skip)
            save_pretrained(model, out, convention=convention)
            return out
        model.save_pretrained(tmp_path / "source")
        options = ["--to", convention, "--recipe", recipe, *(f"--skip={each}" for each in skip)]
        status, _, errors = run("quantize", tmp_path / "source", out, *options)
        assert status == 0, errors
        return out

    return write


def assert_same_values(plain, ours, keys):
    for key in keys:
        assert_same(weight_at(plain, key), weight_at(ours, key))


def unplaced_scales(model_class, folder, monkeypatch):
    """It builds the layers that it would on an FP8 GPU. Only running them needs one."""
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    _, info = model_class.from_pretrained(folder, output_loading_info=True)
    return [key for key in (*info["missing_keys"], *info["unexpected_keys"]) if "scale" in key]


@pytest.mark.parametrize(
    ("name", "changes", "options"),
    [
        ("llama", {}, {"convention": "fp8", "recipe": "tensorwise"}),
        ("wide", {"intermediate_size": 192}, {"convention": "fp8", "recipe": "blockwise"}),
        ("gpt_oss", {}, {"convention": "fp8", "recipe": "blockwise"}),
        ("gpt_oss", {}, {}),
        ("granitemoe", {}, {}),
        ("mixtral", {"intermediate_size": 32}, {"recipe": "mxfp8"}),  # a scale's shape would fit
        ("llama4", {}, {"convention": "fp8", "recipe": "blockwise"}),
        ("gpt2", {}, {"skip": ["c_attn", "mlp"]}),  # what is left is square, and so would load
    ],
    ids=str,
)
def test_what_it_would_misread_it_refuses(write, tmp_path, run, name, changes, options):
    model = build(name, **changes)
    model_class, expected = type(model), logits(model)
    folder = write(model, **options)
    with pytest.raises(ValueError, match=r"fp8kit\.from_pretrained"):
        model_class.from_pretrained(folder)
    assert_close(logits(from_pretrained(folder, device_map="cpu")), expected, 0.3)
    assert run("quantize", folder, tmp_path / "wide", "--to", "bf16")[0] == 0
    assert_close(logits(model_class.from_pretrained(tmp_path / "wide")), expected, 0.3)


@pytest.mark.parametrize("name", ["llama", "llama4", "bert"])
def test_it_reads_mxfp8(write, name):
    model = build(name, intermediate_size=64, intermediate_size_mlp=96).bfloat16()
    folder = write(model, recipe="mxfp8")
    ours = from_pretrained(folder, device_map="cpu")
    plain = type(model).from_pretrained(folder)
    assert_close(logits(plain), logits(ours), 0.05)
    assert_same_values(plain, ours, [key for key in plain.state_dict() if is_shared(key, ours)])


def is_shared(key, ours):
    return key.endswith(".weight") and key in ours.state_dict()


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_it_raises_on_a_last_run_that_is_short(write, name):
    model = build(name, intermediate_size=48).bfloat16()
    with pytest.raises((ValueError, RuntimeError), match=r"group_size|conversion of the"):
        logits(type(model).from_pretrained(write(model, recipe="mxfp8")))


def test_it_refuses_to_decode_a_mix_with_mxfp8(tmp_path):
    model = quantize_model(build("bert", intermediate_size=32), recipe="mxfp8", skip="attention")
    save_pretrained(quantize_model(model), tmp_path)
    with pytest.raises(ValueError, match="MXFP8 layers and others"):
        type(model).from_pretrained(tmp_path)


def test_the_refusal_does_not_outlive_its_cause(tmp_path):
    model = quantize_model(build("llama"), recipe="tensorwise")
    save_pretrained(model, tmp_path, convention="fp8")
    save_pretrained(from_pretrained(tmp_path, device_map="cpu"), tmp_path)
    assert_close(logits(type(model).from_pretrained(tmp_path)), logits(model), 2e-3)


def test_stacks_from_before_the_refusal_still_open(tmp_path):
    model = quantize_model(build("gpt_oss"), recipe=BLOCKS)
    save_pretrained(model, tmp_path, convention="fp8")
    config = stored_config(tmp_path)
    del config["transformers_weights"]
    config["quantization_config"]["quant_method"] = "fp8"
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same(logits(from_pretrained(tmp_path, device_map="cpu")), logits(model))


@pytest.mark.parametrize("name", ["llama", pytest.param("mixtral", marks=ROUNDS_EXPERTS)])
@pytest.mark.parametrize("has_head", [True, False])
def test_skipped_layers_are_known_with_a_head_and_without(write, name, has_head):
    model = build(name, num_hidden_layers=2, tie_word_embeddings=True)
    keys, whole_class = list(model.model.state_dict()), type(model)
    folder = write(model if has_head else model.model, recipe="weight_only", skip=["layers.0"])
    ours = from_pretrained(folder, device_map="cpu").base_model
    for model_class in (transformers.AutoModel, whole_class):
        plain = model_class.from_pretrained(folder)
        logits(plain)
        assert_close(logits(plain.base_model), logits(ours), 1e-5)
        assert_same_values(plain.base_model, ours, keys)


def test_a_mix_of_recipes_is_known_without_the_head(tmp_path):
    model = build("llama")
    keys = list(model.model.state_dict())
    quantize_model(model, recipe=Recipe((8, 8), None), skip="self_attn")
    save_pretrained(quantize_model(model, recipe="weight_only"), tmp_path)
    plain = transformers.AutoModel.from_pretrained(tmp_path)
    assert_close(logits(plain), logits(model.model), 1e-5)
    assert_same_values(plain, model.model, keys)


@pytest.mark.parametrize(
    ("name", "skip"),
    [("llama", ["q_proj"]), ("mixtral", ["experts"]), ("t5", []), ("falcon", [])],
)
def test_on_a_gpu_it_finds_a_layer_for_each_scale(write, monkeypatch, name, skip):
    model = build(name)
    model_class = type(model)
    folder = write(model, "fp8", "blockwise", skip)
    for each in (model_class, transformers.AutoModel):
        assert unplaced_scales(each, folder, monkeypatch) == []


@pytest.mark.parametrize("name", ["t5", "whisper"])
def test_generate_may_be_the_first_call(write, name):
    model = build(name, decoder_start_token_id=1)
    model_class, inputs = type(model), TOKENS if name == "t5" else torch.randn(2, 4, 16)
    folder = write(model, recipe="weight_only")
    options = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    found = model_class.from_pretrained(folder).generate(inputs, **options)
    expected = from_pretrained(folder, device_map="cpu").generate(inputs, **options)
    assert_close(torch.stack(found["logits"]), torch.stack(expected["logits"]), 1e-5)


@pytest.mark.parametrize(
    ("convention", "recipe"),
    [pytest.param("compressed-tensors", "rowwise", marks=REFUSES_HEAD), ("fp8", BLOCKS)],
)
def test_a_tied_fp8_head_runs(tmp_path, monkeypatch, convention, recipe):
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    model = build("llama")
    keys = list(model.state_dict())
    quantize_model(model, recipe=recipe, convert_head=True)
    save_pretrained(model, tmp_path, convention=convention)
    plain = type(model).from_pretrained(tmp_path)
    assert plain.generate(TOKENS, max_new_tokens=1).shape == (2, 13)
    assert_same_values(plain, model, keys)
