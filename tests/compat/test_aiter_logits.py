import pytest
import torch

from fp8kit.compat import aiter
from fp8kit.compat.aiter import deepgemm_fp8_paged_mqa_logits, fp8_mqa_logits
from tests.support import E4M3, E4M3FNUZ, NAN, name_of, strided
from tests.support.logits_inputs import PagedCall, assert_logits, contiguous_call, expected_logits


def paged_arguments(call, out, preshuffled=False):
    q, cache, weights, lengths, table, width = call.arguments(preshuffled)
    return {
        "q_fp8": q,
        "kv_cache": cache,
        "weights": weights,
        "out_logits": out,
        "context_lens": lengths,
        "kv_indices": table,
        "max_model_len": width,
        "Preshuffle": preshuffled,
        "KVBlockSize": cache.shape[1],
    }


@pytest.mark.parametrize("dtype", [E4M3, E4M3FNUZ], ids=name_of)
def test_contiguous_logits(device, dtype):
    q, k, *rest = contiguous_call([0, 9], [40, 30], 50, dtype=dtype, device=device)
    assert_logits(fp8_mqa_logits(q, k.data, k.scale[:, 0], *rest), expected_logits(q, k, *rest))


@pytest.mark.parametrize(("page_size", "preshuffled"), [(1, False), (16, True)])
def test_paged_logits_fill_their_columns_of_a_wider_buffer(device, page_size, preshuffled):
    call = PagedCall([40, 7], page_size, dtype=E4M3FNUZ, device=device, width=45)
    out = torch.full((4, 50), NAN, device=device)
    deepgemm_fp8_paged_mqa_logits(*paged_arguments(call, out, preshuffled).values(), ChunkK=128)
    assert_logits(out[:, :45], call.expected())
    assert out[:, 45:].isnan().all()


@pytest.mark.parametrize("compiled", [False, True])
def test_paged_logits_take_a_strided_buffer_and_a_cache_of_fp8_type(default_device, compiled):
    call = PagedCall([40, 7], 8, device=default_device)
    out = strided(torch.zeros(4, 40, device=default_device))
    arguments = paged_arguments(call, out)
    arguments["kv_cache"] = arguments["kv_cache"].view(E4M3)
    run = deepgemm_fp8_paged_mqa_logits
    (torch.compile(run, fullgraph=True, backend="aot_eager") if compiled else run)(**arguments)
    assert_logits(out, call.expected())


@pytest.mark.parametrize(
    ("place", "change", "error", "message"),
    [
        (0, lambda q: q.view(torch.uint8), TypeError, "Q must have an FP8 type"),
        (1, lambda k: k.view(torch.uint8), TypeError, "KV must have an FP8 type"),
        (1, lambda k: k[:, :32], ValueError, r"KV must have shape \(T, 64\)"),
        (2, lambda scales: scales[:1], ValueError, r"kv_scales must have shape \(9,\)"),
        (5, lambda ends: ends[:1], ValueError, r"cu_ends must have shape \(2,\)"),
    ],
)
def test_errors_use_aiters_names(place, change, error, message):
    q, k, *rest = contiguous_call([0, 0], [9, 9], 9)
    arguments = [q, k.data, k.scale[:, 0], *rest]
    arguments[place] = change(arguments[place])
    with pytest.raises(error, match=message):
        fp8_mqa_logits(*arguments)


@pytest.mark.parametrize(
    ("name", "change", "error", "message"),
    [
        ("q_fp8", lambda q: q.view(torch.uint8), TypeError, "q_fp8 must have an FP8 type"),
        ("kv_cache", lambda cache: cache[..., 4:], ValueError, "kv_cache must have shape"),
        ("KVBlockSize", lambda size: 1, ValueError, "page size of kv_cache, 4; got 1"),
        ("out_logits", lambda out: out[:, :8], ValueError, "at least 9 columns"),
        ("out_logits", lambda out: out[:3], ValueError, "must have 4 rows"),
        ("out_logits", lambda out: out.half(), TypeError, "out_logits.dtype must be"),
        ("out_logits", lambda out: out[0].expand(4, 9), ValueError, "must not repeat"),
        ("out_logits", lambda out: out[:, :1].expand(4, 9), ValueError, "must not repeat"),
        ("out_logits", lambda out: out.clone().requires_grad_(), ValueError, "gradient"),
    ],
)
def test_paged_errors_use_aiters_names_and_write_nothing(name, change, error, message):
    out = torch.zeros(4, 9)
    arguments = paged_arguments(PagedCall([9, 3], 4), out)
    arguments[name] = change(arguments[name])
    with pytest.raises(error, match=message):
        deepgemm_fp8_paged_mqa_logits(**arguments)
    assert not out.any()


def block_scores(q, cache, table, lengths, counts, forced):
    """[H, T, pages], with 7 where a token sees nothing."""
    expected = torch.full((q.shape[1], len(q), table.shape[1]), 7.0, dtype=torch.float64)
    ends = [(b, lengths[b] - back) for b, n in enumerate(counts) for back in reversed(range(n))]
    for token, (sequence, end) in enumerate(ends):
        keys = cache.double()[table[sequence]].flatten(0, 1)[:end]
        pages = (q[token].double() @ keys.T).split(cache.shape[1], 1)
        row = expected[:, token, : len(pages)]
        row.copy_(torch.stack([page.amax(1) for page in pages], 1))
        if forced:
            row[:, :1], row[:, -2:] = 1e30, 1e29
    return expected.to(q.device)


@pytest.mark.parametrize("most", [1, 1 << 24])
@pytest.mark.parametrize("forced", [(), (1, 2)])
def test_pages_are_scored_by_their_best_key(default_device, monkeypatch, forced, most):
    monkeypatch.setattr("fp8kit.compat.aiter.block_scores._MOST_ELEMENTS", most)
    lengths, dtype = [37, 9, 17], torch.float8_e4m3fn
    with torch.device(default_device):
        q, cache = torch.randn(6, 2, 16).to(dtype), torch.randn(15, 8, 16).to(dtype)
        table, given = torch.randperm(15).view(3, 5), torch.tensor(lengths)
        out, shard, bounds = (
            torch.full((2, 6, 5), 7.0),
            torch.full((2, 6, 2), 7.0),
            torch.tensor([0, 3, 3, 6]),
        )
    prefill = aiter.pa_sparse_block_score_prefill
    if forced:
        torch.compiler.reset()
        prefill = torch.compile(prefill, fullgraph=True, backend="aot_eager")
    prefill(q, cache, out, table, bounds, given, *forced, max_query_len=3, max_seq_len=40)
    expected = block_scores(q, cache, table, lengths, [3, 0, 3], forced)
    torch.testing.assert_close(out, expected.float())

    options = {"query_len": 2, "max_seq_len": 40, "rank": 1, "world": 2}
    aiter.pa_sparse_block_score_decode(q, cache, shard, table, given, *forced, **options)
    expected = block_scores(q, cache, table, lengths, [2] * 3, forced)
    torch.testing.assert_close(shard, expected[..., 1::2].float())
    with pytest.raises(ValueError, match="score must have 5 columns"):
        aiter.pa_sparse_block_score_decode(q, cache, shard, table, given, 0, 0, 2, 40)
