"""What only a GPU can show of the fused quantisers: graphs, waits and large tensors."""

import pytest
import torch

import fp8kit
from fp8kit import QTensor
from fp8kit.check.cases.fused import dynamic_error
from fp8kit.check.oracles import oracle
from fp8kit.compat import vllm
from tests.support import assert_same, codes_of, name_of
from tests.support.fused import BF16, MOST_OTHER_CODES, OPERATIONS, each_operation, inputs_of

pytestmark = pytest.mark.gpu


@each_operation
@pytest.mark.parametrize("block", ["row", (1, 128)], ids=name_of)
@pytest.mark.parametrize("cols", [128, 5120, 7168, 16384, 28672])
def test_the_widths_of_models(operation, block, cols):
    call, answer = OPERATIONS[operation]
    inputs = inputs_of((301, cols), "cuda", weight_dtype=BF16)
    assert dynamic_error(call(*inputs, block=block), answer(*inputs)) <= MOST_OTHER_CODES


@each_operation
@pytest.mark.parametrize("block", [(1, 128), "tensor", (128, 128)], ids=name_of)
def test_a_graph_sees_new_inputs_and_nothing_waits(operation, block):
    call, inputs = OPERATIONS[operation][0], inputs_of((200, 1024), "cuda")
    call(*inputs, block=block)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call(*inputs, block=block)
    for size in (4, 2**-6):  # a smaller one too: a maximum left from before must not count
        for each in inputs:
            each.normal_(std=size)
        graph.replay()
        expected = call(*inputs, block=block)
        assert_same(codes_of(result.data), codes_of(expected.data))
        assert_same(result.scale, expected.scale)


def test_a_bound_on_the_device_is_read_when_a_graph_runs():
    x, bound = torch.full((3, 64), 100.0, device="cuda"), torch.ones(1, device="cuda")
    options = {"scale_ub": bound, "use_per_token_if_dynamic": True, "dtype": torch.float8_e4m3fn}
    vllm.scaled_fp8_quant(x, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        _, scale = vllm.scaled_fp8_quant(x, **options)
    bound.fill_(7)
    graph.replay()
    assert_same(scale, [[2**-6]] * 3)


@pytest.mark.parametrize("block", [(1, 128), (1, 96)], ids=name_of)
def test_tensors_of_more_than_2_to_the_31_elements(block):
    torch.cuda.empty_cache()
    if torch.cuda.get_device_properties().total_memory < 24 << 30:
        pytest.skip("needs a GPU with 24 GiB")
    both = torch.empty(524292, 8192, device="cuda", dtype=BF16).normal_()
    x, other, weight = both[:, :4096], both[:, 4096:], torch.randn(4096, device="cuda")

    def assert_last_rows(result, exact):
        last = QTensor(result.data[-8:], result.scale[-8:], block)
        assert dynamic_error(last, exact) <= MOST_OTHER_CODES

    gated = oracle.activation(x[-8:]) * other[-8:]
    assert_last_rows(fp8kit.silu_mul_quantize(both, block=block), gated)
    result, sums = fp8kit.add_rms_norm_quantize(x, other, weight, block=block)
    assert_last_rows(result, oracle.rms_norm(x[-8:].double() + other[-8:], weight))
    assert_same(sums[-8:], x[-8:] + other[-8:])
