import json

import pytest

from fp8kit.models import attention

pytest.importorskip("diffusers")


def test_a_step_is_timed_and_checked(run):
    code, out, _ = run("bench", "diffusion", "--pixels", "64", "--json")
    report = json.loads(out)
    ours, peer = report["results"][0]["entrants"].values()
    assert code == 0
    assert (ours["tokens"], ours["correct"], peer["correct"]) == (16 + 512, True, True)
    assert 0.01 < ours["error"] < 0.15
    assert report["weight_bytes"]["fp8kit rowwise"] < report["weight_bytes"]["bf16"]


def test_wrong_attention_fails(run, monkeypatch):
    right = attention.attention
    monkeypatch.setattr(attention, "attention", lambda *each, **_: right(*each).flip(3))
    code, out, err = run("bench", "diffusion", "--pixels", "64")
    assert (code, out.count("WRONG")) == (1, 1)
    assert "wrong result on eager" in err


@pytest.mark.parametrize(
    ("option", "message"),
    [(("--case", "graph"), "eager, compiled"), (("--pixels", "100"), "multiple of 16")],
)
def test_bad_options_are_named(run, option, message):
    code, _, err = run("bench", "diffusion", *option)
    assert code != 0
    assert message in err
