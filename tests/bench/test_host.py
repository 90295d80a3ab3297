import contextlib
import json
from types import SimpleNamespace

import pytest
import torch

import fp8kit
from fp8kit.bench.harness.results import Measurement
from fp8kit.bench.suites import fused, host, new_rows
from fp8kit.cli.info import describe_device
from fp8kit.cli.options import best_device

HOST = ("bench", "host", "--shape", "4x64x128")
NEW_ROWS = "fp8kit Linear, new rows"


@pytest.fixture(autouse=True)
def few_counts(monkeypatch):
    monkeypatch.setitem(new_rows._COUNTS, "cuda", 20)


def entrants_of(out):
    results = json.loads(out)["results"]
    assert all(each["eager"] for each in results)
    return {name: found for each in results for name, found in each["entrants"].items()}


def test_every_case_is_timed_and_checked_even_where_the_peer_refuses(run):
    code, out, _ = run("bench", "host", "--shape", "3x50x100", "--json")
    found = entrants_of(out)
    assert code == 0
    assert found["fp8kit vendor gemm"]["microseconds"] is None
    assert "vendor" in found["fp8kit vendor gemm"]["note"] or torch.cuda.is_available()
    for name in {ours for case in host.CASES.values() for ours in case.peers} - {
        "fp8kit vendor gemm"
    }:
        assert found[name]["correct"]
        assert found[name]["microseconds"] > 0
    for name in ("fp8kit gemm", "fp8kit Linear", "bf16 Linear", "fp8kit first gemm", NEW_ROWS):
        assert 0 < found[name]["error"] < 3e-3


def test_the_table_gives_our_time_over_the_peers(run, monkeypatch):
    found = {"fp8kit linear": Measurement(50, 0, True), "bf16 F.linear": Measurement(20, 0, True)}
    case = host.CASES["training"]._replace(measure=lambda *_: found)
    monkeypatch.setitem(host.CASES, "training", case)
    _, out, _ = run(*HOST, "--case", "training")
    assert "training 4x64x128 fp8kit linear 50.0 bf16 F.linear 20.0 2.50" in " ".join(out.split())


def larger(result):
    if isinstance(result, fp8kit.QTensor):
        return fp8kit.QTensor(result.data, result.scale * 1.02, result.block)
    return result * 1.02


@pytest.mark.parametrize(
    ("case", "name"), [("products", "gemm"), ("quantize", "quantize"), ("grouped", "grouped_gemm")]
)
def test_a_wrong_result_fails(run, monkeypatch, case, name):
    right = getattr(fp8kit, name)
    monkeypatch.setattr(fp8kit, name, lambda *operands: larger(right(*operands)))
    code, _, err = run(*HOST, "--case", case)
    assert code == 1
    assert f"fp8kit {name} gave a wrong result" in err


def test_a_wrong_fused_quantiser_fails(run, monkeypatch):
    wrong = fused.OPERATIONS["silu_mul"]._replace(
        ours=lambda x: larger(fp8kit.silu_mul_quantize(x))
    )
    monkeypatch.setitem(fused.OPERATIONS, "silu_mul", wrong)
    code, _, err = run(*HOST, "--case", "quantize")
    assert code == 1
    assert "fp8kit silu_mul_quantize gave a wrong result" in err


def test_a_wrong_gradient_fails(run, monkeypatch):
    right = fp8kit.linear
    monkeypatch.setattr(fp8kit, "linear", lambda x, w: right(x, w.lerp(w.detach(), 0.1)))
    code, _, err = run(*HOST, "--case", "training")
    assert code == 1
    assert "fp8kit linear gave a wrong result" in err


def test_every_vendor_call_is_made_under_that_backend(run, monkeypatch):
    entered, backends, right = [], [], fp8kit.gemm

    @contextlib.contextmanager
    def use_backend(name):
        entered.append(name)
        yield
        entered.pop()

    monkeypatch.setattr(fp8kit, "use_backend", use_backend)
    monkeypatch.setattr(fp8kit, "explain", lambda a, b: SimpleNamespace(backend="vendor"))
    monkeypatch.setattr(fp8kit, "gemm", lambda a, b: backends.append(tuple(entered)) or right(a, b))
    code, out, _ = run(*HOST, "--case", "vendor", "--json")
    assert (code, set(backends)) == (0, {("vendor",)})
    assert entrants_of(out)["fp8kit vendor gemm"]["correct"]


@pytest.mark.parametrize("timed", [20, 6000])
def test_no_row_count_comes_twice(timed):
    warm_up, first, second = new_rows.row_counts(timed)
    assert len({*warm_up, *first, *second}) == len(warm_up) + 2 * timed
    assert first != sorted(first)


def test_one_wrong_row_count_fails(run, monkeypatch):
    right, count = fp8kit.nn.Linear.forward, new_rows.row_counts(20)[1][3]
    monkeypatch.setattr(
        fp8kit.nn.Linear, "forward", lambda layer, x: right(layer, x) * (1.02 ** (len(x) == count))
    )
    code, _, err = run(*HOST, "--case", "new-rows")
    assert code == 1
    assert f"{NEW_ROWS} gave a wrong result" in err


def test_memory_kept_for_each_row_count_shows(run, monkeypatch):
    right, kept = fp8kit.nn.Linear.forward, []
    monkeypatch.setattr(
        fp8kit.nn.Linear, "forward", lambda layer, x: kept.append(bytes(10**5)) or right(layer, x)
    )
    _, out, _ = run(*HOST, "--case", "new-rows", "--json")
    assert entrants_of(out)[NEW_ROWS]["grown_bytes"] == pytest.approx([10**6] * 2, rel=0.2)


def test_a_report_without_cases_is_compared(run, tmp_path):
    instant = {"microseconds": 0.001, "error": 0.002, "correct": True, "note": ""}
    entrants = dict.fromkeys(["fp8kit gemm", "torch row", "fp8kit first gemm"], instant)
    report = {
        "benchmark": "host",
        "device": describe_device(best_device()),
        "versions": {"fp8kit": "0.1.0"},
        "results": [{"shape": [4, 64, 128], "entrants": entrants, "case": "", "eager": True}],
    }
    (tmp_path / "old.json").write_text(json.dumps(report))
    code, _, err = run(*HOST, "--case", "products", "--compare", tmp_path / "old.json")
    assert code == 1
    assert "The worst is fp8kit gemm on products 4x64x128" in err


def test_an_unknown_case_is_named(run):
    code, out, err = run(*HOST, "--case", "fast")
    assert (code, out) == (1, "")
    assert "--case must be one of products, quantize" in err
