"""mqa_logits and paged_mqa_logits."""

import itertools

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import fp8kit
from fp8kit import QTensor
from fp8kit.check.oracles import logits_oracle
from tests.support import (
    E4M3,
    E4M3FNUZ,
    E5M2,
    INF,
    NAN,
    assert_same,
    each_format,
    name_of,
    random_operand,
    strided,
)
from tests.support.logits_inputs import (
    PagedCall,
    assert_logits,
    contiguous_call,
    expected_logits,
    indices,
)

pytestmark = pytest.mark.usefixtures("poisoned_allocations")
both_encodings = pytest.mark.parametrize("dtype", [E4M3, E4M3FNUZ], ids=name_of)
MOST, LEAST = 2**31 - 1, -(2**31)


def small_call(heads, weights, keys, scales, window, dtype, device):
    """One query. Zeros widen everything to 32 dimensions."""
    q, k = (
        torch.nn.functional.pad(torch.tensor(each, dtype=torch.float32), (0, 30)).to(dtype)
        for each in ([heads], keys)
    )
    k = QTensor(k, torch.tensor(scales, dtype=torch.float32)[:, None], "row").to(device)
    weights = torch.tensor([weights], dtype=torch.float32, device=device)
    return [q.to(device), k, weights, *(indices([bound], device) for bound in window)]


def worked_example(window, dtype, device):
    keys = [[1, 1], [2, -1], [0, 4], [-2, 1]]
    return small_call([[1, 2], [-1, 1]], [0.5, -2], keys, [1, 0.5, 0.25, 2], window, dtype, device)


def assert_call(arguments):
    assert_logits(fp8kit.mqa_logits(*arguments), expected_logits(*arguments))


def assert_paged_call(call, preshuffled=False):
    found = fp8kit.paged_mqa_logits(*call.arguments(preshuffled), preshuffled=preshuffled)
    assert_logits(found, call.expected())


@each_format
def test_a_worked_example(device, dtype):
    assert_same(fp8kit.mqa_logits(*worked_example((0, 4), dtype, device)), [[1.5, 0, -1, -12]])
    assert_same(fp8kit.mqa_logits(*worked_example((1, 3), dtype, device)), [[-INF, 0, -1, -INF]])


def test_the_worked_example_in_pages(device):
    q, k, weights, _, _ = worked_example((0, 4), E4M3, device)
    pages = k.data.view(torch.uint8).view(2, 2, 32).flip(0)
    cache = logits_oracle.cache_of(pages, k.scale.view(2, 2).flip(0), False)
    lengths, table = indices([4], device), indices([[1, 0]], device)
    twice = q.expand(1, 2, 2, 32), cache, weights.expand(2, 2)
    found = fp8kit.paged_mqa_logits(*twice, lengths, table, 5)
    assert_same(found, [[1.5, 0, -1, -INF, -INF], [1.5, 0, -1, -12, -INF]])


def test_the_relu_comes_before_the_weights_and_a_masked_cell_is_not_zero(device):
    keys = [[1, 1], [2, -4], [-1, 3], [8, 8]]
    call = small_call([[1, 0], [0, 1]], [1, -2], keys, [1, 0.5, 2, 1], (1, 3), E4M3, device)
    assert_same(fp8kit.mqa_logits(*call), [[-INF, 1, -12, -INF]])


def test_the_relu_comes_after_a_key_scale_of_any_sign(device):
    call = small_call([[1, 0], [0, 1]], [1, 10], [[2, -4]] * 3, [2, -2, 0], (0, 3), E4M3, device)
    assert_same(fp8kit.mqa_logits(*call), [[4, 80, 0]])


@both_encodings
@pytest.mark.parametrize(("heads", "depth"), list(itertools.product((32, 64), (64, 128))))
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 16), (1, 113), (17, 76)])
def test_small_causal_shapes(device, queries, keys, heads, depth, dtype):
    ends = range(keys - queries + 1, keys + 1)
    assert_call(contiguous_call([0] * queries, ends, keys, heads, depth, dtype, device))


@both_encodings
@pytest.mark.parametrize(("heads", "depth"), list(itertools.product((32, 64), (64, 128))))
@pytest.mark.parametrize(
    ("queries", "keys"), [(61, 113), (61, 1024), (128, 1024), (1024, 1024), (1024, 1560)]
)
@pytest.mark.slow
def test_larger_causal_shapes(fast_device, queries, keys, heads, depth, dtype):
    ends = range(keys - queries, keys)
    assert_call(contiguous_call([0] * queries, ends, keys, heads, depth, dtype, fast_device))


@pytest.mark.ragged
@pytest.mark.parametrize(
    ("heads", "depth"),
    [(1, 32), (3, 48), (24, 100), (96, 160), (128, 256), (300, 32), (8, 33), (2, 1), (16, 400)],
)
def test_any_number_of_heads_and_any_head_size(device, heads, depth):
    assert_call(contiguous_call([0, 30, 9], [70, 50, 61], 70, heads, depth, device=device))
    assert_paged_call(PagedCall([40, 9], 8, 3, heads, depth, device=device))


@pytest.mark.ragged
def test_windows_are_clamped_and_may_be_empty(device):
    windows = [(-5, 9), (690, 9000), (LEAST, MOST), (MOST, LEAST), (7, 7), (9, 3), (700, 800)]
    windows += [(-9, -1), (255, 257), (256, 512), (0, 1), (699, 700), *[(5, 5)] * 20, (600, 601)]
    assert_call(contiguous_call(*zip(*windows, strict=True), 700, device=device))


@pytest.mark.parametrize("seed", range(3))
def test_random_windows(device, seed):
    torch.manual_seed(seed)
    starts = torch.randint(-20, 1200, (21,)).sort().values
    assert_call(
        contiguous_call(starts, starts + torch.randint(-9, 400, (21,)), 1300, device=device)
    )


def test_indices_may_have_64_bits_and_weights_16(device):
    q, k, weights, _, _ = contiguous_call([0] * 3, [0] * 3, 40, device=device)
    starts, ends = torch.tensor([[-(2**40), 2**32, 3], [2**32 + 5, 2**33, 9]], device=device)
    assert_call([q, k, weights.bfloat16(), starts, ends])
    call = PagedCall([32, 32, 9], 16, device=device)
    call.lengths = torch.tensor([2**32 + 5, -(2**63), 9], device=device)
    call.table, call.weights = call.table.long(), call.weights.half()
    call.table[0, 1] += 2**32
    assert_paged_call(call)


@pytest.mark.parametrize(
    ("queries", "keys", "heads", "depth"),
    [(0, 5, 4, 32), (3, 0, 4, 32), (3, 5, 0, 32), (3, 5, 4, 0)],
)
def test_empty_axes(device, queries, keys, heads, depth):
    assert_call(contiguous_call([1] * queries, [4] * queries, keys, heads, depth, device=device))


@pytest.mark.parametrize(
    ("pages", "table_width", "n", "width"), [(0, 2, 1, 9), (2, 0, 1, 9), (2, 2, 0, 9), (2, 2, 1, 0)]
)
def test_nothing_to_read_from_pages(device, pages, table_width, n, width):
    q, cache, weights, lengths, table, _ = PagedCall([8], 4, n, device=device).arguments()
    found = fp8kit.paged_mqa_logits(
        q, cache[:pages], weights, lengths, table[:, :table_width], width
    )
    assert_same(found, torch.full((n, width), -INF))


@pytest.mark.ragged
def test_strided_arguments(device):
    q, k, *rest = contiguous_call([0, 5, 9], [40, 20, 33], 40, device=device)
    k = QTensor(strided(k.data), strided(k.scale), "row")
    assert_call([strided(q), k, *map(strided, rest)])
    call = PagedCall([40, 17], 16, device=device)
    for name in ("q", "weights", "lengths", "table"):
        setattr(call, name, strided(getattr(call, name)))
    assert_paged_call(call)


@pytest.mark.parametrize("block", ["tensor", "outer", (1, 64), (1, 128), (8, 64)], ids=name_of)
def test_every_block_that_gives_a_key_one_scale(device, block):
    q, _, *rest = contiguous_call([0, 5], [40, 20], 40, device=device)
    k = random_operand((40, 64), block, device=device)
    assert_call([q, k, *rest])
    assert_call([q, k.preshuffle(), *rest])


@pytest.mark.parametrize("dtype", [E5M2, E4M3FNUZ], ids=name_of)
def test_queries_and_keys_may_differ_in_format(device, dtype):
    q, _, *rest = contiguous_call([0, 5], [40, 20], 40, device=device)
    assert_call([q, random_operand((40, 64), "row", dtype, device), *rest])


@each_format
def test_a_nan_reaches_its_own_cells_and_no_others(device, dtype):
    q, k, weights, starts, ends = contiguous_call([0] * 3, [30] * 3, 40, 5, 64, dtype, device)
    expected = expected_logits(q, k, weights, starts, ends)
    nan_code = torch.tensor(NAN).to(dtype).view(torch.uint8).item()
    q.view(torch.uint8)[1, 4, 7] = k.data.view(torch.uint8)[[3, 35], 9] = nan_code
    k.scale[8] = NAN
    found = fp8kit.mqa_logits(q, k, weights, starts, ends)
    reached = torch.zeros(3, 40, dtype=torch.bool, device=device)
    reached[1, :30] = reached[:, [3, 8]] = True
    assert torch.equal(found.isnan(), reached)
    assert_logits(found.masked_fill(reached, 0), expected.masked_fill(reached, 0))


def test_an_infinite_code_never_gives_a_finite_logit(device):
    call = small_call([[1, 0]], [1], [[INF, 0], [-INF, 0], [2, 0]], [1] * 3, (0, 3), E5M2, device)
    assert fp8kit.mqa_logits(*call).isfinite().tolist() == [[False, False, True]]


@pytest.mark.ragged
@both_encodings
@pytest.mark.parametrize(
    ("page_size", "preshuffled"),
    [
        *((size, False) for size in (1, 2, 7, 64, 100, 256)),
        *((size, True) for size in (16, 48, 256)),
    ],
)
def test_every_page_size_and_layout(device, page_size, preshuffled, dtype):
    call = PagedCall([300, 1, 65], page_size, 2, 64, 128, dtype, device, width=333)
    assert_paged_call(call, preshuffled)


@pytest.mark.ragged
@pytest.mark.parametrize("n", [1, 3, 9])
def test_very_uneven_lengths(device, n):
    assert_paged_call(PagedCall([2, 2500, 0, 257], 64, n, device=device, width=2600))


@pytest.mark.ragged
@pytest.mark.parametrize("width", [20, 70])
def test_lengths_are_clamped_to_the_table_and_the_width(device, width):
    call = PagedCall([32] * 5, 16, device=device, width=width)
    call.lengths = indices([33, 1000, MOST, -4, LEAST], device)
    assert_paged_call(call)


@pytest.mark.ragged
@pytest.mark.parametrize("page_size", [4, 256])
def test_a_page_outside_the_cache_holds_no_keys(device, page_size):
    call = PagedCall([5 * page_size], page_size, device=device)
    call.table[0, :4] = indices([-1, 5, MOST, LEAST], device)
    found = fp8kit.paged_mqa_logits(*call.arguments())
    assert found.isfinite().sum(1).tolist() == [page_size - 1, page_size]
    assert_logits(found, call.expected())


@pytest.mark.ragged
@pytest.mark.parametrize(("start", "padding"), [(0, 64), (4, 8), (1, 0), (0, 3)])
@pytest.mark.parametrize("preshuffled", [False, True])
def test_pages_may_be_padded_and_unaligned(device, start, padding, preshuffled):
    call = PagedCall([40, 17], 16, device=device)
    q, cache, *rest = call.arguments(preshuffled)
    stride = cache[0].numel() + padding
    buffer = cache.new_full((start + len(cache) * stride,), 0xFF)
    cache = buffer.as_strided(cache.shape, (stride, *cache.stride()[1:]), start).copy_(cache)
    found = fp8kit.paged_mqa_logits(q, cache, *rest, preshuffled=preshuffled)
    assert_logits(found, call.expected())


def test_weights_may_have_the_shape_of_the_queries(device):
    call = PagedCall([40, 17], 16, device=device)
    q, cache, weights, *rest = call.arguments()
    found = fp8kit.paged_mqa_logits(q, cache, strided(weights.view(2, 2, -1)), *rest)
    assert_logits(found, call.expected())


def test_autocast_and_gradients_change_nothing(default_device):
    q, k, weights, *windows = contiguous_call([0, 5], [40, 20], 40, device=default_device)
    expected = fp8kit.mqa_logits(q, k, weights, *windows)
    with torch.autocast(default_device, torch.bfloat16):
        found = fp8kit.mqa_logits(q, k, weights.requires_grad_(), *windows)
    assert not found.requires_grad
    assert_same(found, expected)


def test_meta_tensors_give_the_shape():
    assert fp8kit.mqa_logits(*contiguous_call([0], [3], 7, device="meta")).shape == (1, 7)
    *tensors, width = PagedCall([9, 3], 4).arguments()
    q, cache, *rest = (each.to("meta") for each in tensors)
    fp8kit.store_paged_keys(torch.empty(2, 64, device="meta"), cache, rest[1], E4M3)
    assert fp8kit.paged_mqa_logits(q, cache, *rest, width).shape == (4, 9)


@pytest.mark.slow
def test_an_indexer_compiles_once_for_any_size(default_device):
    def indexer(q, keys, cache, weights, lengths, table):
        count = len(keys)
        fp8kit.store_paged_keys(keys, cache, torch.arange(count, device=q.device), q.dtype)
        paged = fp8kit.paged_mqa_logits(q[None], cache, weights, lengths, table, count)
        ends = lengths - torch.arange(len(q) - 1, -1, -1, device=q.device)
        return paged, fp8kit.mqa_logits(q, fp8kit.quantize(keys, q.dtype), weights, 0 * ends, ends)

    torch._dynamo.reset()
    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(indexer, fullgraph=True, dynamic=True, backend=counter)
    for queries, count in ((3, 40), (7, 50)):
        q, _, weights, _, _ = contiguous_call([0] * queries, [], 0, device=default_device)
        keys = torch.randn(count, 64, device=default_device)
        caches = torch.zeros(2, 5, 16, 1, 68, dtype=torch.uint8, device=default_device)
        caches = [each.clone() for each in caches]
        rest = weights, indices([count], q.device), indices([range(5)], q.device)
        found, expected = compiled(q, keys, caches[0], *rest), indexer(q, keys, caches[1], *rest)
        assert_same(*caches)
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
        assert_logits(found[0], found[1].double())
    assert counter.frame_count == 1


@pytest.mark.parametrize(
    ("place", "change", "error", "message"),
    [
        (0, lambda q: q.view(torch.uint8), TypeError, "q must have an FP8 type.*uint8"),
        (0, lambda q: q.bfloat16(), TypeError, "q.dtype must be one of torch.float8"),
        (0, lambda q: fp8kit.quantize(q.float()), TypeError, "multiply weights by its scale"),
        (0, lambda q: q[0], ValueError, r"q must have shape \(S, H, D\)"),
        (1, lambda k: k.data.view(torch.uint8), TypeError, "k must be a QTensor"),
        (1, lambda k: k.mT, ValueError, r"k must have shape \(T, 64\)"),
        (1, lambda k: random_operand((9, 64), (1, 32)), ValueError, "one scale for each key"),
        (1, lambda k: random_operand((9, 64), "column"), ValueError, "one scale for each key"),
        (1, lambda k: k.to("meta"), ValueError, "k must be on the same device as q"),
        (2, lambda weights: weights.T, ValueError, r"weights must have shape \(2, 32\)"),
        (2, lambda weights: weights.int(), TypeError, "weights.dtype must be"),
        (3, lambda starts: starts[:1], ValueError, r"starts must have shape \(2,\)"),
        (3, lambda starts: [0, 0], TypeError, "starts must be a torch.Tensor"),
        (4, lambda ends: ends.float(), TypeError, "ends.dtype must be one of torch.int32"),
        (4, lambda ends: ends.to("meta"), ValueError, "ends must be on the same device"),
    ],
)
def test_a_wrong_argument_is_named(place, change, error, message):
    arguments = contiguous_call([0, 0], [9, 9], 9)
    arguments[place] = change(arguments[place])
    with pytest.raises(error, match=message):
        fp8kit.mqa_logits(*arguments)


@pytest.mark.parametrize(
    ("place", "change", "error", "message"),
    [
        (0, lambda q: q.view(torch.uint8), TypeError, "q must have an FP8 type"),
        (0, lambda q: q[0], ValueError, r"q must have shape \(B, n, H, D\)"),
        (1, lambda cache: cache[..., :64], ValueError, r"\(pages, P, 1, 68\).*64 codes and a"),
        (1, lambda cache: cache[:, :, 0], ValueError, r"cache must have shape \(pages, P, 1, 68\)"),
        (1, lambda cache: cache[:, :0], ValueError, "P of 1 or more"),
        (1, lambda cache: cache[:, ::2], ValueError, "cache must have contiguous pages"),
        (1, lambda cache: cache[:1].expand_as(cache), ValueError, "do not overlap"),
        (1, lambda cache: cache.view(E4M3), TypeError, "cache.dtype must be one of torch.uint8"),
        (2, lambda weights: weights[:2], ValueError, r"weights must have shape \(4, 32\)"),
        (3, lambda lengths: lengths[:, None], ValueError, r"lengths must have shape \(2,\)"),
        (4, lambda table: table[:1], ValueError, r"block_table must have shape \(2, "),
        (5, torch.tensor, TypeError, "max_length must be an int"),
        (5, lambda width: -1, ValueError, "max_length must be from 0"),
    ],
)
def test_a_wrong_paged_argument_is_named(place, change, error, message):
    arguments = PagedCall([9, 3], 4).arguments()
    arguments[place] = change(arguments[place])
    with pytest.raises(error, match=message):
        fp8kit.paged_mqa_logits(*arguments)


@pytest.mark.parametrize(("page_size", "depth"), [(8, 64), (16, 40)])
def test_preshuffled_pages_need_whole_tiles(page_size, depth):
    call = PagedCall([9], page_size, depth=depth)
    with pytest.raises(ValueError, match=f"multiples of 16; got {page_size} and {depth}"):
        fp8kit.paged_mqa_logits(*call.arguments(), preshuffled=True)


@pytest.mark.parametrize(
    ("found", "passes"),
    [
        ([-INF, 1, -12], True),
        ([0, 1, -12], False),
        ([-INF, -INF, -12], False),
        ([-INF, NAN, -12], False),
        ([-INF, 1.02, -12], False),
    ],
)
def test_the_measure_of_error_can_fail(found, passes):
    expected = torch.tensor([-INF, 1, -12], dtype=torch.float64)
    assert (logits_oracle.error(torch.tensor(found), expected) <= 1e-3) == passes
