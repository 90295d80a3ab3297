import json
import re

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from fp8kit.bench.suites import onnx as onnx_bench
from fp8kit.cli.options import best_device
from fp8kit.onnx import Session, quantize
from tests.support.onnx.exports import exported

OURS, PEER = onnx_bench.OURS, onnx_bench.peer_name(best_device())
# For five samples: 16 filters of 3x3x16 at 36 places, then 576 values to 32.
CONV_FLOPS, GEMM_FLOPS = 5 * 2 * 16 * 144 * 36, 5 * 2 * 576 * 32


@pytest.fixture
def files(tmp_path):
    """The convolution is in FP8, and the last layer is not."""
    layers = nn.Sequential(nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(576, 32))
    images, batch = torch.randn(5, 16, 8, 8), {0: "batch"}
    original = exported(layers, {"x": (images, batch)}, {"y": batch})
    quantized = quantize(original, [{"x": images}], skip=["/3/Gemm"], min_sqnr=None)
    paths = [tmp_path / name for name in ("a.onnx", "b.onnx", "x.npz")]
    onnx.save(original, paths[0])
    onnx.save(quantized, paths[1])
    np.savez(paths[2], x=images.numpy())
    return "bench", "onnx", *paths[:2], "--inputs", paths[2]


def test_a_users_files_are_timed_with_their_share_in_fp8(run, files):
    code, out, _ = run(*files, "--json")
    report = json.loads(out)
    (result,) = report["results"]
    ours, peer = result["entrants"][OURS], result["entrants"][PEER]
    assert (code, result["case"], result["shape"]) == (0, "a.onnx", [5, 16, 8, 8])
    assert peer["error"] < 0.002 < 0.02 < ours["error"] < 0.06
    assert ours["operations"] == CONV_FLOPS + GEMM_FLOPS
    assert report["fp8_shares"] == {"a.onnx": CONV_FLOPS / (CONV_FLOPS + GEMM_FLOPS)}
    assert report["speedups"] == {"a.onnx": peer["microseconds"] / ours["microseconds"]}
    assert report["not_replayed"] == {}


def test_the_built_in_models_run_in_fp8_and_are_right(run):
    code, out, _ = run("bench", "onnx", "--size", "small", "--json")
    report = json.loads(out)
    assert (code, report["not_replayed"]) == (0, {})
    assert list(report["speedups"]) == ["small resnet50", "small bert"]
    assert min(report["fp8_shares"].values()) > 0.3
    assert all(0.01 < error < 0.12 for error in report["file_errors"].values())


@pytest.mark.parametrize("entrant", [OURS, PEER])
def test_a_wrong_result_fails_and_gets_no_ratio(run, files, monkeypatch, entrant):
    right = Session.run_tensors

    def wrong(session, *arguments):
        factor = 1.1 if bool(session.fp8_nodes) == (entrant == OURS) else 1
        return [factor * each for each in right(session, *arguments)]

    monkeypatch.setattr(Session, "run_tensors", wrong)
    code, out, err = run(*files)
    (row,) = [line for line in out.splitlines() if "a.onnx" in line]
    assert (code, row.count("WRONG"), re.search(r"\dx ", row)) == (1, 1, None)
    assert f"{entrant} gave a wrong result on a.onnx" in err


@pytest.mark.parametrize(("factor", "status"), [(1e-4, 1), (1e4, 0)])
def test_compare_fails_only_if_it_has_become_slower(run, files, tmp_path, factor, status):
    report = json.loads(run(*files, "--json")[1])
    for found in report["results"][0]["entrants"].values():
        found["microseconds"] *= factor
    (old := tmp_path / "old.json").write_text(json.dumps(report))
    code, out, _ = run(*files, "--compare", old, "--noise", 20)
    assert (code, "REGRESSION" in out) == (status, bool(status))
    assert "something in common" in run(*files, "--compare", old, "--batch-size", 2)[2]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--model", "vgg"), "--model must be one of resnet50, bert"),
        (("--size", "huge"), "--size must be one of full, small"),
        (("a.onnx", "b.onnx"), "needs the original file, the quantised one and --inputs"),
        (("--inputs", "x.npz"), "needs the original file, the quantised one and --inputs"),
        (("a.onnx", "b.onnx", "--model", "bert"), "are for the built-in models"),
    ],
)
def test_a_bad_option_is_named(run, arguments, message):
    code, out, err = run("bench", "onnx", *arguments)
    assert (code, out) == (1, "")
    assert message in err
