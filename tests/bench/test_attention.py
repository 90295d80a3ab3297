import json

import pytest

from fp8kit.bench.suites import attention


def test_each_case_is_timed_and_checked(run):
    code, out, _ = run("bench", "attention", "--shape", "2x4x2x130x64", "--json")
    results = {each["case"]: each["entrants"] for each in json.loads(out)["results"]}
    assert code == 0
    assert all(each["correct"] for case in results.values() for each in case.values())
    assert results["causal"]["fp8kit prompt"]["operations"] == 4 * 2 * 4 * (130 * 131 // 2) * 64
    in_windows = sum(min(query + 1, 128) for query in range(130))
    assert results["window"]["fp8kit window"]["operations"] == 4 * 2 * 4 * in_windows * 64
    assert results["decode"]["fp8kit paged"]["moved_bytes"] == 2 * 2 * 2 * 130 * (64 + 4)


def test_a_wrong_result_fails(run, monkeypatch):
    right = attention.attention
    monkeypatch.setattr(
        attention, "attention", lambda *each, causal, window: right(*each, causal=causal)
    )
    code, out, err = run("bench", "attention", "--shape", "1x2x2x200x64")
    assert (code, out.count("WRONG")) == (1, 1)
    assert "wrong result on window" in err


@pytest.mark.parametrize(
    ("option", "message"),
    [(("--case", "prefill"), "causal, full, short"), (("--shape", "1x3x2x9x8"), "multiple of G")],
)
def test_bad_options_are_named(run, option, message):
    code, _, err = run("bench", "attention", *option)
    assert code != 0
    assert message in err
