"""Operators as the first thing that a new thread asks of a GPU."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import fp8kit
from tests.support import assert_product, assert_same, random_operand
from tests.support.operator_calls import OPERATORS, operator_calls

pytestmark = pytest.mark.gpu


def in_new_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


@pytest.mark.parametrize("name", OPERATORS)
def test_every_operator(name):
    call, *tensors = operator_calls("cuda")[name]
    expected = call(*tensors)
    call(*tensors)  # which leaves memory in PyTorch's cache, so that the thread asks for none
    assert_same(in_new_thread(lambda: call(*tensors)), expected)


@pytest.mark.parametrize("way", ["repeated", "with out", "captured"])
def test_a_large_product(way):
    a, b = (random_operand((2048, 256), device="cuda") for _ in range(2))
    out, graph = fp8kit.gemm(a, b).zero_(), torch.cuda.CUDAGraph()
    fp8kit.gemm(a, b)

    def captured():
        with torch.cuda.graph(graph):
            result = fp8kit.gemm(a, b)
        graph.replay()
        return result

    calls = {
        "repeated": lambda: fp8kit.gemm(a, b),
        "with out": lambda: fp8kit.gemm(a, b, out=out),
        "captured": captured,
    }
    assert_product(in_new_thread(calls[way]), a, b)
