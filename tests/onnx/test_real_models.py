"""The five models of docs/accuracy.md, on inputs small enough for every run of the tests."""

import textwrap
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from matplotlib import cbook
from onnx import numpy_helper

from fp8kit.cli.options import best_device
from fp8kit.onnx import Session, quantization_report, quantize
from fp8kit.onnx.verify.comparison import compare_models
from fp8kit.verify.language_model import sample_text
from fp8kit.verify.onnx_limits import Limits, failures
from tests.support.onnx.quantized import run_by_default, sqnr
from tests.support.onnx.text import oracle

pytestmark = pytest.mark.download


@pytest.fixture(autouse=True)
def _examples(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")


def published(name):
    from onnx_exports import onnx_file

    return onnx.load_from_string(onnx_file(name))


def text(name, rows, tokens, first=0):
    from onnx_inputs import text_inputs

    return text_inputs(name, textwrap.wrap(sample_text(), 180)[first:], rows, tokens)


def photo(count, seed):
    from onnx_inputs import crops, pixel_values

    path = cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)
    return {"pixel_values": pixel_values(list(crops(path, count, np.random.default_rng(seed))))}


def check_unquantized(model, *batches):
    """Gives onnxruntime's output for the last batch."""
    session, peer = Session(model), oracle(model)
    for feeds in batches:
        (found,), (expected,) = session.run(None, feeds), peer.run(None, feeds)
        np.testing.assert_allclose(found, expected, rtol=0, atol=1e-3, strict=True)
    return expected


def check_quantized(model, quantized, feeds, expected):
    findings = compare_models(model, quantized, [feeds], best_device())
    report = quantization_report(quantized)
    assert failures(findings, Limits()) == []
    assert sorted(findings.fp8_nodes) == sorted(findings.products) == sorted(report.quantized)
    assert report.fp8_share >= 0.75
    assert sqnr(run_by_default(quantized, feeds)[0], expected) >= 20


def test_resnet50():
    model, feeds = published("resnet50"), photo(2, seed=1)
    expected = check_unquantized(model, photo(1, seed=2), feeds)
    quantized = quantize(model, [photo(1, seed=3)], dtype=torch.float8_e4m3fnuz)
    check_quantized(model, quantized, feeds, expected)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        pytest.param("bert", torch.float8_e4m3fn, marks=pytest.mark.slow),
        ("distilgpt2", torch.float8_e4m3fnuz),
    ],
)
def test_a_language_model(name, dtype):
    model, feeds = published(name), text(name, 2, 32)
    expected = check_unquantized(model, text(name, 1, 5), feeds)
    quantized = quantize(model, [text(name, 4, 32, first=8)], dtype=dtype, min_sqnr=None)
    check_quantized(model, quantized, feeds, expected)


def test_minilm_as_published_and_with_one_scale_doubled():
    model, feeds = published("minilm"), text("minilm", 4, 48)
    expected = check_unquantized(model, text("minilm", 1, 5), feeds)
    quantized = quantize(model, [text("minilm", 6, 48, first=8)])
    check_quantized(model, quantized, feeds, expected)

    name = "/encoder/layer.3/attention/self/key/MatMul"
    product = next(node for node in quantized.graph.node if node.name == name)
    weight = next(node for node in quantized.graph.node if product.input[1] in node.output)
    scale = next(each for each in quantized.graph.initializer if each.name == weight.input[1])
    scale.CopyFrom(numpy_helper.from_array(2 * numpy_helper.to_array(scale), scale.name))
    faults = failures(compare_models(model, quantized, [feeds], best_device()), Limits())
    assert [each.split()[1] for each in faults if each.startswith("node")] == [repr(name)]


def test_whisper_unquantised():
    def feeds(batch, tokens):
        ids = torch.randint(50_000, (batch, tokens)).numpy()
        return {
            "input_features": torch.randn(batch, 80, 3000).mul(0.3).numpy(),
            "decoder_input_ids": ids,
            "decoder_attention_mask": np.ones_like(ids),
        }

    check_unquantized(published("whisper"), feeds(1, 1), feeds(2, 11))
