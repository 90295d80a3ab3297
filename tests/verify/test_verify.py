import json
import math
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import fp8kit
from fp8kit.verify.input_files import read_audio, read_passage
from tests.support.saved_models import (
    CONTEXT,
    TEXT,
    WORDS,
    bert,
    llama,
    mixtral,
    save,
    save_tone,
    tone,
    whisper,
)

DOWN = "model.layers.0.mlp.down_proj"
NO_LIMITS = ("--max-kl", "inf", "--max-perplexity-rise", "inf")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(TEXT, "utf-8")
    return tmp_path / "text.txt"


@pytest.fixture
def pair(tmp_path):
    """The folders of a Llama and of its FP8 checkpoint."""
    model = llama()
    save(model, tmp_path / "original")
    fp8kit.save_pretrained(fp8kit.quantize_model(model), tmp_path / "fp8")
    return tmp_path / "original", tmp_path / "fp8"


@pytest.fixture
def verify(run, capsys):
    """Gives the status, the report or None, and the errors."""

    def verify(*arguments, device="cpu"):
        capsys.readouterr()
        code, out, err = run("verify", *arguments, "--json", "--device", device)
        return code, json.loads(out) if out else None, err

    return verify


def edit(folder, name, change):
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {name: change(tensors[name])}, folder / "model.safetensors")


@torch.no_grad()
def test_the_measures_follow_their_definitions(verify, pair, text, default_device):
    code, report, _ = verify(*pair, "--text", text, device=default_device)

    ids = [WORDS.index(each) for each in re.split(r"(\s)", TEXT.strip())]
    tokens = torch.tensor(ids, device=default_device)
    models = transformers.LlamaForCausalLM.from_pretrained(pair[0]), fp8kit.from_pretrained(pair[1])
    p, q = (
        torch.distributions.Categorical(
            logits=torch.cat([model(each[None]).logits[0] for each in tokens[:-1].split(CONTEXT)])
        )
        for model in (each.to(default_device) for each in models)
    )
    before, after = (math.exp(-each.log_prob(tokens[1:]).mean()) for each in (p, q))
    expected = {
        "original_perplexity": before,
        "quantized_perplexity": after,
        "perplexity_rise": after / before - 1,
        "kl_divergence": float(torch.distributions.kl_divergence(p, q).mean()),
        "top1_agreement": float((p.mode == q.mode).double().mean()),
    }
    assert (code, report["passed"], report["output_error"]) == (0, True, None)
    assert CONTEXT < len(tokens) == int(report["inputs"].split()[0])
    assert {name: report[name] for name in expected} == pytest.approx(expected, rel=1e-4, abs=1e-6)


def test_a_recipe_in_memory_equals_its_checkpoint(verify, pair, text):
    stored = verify(*pair, "--text", text)[1]
    in_memory = verify(pair[0], "--recipe", "rowwise", "--text", text)[1]
    assert in_memory == stored | {"quantized": None, "recipe": "rowwise"}


def test_a_damaged_layer_is_named_first_and_fails(run, verify, pair, text):
    edit(pair[1], f"{DOWN}.weight_scale", lambda scale: scale * 9)
    code, report, err = verify(*pair, "--text", text)
    (worst, error), *others = report["layer_errors"].items()
    assert (code, report["passed"], worst, len(others)) == (1, False, DOWN, 6)
    assert error == pytest.approx(8, rel=0.02)
    assert all(0.01 < each < 0.06 for _, each in others)
    assert "KL divergence is" in err

    code, out, _ = run("verify", *pair, "--text", text, "--layers", 1)
    assert (code, re.findall(r"model\.layers\S+", out), out.split()[-1]) == (1, [DOWN], "FAILED.")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        (("--max-kl", 0.25), "KL divergence is"),
        (("--min-top1", 90), "top-1 agreement is 0.0%, past its limit of 90.0%"),
        (("--max-perplexity-rise", 20), "past its limit of +20.00%"),
        (("--max-error", 50), "--max-error does not apply"),
    ],
)
def test_each_limit_can_fail_a_model(verify, pair, text, option, message):
    edit(pair[1], "model.norm.weight", lambda weight: weight * -9)
    code, report, err = verify(*pair, "--text", text, *NO_LIMITS, *option)
    assert (code, len(report["failures"])) == (1, 1)
    assert message in err


@pytest.mark.parametrize("side", [0, 1])
def test_nan_passes_no_limit(verify, pair, text, side):
    edit(pair[side], "model.norm.weight", lambda weight: weight * math.nan)
    code, report, err = verify(*pair, "--text", text, *NO_LIMITS)
    assert (code, report["passed"], report["kl_divergence"]) == (1, False, None)
    assert "KL divergence is nan" in err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le"])
def test_text_reads_the_same_however_it_was_saved(tmp_path, encoding):
    untidy = "\n" + TEXT.replace("\n", " \n\t\n\n")
    (tmp_path / "text.txt").write_text(untidy, encoding, newline="\r\n")
    assert read_passage(tmp_path / "text.txt") == TEXT.strip()


def test_configs_and_text_from_windows_give_the_same_report(verify, pair, text):
    clean = verify(*pair, "--text", text)[1]
    for path in (text, *pair[0].glob("*.json"), *pair[1].glob("*.json")):
        path.write_text(path.read_text("utf-8") + "\n\n", "utf-16", newline="\r\n")
    assert verify(*pair, "--text", text)[:2] == (0, clean)


def test_experts_are_among_the_layers(verify, tmp_path, text):
    code, report, _ = verify(save(mixtral(), tmp_path), "--recipe", "rowwise", "--text", text)
    assert code == 0
    assert 0.02 < report["layer_errors"]["model.layers.0.mlp.experts"] < 0.1


@torch.no_grad()
def test_output_error_on_tensors_follows_its_definition(verify, tmp_path):
    model = bert(transformers.BertModel).eval()
    inputs = {"input_ids": torch.randint(len(WORDS), (3, 9))}
    save_file(inputs, tmp_path / "batch.safetensors")
    options = ("--recipe", "blockwise", "--inputs", tmp_path / "batch.safetensors")
    code, report, err = verify(save(model, tmp_path), *options, "--max-error", 0.5)

    def outputs():
        return torch.cat([each.flatten() for each in model(**inputs).values()])

    before = outputs()
    fp8kit.quantize_model(model, recipe="blockwise")
    expected = float((outputs() - before).norm() / before.norm())
    assert report["output_error"] == pytest.approx(expected, rel=1e-4)
    assert (code, report["kl_divergence"], report["perplexity_rise"]) == (1, None, None)
    assert "past its limit of 0.50%" in err


def test_a_masked_model_gets_no_perplexity(verify, tmp_path, text):
    folder = save(bert(transformers.BertForMaskedLM), tmp_path)
    code, report, _ = verify(folder, "--recipe", "rowwise", "--text", text)
    assert (code, report["perplexity_rise"]) == (0, None)
    assert 0.01 < report["output_error"] < 0.15


def test_a_speech_model_is_compared_on_audio(verify, tmp_path, default_device):
    whisper().save_pretrained(tmp_path)
    transformers.WhisperFeatureExtractor(chunk_length=1).save_pretrained(tmp_path)
    audio = ("--audio", save_tone(tmp_path / "tone.wav"))
    code, report, _ = verify(tmp_path, "--recipe", "rowwise", *audio * 2, device=default_device)
    assert (code, report["inputs"], len(report["layer_errors"])) == (0, "1.0 s of audio", 16)
    assert 0.001 < report["output_error"] < 0.1
    assert "not text: give --audio or --inputs" in verify(tmp_path, "--recipe", "rowwise")[2]


@pytest.mark.parametrize(
    ("rate", "width", "channels"), [(8000, 1, 1), (16000, 2, 1), (44100, 3, 2), (22050, 4, 1)]
)
def test_audio_of_any_rate_and_width_gives_the_same_samples(tmp_path, rate, width, channels):
    samples = read_audio(save_tone(tmp_path / "tone.wav", rate, width, channels), 16000)
    step = max(2.0 ** (1 - 8 * width), 1e-5)
    torch.testing.assert_close(samples.double(), tone(16000, 8000), rtol=0, atol=step)


@pytest.mark.parametrize("form", [("WAV", "FLOAT"), ("WAVEX", "PCM_24"), ("FLAC", "PCM_24")])
def test_audio_may_be_saved_by_any_editor(tmp_path, form):
    import soundfile

    soundfile.write(tmp_path / "tone", tone(48000, 24000), 48000, form[1], format=form[0])
    samples = read_audio(tmp_path / "tone", 16000)
    torch.testing.assert_close(samples.double(), tone(16000, 8000), rtol=0, atol=1e-5)


@pytest.mark.parametrize("length", [0x7FFFF000, 0xFFFFFFFF])
def test_audio_from_a_pipe_whose_header_lacks_its_length_is_read_whole(tmp_path, length):
    path = save_tone(tmp_path / "tone.wav")
    expected, content = read_audio(path, 16000), bytearray(path.read_bytes())
    content[4:8] = content[40:44] = length.to_bytes(4, "little")
    path.write_bytes(content)
    assert read_audio(path, 16000).equal(expected)


def test_text_in_another_encoding_is_named(tmp_path):
    (tmp_path / "text.txt").write_text("Un café noir", "latin-1")
    with pytest.raises(ValueError, match=r"text\.txt must be UTF-8 or UTF-16 text"):
        read_passage(tmp_path / "text.txt")


def test_a_pickle_is_read_only_on_request(verify, pair, text):
    weights = pair[0] / "model.safetensors"
    torch.save(load_file(weights), pair[0] / "pytorch_model.bin")
    weights.unlink()
    assert "--allow-pickle" in verify(*pair, "--text", text)[2]
    assert verify(*pair, "--text", text, "--allow-pickle")[0] == 0


def test_a_tokenizers_code_runs_only_on_request(verify, pair, text, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    (pair[0] / "own.py").write_text(
        f"import pathlib, transformers\npathlib.Path({str(tmp_path)!r}, 'ran').touch()\n"
        "class Own(transformers.PreTrainedTokenizerFast): ...\n"
    )
    settings = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}
    (pair[0] / "tokenizer_config.json").write_text(json.dumps(settings))
    verify(*pair, "--text", text)
    assert not (tmp_path / "ran").exists()
    assert verify(*pair, "--text", text, "--trust-remote-code")[0] == 0
    assert (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: llama(num_hidden_layers=2), "only one of them has model.layers.1"),
        (lambda: llama(intermediate_size=64), "gate_proj.weight has 1536 elements, not 2048"),
        (mixtral, "it is a LlamaForCausalLM, not a MixtralForCausalLM"),
    ],
)
def test_another_model_is_refused(verify, pair, tmp_path, other, message):
    code, report, err = verify(save(other(), tmp_path / "other"), pair[1])
    assert (code, report) == (1, None)
    assert message in err


def test_bad_input_is_named(verify, pair, tmp_path):
    original, fp8 = pair
    blank, wrong, wide = (tmp_path / name for name in ("blank", "wrong", "wide"))
    blank.write_text("\n \n")
    save_file({"pixels": torch.ones(1)}, wrong)
    save_file({"input_ids": torch.tensor([[99]])}, wide)
    llama().save_pretrained(tmp_path / "bare")
    edit(save(llama(), tmp_path / "cut"), f"{DOWN}.weight", lambda weight: weight[:3])
    for arguments, message in [
        ((original,), "either a quantised checkpoint or --recipe"),
        ((*pair, "--recipe", "rowwise"), "and not both"),
        ((fp8, original), "must have float weights"),
        ((original, original), "has no FP8 weights"),
        ((tmp_path / "bare", fp8), "has no tokenizer"),
        ((tmp_path / "cut", fp8), f"{DOWN}.weight must have shape (32, 48)"),
        ((*pair, "--max-kl", "nan"), "--max-kl must be from 0"),
        ((*pair, "--min-top1", 101), "--min-top1 must be from 0 to 100"),
        ((*pair, "--text", blank), "it is empty"),
        ((*pair, "--text", blank, "--audio", blank), "only one of"),
        ((*pair, "--audio", blank), "takes input_ids, not audio"),
        ((*pair, "--inputs", wrong), "such as input_ids; got pixels"),
        ((*pair, "--inputs", wide), "does not run on"),
    ]:
        code, report, err = verify(*arguments)
        assert (code, report, err.count("\n")) == (1, None, 1)
        assert message in err
    with pytest.raises(ValueError, match="blank must be audio, such as WAV: Format not recognised"):
        read_audio(blank, 16000)
