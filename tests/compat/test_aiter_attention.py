"""AITER's attention on FP8 operands and caches."""

from itertools import pairwise

import pytest
import torch

from fp8kit.check.oracles import attention_oracle, oracle
from fp8kit.compat import aiter
from fp8kit.compat.aiter import triton
from tests.support import E4M3, assert_same, random_operand

HEADS, KEY_HEADS, DEPTH, PAGE = 4, 2, 64, 32
MOST_ERROR = 0.07  # the wrong keys, scale or mask give 0.3 and more
QUERY_BOUNDS, LENGTHS, TABLE = [0, 3, 4, 9], [40, 7, 33], [[5, 0], [2, 0], [1, 6]]


def indices(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def encoded(shape, device):
    """Codes, their one scale, and normal values."""
    codes = random_operand(shape, device=device).data
    scale = (0.8 + 0.4 * torch.rand(1, device=device)) / 32
    return codes, scale, codes.double() * scale


def assert_attends(result, queries, keys, values, **options):
    """Each is a list of one [T, heads, D] for each sequence."""
    expected = [
        attention_oracle.attention(*[x.transpose(0, 1)[None] for x in each], **options)[0]
        for each in zip(queries, keys, values, strict=True)
    ]
    assert oracle.relative_error(result, torch.cat(expected, 1).transpose(0, 1)) < MOST_ERROR


def split(rows, bounds):
    return [rows[start:end] for start, end in pairwise(bounds)]


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({}, {}),
        ({"causal": True, "softmax_scale": 0.1}, {"causal": True, "scale": 0.1}),
        ({"window_size": (2, 0, 0)}, {"window": 3}),
    ],
)
def test_attention_on_codes(fast_device, given, meant):
    shapes = (9, HEADS, DEPTH), (30, KEY_HEADS, DEPTH), (30, KEY_HEADS, DEPTH)
    codes, scales, (q, k, v) = zip(*[encoded(shape, fast_device) for shape in shapes], strict=True)
    batch = [each.unflatten(0, (3, -1)) for each in codes]
    result = aiter.flash_attn_fp8_pertensor_func(*batch, *scales, **given)
    assert_attends(result.flatten(0, 1), q.chunk(3), k.chunk(3), v.chunk(3), **meant)

    ends = [0, 20, 24, 30]
    arguments = *codes, *scales, indices(QUERY_BOUNDS, fast_device), indices(ends, fast_device)
    result = aiter.flash_attn_varlen_fp8_pertensor_func(*arguments, 5, 20, **given)
    assert_attends(result, split(q, QUERY_BOUNDS), split(k, ends), split(v, ends), **meant)

    if not given:
        names = "q_descale", "k_descale", "v_descale", "cu_seqlens_q", "cu_seqlens_kv"
        options = dict(zip(names, arguments[3:], strict=True), max_seqlen_q=5, max_seqlen_kv=20)
        assert_same(aiter.flydsl_flash_attn_fp8_func(*codes, causal=False, **options), result)

    # A longest length that is too small must not pass for a result.
    short = aiter.flash_attn_varlen_fp8_pertensor_func(*arguments, 4, 19, **given)
    assert short.isnan().flatten(1).all(1).tolist() == [True] * 3 + [False] + [True] * 5


def in_tiles(keys, values):
    """From [pages, P, heads, D]."""
    keys = keys.unflatten(3, (-1, 16)).permute(0, 2, 3, 1, 4)
    return keys.contiguous(), values.unflatten(1, (-1, 16)).permute(0, 3, 1, 4, 2).contiguous()


def sequences(pages):
    return [pages[row].flatten(0, 1)[:length] for row, length in zip(TABLE, LENGTHS, strict=True)]


@pytest.mark.parametrize("is_tiled", [False, True])
def test_unified_attention(fast_device, is_tiled):
    (k, k_scale, keys), (v, v_scale, values) = (
        encoded((7, PAGE, KEY_HEADS, DEPTH), fast_device) for _ in range(2)
    )
    q = torch.randn(10, HEADS, DEPTH, device=fast_device).bfloat16()
    out, sinks = torch.full_like(q, 7), 3 * torch.rand(HEADS, device=fast_device)
    triton.unified_attention(
        q, *(in_tiles(k, v) if is_tiled else (k, v)), out, indices(QUERY_BOUNDS, fast_device), 5,
        indices(LENGTHS, fast_device), 40, 0.1, True, (7, 0), indices(TABLE, fast_device), 2.0,
        None, k_scale.expand(3, KEY_HEADS), v_scale, output_scale=k_scale, sinks=sinks,
        shuffled_kv_cache=is_tiled,
    )  # fmt: skip
    options = {"scale": 0.1, "window": 8, "softcap": 2.0, "sinks": sinks}
    operands = split(q, QUERY_BOUNDS), sequences(keys), sequences(values)
    assert_attends(out[:9] * k_scale, *operands, **options)
    assert (out[9] == 7).all()


@pytest.mark.parametrize("pages", [7, 9])
def test_decoding_from_tiles_with_a_scale_for_each_token(fast_device, pages):
    k, v = (random_operand((pages, PAGE, KEY_HEADS, DEPTH), device=fast_device) for _ in range(2))
    q = torch.randn(9, HEADS, DEPTH, device=fast_device).bfloat16() / 2
    table = indices([row + [-1] * (pages == 7) for row in TABLE], fast_device)  # 7 are all copied
    scales = [each.scale[..., 0].mT.contiguous() for each in (k, v)]
    cache, where = in_tiles(k.data, v.data), (table, indices(LENGTHS, fast_device), table.stride(0))
    stored = sequences(oracle.values(k)), sequences(oracle.values(v))

    result = aiter.pa_fwd_asm(q[:3], *cache, *where, 1, *scales)
    assert_attends(result, q[:3].chunk(3), *stored)
    result = aiter.paged_attention_common(
        q, *cache, None, None, None, *where, 0.2, 5, 40, None, None, *scales,
        qo_indptr=indices(QUERY_BOUNDS, fast_device),
    )  # fmt: skip
    assert_attends(result, split(q, QUERY_BOUNDS), *stored, causal=True, scale=0.2)


@pytest.mark.parametrize("window", [None, 5])
def test_gluons_decoding(fast_device, window):
    k, v = (random_operand((7, PAGE, KEY_HEADS, DEPTH), device=fast_device) for _ in range(2))
    q, sinks = (
        random_operand((6, HEADS, DEPTH), device=fast_device),
        torch.rand(HEADS).to(fast_device),
    )
    out = torch.full(q.shape, torch.nan, dtype=torch.bfloat16, device=fast_device)
    triton.pa_decode_gluon(
        out, q.data, *in_tiles(k.data, v.data), indices(LENGTHS, fast_device),
        indices(TABLE, fast_device), 0.1, 2, triton.get_recommended_splits(3, KEY_HEADS), 256, E4M3,
        q.scale, k.scale.transpose(1, 2), v.scale.transpose(1, 2), sinks=sinks,
        sliding_window=window + 2 if window else -1,
    )  # fmt: skip
    operands = oracle.values(q).chunk(3), sequences(oracle.values(k)), sequences(oracle.values(v))
    assert_attends(out, *operands, causal=True, scale=0.1, window=window, sinks=sinks)


@pytest.mark.parametrize("is_paged", [False, True])
@pytest.mark.parametrize(
    ("causal", "window"), [(True, (-1, -1)), (True, (4, 9)), (False, (-1, -1)), (False, (2, 1))]
)
def test_attention_with_a_cache(fast_device, is_paged, causal, window):
    k, v = (encoded((7, PAGE, KEY_HEADS, DEPTH), fast_device)[0] for _ in range(2))
    q = torch.randn(3, 4, HEADS, DEPTH, device=fast_device)
    scales, table = (
        (1 + torch.rand(2, 3, KEY_HEADS, 1)).to(fast_device) / 48,
        indices(TABLE, fast_device),
    )
    keys, values = [x.view(torch.uint8)[table].flatten(1, 2).view(E4M3) for x in (k, v)]
    caches, where = (k, v), {"page_table": table}
    if not is_paged:
        caches = [x.view(torch.uint8).flip(0).view(E4M3) for x in (keys, values)]
        where = {"cache_batch_idx": indices([2, 1, 0], fast_device)}

    def call(q):
        return triton.flash_attn_with_kvcache(
            q, *caches, cache_seqlens=lengths, softmax_scale=0.1, causal=causal, window_size=window,
            k_descale=scales[0, ..., 0], v_descale=scales[1, ..., 0], cache_leftpad=pads, **where,
        )  # fmt: skip

    lengths, pads = indices(LENGTHS, fast_device), indices([9, 0, 1], fast_device)
    found = call(q)
    for b, length in enumerate(LENGTHS):
        key, value = [
            (x[b].double() * scale[b]).repeat_interleave(2, 1)
            for x, scale in zip((keys, values), scales, strict=True)
        ]
        places = torch.arange(len(key), device=fast_device)
        ahead = places - places[length - 4 : length, None]
        is_seen = (places >= pads[b]) & (places < length)
        is_seen = (
            is_seen & (ahead <= (0 if causal else window[1] % 99)) & (-ahead <= window[0] % 99)
        )
        scores = 0.1 * torch.einsum("qhd,khd->hqk", q[b].double(), key)
        weights = scores.masked_fill(~is_seen, -torch.inf).softmax(2)
        expected = torch.einsum("hqk,khd->qhd", weights, value)
        assert oracle.relative_error(found[b], expected) < MOST_ERROR
    if window == (2, 1):
        assert_same(torch.compile(call, fullgraph=True, backend="aot_eager")(q), found)


@pytest.mark.parametrize("asm_layout", [False, True])
@pytest.mark.parametrize("slots", [[-1, 50, 0, 17], [-1] * 4])
def test_keys_and_values_are_stored_in_tiles(fast_device, asm_layout, slots):
    new = torch.randn(2, 4, KEY_HEADS, DEPTH, device=fast_device)
    scales = torch.tensor([0.25, 0.5], device=fast_device)
    plain = torch.ones(2, 2 * PAGE, KEY_HEADS, DEPTH, device=fast_device)

    def caches():
        keys, values = plain.to(E4M3).unflatten(1, (2, PAGE))
        tiles = in_tiles(keys, values)
        return tiles if asm_layout else (tiles[0], values.permute(0, 2, 3, 1).contiguous())

    found = caches()
    aiter.reshape_and_cache(*new, *found, indices(slots, fast_device), "fp8", *scales, asm_layout)
    for token, slot in enumerate(slots):
        if slot >= 0:
            plain[:, slot] = oracle.nearest_values(new[:, token] / scales[:, None, None], E4M3)
    for actual, expected in zip(found, caches(), strict=True):
        assert_same(actual.float(), expected.float())


@pytest.mark.parametrize("wide", [None, "cache", "weight"])
@pytest.mark.parametrize("block", ["row", (128, 128)])
def test_latents_are_gathered_and_projected(fast_device, block, wide):
    cache, scale, cached = encoded((7, PAGE, 256 + 16), fast_device)
    weight = random_operand((2 * (64 + 32), 256), block, device=fast_device)
    if wide == "cache":
        cached = cache = cached.bfloat16()
    codes = aiter.shuffle_weight(weight.data.bfloat16() if wide == "weight" else weight.data)
    keys, values = (torch.full((81, 2, size), 7.0, device=fast_device) for size in (80, 32))
    where = [
        indices(each, fast_device) for each in ([0, 2, 3, 5], [5, 0, 2, 1, 6], [0, 40, 47, 80])
    ]
    triton.gather_kv_b_proj(cache, scale, *where, codes, weight.scale, keys, values, True)

    rows = torch.cat(sequences(cached.double()))
    heads = (rows[:, :256] @ oracle.values(weight).T).view(80, 2, 96)
    assert oracle.relative_error(keys[:80, :, :64], heads[..., :64]) < 5e-3
    assert oracle.relative_error(keys[:80, 1, 64:], rows[:, 256:]) < 1e-6
    assert oracle.relative_error(values[:80], heads[..., 64:]) < 5e-3
    assert (keys[80] == 7).all()


def test_what_cannot_be_honoured_raises():
    codes, scale, _ = encoded((1, 4, 2, DEPTH), "cpu")
    call = aiter.flash_attn_fp8_pertensor_func
    for window in ((3, 3, 0), (3, -1, 0), (3, 0, 2)):
        with pytest.raises(ValueError, match="window_size must"):
            call(codes, codes, codes, scale, scale, scale, window_size=window)
    with pytest.raises(ValueError, match="k_descale must have one element"):
        call(codes, codes, codes, scale, torch.ones(1, 2), scale)
    with pytest.raises(ValueError, match="alibi_slopes"):
        triton.unified_attention(*[None] * 9, True, *[None] * 6, alibi_slopes=scale)
    for name in ("k", "rotary_cos", "cu_seqlens_q", "return_softmax_lse"):
        with pytest.raises(ValueError, match=f"^{name} must be"):
            triton.flash_attn_with_kvcache(codes, codes, codes, **{name: scale})
