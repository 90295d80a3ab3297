import json

from fp8kit.bench.harness.results import Measurement
from fp8kit.bench.suites import host, linear


def test_bench_linear_checks_each_recipe_on_the_codes_that_it_multiplies(run):
    code, out, _ = run("bench", "linear", "--shape", "4x64x256", "--json")
    (result,) = json.loads(out)["results"]
    assert code == 0
    assert len(result["entrants"]) == 4
    assert all(0 < each["error"] < 3e-3 for each in result["entrants"].values())


def test_bench_linear_fails_on_a_layer_that_does_not_quantise_its_input(run, monkeypatch):
    wide = linear._OURS["fp8kit weight_only"]._replace(input_block="row")
    monkeypatch.setitem(linear._OURS, "fp8kit rowwise", wide)
    code, _, err = run("bench", "linear", "--shape", "4x64x256")
    assert code == 1
    assert "fp8kit rowwise gave a wrong result" in err


def test_bench_host_times_calls_and_the_first_product(run):
    code, out, _ = run("bench", "host", "--shape", "3x50x100", "--json")
    (result,) = json.loads(out)["results"]
    assert (code, result["eager"]) == (0, True)
    for name in ("fp8kit gemm", "fp8kit Linear", "bf16 Linear", "fp8kit first gemm"):
        assert result["entrants"][name]["microseconds"] > 0
        assert 0 < result["entrants"][name]["error"] < 3e-3


def test_bench_host_fails_on_a_wrong_result(run, monkeypatch):
    right = host.gemm
    monkeypatch.setattr(host, "gemm", lambda a, b: right(a, b) * 1.02)
    monkeypatch.setattr(host, "_first_product_in_new_process", lambda *_: Measurement(1, 0, True))
    code, _, err = run("bench", "host", "--shape", "4x64x128")
    assert code == 1
    assert "fp8kit gemm gave a wrong result" in err
