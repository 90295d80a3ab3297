"""Latent attention, dense and sparse, against float64 attention on each sequence."""

import math
from itertools import accumulate

import pytest
import torch

from fp8kit import QTensor
from fp8kit.check.oracles import oracle
from fp8kit.compat import aiter
from fp8kit.compat.aiter import latent_softmax, triton
from tests.compat.layouts import E8M0, tiled
from tests.compat.test_aiter_attention import assert_attends, encoded, indices, split
from tests.support import E4M3, assert_same

HEADS, WIDTH, DEPTH, SCALE = 3, 32, 48, 0.3
LENGTHS = [300, 0, 5, 128]
BF16, BYTE = torch.bfloat16, torch.uint8


def bounds_of(counts, device):
    return indices([0, *accumulate(counts)], device)


def exact(q, keys, width=WIDTH, seen=None, sinks=None):
    """The result and the LSE of `q` [n, H, D]. By default its tokens are the last of `keys`."""
    seen = range(len(keys) - len(q) + 1, len(keys) + 1) if seen is None else seen
    results, sums = [], []
    for query, count in zip(q, seen, strict=True):
        visible = keys[: max(count, 0)]
        scores = query @ visible.T * SCALE
        extra = scores if sinks is None else torch.cat([scores, sinks.double()[:, None]], 1)
        sums.append(extra.logsumexp(1))
        results.append((scores - sums[-1][:, None]).exp() @ visible[:, :width])
    return torch.stack(results), torch.stack(sums)


def assert_matches(found, expected):
    for each, parts in zip(found, zip(*expected, strict=True), strict=False):
        torch.testing.assert_close(each.double(), torch.cat(parts), rtol=1e-4, atol=1e-4)


class Batch:
    """Sequences in scattered pages. Every slot that none of them has holds NaN."""

    def __init__(self, device, queries, page_size=1, lengths=LENGTHS):
        counts = [-(-each // page_size) for each in lengths]
        self.codes, self.scale, values = encoded((sum(counts) + 2, page_size, 1, DEPTH), device)
        self.pages = torch.randperm(len(values), device=device).int()
        self.keys, is_spare = [], torch.ones(values.shape[:2], dtype=torch.bool, device=device)
        for pages, length in zip(self.pages[:-2].split(counts), lengths, strict=True):
            slots = (pages[:, None] * page_size + torch.arange(page_size, device=device)).flatten()
            is_spare.view(-1)[slots[:length]] = False
            self.keys.append(values.view(-1, DEPTH)[slots[:length]])
        self.codes.view(BYTE)[is_spare] = 0x7F
        self.q, self.q_scale, q = encoded((sum(queries), HEADS, DEPTH), device)
        self.queries, self.out = q.split(queries), torch.full_like(q[..., :WIDTH].float(), 7)
        last = indices([(each - 1) % page_size + 1 for each in lengths], device)
        self.lists = bounds_of(queries, device), bounds_of(counts, device), self.pages, last
        self.options = {"sm_scale": SCALE, "q_scale": self.q_scale, "kv_scale": self.scale}

    def decode(self, longest, **options):
        arguments = self.q, self.codes, self.out, *self.lists, longest, self.codes.shape[1]
        return self.out, aiter.mla_decode_fwd(
            *arguments, **self.options, return_lse=True, **options
        )[1]

    def table(self):
        counts = self.lists[1].diff().tolist()
        rows = self.pages[:-2].split(counts)
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)

    def expected(self, causal=True):
        pairs = zip(self.queries, self.keys, strict=True)
        return [exact(q, k, seen=None if causal else [len(k)] * len(q)) for q, k in pairs]


@pytest.mark.parametrize("tiles_at_once", [1, 3, 1000])
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("queries", "page_size"), [([1] * 4, 1), ([3, 1, 2, 3], 16)])
def test_decoding(default_device, monkeypatch, queries, page_size, causal, tiles_at_once):
    monkeypatch.setattr(latent_softmax, "_MOST_ELEMENTS", tiles_at_once * 128 * 128)
    batch = Batch(default_device, queries, page_size)
    assert_matches(batch.decode(max(queries), causal=causal), batch.expected(causal))


@pytest.mark.parametrize("longest", [1, 2])
def test_only_a_sequence_that_is_too_long_gives_nan(longest):
    batch = Batch("cpu", [1, 1, 3, 1])
    assert batch.decode(longest)[0].isnan().any(2).any(1).tolist() == [0, 0, 1, 1, 1, 0]


def test_a_nan_spoils_only_the_queries_that_see_it():
    batch = Batch("cpu", [2, 2], lengths=[130, 4])
    batch.codes.view(BYTE)[batch.pages[129], 0, 0, 3] = 0x7F
    assert batch.decode(2)[0].isnan().any(2).any(1).tolist() == [0, 1, 0, 0]


def test_rows_of_no_sequence_stay():
    batch = Batch("cpu", [1] * 4)
    batch.lists = indices([0, 1, 2, 3, 3], "cpu"), *batch.lists[1:]
    assert (batch.decode(1)[0] == 7).all(2).all(1).tolist() == [0, 0, 0, 1]


@pytest.mark.parametrize("queries", [1, 4])
def test_a_rank_sees_its_share_of_the_causal_keys(queries):
    whole = [31, 5]
    for rank in range(3):
        batch = Batch("cpu", [queries] * 2, lengths=[len(range(rank, n, 3)) for n in whole])
        found = batch.decode(
            queries, g_kv_indptr=bounds_of(whole, "cpu"), cp_world_size=3, cp_rank=rank
        )
        seen = [[len(range(rank, n - i, 3)) for i in reversed(range(queries))] for n in whole]
        rows = zip(batch.queries, batch.keys, seen, strict=True)
        assert_matches(found, [exact(q, k, seen=counts) for q, k, counts in rows])


def plan_for(batch, **options):
    sizes = aiter.get_mla_metadata_info_v1(2, 1, HEADS, E4M3, E4M3, is_sparse=True)
    work = [torch.empty(size, dtype=dtype, device=batch.q.device) for size, dtype in sizes]
    for buffer in work[1:]:
        buffer.fill_(9)
    lists = *batch.lists[:2], batch.lists[3]
    aiter.get_mla_metadata_v1(
        *lists, HEADS, 1, True, work[0], work[2], work[1], *work[3:], **options
    )
    return {"work_meta_data": work[0], "work_indptr": work[1], "work_info_set": work[2]}


def test_a_plan_changes_the_result_only_by_its_topk(default_device):
    batch = Batch(default_device, [1, 1], lengths=[40, 3])
    assert_matches(batch.decode(1, **plan_for(batch)), batch.expected())

    batch = Batch(default_device, [2, 2], lengths=[40, 3])
    keys = batch.codes.view(-1, DEPTH).double()[batch.pages] * batch.scale
    tokens = zip(torch.cat(batch.queries), [0, 8, 16, 24], [8, 8, 3, 3], strict=True)
    expected = [exact(q[None], keys[start : start + count]) for q, start, count in tokens]
    assert_matches(batch.decode(1, **plan_for(batch, topk=8)), expected)


def test_splits_are_joined(default_device):
    with torch.device(default_device):
        parts, lse = torch.randn(12, HEADS, 8), 3 * torch.randn(12, HEADS)
        out, out_lse = torch.full((7, HEADS, 8), 7.0), torch.full((7, HEADS), 7.0)
    maps = [0, 3, 3, 5], [[4, 6], [2, 4], [0, 1]], [8, 0, 4, 2, 10, 999]
    aiter.mla_reduce_v1(parts, lse, *[indices(x, default_device) for x in maps], 2, 0, out, out_lse)
    rows = {4: [8, 0, 4], 5: [9, 1, 5], 0: [2, 10]}
    for row, chosen in rows.items():
        weights = lse[chosen].double().softmax(0)[..., None]
        expected = (parts[chosen] * weights).sum(0), lse[chosen].double().logsumexp(0)
        assert_matches((out[row], out_lse[row]), [expected])
    assert (out[[1, 2, 3, 6]] == 7).all()


@pytest.mark.parametrize("causal", [True, False])
def test_prefill(fast_device, causal):
    shapes = (9, 4, 192), (30, 2, 192), (30, 2, 128)
    codes, scales, (q, k, v) = zip(*[encoded(shape, fast_device) for shape in shapes], strict=True)
    starts, ends, order = [0, 3, 4, 9], [0, 20, 24, 30], torch.randperm(30, device=fast_device)
    out = torch.full((9, 4, 128), math.nan, dtype=BF16, device=fast_device)
    lists = indices(starts, fast_device), indices(ends, fast_device), order.int()
    aiter.mla_prefill_ps_fwd(
        *codes, out, *lists, None, None, 5, causal, None, None, None, 0.1, *scales
    )
    parts = split(q, starts), split(k[order], ends), split(v[order], ends)
    assert_attends(out, *parts, causal=causal, scale=0.1)


def test_a_prefill_plan_has_no_splits():
    sizes = aiter.get_ps_metadata_info_v1(4, 16, 1000)
    work = [torch.ones(size, dtype=dtype) for size, dtype in sizes]
    bounds = indices([0, 1000], "cpu")
    aiter.get_ps_metadata_v1(bounds, bounds, bounds[1:], 1, 16, *work, block_size=1)
    out = torch.full((4, 16, 8), 7.0)
    aiter.mla_reduce_v1(torch.ones(256, 16, 8), torch.ones(256, 16), *work[3:], 256, 0, out)
    assert work[3][-1] == 0  # vLLM sizes its scratch by this
    assert (out == 7).all()


@pytest.mark.parametrize("shuffled", [False, True])
def test_decoding_on_a_table(default_device, shuffled):
    batch = Batch(default_device, [2] * 4, 32)
    cache = batch.codes
    if shuffled:
        pages = [page[:, 0].split([WIDTH, DEPTH - WIDTH], 1) for page in cache.view(BYTE)]
        pages = [torch.cat([tiled(part, 16, 16).flatten() for part in page]) for page in pages]
        cache = torch.stack(pages).view(-1, 1, 32, DEPTH).view(E4M3)

    def call(out, **options):
        return triton.mla_decode_fwd(
            batch.q, cache, out, batch.lists[0], indices(LENGTHS, default_device), 300,
            batch.table(), SCALE, WIDTH, DEPTH - WIDTH, True, batch.q_scale, batch.scale,
            shuffled_kv_cache=shuffled, **options,
        )  # fmt: skip

    half = torch.tensor([0.5], device=default_device)
    assert_matches([call(batch.out, out_scale=half) / 2], batch.expected())
    sums, top, total = call(None, skip_reduce=True)
    result = (sums / total[..., None]).nan_to_num()[:, :, 0]
    assert_matches((result, (top * math.log(2) + total.log())[..., 0]), batch.expected())


@pytest.mark.parametrize("as_table", [False, True])
def test_gluons_decoding(default_device, as_table):
    batch, sinks = Batch(default_device, [2] * 4), torch.randn(HEADS, device=default_device)
    q, out = torch.stack(batch.queries).float(), batch.out.view(4, 2, HEADS, WIDTH)
    lists = (batch.table(), batch.lists[1].diff()) if as_table else batch.lists[2:0:-1]
    _, lse = triton.mla_gluon(
        q[..., :WIDTH], q[..., WIDTH:], batch.codes.view(-1, DEPTH), out, *lists, SCALE, None,
        WIDTH, as_table, batch.scale.item(), return_lse=True, attn_sink=sinks,
    )  # fmt: skip
    expected = [exact(*pair, sinks=sinks) for pair in zip(batch.queries, batch.keys, strict=True)]
    assert_matches((batch.out, lse.flatten(0, 1)), expected)


def sparse_cache(form, device):
    """24 slots: the cache, its options, its float64 keys and the width of a value."""

    def scaled(codes, scales):
        return codes.double() * scales.double().repeat_interleave(
            codes.shape[1] // len(scales[0]), 1
        )

    with torch.device(device):
        codes, rope = torch.randn(24, 512).to(E4M3), torch.randn(24, 64).to(BF16)
        scales, exponents = torch.rand(24, 8), torch.randint(124, 128, (24, 8), dtype=BYTE)
    if form == "one scale":
        options = {"kv_scale": scales[0, :1], "kv_lora_rank": 448}
        return codes.view(3, 8, 512), options, codes.double() * scales[0, 0], 448
    if form == "groups":
        return codes, {"kv_scale": scales}, scaled(codes, scales), 512
    if form == "V3.2":
        parts = codes, scales[:, :4].contiguous(), rope
        cache = torch.cat([part.view(BYTE) for part in parts], 1).view(3, 8, 656)
        return cache, {}, torch.cat([scaled(codes, parts[1]), rope], 1), 512
    tokens = torch.cat([codes.view(BYTE)[:, :448], rope.view(BYTE)], 1)
    padded = torch.cat([tokens.view(3, -1), exponents.view(3, -1), tokens[:3, :64]], 1)
    keys = torch.cat([scaled(codes[:, :448], 2 ** (exponents[:, :7].double() - 127)), rope], 1)
    return padded[:, : 8 * 584].view(3, 8, 584), {}, keys, 512


@pytest.mark.parametrize("form", ["one scale", "groups", "V3.2", "V4"])
def test_sparse_attention(default_device, form):
    cache, options, keys, width = sparse_cache(form, default_device)
    lists, extra = [[3, -1, 23, 9], [], [8, 7]], [[0], [-1], [12, 13]]
    with torch.device(default_device):
        q, sinks = torch.randn(3, HEADS, keys.shape[1]) / 4, torch.randn(HEADS)
        out = torch.empty(3, HEADS, width)

    def given(rows):
        slots = [slot for row in rows for slot in row]
        return bounds_of(map(len, rows), default_device), indices(slots, default_device)

    def expected(rows, sinks=None):
        pairs = zip(q.double(), rows, strict=True)
        return [
            exact(x[None], keys[[i for i in row if i >= 0]], width, None, sinks) for x, row in pairs
        ]

    def call(**more):
        return triton.sparse_mla_fwd(q, cache, *given(lists), SCALE, **options, **more)

    assert_matches(call(out=out, return_lse=True), expected(lists))
    second = dict(zip(("extra_indptr", "extra_indices"), given(extra), strict=True))
    found = call(out=out, return_lse=True, attn_sink=sinks, extra_kv=cache, **second)
    assert_matches(found, expected([a + b for a, b in zip(lists, extra, strict=True)], sinks))


def test_sparse_attention_turns_back_and_quantises_its_result():
    cache, _, keys, _ = sparse_cache("V4", "cpu")
    q, angles = torch.randn(1, HEADS, 512) / 4, 6 * torch.rand(5, 32)
    out = torch.empty(1, HEADS * 512, dtype=E4M3), torch.empty(1, HEADS * 16, dtype=BYTE)
    triton.sparse_mla_fwd(
        q, cache, indices([0, 24], "cpu"), torch.arange(24), SCALE, out_mxfp8=out,
        inv_rope_positions=torch.tensor([3]),
        inv_rope_cos_sin_cache=torch.cat([angles.cos(), angles.sin()], 1),
    )  # fmt: skip
    rows = exact(q.double(), keys, 512)[0]
    torch.view_as_complex(rows[..., 448:].unflatten(2, (32, 2))).mul_((-1j * angles[3]).exp())
    found = QTensor(out[0], out[1].view(E8M0), (1, 32))
    assert oracle.relative_error(oracle.values(found), rows.flatten(1)) < 0.04


def test_the_operands_of_prefill(fast_device):
    q, k, v, rope = [
        torch.randn(5, *each, device=fast_device) for each in [(3, 12), (3, 8), (3, 6), (4,)]
    ]
    found = triton.fused_mla_prefill_qkv_fp8(q, k, v, rope, 4, E4M3)
    for codes, x in zip(found, (q, torch.cat([k, torch.stack([rope] * 3, 1)], 2), v), strict=True):
        assert_same(codes.float(), x[:, [0, 1, 2, 0]].to(E4M3).float())


def test_the_queries_of_decoding(fast_device):
    with torch.device(fast_device):
        q, w, rope = [
            torch.randint(-4, 5, each).to(BF16) for each in [(2, 5, 8), (2, 8, 6), (5, 2, 4)]
        ]
        scale = torch.tensor([0.125])
    codes = triton.fused_bf16_bmm_cat_quant_pad_mla(q, w, rope, scale, 4, fp8_max=224.0)
    joined = torch.cat([torch.einsum("htp,hpl->thl", q.double(), w.double()), rope], 2)
    assert_same(
        codes.float(), (8 * joined[:, [0, 0, 1, 1]]).clamp(-224, 224).to(codes.dtype).float()
    )


def every_call(q, cache, q_bounds, bounds, pages, last, scale):
    outs = [q.new_zeros((*q.shape[:2], WIDTH), dtype=torch.float32) for _ in range(4)]
    lists = q_bounds, bounds, pages, last
    for longest in (1, 2):
        aiter.mla_decode_fwd(q, cache, outs[longest - 1], *lists, longest, kv_scale=scale)
    aiter.mla_prefill_ps_fwd(
        q, cache[:, 0], cache[:, 0, :, :WIDTH], outs[2], *lists[:3], None, None, 1, True
    )
    triton.mla_decode_fwd(
        q, cache, outs[3], q_bounds, bounds.diff(), 4, pages[:8].view(2, 4), SCALE, WIDTH,
        DEPTH - WIDTH, True, scale, scale,
    )  # fmt: skip
    options = {"kv_lora_rank": WIDTH, "qk_rope_head_dim": DEPTH - WIDTH, "q_scale": scale}
    return *outs, triton.sparse_mla_fwd(q, cache, bounds, pages, SCALE, kv_scale=scale, **options)[
        0
    ]


@pytest.mark.slow
def test_the_calls_compile_and_read_no_value(default_device):
    batch = Batch(default_device, [1, 1], lengths=[4, 4])
    arguments = batch.q, batch.codes, *batch.lists, batch.scale
    assert all(result.is_meta for result in every_call(*[x.to("meta") for x in arguments]))
    compiled = torch.compile(every_call, fullgraph=True, backend="aot_eager")
    for found, expected in zip(compiled(*arguments), every_call(*arguments), strict=True):
        assert_same(found, expected)


def test_what_is_supported():
    assert aiter.get_mla_decode_shape_support(24, 3, BF16, E4M3, return_lse=True) == (True, True)
    assert not aiter.get_mla_decode_shape_support(16, 1, BF16, BYTE).supported
    assert aiter.flydsl_flash_attn_fp8_supported("cpu", 1, 1, 192, 128, dtype=E4M3)
    assert not aiter.flydsl_flash_attn_fp8_supported("cpu", 1, 1, 576, 512)
    assert aiter.mla.get_meta_param(2, 3, 100, 16, 1, E4M3)[1].tolist() == [0, 2, 4, 6]


def decode_with(**changes):
    batch = Batch("cpu", [1, 1], lengths=[4, 4])
    names = "qo_indptr", "kv_indptr", "kv_indices", "kv_last_page_lens"
    arguments = dict(zip(names, batch.lists, strict=True), q=batch.q, kv_buffer=batch.codes)
    aiter.mla_decode_fwd(**arguments | {"o": batch.out, "max_seqlen_q": 1} | changes)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("kv_buffer", torch.zeros(9, 1, 1, DEPTH, dtype=BYTE)),
        ("kv_buffer", torch.zeros(9, 1, 2, DEPTH)),
        ("o", torch.zeros(2, HEADS, DEPTH + 1)),
        ("kv_indptr", torch.arange(4)),
        ("kv_indices", torch.zeros(8)),
        ("kv_scale", torch.ones(2)),
        ("page_size", 16),
        ("nhead_kv", 2),
        ("logit_cap", 30.0),
        ("max_seqlen_q", 0),
        ("cp_world_size", 2),
    ],
)
def test_the_error_names_the_argument(name, value):
    with pytest.raises((TypeError, ValueError), match=name):
        decode_with(**{name: value})
