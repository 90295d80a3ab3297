import json

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from fp8kit.activations import ACTIVATIONS
from fp8kit.bench.suites import moe, moe_inputs
from fp8kit.bench.suites.moe_inputs import Sizes
from fp8kit.check.oracles import moe_oracle

CPU = torch.device("cpu")
TINY = ("bench", "moe", "--shape", "3x2x128x64", "--tokens", 24)


@pytest.fixture(autouse=True)
def traces(monkeypatch):
    """Both of the peer's passes are traced on any device, and no code is generated for them."""
    counter, real = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, disable, **rest: real(function, backend=counter, **rest)
    )
    monkeypatch.setattr(moe, "ROUNDS", 1)
    return counter


def test_both_cases_are_checked_over_routings_in_rotation(run, monkeypatch, traces, tmp_path):
    right, routings = moe.fused_moe, set()

    def watched(*arguments, **options):
        routings.add(arguments[3])
        return right(*arguments, **options)

    monkeypatch.setattr(moe, "fused_moe", watched)
    monkeypatch.setattr(moe_inputs, "input_copies", lambda *_: 2)
    code, out, _ = run(*TINY, "--json")
    report = json.loads(out)
    frozen, train = report["results"]
    assert (code, traces.frame_count) == (0, 1)
    assert len({str(each.tolist()) for each in routings}) == 2
    assert (frozen["shape"], frozen["eager"], train["eager"]) == ([24, 3, 2, 128, 64], False, True)
    assert frozen["floor"] == pytest.approx(3 * 3 * 128 * 64 / 3e6)
    for result in (frozen, train):
        *ours, bf16 = [each["error"] for each in result["entrants"].values()]
        assert 0 < bf16 < 0.01 < 0.05 < min(ours)
    assert [(each["ours"], each["peer"], each["shapes"]) for each in report["comparisons"]] == [
        ("fp8kit blockwise", "bf16", 1),
        ("fp8kit rowwise", "bf16 compiled", 1),
        ("fp8kit blockwise", "bf16 compiled", 1),
    ]

    (tmp_path / "old.json").write_text(out)
    code, _, err = run(*TINY, "--skewed", "--compare", tmp_path / "old.json")
    assert code == 1
    assert "something in common" in err


def test_the_table_has_each_recipe_with_its_scratch(run, monkeypatch):
    monkeypatch.setattr(moe, "spare_bytes", lambda *_: 24 * 2 * 128 * 3)
    recipes = ("--recipe", "tensorwise", "--recipe", "weight_only")
    code, out, _ = run(*TINY, "--case", "frozen", "--skewed", *recipes)
    words = " ".join(out.split())
    assert (code, words.count("(scratch 1.50)")) == (0, 3)
    assert "frozen skewed: ExKxHxI tokens fp8kit tensorwise fp8kit weight_only bf16" in words


def test_a_size_that_pytorch_refuses_is_still_timed(run):
    code, out, _ = run("bench", "moe", "--shape", "2x1x100x50", "--case", "frozen", "--tokens", 8)
    (row,) = [line.split() for line in out.splitlines() if "2x1x100x50" in line]
    assert code == 0
    assert row[row.index("refused") + 1] == "none"


def test_a_wrong_result_fails_and_gets_no_ratio(run, monkeypatch):
    right = moe.fused_moe
    monkeypatch.setattr(moe, "fused_moe", lambda *each, **options: right(*each, **options) * 1.1)
    code, out, err = run(*TINY, "--case", "frozen")
    assert (code, out.count("WRONG"), out.count("none")) == (1, 1, 1)
    assert "fp8kit blockwise gave a wrong result on frozen 24x3x2x128x64" in err


@pytest.mark.parametrize(("place", "lost"), [(0, 0.2), (1, 0.2), (2, 0.2), (4, 0.2), (4, 1)])
def test_any_wrong_or_missing_gradient_fails(run, monkeypatch, place, lost):
    right = moe.fused_moe

    def wrong(*arguments, **options):
        arguments, leaf = list(arguments), arguments[place]
        arguments[place] = leaf.detach() if lost == 1 else leaf.lerp(leaf.detach(), lost)
        return right(*arguments, **options)

    monkeypatch.setattr(moe, "fused_moe", wrong)
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    code, _, err = run(*TINY, "--case", "train", "--recipe", "rowwise")
    assert code == 1
    assert "fp8kit rowwise gave a wrong result on train" in err


def test_one_expert_at_a_time_gives_the_whole_layers_results():
    sizes = Sizes(9, 3, 16, 8)
    weights = moe_inputs.random_weights(sizes, CPU)
    batch, grad = moe_inputs.random_batch(sizes, 2, False, CPU, 3), torch.randn(2, 16).double()
    x, shares, *wide = leaves = [
        each.double().requires_grad_() for each in (batch.x, batch.shares, *weights)
    ]
    result = moe_oracle.mixture(x, wide, batch.ids, shares, ACTIVATIONS["silu"])
    expected = [result, *torch.autograd.grad(result, leaves, grad)]
    torch.testing.assert_close(moe_inputs.exact_results(batch, weights, grad), expected)


@pytest.mark.parametrize(
    ("experts", "top_k", "busy", "share"),
    [(128, 8, 26, 0.8), (8, 2, 2, 0.8), (16, 1, 3, 0.8), (5, 4, 1, 0.25), (1, 1, 1, 1)],
)
def test_skewed_routing_keeps_a_fifth_of_the_experts_busy(experts, top_k, busy, share):
    sizes = Sizes(experts, top_k, 1, 1)
    ids = torch.cat([moe_inputs.random_batch(sizes, 2000, True, CPU, seed).ids for seed in (0, 1)])
    loads = ids.flatten().bincount(minlength=experts).sort(descending=True)[0] / ids.numel()
    assert (len(loads), bool(loads.all())) == (experts, True)
    assert float(loads[:busy].sum()) == pytest.approx(share, abs=0.02)
    assert ids.sort()[0].diff().all()


def test_a_gpu_runs_twelve_frozen_cases_and_three_of_training():
    cases = moe.chosen_cases((), (), (), (), False, on_gpu=True)
    trained = [each.shape[:2] for each in cases if each.kind == "train"]
    assert (len(cases), trained) == (15, [(4096, 128), (16384, 128), (8192, 8)])
    (case,) = moe.chosen_cases(["train"], [moe.parse_sizes("DeepSeek-V3-TP8")], (), (), False, True)
    assert case.shape == (8192, 256, 8, 7168, 256)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--case", "decode"), "--case must be one of frozen, train"),
        (("--shape", "8x2x128"), "or experts x top k x hidden x inner"),
        (("--shape", "2x8x128x128"), "top k must be at most its number of experts"),
        (("--recipe", "fast"), "--recipe must be one of rowwise"),
        (("--recipe", "weight_only"), "needs --case frozen"),
        (("--tokens", 0), "--tokens"),
    ],
)
def test_a_bad_option_is_named(run, options, message):
    code, out, err = run("bench", "moe", *options)
    assert (bool(code), out) == (True, "")
    assert message in err


@pytest.mark.gpu
def test_memory_is_measured_on_a_gpu(run):
    code, out, _ = run("bench", "moe", "--shape", "8x2x512x128", "--tokens", 1024, "--json")
    report = json.loads(out)
    kept = [each["kept_bytes"] for each in report["results"][1]["entrants"].values()]
    assert code == 0
    assert 0 < report["scratch_ratios"][0]["fp8kit blockwise"] < report["scratch_ratios"][0]["bf16"]
    assert 0 < max(kept[:-1]) < kept[-1]
