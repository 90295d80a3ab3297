import json

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from fp8kit.bench.suites import model as model_bench
from fp8kit.nn import Linear

SMALL = ("bench", "model", "--size", "small")


@pytest.fixture
def traces(monkeypatch):
    """Counts what Dynamo traces, and spares the time of generating code for it."""
    counter, real = CompileCounter(), torch.compile

    def compile_anywhere(function, disable, **options):
        return real(function, backend=counter, **options)

    monkeypatch.setattr(torch, "compile", compile_anywhere)
    return counter


def test_one_compiled_layer_serves_a_whole_model(run, traces):
    cases = ("--case", "decode-2", "--case", "eager-2")
    code, out, _ = run(*SMALL, *cases, "--layers", 3, "--context", 20, "--json")
    report = json.loads(out)
    assert (code, traces.frame_count) == (0, 2)
    for result in report["results"]:
        ours, bf16 = result["entrants"]["fp8kit rowwise"], result["entrants"]["bf16"]
        assert (result["shape"], ours["tokens"]) == ([3, 256, 2, 1, 20], 2)
        assert bf16["error"] < 0.02 < ours["error"] < 0.12
        assert report["speedups"][result["case"]] == bf16["microseconds"] / ours["microseconds"]

    converted, rows = 3 * 256 * (2 * 256 + 2 * 64 + 3 * 896), 3 * (3 * 256 + 2 * 64 + 2 * 896)
    sizes = report["weight_bytes"]
    assert sizes["bf16"] - sizes["fp8kit rowwise"] == converted - 4 * rows


def test_a_wrong_prefill_fails_and_gets_no_ratio(run, monkeypatch):
    right = Linear.forward
    monkeypatch.setattr(Linear, "forward", lambda layer, x: right(layer, x) * 1.1)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    code, out, err = run(*SMALL, "--case", "prefill-24", "--recipe", "blockwise")
    (row,) = [line for line in out.splitlines() if "prefill-24" in line]
    assert (code, row.count("WRONG"), row.split()[-1]) == (1, 1, "tokens/s)")
    assert "fp8kit blockwise gave a wrong result on prefill-24" in err


def test_the_default_size_has_as_many_weights_as_llama_3_8b():
    import transformers

    with torch.device("meta"):
        config = transformers.LlamaConfig(**model_bench.SIZES["llama-3-8b"])
        assert transformers.LlamaForCausalLM(config).num_parameters() == 8_030_261_248


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--case", "decode-0"), "a case must be decode-BATCH"),
        (("--size", "70b"), "--size must be one of llama-3-8b, small"),
        (("--recipe", "fast"), "recipe must be"),
    ],
)
def test_a_bad_option_is_named(run, options, message):
    code, out, err = run("bench", "model", *options)
    assert (code, out) == (1, "")
    assert message in err


@pytest.mark.gpu
def test_replayed_graphs_give_the_right_logits(run, traces):
    code, out, _ = run(*SMALL, "--case", "decode-2", "--case", "prefill-256", "--json")
    assert (code, traces.frame_count) == (0, 4)
    for result in json.loads(out)["results"]:
        assert [each["correct"] for each in result["entrants"].values()] == [True, True]
