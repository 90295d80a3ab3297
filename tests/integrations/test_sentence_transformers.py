"""sentence-transformers' models: converted, saved and loaded again."""

import os

import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense

from fp8kit import conversion_report, from_pretrained, quantize_model, save_pretrained
from tests.support import assert_same

TEXTS = ["a cat", "a dog sat"]
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "cat", "dog", "sat"]


def stored_encoder(folder, kind="bert", auto_class=transformers.AutoModel):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "num_labels": 1}
    config = transformers.AutoConfig.for_model(kind, vocab_size=16, intermediate_size=32, **sizes)
    auto_class.from_config(config).save_pretrained(folder)
    transformers.BertTokenizer({each: i for i, each in enumerate(WORDS)}).save_pretrained(folder)
    return str(folder)


def embedder(folder, kind="bert"):
    model = SentenceTransformer(stored_encoder(folder, kind), device="cpu")
    model.prompts["query"] = "a "
    return model.append(Dense(32, 8))


def embed(model):
    return model.encode(TEXTS, prompt_name="query", convert_to_tensor=True)


def converted(model):
    return {each.module for each in conversion_report(model).converted}


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_a_model_comes_back_with_its_modules_and_its_values(kind, tmp_path):
    model = embedder(tmp_path / "float", kind)
    expected = embed(model)
    quantize_model(model)
    assert 0 < (embed(model) - expected).norm() < 0.1 * expected.norm()
    assert type(model[2].linear) is torch.nn.Linear
    for _ in range(2):
        save_pretrained(model, tmp_path / "fp8")
        loaded = from_pretrained(tmp_path / "fp8", device="cpu")
        assert (type(loaded), converted(loaded)) == (SentenceTransformer, converted(model))
        assert_same(embed(loaded), embed(model))
        model = loaded
    plain = SentenceTransformer(str(tmp_path / "fp8"), device="cpu")
    assert (embed(plain) - expected).norm() < 0.1 * expected.norm()


def test_the_commands_output_loads_as_either_librarys_model(tmp_path, run):
    (model := embedder(tmp_path / "bert")).save(str(tmp_path / "float"))
    assert run("quantize", tmp_path / "float", tmp_path / "fp8")[0] == 0
    assert type(from_pretrained(tmp_path / "fp8")) is transformers.BertModel
    loaded = from_pretrained(tmp_path / "fp8", model_class=SentenceTransformer, device="cpu")
    assert_same(embed(loaded), embed(quantize_model(model)))
    save_pretrained(loaded, tmp_path / "fp8")
    with pytest.raises(ValueError, match="no FP8 weights"):
        from_pretrained(tmp_path / "float", model_class=SentenceTransformer)
    with pytest.raises(ValueError, match="not quantised"):
        save_pretrained(model, tmp_path / "float")


def test_a_cross_encoder_keeps_its_head_in_floats(tmp_path):
    folder = stored_encoder(
        tmp_path / "float", "bert", transformers.AutoModelForSequenceClassification
    )
    model = quantize_model(CrossEncoder(folder, device="cpu"))
    assert not [name for name in converted(model) if "classifier" in name]
    save_pretrained(model, tmp_path / "fp8")
    loaded = from_pretrained(tmp_path / "fp8", device="cpu")
    assert (type(loaded), converted(loaded)) == (CrossEncoder, converted(model))
    assert loaded.predict([TEXTS]) == model.predict([TEXTS])


def test_its_modules_go_with_it_when_another_model_takes_its_folder(tmp_path):
    model, folder = quantize_model(embedder(tmp_path / "float")), tmp_path / "fp8"
    save_pretrained(model, folder)
    save_pretrained(from_pretrained(folder, model_class=transformers.BertModel), folder)
    assert_same(embed(from_pretrained(folder, device="cpu")), embed(model))

    other = transformers.AutoModel.from_pretrained(stored_encoder(tmp_path / "other"))
    quantize_model(other)
    for each in (folder, tmp_path / "new"):
        save_pretrained(other, each, tokenizer=model.tokenizer)
    assert sorted(os.listdir(folder)) == sorted(os.listdir(tmp_path / "new"))
    assert type(from_pretrained(folder)) is transformers.BertModel


def test_a_model_that_plain_transformers_is_told_to_refuse_loads(tmp_path):
    model = quantize_model(embedder(tmp_path / "float"), recipe="tensorwise")
    with pytest.warns(UserWarning, match="Plain transformers does not load"):
        save_pretrained(model, tmp_path / "fp8", convention="fp8")
    assert_same(embed(from_pretrained(tmp_path / "fp8", device="cpu")), embed(model))
