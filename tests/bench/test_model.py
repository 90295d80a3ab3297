import json

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from fp8kit.bench.suites import model as model_bench
from fp8kit.integrations.transformers.generation.stores import Fp8Store
from fp8kit.models.frozen_experts import FrozenExperts
from fp8kit.nn import Linear, TrainingLinear

SMALL = ("bench", "model", "--size", "small")


@pytest.fixture
def traces(monkeypatch):
    """Counts what Dynamo traces, and spares the time of generating code for it."""
    counter, real = CompileCounter(), torch.compile

    def compile_anywhere(function, disable, **options):
        return real(function, backend=counter, **options)

    monkeypatch.setattr(torch, "compile", compile_anywhere)
    return counter


@pytest.mark.slow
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


def test_blocks_train_in_fp8_without_the_whole_model(run, monkeypatch):
    monkeypatch.delattr(model_bench.Rivals, "models")
    code, out, _ = run(*SMALL, "--case", "train-48", "--case", "lora-2x24", "--rounds", 2, "--json")
    results = json.loads(out)["results"]
    assert code == 0
    assert [each["shape"] for each in results] == [[1, 256, 1, 48, 48], [1, 256, 2, 24, 24]]
    for result in results:
        ours, bf16 = result["entrants"]["fp8kit rowwise"], result["entrants"]["bf16"]
        assert 0 < bf16["error"] < 0.02 < ours["error"] < 0.13
        assert (ours["tokens"], len(ours["rounds"])) == (48, 2)
        assert bool(ours["peak_bytes"]) == torch.cuda.is_available()


@pytest.mark.slow
def test_a_compiled_block_is_checked_too(run):
    code, out, _ = run(*SMALL, "--case", "compiled-2x24", "--rounds", 1, "--json")
    ours, bf16 = json.loads(out)["results"][0]["entrants"].values()
    assert code == 0
    assert 0 < bf16["error"] < 0.02 < ours["error"] < 0.13


@pytest.mark.parametrize(("lora", "kind", "trained"), [(0, TrainingLinear, 9), (1, Linear, 14)])
def test_all_seven_layers_of_a_block_are_converted_and_get_gradients(lora, kind, trained):
    from fp8kit.bench.suites.decoder_block import Blocks

    step = Blocks(model_bench.SIZES["small"], (1, 8), lora, torch.device("cpu")).step("rowwise")
    _, _, *gradients = step.run()
    assert sum(isinstance(each, kind) for each in step.block.modules()) == 7
    assert [bool(each.any()) for each in gradients] == [True] * trained


@pytest.mark.parametrize(("case", "kind"), [("train-16", TrainingLinear), ("lora-16", Linear)])
def test_a_block_with_a_right_output_and_wrong_gradients_fails(run, monkeypatch, case, kind):
    right = kind.forward
    monkeypatch.setattr(kind, "forward", lambda layer, x: right(layer, x.lerp(x.detach(), 0.2)))
    code, _, err = run(*SMALL, "--case", case, "--rounds", 1)
    assert code == 1
    assert f"fp8kit rowwise gave a wrong result on {case}" in err


@pytest.mark.parametrize(("gain", "status"), [(1, 0), (-1, 1)])
def test_generated_tokens_are_checked(run, monkeypatch, gain, status):
    """The fault is in the decode steps alone, so the first token is right."""
    right = Linear.forward
    monkeypatch.setattr(
        Linear, "forward", lambda layer, x: right(layer, x) * (gain if x.shape[1] == 1 else 1)
    )
    monkeypatch.setattr(model_bench, "_GENERATED_TOKENS", 6)
    code, out, _ = run(*SMALL, "--case", "generate-2", "--context", 10, "--rounds", 1, "--json")
    (result,) = json.loads(out)["results"]
    assert (code, result["shape"], result["eager"]) == (status, [2, 256, 2, 6, 16], True)
    assert [each["correct"] for each in result["entrants"].values()] == [not status, True]


@pytest.mark.parametrize(("gain", "status"), [(1, 0), (-1, 1)])
def test_a_prepared_model_is_timed_with_its_cache(run, monkeypatch, traces, gain, status):
    right = Fp8Store.attend
    monkeypatch.setattr(Fp8Store, "attend", lambda *given: right(*given) * gain)
    monkeypatch.setattr(model_bench, "_GENERATED_TOKENS", 6)
    code, out, _ = run(*SMALL, "--case", "prepared-2", "--context", 10, "--rounds", 1, "--json")
    entrants = json.loads(out)["results"][0]["entrants"].values()
    assert (code, [each["correct"] for each in entrants]) == (status, [not status, True])
    assert all("its first call took" in each["note"] for each in entrants)


@pytest.mark.parametrize(("gain", "status"), [(1, 0), (-1, 1)])
def test_generation_with_experts_is_checked(run, monkeypatch, traces, gain, status):
    """The fault is in the converted experts alone."""
    right = model_bench.quantized_twin

    def twin(model, recipe):
        converted = right(model, recipe)
        for each in converted.modules():
            if isinstance(each, FrozenExperts):
                each.register_forward_hook(lambda module, inputs, result: result * gain)
        return converted

    monkeypatch.setattr(model_bench, "quantized_twin", twin)
    monkeypatch.setattr(model_bench, "_GENERATED_TOKENS", 4)
    options = ("--size", "small-moe", "--context", 4, "--rounds", 1, "--json")
    code, out, _ = run("bench", "model", *options)
    one, many, prepared = json.loads(out)["results"]
    assert (code, one["shape"], many["shape"]) == (status, [2, 128, 1, 4, 8], [2, 128, 32, 4, 8])
    assert [each["correct"] for each in many["entrants"].values()] == [not status, True]
    assert prepared["case"] == "prepared-1"


def test_the_size_with_experts_is_a_sixth_of_qwen3_30b_a3b():
    import transformers

    sizes = model_bench.SIZES["qwen3-30b-a3b"]
    with torch.device("meta"):
        model = transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes))
    in_layers = sum(each.numel() for each in model.model.layers.parameters())
    assert round((model.num_parameters() + 5 * in_layers) / 1e9, 1) == 30.5


def test_the_default_size_has_as_many_weights_as_llama_3_8b():
    import transformers

    with torch.device("meta"):
        config = transformers.LlamaConfig(**model_bench.SIZES["llama-3-8b"])
        assert transformers.LlamaForCausalLM(config).num_parameters() == 8_030_261_248


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--case", "decode-0"), "a case must be decode-BATCH"),
        (("--case", "prefill-2x8"), "a case must be decode-BATCH"),
        (("--size", "70b"), "--size must be one of llama-3-8b, small"),
        (("--size", "small-moe", "--case", "decode-1"), "of small-moe must be generate-BATCH"),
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
