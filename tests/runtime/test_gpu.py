"""What only a GPU can show: graphs, streams, huge tensors and compile counts."""

import pytest
import torch

import fp8kit
from fp8kit import QTensor
from fp8kit.check.oracles import oracle
from tests.support import (
    E4M3,
    RECIPES,
    ROW,
    assert_product,
    assert_same,
    codes_of,
    exact_operand,
    random_operand,
    row_and_block_scales,
)
from tests.support.logits_inputs import PagedCall, assert_logits, contiguous_call, expected_logits

pytestmark = pytest.mark.gpu


@pytest.fixture(
    params=[pytest.param("hopper", marks=pytest.mark.hopper), "portable", "decoded"], autouse=True
)
def _backend(request):
    decoded = request.param == "decoded"
    with fp8kit.use_backend("portable" if decoded else request.param, fp8_units=not decoded):
        yield
    torch.cuda.empty_cache()


def operands(m, n, k, blocks=ROW, positive=False):
    make = torch.rand if positive else torch.randn
    return [
        fp8kit.quantize(make(rows, k, device="cuda", dtype=torch.bfloat16), block=block)
        for rows, block in zip((m, n), blocks, strict=True)
    ]


def captured(call):
    call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


def require_memory(gibibytes):
    if torch.cuda.get_device_properties().total_memory < gibibytes << 30:
        pytest.skip(f"needs a GPU with {gibibytes} GiB")


@pytest.mark.parametrize(
    "shape",
    [
        (1, 50257, 768),
        (300, 50257, 768),
        (4097, 1283, 100),
        (5, 3, 1 << 20),
        (8192, 7424, 8192),
        (70000, 16, 48),
        (4001, 1280, 4112),
    ],
    ids=str,
)
@row_and_block_scales
def test_large_shapes(shape, blocks):
    a, b = operands(*shape, blocks)
    assert_product(fp8kit.gemm(a, b, out_dtype=torch.float32), a, b)


@pytest.mark.parametrize("shape", [(16, 256), (16, 8192), (256, 256), (2048, 2048)], ids=str)
@row_and_block_scales
def test_long_positive_sums(shape, blocks):
    a, b = operands(*shape, 32768, blocks, positive=True)
    assert_product(fp8kit.gemm(a, b, out_dtype=torch.float32), a, b, tolerance=1e-3)


@pytest.mark.parametrize("block", ["row", (1, 128), "tensor"], ids=str)
def test_tensors_of_more_than_2_to_the_31_elements(block):
    require_memory(24)
    x = torch.empty(524289, 4096, device="cuda", dtype=torch.bfloat16).normal_()
    x[-1, -1] = 100  # the largest value, so the last row alone gets the same scales
    whole, last = fp8kit.quantize(x, block=block), fp8kit.quantize(x[-1:], block=block)
    assert_same(codes_of(whole.data[-1:]), codes_of(last.data))
    assert_same(codes_of(fp8kit.cast(x, E4M3)[-1]), codes_of(x[-1].to(E4M3)))
    del x
    weight = fp8kit.quantize(
        torch.randn(4096, 4096, device="cuda"), block=(128, 128) if block == (1, 128) else block
    )
    assert_product(fp8kit.gemm(whole, weight)[-1:], last, weight)
    if block != (1, 128):
        few = QTensor(weight.data[:2], weight.scale[:2] if block == "row" else weight.scale, block)
        assert_product(fp8kit.gemm(few, whole)[:, -1:], few, last, tolerance=5e-3)


def test_a_graph_survives_larger_calls_and_sees_new_inputs():
    x, weight = torch.ones(1, 4096, device="cuda"), exact_operand(torch.ones(16, 4096), "cuda")
    recipe = fp8kit.Recipe("tensor", "tensor", pow2=True)
    graph, result = captured(lambda: fp8kit.linear(x, weight, recipe=recipe))
    graph.replay()
    assert_same(result, torch.full((1, 16), 4096))
    fp8kit.gemm(*operands(512, 1280, 8192))
    for value in (2, 2**-20):  # a smaller one too: a maximum left from before must not count
        x.fill_(value)
        for _ in range(100):
            result.zero_()
            graph.replay()
            assert_same(result, torch.full((1, 16), 4096 * value))


@pytest.mark.parametrize("m", [1, 512])
def test_graphs_and_eager_calls_run_on_several_streams_at_once(m):
    pairs = [operands(m, 1280, 8192) for _ in range(4)]
    expected = [fp8kit.gemm(*pair) for pair in pairs]
    graphs = [captured(lambda pair=pair: [fp8kit.gemm(*pair) for _ in range(20)]) for pair in pairs]
    streams, results = [torch.cuda.Stream() for _ in pairs], [[] for _ in pairs]
    torch.cuda.synchronize()
    for _ in range(10):
        for stream, (graph, _), pair, found in zip(streams, graphs, pairs, results, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
                found.append(fp8kit.gemm(*pair))
    torch.cuda.synchronize()
    for wanted, (_, replayed), found in zip(expected, graphs, results, strict=True):
        assert all(torch.equal(each, wanted) for each in replayed + found)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("m", [2, 200, 1500])
def test_kernels_that_start_early_wait_for_their_inputs(recipe, m):
    layers = [
        fp8kit.nn.Linear.from_float(
            torch.nn.Linear(2048, 2048, device="cuda", dtype=torch.bfloat16), recipe=recipe
        )
        for _ in range(8)
    ]
    x = torch.randn(m, 2048, device="cuda", dtype=torch.bfloat16)
    with torch.no_grad():
        graph, result = captured(lambda: torch.nn.Sequential(*layers)(x))
        for _ in range(5):
            expected = x.normal_()
            for layer in layers:
                expected = layer(expected)
                torch.cuda.synchronize()
            graph.replay()
            assert torch.equal(result, expected)


@pytest.mark.parametrize("recipe", RECIPES)
def test_no_operator_waits_for_the_device(recipe):
    x, weight = torch.randn(3, 8192, device="cuda"), random_operand((64, 8192), device="cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = fp8kit.linear(x, weight, recipe=recipe)
        fp8kit.cast(x, E4M3)
        fp8kit.quantize(x, scale=0.5).to_format(torch.float8_e4m3fnuz).dequantize()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert oracle.relative_error(result, oracle.product(x, weight)) < 0.05


@pytest.mark.parametrize("m", [1, 64])
def test_weight_only_makes_no_copy_of_the_weight_for_few_rows(m):
    x = torch.randn(m, 8192, device="cuda", dtype=torch.bfloat16)
    weight = fp8kit.quantize(torch.randn(7424, 8192, device="cuda"))
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    result = fp8kit.linear(x, weight, recipe="weight_only")
    assert torch.cuda.max_memory_allocated() - before < weight.data.nbytes / 2
    assert_product(result, x, weight)


@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e4m3fnuz], ids=["ocp", "fnuz"])
@pytest.mark.parametrize(("heads", "depth"), [(32, 32), (32, 128), (64, 64), (64, 128)])
@pytest.mark.parametrize(("queries", "keys"), [(2048, 8192), (8192, 65536), (131073, 4096)])
def test_logits_of_long_prompts_and_of_more_than_2_gib(queries, keys, heads, depth, dtype):
    require_memory(16)
    ends = torch.arange(queries) % keys + max(0, keys - queries) + 1
    q, k, *by_row = contiguous_call(ends // 3, ends, keys, heads, depth, dtype, "cuda")
    rows = torch.linspace(0, queries - 1, 33, dtype=torch.float64).long()
    some_queries = q.view(torch.uint8)[rows].view(dtype)
    expected = expected_logits(some_queries, k, *(each[rows] for each in by_row))
    assert_logits(fp8kit.mqa_logits(q, k, *by_row)[rows], expected)


@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e4m3fnuz], ids=["ocp", "fnuz"])
@pytest.mark.parametrize(("n", "heads"), [(1, 64), (2, 32), (2, 64)])
@pytest.mark.parametrize(("sequences", "length"), [(256, 4096), (8, 65536)])
def test_paged_logits_of_large_batches(sequences, length, n, heads, dtype):
    lengths = torch.randint(length // 2, length * 3 // 2, (sequences,)).tolist()
    call = PagedCall(lengths, 64, n, heads, 128, dtype, "cuda")
    assert_logits(fp8kit.paged_mqa_logits(*call.arguments()), call.expected())


def test_an_indexer_in_a_graph_sees_new_keys_and_lengths():
    call = PagedCall([900, 900], 64, 2, 64, 128, device="cuda")
    q, cache, *rest = call.arguments()
    keys = torch.randn(call.scales.numel(), 128, device="cuda")
    slots = torch.arange(len(keys), device="cuda")

    def step():
        fp8kit.store_paged_keys(keys, cache, slots, E4M3)
        return fp8kit.paged_mqa_logits(q, cache, *rest)

    graph, result = captured(step)
    for lengths in ([900, 3], [65, 512]):
        stored = fp8kit.quantize(keys.normal_(), E4M3)
        call.codes, call.scales = stored.data.view_as(call.codes), stored.scale.view_as(call.scales)
        call.lengths.copy_(torch.tensor(lengths))
        graph.replay()
        assert_logits(result, call.expected())
