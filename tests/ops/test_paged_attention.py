import math

import pytest
import torch

import fp8kit
from fp8kit import KVCache
from tests.support import E4M3, INF, NAN, each_format, expected_quantization, strided
from tests.support.attention import Sequences, cached_values, error


@pytest.mark.parametrize("page_size", [1, 3, 16, 64, 256])
@pytest.mark.parametrize("tokens", [1, 3])
def test_any_page_size_with_uneven_lengths(device, poisoned_allocations, page_size, tokens):
    sequences = Sequences(device, [300, 2, 0, 128], page_size)
    sequences.assert_right(sequences.queries(tokens))


@pytest.mark.parametrize(
    ("size", "width", "tokens", "group"),
    [(128, 128, 1, 4), (64, 64, 1, 1), (40, 24, 1, 7), (256, 256, 2, 3), (192, 128, 40, 2)],
)
def test_any_heads(device, poisoned_allocations, size, width, tokens, group):
    sequences = Sequences(device, [150, 41], 64, size=size, value_dim=width)
    sequences.assert_right(sequences.queries(tokens, group, torch.bfloat16))


@each_format
def test_any_format(device, dtype):
    sequences = Sequences(device, [70], dtype=dtype)
    sequences.assert_right(sequences.queries(dtype=torch.float16))


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize(
    "names", ["window", "softcap scale", "sinks", "key_starts", "window softcap sinks key_starts"]
)
def test_options_allow_for_the_center(device, names, tokens):
    center = torch.randn(2, 32, device=device)
    sinks = torch.tensor([-INF, 0, 2, 200], device=device)
    every = {"window": 140, "softcap": 2.0, "scale": -0.3, "sinks": sinks}
    every["key_starts"] = torch.tensor([391, 8], device=device)
    sequences = Sequences(device, [520, 9], key_center=center)
    sequences.assert_right(
        sequences.queries(tokens), **{each: every[each] for each in names.split()}
    )


@pytest.mark.parametrize("splits", [8, 9, pytest.param(70, marks=pytest.mark.slow)])
def test_any_number_of_splits_is_joined(device, poisoned_allocations, monkeypatch, splits):
    monkeypatch.setattr("fp8kit.backends.portable.attention.paged.key_splits", lambda *_: splits)
    sequences = Sequences(device, [128 * splits - 5, 130], 64, 1, value_dim=160)
    sequences.assert_right(sequences.queries())


def test_a_window_reads_no_page_behind_it(device):
    sequences = Sequences(device, [300])
    q, stale = sequences.queries(2), torch.full((280, 2, 32), NAN, device=device)
    expected = sequences.assert_right(q, window=19)
    sequences.cache.store(stale, stale, sequences.slots(0, 0, 280))
    sequences.table[0, :9] = -1
    assert torch.equal(sequences.attend(q, window=19), expected)


def test_keys_without_a_page_are_not_seen(device):
    sequences = Sequences(device, [48, 48])
    q = sequences.queries()
    sequences.lengths[:] = 16
    expected = sequences.expected(q)
    sequences.lengths[:] = torch.tensor([48, 2**31 - 1])
    sequences.table[:, 1], sequences.table[:, 2] = -1, len(sequences.cache.keys)
    assert error(sequences.attend(q), expected) < 1e-3
    sequences.table[:, 0] = -7
    assert not sequences.attend(q).any()


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("side", range(2))
def test_a_new_tokens_nan_spares_the_tokens_before_it(device, side, static):
    sequences = Sequences(device, [40], **{"key_scale": 0.02, "value_scale": 0.1} if static else {})
    q, new = sequences.queries(4), torch.ones(2, 1, 2, 32, device=device)
    expected = sequences.expected(q)
    new[side, 0, 0, 5] = INF
    sequences.cache.store(*new, sequences.slots(0, 38, 39))
    result = sequences.attend(q)
    assert error(result[:, :2], expected[:, :2]) < 1.5e-3
    assert result[0, 2:, :2, 5].isnan().all()
    assert result[0, 2:, 2:].isfinite().all()


def test_a_servers_cache_is_read_and_written_in_place(device):
    """Keys and values in one tensor, with a scale for each head and one for all."""
    pool = torch.zeros(4, 2, 16, 2, 32, dtype=E4M3, device=device)
    scales = torch.tensor([0.01, 0.03], device=device), torch.tensor(0.02, device=device)
    sequences = Sequences(device, [45])
    sequences.cache = KVCache.wrap(pool[:, 0], pool[:, 1], *scales)
    k, v = torch.randn(2, 45, 2, 32, device=device)
    k[0, 0, 0] = 1e30
    sequences.cache.store(k, v, slots := sequences.slots(0, 0, 45))
    stored = pool.float().transpose(0, 1).flatten(1, 2)[:, slots]
    assert stored[0, 0, 0, 0] == 448
    assert torch.equal(stored[1], (v / scales[1]).to(E4M3).float())
    expected = sequences.assert_right(q := sequences.queries())
    sequences.cache = KVCache.wrap(strided(pool[:, 0]), strided(pool[:, 1]), *scales)
    sequences.table, sequences.lengths = strided(sequences.table.long()), sequences.lengths.long()
    assert error(sequences.attend(strided(q)), expected.double()) < 1e-3


@each_format
def test_each_token_and_head_is_quantised_as_a_row_is(device, dtype):
    cache = KVCache(3, 5, 2, 40, value_dim=7, dtype=dtype, device=device)
    given = [torch.randn(9, 2, size, device=device).bfloat16() for size in (40, 7)]
    slots = torch.tensor([14, -1, 0, 15, 6, 7, 2**40, 3, 9], device=device)
    cache.store(*map(strided, given), slots)
    kept = (slots >= 0) & (slots < 15)
    for x, codes, scales in zip(given, cache.parts()[:2], cache.parts()[2:4], strict=True):
        expected_codes, expected_scales = expected_quantization(x[kept].flatten(0, 1), dtype, "row")
        codes, scales = codes.view(torch.uint8).flatten(0, 1), scales.flatten(0, 1)
        assert torch.equal(codes[slots[kept]].flatten(0, 1).cpu(), expected_codes.view(torch.uint8))
        assert torch.equal(scales[slots[kept]].flatten().cpu(), expected_scales.flatten())
        assert scales.count_nonzero() == codes.any(2).count_nonzero() == 12
    before = cached_values(cache)
    cache.store(*given, torch.full_like(slots, -1))
    assert all(map(torch.equal, cached_values(cache), before))


def test_a_center_keeps_the_digits_of_keys_with_constant_channels(device):
    k, center = torch.randn(16, 1, 32, device=device), torch.zeros(1, 32, device=device)
    center[:, -3:] = 200
    cache = KVCache(1, 16, 1, 32, device=device, key_center=center)
    cache.store(k + center, k, torch.arange(16, device=device))
    assert error(cached_values(cache)[0][0] - center, k.double()) < 0.03


@pytest.mark.parametrize(("of_q", "of_v"), [(2.0**-60, 2.0**90), (2.0**60, 2.0**-90)])
def test_magnitudes_need_no_calibration(device, of_q, of_v):
    sequences = Sequences(device, [200])
    k, v = torch.randn(2, 200, 2, 32, device=device)
    v[::2] = 0
    sequences.cache.store(k / of_q, v * of_v, sequences.slots(0, 0, 200))
    sequences.assert_right(sequences.queries() * of_q)


def test_a_long_context_keeps_its_light_keys_and_its_mean(fast_device):
    """The first key holds half of the weight."""
    count = 131072
    sequences = Sequences(fast_device, [count], 64, 1, 64)
    k = torch.zeros(count, 1, 64, device=fast_device)
    v, q = torch.randn_like(k) + 2, torch.ones(1, 1, 1, 64, device=fast_device)
    k[0], v[0] = math.log(count) / 8, 0
    sequences.cache.store(k, v, sequences.slots(0, 0, count))
    assert (sequences.assert_right(q) - 1).abs().max() < 0.01


@pytest.mark.parametrize("size", [64, 128])
def test_the_cache_takes_little_more_than_half_of_bf16s_memory(size):
    assert KVCache(4, 16, 8, size).nbytes <= 0.54 * (2 * 4 * 16 * 8 * size * 2)


def test_nothing_to_store_or_read(device):
    cache, none = KVCache(0, 4, 1, 8, device=device), torch.zeros(2, 0, device=device).int()
    q = torch.ones(2, 1, 1, 8, device=device)
    cache.store(q[0], q[0], torch.zeros(1, device=device).int())
    assert not fp8kit.paged_attention(q, cache, none.sum(1) + 3, none).any()
    assert fp8kit.paged_attention(q[:0], cache, none[0], none[:0]).shape == (0, 1, 1, 8)


@pytest.mark.slow
def test_a_step_compiles_whole(default_device):
    sequences = Sequences(default_device, [20, 33])
    slots = torch.cat([sequences.slots(0, 19, 20), sequences.slots(1, 32, 33)])

    def step(q, k):
        sequences.cache.store(k, -k, slots)
        return sequences.attend(q)

    q, k = sequences.queries(), torch.randn(2, 2, 32, device=default_device)
    result = torch.compile(step, fullgraph=True)(q, k)
    assert error(result, sequences.expected(q)) < 1.5e-3
    assert torch.equal(result, step(q, k))


@pytest.mark.gpu
def test_a_graph_follows_the_lengths_on_the_device():
    sequences = Sequences("cuda", [9000, 700], 64, 8, 128)
    q, graph = sequences.queries(group=4, dtype=torch.bfloat16), torch.cuda.CUDAGraph()
    sequences.attend(q)
    with torch.cuda.graph(graph):
        result = sequences.attend(q)
    for lengths in ([9000, 700], [1, 699], [4097, 0]):
        sequences.lengths.copy_(torch.tensor(lengths))
        graph.replay()
        assert torch.equal(result, sequences.assert_right(q))


@pytest.mark.gpu
def test_pages_beyond_2_to_the_31_elements():
    sequences = Sequences("cuda", [100], 64, 8, 128)
    sequences.cache = KVCache(2**15 + 3, 64, 8, 128, device="cuda")
    sequences.table += 2**15
    k, v = torch.randn(2, 100, 8, 128, device="cuda")
    sequences.cache.store(k, v, sequences.slots(0, 0, 100))
    result = sequences.attend(q := sequences.queries())
    sequences.cache = KVCache.wrap(*(each[2**15 :] for each in sequences.cache.parts()[:4]))
    sequences.table -= 2**15
    assert sequences.cache.key_scales.count_nonzero() == 800
    assert error(result, sequences.expected(q)) < 1.5e-3


CODES, ONE, INDEX = torch.zeros(2, 4, 2, 8, dtype=E4M3), torch.ones(()), torch.zeros(1, 1).int()
CACHE, Q = KVCache(2, 4, 2, 8), torch.ones(1, 1, 2, 8)


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: KVCache(2, 0, 2, 8), ValueError, "page_size must be at least 1"),
        (lambda: KVCache(2.0, 4, 2, 8), TypeError, "pages must be an integer"),
        (lambda: KVCache(2, 4, 2, 300), ValueError, "1 to 256 elements; got 300"),
        (lambda: KVCache(2, 4, 2, 8, dtype=torch.int8), TypeError, "dtype must be one of"),
        (lambda: KVCache(2, 4, 2, 8, key_scale=0.0), ValueError, "key_scale must be positive"),
        (lambda: KVCache(2, 4, 2, 8, value_scale=torch.ones(3)), ValueError, "for each head"),
        (lambda: KVCache(2, 4, 2, 8, key_center=torch.ones(8)), ValueError, "key_center must"),
        (lambda: KVCache.wrap(CODES.view(torch.uint8), CODES, ONE, ONE), TypeError, "keys.dtype"),
        (lambda: KVCache.wrap(CODES, CODES[:1], ONE, ONE), ValueError, "values must have shape"),
        (lambda: KVCache.wrap(CODES, CODES, torch.ones(2, 4), ONE), ValueError, "key_scales must"),
        (lambda: CACHE.store(Q[0], Q[0, :, :1], INDEX[0]), ValueError, r"v must have shape \(1, 2"),
        (lambda: CACHE.store(Q[0], Q[0], INDEX), ValueError, "slots must have shape"),
        (lambda: fp8kit.paged_attention(Q, CODES, INDEX[0], INDEX), TypeError, "fp8kit.KVCache"),
        (
            lambda: fp8kit.paged_attention(Q[..., 1:], CACHE, INDEX[0], INDEX),
            ValueError,
            "head_dim",
        ),
        (
            lambda: fp8kit.paged_attention(Q[:, :, 1:], CACHE, INDEX[0], INDEX),
            ValueError,
            "2 heads",
        ),
        (lambda: fp8kit.paged_attention(Q, CACHE, INDEX, INDEX), ValueError, "lengths must"),
        (lambda: fp8kit.paged_attention(Q, CACHE, INDEX[0], INDEX[0]), ValueError, "block_table"),
    ],
)
def test_bad_input_is_named(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
