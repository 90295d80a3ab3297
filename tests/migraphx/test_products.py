"""Files for AMD cards in real MIGraphX. `make test-migraphx` fetches it and runs these."""

import re
import textwrap
from collections import Counter

import numpy as np
import onnx
import pytest

from fp8kit.onnx import Session
from fp8kit.verify.language_model import sample_text
from tests.migraphx import migraphx_program
from tests.support.onnx.patterns import (
    ODD_PRODUCTS,
    OTHERS,
    PRODUCTS,
    chain,
    random_chain,
    ranks_of,
)
from tests.support.onnx.quantized import quantized, sqnr
from tests.support.onnx.text import oracle

IN_FP8 = {"MatMul": "quant_dot", "Gemm": "quant_dot", "Conv": "quant_convolution"}


@pytest.fixture
def in_migraphx(capfd):
    """Gives a model's outputs, and how many products of each kind compute them."""

    def run(model, feeds):
        outputs = migraphx_program.run(model, feeds)
        products = re.findall(r"= ((?:quant_)?(?:dot|convolution))\b", capfd.readouterr().out)
        return outputs, Counter(products)

    return run


def all_in_fp8(model):
    return Counter(IN_FP8[node.op_type] for node in model.graph.node if node.op_type in IN_FP8)


def for_amd(model, feeds, target="gfx942", **options):
    return quantized(model, [feeds], target=target, min_sqnr=None, **options)


def assert_like_session(outputs, model, feeds, least=60):
    for found, expected in zip(outputs, Session(model, "cpu").run(None, feeds), strict=True):
        assert sqnr(found, expected) > least


@pytest.mark.parametrize("target", ["gfx942", "gfx950", "gfx1200", "gfx1201", "gfx90a", "gfx1100"])
def test_a_file_for_any_amd_card_reaches_the_fp8_products(target, in_migraphx):
    model, feeds = chain(["conv and bias", "relu", "matmul and bias"], 4)
    outputs, products = in_migraphx(result := for_amd(model, feeds, target), feeds)
    assert products == {"quant_convolution": 1, "quant_dot": 1}
    assert_like_session(outputs, result, feeds)


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(("step", "rank"), [(s, rank) for s in PRODUCTS for rank in ranks_of(s)])
def test_every_kind_of_product_is_in_fp8(step, rank, dtype, in_migraphx):
    model, feeds = chain([step], rank, dtype=dtype)
    result = for_amd(model, feeds, quantize_shortcuts=False)
    outputs, products = in_migraphx(result, feeds)
    assert products == all_in_fp8(model)
    assert_like_session(outputs, result, feeds, 60 if dtype == np.float32 else 40)


@pytest.mark.parametrize("step", ODD_PRODUCTS)
def test_the_rest_are_in_float32_and_right(step, in_migraphx):
    model, feeds = chain([step], 2)
    (found,), products = in_migraphx(for_amd(model, feeds), feeds)
    assert products == {"dot": 1}
    assert sqnr(found, oracle(model).run(None, feeds)[0]) > 28


@pytest.mark.parametrize("between", OTHERS)
def test_any_node_may_stand_between_two_products(between, in_migraphx):
    model, feeds = chain(["conv and bias", between, "matmul and bias"], 4)
    outputs, products = in_migraphx(result := for_amd(model, feeds), feeds)
    assert products == all_in_fp8(model)
    assert_like_session(outputs, result, feeds)


def test_a_residual_stream_is_not_rounded(in_migraphx):
    model, feeds = chain(["norm", "matmul", "sum"], 3, earlier=[0, 0, 1])
    outputs, _ = in_migraphx(result := for_amd(model, feeds), feeds)
    assert_like_session(outputs, result, feeds)


@pytest.mark.parametrize("step", ["residual block", "projected shortcut"])
def test_a_shortcut_in_fp8_is_no_worse_than_in_the_file(step, in_migraphx):
    model, feeds = chain([step], 4)
    (found,), products = in_migraphx(result := for_amd(model, feeds), feeds)
    (exact,), (stated,) = oracle(model).run(None, feeds), oracle(result).run(None, feeds)
    assert products == all_in_fp8(model)
    assert sqnr(found, exact) > sqnr(stated, exact) - 0.1


@pytest.mark.parametrize("seed", range(40))
def test_a_random_graph(seed, in_migraphx):
    model, feeds = random_chain(seed, PRODUCTS)
    result = for_amd(model, feeds, quantize_shortcuts=False)
    outputs, products = in_migraphx(result, feeds)
    assert products == all_in_fp8(model)
    assert_like_session(outputs, result, feeds)


@pytest.mark.download
def test_minilm_as_published(in_migraphx):
    from onnx_exports import onnx_file
    from onnx_inputs import text_inputs

    model = onnx.load_from_string(onnx_file("minilm"))
    feeds = text_inputs("minilm", textwrap.wrap(sample_text(), 180), 1, 24)
    (found,), products = in_migraphx(result := for_amd(model, feeds), feeds)
    (exact,), (ours,) = oracle(model).run(None, feeds), Session(result, "cpu").run(None, feeds)
    assert products == {"quant_dot": 48}
    assert sqnr(found, exact) == pytest.approx(sqnr(ours, exact), abs=1)
