import pytest
import torch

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
