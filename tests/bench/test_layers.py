import json

import fp8kit
from fp8kit.bench.suites import linear


def test_bench_linear_checks_each_recipe_on_the_codes_that_it_multiplies(run):
    code, out, _ = run("bench", "linear", "--shape", "4x64x256", "--json")
    (result,) = json.loads(out)["results"]
    assert code == 0
    assert len(result["entrants"]) == 5
    assert all(0 < each["error"] < 3e-3 for each in result["entrants"].values())


def test_bench_linear_fails_on_a_layer_that_does_not_quantise_its_input(run, monkeypatch):
    wide = linear._OURS["fp8kit rowwise"]._replace(
        product=lambda x, layer: fp8kit.linear(x, layer.qweight, recipe="weight_only")
    )
    monkeypatch.setitem(linear._OURS, "fp8kit rowwise", wide)
    code, _, err = run("bench", "linear", "--shape", "4x64x256")
    assert code == 1
    assert "fp8kit rowwise gave a wrong result" in err
