"""Quantised files in onnxruntime as it comes. `make test-onnxruntime` tries each release."""

import textwrap
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnxruntime import GraphOptimizationLevel

from fp8kit.onnx import Session
from fp8kit.verify.language_model import sample_text
from tests.support.onnx.patterns import (
    ODD_PRODUCTS,
    OTHERS,
    PRODUCTS,
    chain,
    random_chain,
    ranks_of,
)
from tests.support.onnx.quantized import quantized, run_by_default, sqnr
from tests.support.onnx.text import floats, model_of, oracle

LEVELS = [each for name, each in GraphOptimizationLevel.__members__.items() if "ENABLE" in name]
FORMATS = [torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz]


def check(model, feeds, least=60, **options):
    """Optimising may change the order of sums, but not round once more, which leaves 32 dB."""
    result = quantized(model, [feeds], min_sqnr=None, **options)
    plain = oracle(result).run(None, feeds)
    for level in LEVELS:
        assert min(map(sqnr, run_by_default(result, feeds, level), plain)) > least, level
    # Between two runners, a value near a tie may get the neighbouring code.
    assert min(map(sqnr, Session(result, "cpu").run(None, feeds), plain)) > 30


def test_a_matmul_of_fixed_sizes_with_a_bias():
    text = "g (float[2, 4, 64] x) => (float[2, 4, 32] y) { h = MatMul(x, w) y = Add(h, b) }"
    check(model_of(text, w=floats(64, 32), b=floats(32)), {"x": floats(2, 4, 64, seed=1)})


@pytest.mark.parametrize("step", PRODUCTS | ODD_PRODUCTS)
@pytest.mark.slow
def test_every_kind_of_product_in_every_format(step):
    for rank in ranks_of(step):
        for index, dtype in enumerate(FORMATS):
            check(*chain([step, step], rank, is_static=index != rank - 2), dtype=dtype)
        check(*chain([step], rank, dtype=np.float16), least=50)


@pytest.mark.parametrize("between", OTHERS)
def test_any_node_may_stand_between_two_products(between):
    for step, rank in (("matmul and bias", 3), ("conv and bias", 4), ("gemm", 2)):
        if rank in ranks_of(between):
            check(*chain([step, between, step], rank))
            check(*chain([step, between, step], rank, shown=[1]))


@pytest.mark.parametrize("kind", ["gemm", "conv and bias"])
def test_optimising_rounds_no_bias_and_no_other_value(kind, tmp_path):
    model, feeds = chain([kind, "reshape", kind, "transpose", kind], ranks_of(kind)[0])
    result, options = quantized(model, [feeds], min_sqnr=None), onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "run.onnx"), 3
    onnxruntime.InferenceSession(result.SerializeToString(), options, ["CPUExecutionProvider"])
    as_run = Counter(node.op_type for node in onnx.load(tmp_path / "run.onnx").graph.node)
    assert (as_run["QuantizeLinear"], as_run["DequantizeLinear"]) == (3, 6)


@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph(seed):
    check(*random_chain(seed), dtype=FORMATS[seed % 4])


@pytest.mark.download
def test_minilm_as_published(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    from onnx_exports import onnx_file
    from onnx_inputs import text_inputs

    model = onnx.load_from_string(onnx_file("minilm"))
    feeds = text_inputs("minilm", textwrap.wrap(sample_text(), 180), 2, 24)
    result, (exact,) = quantized(model, [feeds], min_sqnr=None), oracle(model).run(None, feeds)
    ours = sqnr(Session(result, "cpu").run(None, feeds)[0], exact)
    for level in LEVELS:
        assert sqnr(run_by_default(result, feeds, level)[0], exact) == pytest.approx(ours, abs=1)
