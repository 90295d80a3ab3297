"""`--compare`, with a clock that the tests set."""

import json

import pytest
import torch

from fp8kit.bench.harness import gemm_race as products
from fp8kit.cli.info import describe_device
from fp8kit.cli.options import best_device

GEMM = ("bench", "gemm", "--shape", "4x64x128")
COMMANDS = ("gemm", "linear", "grouped", "training", "quantize", "logits", "moe", "model")


@pytest.fixture(autouse=True)
def races(monkeypatch):
    """Every product takes 100 microseconds. The list holds an entry for each race."""
    held = []

    def race(entrants, device):
        held.append(entrants)
        return {name: (100.0, calls[-1]()) for name, calls in entrants.items()}

    monkeypatch.setattr(products, "race", race)
    return held


def early_report(ours=100.0, peer=100.0, shape=(4, 64, 128), name="fp8kit row", correct=True):
    """A report without the benchmark's name or cases."""
    entrants = {
        name: {"microseconds": ours, "error": 0.002, "correct": correct, "note": ""},
        "bf16": {"microseconds": peer, "error": 0.002, "correct": True, "note": ""},
        "torch block": {"microseconds": None, "error": None, "correct": None, "note": "refused"},
    }
    return {
        "device": describe_device(best_device()),
        "versions": {"fp8kit": "0.1.0", "torch": "2.9.0"},
        "method": "",
        "results": [{"shape": shape, "entrants": entrants}],
        "comparisons": [],
    }


@pytest.fixture
def saved(tmp_path):
    def save(report, encoding="utf-8"):
        text = report if isinstance(report, str) else json.dumps(report, indent=2)
        (tmp_path / "old.json").write_text(text, encoding, newline="\r\n")
        return tmp_path / "old.json"

    return save


def test_a_run_equals_its_own_report_as_powershell_saves_it(run, saved):
    old = saved(run(*GEMM, "--json")[1], "utf-16")
    code, out, _ = run(*GEMM, "--shape", "8x64x128", "--json", "--compare", old)
    ours = [each for each in json.loads(out)["changes"] if each["entrant"] == "fp8kit row"]
    assert code == 0
    assert [(each["old_rate"], each["new_rate"], each["difference"]) for each in ours] == [
        (1e4, 1e4, 0),
        (None, 1e4, None),
    ]


def test_a_regression_shows_both_rates_and_fails(run, saved):
    code, out, err = run(*GEMM, "--compare", saved(early_report(ours=50)))
    assert code == 1
    assert "4x64x128 fp8kit row 20000 10000 calls/s -50.0% REGRESSION" in " ".join(out.split())
    assert f"torch 2.9.0 then, {torch.__version__} now" in out
    assert "fp8kit row on 4x64x128: -50.0%" in err


@pytest.mark.parametrize(
    ("old", "options", "expected"),
    [
        ({"ours": 91}, (), 0),
        ({"ours": 69}, (), 1),
        ({"ours": 500}, (), 0),
        ({"peer": 10}, (), 0),
        ({"ours": 96}, ("--noise", 3), 1),
        ({"ours": 98}, ("--noise", 3), 0),
        ({"ours": 100}, ("--noise", 0), 0),
    ],
)
def test_only_a_loss_of_ours_beyond_the_noise_fails(run, saved, old, options, expected):
    assert run(*GEMM, "--compare", saved(early_report(**old)), *options)[0] == expected


@pytest.mark.parametrize(
    ("report", "message"),
    [
        (lambda: early_report() | {"device": {"name": "MI300X"}}, "is from MI300X"),
        (lambda: early_report() | {"benchmark": "portable"}, "is of bench portable"),
        (lambda: early_report(name="fp8kit native"), "timed fp8kit native on 4x64x128"),
        (lambda: early_report(shape=(2, 4, 64, 128)), "timed fp8kit row on 2x4x64x128"),
        (lambda: early_report(correct=False), "timed nothing of fp8kit's"),
        (lambda: early_report(ours=float("nan")), "must be a positive number; got nan"),
        (lambda: early_report(ours="fast"), "must be a positive number"),
        (lambda: early_report(shape=[[4]]), "is not that"),
        (lambda: early_report() | {"results": [3]}, "is not that"),
        (lambda: {"devices": []}, "it has no 'results'"),
        (lambda: "", "not valid JSON"),
        (lambda: " " * (2**24 + 1), "must be at most 16,777,216 bytes"),
    ],
)
def test_a_useless_report_is_refused_before_any_timing(run, saved, races, report, message):
    code, out, err = run(*GEMM, "--compare", saved(report()))
    assert (code, out, races) == (1, "", [])
    assert message in err


@pytest.mark.parametrize("command", [*COMMANDS, pytest.param("portable", marks=pytest.mark.gpu)])
def test_every_benchmark_compares(run, saved, command):
    code, _, err = run("bench", command, "--compare", saved(early_report() | {"benchmark": "x"}))
    assert code == 1
    assert f"needs a report of bench {command};" in err


@pytest.mark.parametrize("options", [("--noise", 5), ("--noise", "nan", "--compare", "old.json")])
def test_noise_needs_a_report_and_a_percentage(run, options):
    code, _, err = run(*GEMM, *options)
    assert code == 1
    assert err.startswith("error: --noise")


def test_models_and_shapes_of_ones_own_exclude_each_other(run, races):
    code, _, err = run(*GEMM, "--models")
    assert (code, races) == (1, [])
    assert "takes the place of --shape" in err
