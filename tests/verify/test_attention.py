import json

import pytest
import transformers

from fp8kit.integrations.transformers.generation.stores import Fp8Store
from fp8kit.verify.language_model import sample_text
from tests.support.saved_models import TEXT, bert, llama, save


@pytest.fixture
def verify(run, capsys, tmp_path):
    def verify(model, *options, text=TEXT):
        (tmp_path / "text.txt").write_text(text, "utf-8")
        capsys.readouterr()
        options += ("--text", tmp_path / "text.txt", "--json", "--device", "cpu")
        _, report, errors = run("verify", model, "--attention", *options)
        assert report, errors
        return json.loads(report)

    return verify


def test_attention_and_the_cache_both_count(verify, tmp_path, monkeypatch):
    folder = save(llama(), tmp_path / "model")
    alone, with_weights = verify(folder), verify(folder, "--recipe", "rowwise")
    assert (alone["fp8_layers"], alone["fp8_attention_layers"], alone["fp8_cache"]) == (0, 1, True)
    assert 0 < alone["kl_divergence"] < with_weights["kl_divergence"]

    right = Fp8Store.write
    monkeypatch.setattr(Fp8Store, "write", lambda own, k, v, slots: right(own, k, -v, slots))
    assert verify(folder)["kl_divergence"] > 10 * alone["kl_divergence"]


def test_an_encoder_gets_attention_and_no_cache(verify, tmp_path):
    report = verify(save(bert(transformers.BertModel), tmp_path / "model"))
    assert (report["fp8_attention_layers"] > 0, report["fp8_cache"]) == (True, False)


@pytest.mark.download
@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_models_move_little(verify, name):
    passage = sample_text()
    assert 0.001 < verify(name, text=passage[: len(passage) // 2])["kl_divergence"] < 0.01
