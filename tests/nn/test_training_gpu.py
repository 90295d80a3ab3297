"""What only a GPU can show of training: graphs, streams, real sizes and huge tensors."""

import itertools

import pytest
import torch

import fp8kit
from fp8kit.check.oracles import oracle
from tests.support import (
    E4M3,
    E4M3FNUZ,
    NAN,
    assert_grouped_product,
    group_slices,
    name_of,
    row_and_block_scales,
)
from tests.support.layer_cases import (
    LEAST_DECIBELS,
    TRAINING_RECIPES,
    assert_decibels,
    assert_same_results,
    decibels,
    layer,
    leaves_of,
    normal_case,
    step,
    wide_results,
)

pytestmark = pytest.mark.gpu

DEVICE, BF16 = "cuda", torch.bfloat16
each_recipe = pytest.mark.parametrize("recipe", TRAINING_RECIPES)
# Few rows are kept for the backward pass as they are, and many as codes.
each_layer = pytest.mark.parametrize(
    "sizes", [5, 1500, [3, 0, 9, 1], [700, 0, 1300, 1]], ids=name_of
)
# Each mean size gets another tile.
each_load = pytest.mark.parametrize(("experts", "mean"), [(128, 2), (64, 30), (32, 200), (8, 2000)])


@pytest.fixture(autouse=True)
def _free_memory():
    yield
    torch.cuda.empty_cache()


@pytest.fixture(params=[pytest.param("hopper", marks=pytest.mark.hopper), "portable", "decoded"])
def backend(request):
    decoded = request.param == "decoded"
    with fp8kit.use_backend("portable" if decoded else request.param, fp8_units=not decoded):
        yield


def routed(experts, mean):
    """Uneven group sizes, with an empty group."""
    sizes = torch.randint(2 * mean + 1, (experts,)).tolist()
    sizes[1] = 0
    return sizes


def gradient_step(case, recipe):
    """As `step`, but with no `.grad` to accumulate, so that a graph can hold it."""
    leaves = leaves_of(case)
    output = layer(*leaves, case.offsets, recipe=recipe)
    return [output.detach(), *torch.autograd.grad(output, leaves, case.grad)]


@each_load
@row_and_block_scales
@pytest.mark.parametrize("shape", [(1536, 2048), (1001, 777)], ids=name_of)
def test_grouped_products_at_real_sizes(backend, experts, mean, blocks, shape):
    n, k = shape[0] * 8 // experts, shape[1]  # more experts are narrower
    x, weight, bias, offsets, _ = normal_case(routed(experts, mean), n, k, DEVICE, BF16, unused=37)
    a, b = fp8kit.quantize(x, block=blocks[0]), fp8kit.quantize(weight, block=blocks[1])
    for out_dtype in (torch.float32, BF16):
        result = fp8kit.grouped_gemm(a, b, offsets, bias=bias, out_dtype=out_dtype)
        assert_grouped_product(result, a, b, offsets, bias)


@each_load
@each_recipe
@pytest.mark.parametrize("dtype", [E4M3, E4M3FNUZ], ids=name_of)
def test_grouped_training_at_real_sizes(backend, experts, mean, recipe, dtype):
    sizes = routed(experts, mean)
    case = normal_case(sizes, 384, 640, DEVICE, BF16, unused=37)
    case.x[sum(sizes) :] = case.grad[sum(sizes) :] = NAN
    results, expected = step(case, recipe=recipe, dtype=dtype), wide_results(case)
    assert_decibels(results, expected)
    for group, rows in enumerate(group_slices(case.offsets, len(case.x))):
        # One wrong group would hardly move the whole. A right one of a single row is noisier.
        for index, where in enumerate((rows, rows, group, group)):
            assert decibels(results[index][where], expected[index][where]) > 25


@each_recipe
@pytest.mark.parametrize("shape", [(4096, 2048, 3072), (4001, 1283, 777)], ids=name_of)
def test_dense_training_at_real_sizes(backend, recipe, shape):
    case = normal_case(*shape, DEVICE, BF16)
    assert_decibels(step(case, recipe=recipe), wide_results(case))


@each_recipe
@each_layer
def test_neither_pass_waits_for_the_device(backend, recipe, sizes):
    case = normal_case(sizes, 256, 384, DEVICE, BF16, unused=3)
    frozen = case._replace(weight=fp8kit.quantize(case.weight))
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step(case, recipe=recipe)
        step(frozen, recipe=recipe)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_decibels(results, wide_results(case), least=27)


@each_recipe
@each_layer
def test_a_captured_step_sees_new_offsets_and_values(backend, recipe, sizes):
    case = normal_case(sizes, 256, 384, DEVICE, BF16, unused=3)
    gradient_step(case, recipe)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        replayed = gradient_step(case, recipe)
    rows = len(case.x)
    # Ever smaller values: a maximum left from before must not count.
    for size, ends in [
        (1, [0, 0, 0, rows]),
        (2**-10, [1, rows // 2, rows // 2, rows - 1]),
        (2**-20, [0, 0, 0, 0]),
        (2**-30, [rows + 9, 0, 1, -1]),
    ]:
        for tensor in (case.x, case.weight, case.bias, case.grad):
            tensor.normal_(std=size)
        if case.offsets is not None:
            case.offsets.copy_(torch.tensor(ends))
        for tensor in replayed:
            tensor.fill_(NAN)
        graph.replay()
        assert_same_results(replayed, step(case, recipe=recipe))


@each_recipe
def test_steps_run_on_two_streams_at_once(backend, recipe):
    cases = [normal_case(sizes, 1024, 2048, DEVICE, BF16) for sizes in ([900, 3000], [3899, 1])]
    expected = [gradient_step(case, recipe) for case in cases]
    streams, found = [torch.cuda.Stream() for _ in cases], []
    torch.cuda.synchronize()
    for _ in range(8):
        for stream, case, wanted in zip(streams, cases, expected, strict=True):
            with torch.cuda.stream(stream):
                found.append((gradient_step(case, recipe), wanted))
    torch.cuda.synchronize()
    for results, wanted in found:
        assert_same_results(results, wanted)


def ends_of(span, count=64):
    """Its first and last indices."""
    inside = range(span.start, span.stop)
    return sorted({*inside[:count], *inside[-count:]})


def check_samples(case, results, label):
    """The corners of each result, in the first and the last group."""
    x, weight, _, offsets, grad = case
    spans = [slice(0, len(x))] if offsets is None else group_slices(offsets, len(x))
    stack, grad_stack = (each.view(-1, *each.shape[-2:]) for each in (weight, results.weight))
    some_n, some_k = (ends_of(slice(0, size)) for size in stack.shape[1:])
    for group in {0, len(spans) - 1}:
        span, matrix = spans[group], stack[group]
        rows = ends_of(span)
        output = oracle.product(x[rows], matrix[some_n])
        grad_x = oracle.product(grad[rows], matrix[:, some_k].T)
        grad_weight = oracle.product(grad[span][:, some_n].T, x[span][:, some_k].T)
        for name, found, expected in [
            ("output", results.output[rows][:, some_n], output),
            ("x", results.x[rows][:, some_k], grad_x),
            ("weight", grad_stack[group][some_n][:, some_k], grad_weight),
        ]:
            assert decibels(found, expected) >= LEAST_DECIBELS, (*label, group, name)
    last_bias = results.bias.view(len(spans), -1)[-1, some_n]
    assert decibels(last_bias, grad[spans[-1]][:, some_n].double().sum(0)) > 45, label
    assert not results.output[spans[-1].stop :].any()
    assert not results.x[spans[-1].stop :].any()


# In each, the last 64 rows or more lie past element 2^31.
LONG = [300_001, 0, 224_000, 700]
HUGE = {
    "x": (LONG, 128, 4096),
    "gradient": (LONG, 4096, 128),
    "weight": ([130, *[3] * 127, 200], 4096, 4096),
    "dense x": (sum(LONG), 128, 4096),
    "dense gradient": (sum(LONG), 4096, 128),
    "dense weight": (256, sum(LONG), 4096),
}


def test_tensors_of_more_than_2_to_the_31_elements():
    """One test, so that no two of these cases are on the card at once."""
    if torch.cuda.get_device_properties().total_memory < 30 << 30:
        pytest.skip("needs a GPU with 30 GiB")
    sm90 = not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)
    backends = ["hopper", "portable"] if sm90 else ["portable"]
    for name, shape in HUGE.items():
        case = normal_case(*shape, DEVICE, BF16, unused=5)
        case.bias.zero_()
        assert max(case.x.numel(), case.weight.numel(), case.grad.numel()) > 2**31
        for recipe, backend in itertools.product(TRAINING_RECIPES, backends):
            with fp8kit.use_backend(backend):
                check_samples(case, step(case, recipe=recipe), (name, recipe, backend))
            torch.cuda.empty_cache()
        del case


@pytest.mark.parametrize("sizes", [1500, [700, 0, 1300, 1]], ids=name_of)
def test_reduce_overhead_replays_both_passes(sizes):
    torch._dynamo.reset()
    compiled = torch.compile(layer, fullgraph=True, mode="reduce-overhead")
    for _ in range(4):
        case = normal_case(sizes, 256, 512, DEVICE, BF16)._replace(bias=None)
        torch.compiler.cudagraph_mark_step_begin()
        assert_same_results(step(case, call=compiled), step(case))
