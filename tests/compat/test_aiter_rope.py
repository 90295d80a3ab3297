"""RoPE with a write to the cache, against products of complex numbers."""

import inspect

import pytest
import torch

from fp8kit.check.oracles import oracle
from fp8kit.compat import aiter
from fp8kit.compat.aiter import triton
from tests.support import E4M3, assert_close, assert_same

TOKENS, DEPTH, PAGES, PAGE, BYTE = 5, 128, 3, 32, torch.uint8
SLOTS, POSITIONS = [40, -1, 0, 95, 17], [3, 0, 8, 1, 3]
STORED = [0, 2, 3, 4]


def turned(x, angles, is_neox):
    """`angles` is [T, pairs]."""
    pairs, x = angles.shape[1], x.double().clone()
    a, b = (slice(pairs), slice(pairs, 2 * pairs))
    if not is_neox:
        a, b = slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2)
    z = torch.complex(x[..., a], x[..., b]) * (1j * angles.double()[:, None]).exp()
    x[..., a], x[..., b] = z.real, z.imag
    return x


def new_cache(device, *shape):
    return torch.full(shape, 0x7F, dtype=BYTE, device=device).view(E4M3)


def tiled_caches(device, heads=2):
    shapes = (DEPTH // 16, PAGE, 16), (PAGE // 16, DEPTH, 16)
    return [new_cache(device, PAGES, heads, *shape) for shape in shapes]


def untiled(keys, values):
    keys = torch.einsum("phdsx->pshdx", keys.float()).flatten(3)
    return keys, torch.einsum("phtds->ptshd", values.float()).flatten(1, 2)


def assert_rounded(codes, exact):
    """Each is within half a step of E4M3."""
    assert ((codes.double() - exact).abs() <= exact.abs() * 0.0626 + 2**-9).all()


def assert_stored(cache, exact):
    """`cache` is [pages, P, heads, D], and was all NaN."""
    rows = cache.float().flatten(0, 1)
    assert_rounded(rows[[SLOTS[i] for i in STORED]], exact[STORED])
    assert rows.isnan().flatten(1).all(1).sum() == len(rows) - len(STORED)


class Step:
    def __init__(self, device, pairs, counts=(4, 2, 2)):
        with torch.device(device):
            self.qkv = torch.randn(TOKENS, sum(counts) * DEPTH)
            self.weights, self.table = torch.randn(2, DEPTH), 6 * torch.rand(9, pairs)
            self.slots, self.positions = torch.tensor(SLOTS), torch.tensor(POSITIONS)
            self.scales = torch.tensor(0.5), torch.tensor([0.03])
        self.parts = self.qkv.clone().view(TOKENS, -1, DEPTH).split(counts, 1)
        self.cos, self.sin = self.table.cos(), self.table.sin()
        self.cos_sin, self.angles = torch.cat([self.cos, self.sin], 1), self.table[self.positions]

    def normed(self, part, is_neox=True, add=0):
        x = oracle.rms_norm(self.parts[part], self.weights[part % 3] + add, 0.1)
        return turned(x, self.angles, is_neox)

    def assert_cached(self, caches, k):
        assert_stored(caches[0], k / 0.5)
        assert_stored(caches[1], self.parts[2].double() / 0.03)


@pytest.mark.parametrize("is_neox", [False, True])
@pytest.mark.parametrize("layout", ["flash", "tiled", "values by column"])
def test_rope_and_cache(fast_device, layout, is_neox):
    step, caches = Step(fast_device, DEPTH // 2), tiled_caches(fast_device)
    cos, sin = step.cos, step.sin
    if layout == "flash":
        caches = new_cache(fast_device, PAGES, 2, PAGE, 2, DEPTH).unbind(1)
        cos, sin = [x.repeat(1, 2) if is_neox else x.repeat_interleave(2, 1) for x in (cos, sin)]
    elif layout == "values by column":
        caches[1] = new_cache(fast_device, PAGES, 2, DEPTH, PAGE)
    q, k, v = step.qkv.view(TOKENS, -1, DEPTH).split([4, 2, 2], 1)
    *_, zeros = triton.fused_qk_rope_reshape_and_cache(
        q, k, v, *caches, step.slots, step.positions - 2, cos, sin, *step.scales, is_neox,
        layout == "flash", offs=torch.full_like(step.positions, 2), q_out=q, k_out=k,
    )  # fmt: skip
    assert_close(q, turned(step.parts[0], step.angles, is_neox), 1e-5)
    assert_close(k, exact := turned(step.parts[1], step.angles, is_neox), 1e-5)
    assert_same(zeros, torch.zeros_like(q))
    if layout == "values by column":
        caches[1] = caches[1].unflatten(3, (-1, 16)).transpose(2, 3)
    step.assert_cached(caches if layout == "flash" else untiled(*caches), exact)


@pytest.mark.parametrize("all_queries", [False, True])
@pytest.mark.parametrize("is_nope_first", [False, True])
def test_latents_are_joined_and_cached(fast_device, is_nope_first, all_queries):
    step = Step(fast_device, 16, (4, 1))
    q, k = step.parts
    cache, out = new_cache(fast_device, PAGES, PAGE, DEPTH), new_cache(fast_device, *q.shape)
    aiter.fused_qk_rope_concat_and_cache_mla(
        q[..., 32:], q[..., :32], k[:, 0, 32:], k[:, 0, :32], cache, out, step.slots, *step.scales,
        step.positions, step.cos, step.sin, False, is_nope_first, all_queries,
    )  # fmt: skip
    q, k = [turned(x, step.angles, False).roll(-32 * is_nope_first, 2) for x in (q, k)]
    assert_stored(cache[:, :, None], k / 0.5)
    assert_rounded(out.float()[STORED], q[STORED] / 0.03)
    assert out[1].float().isnan().all() != all_queries


@pytest.mark.parametrize("is_tiled", [False, True])
def test_norms_rope_and_cache(fast_device, is_tiled):
    step, caches = Step(fast_device, 32), new_cache(fast_device, PAGES, 2, PAGE, 2, DEPTH).unbind(1)
    q, k = [torch.empty_like(x) for x in step.parts[:2]]
    q_codes, k_codes, v_codes = [new_cache(fast_device, *x.shape) for x in step.parts]
    aiter.fused_qk_norm_rope_cache_pts_quant_shuffle(
        step.qkv, *step.weights, step.cos_sin, step.positions, TOKENS, 4, 2, 2, DEPTH, False, 0.1,
        q, *caches, step.slots, *[scale.cpu() for scale in step.scales], k_codes, v_codes, True,
        is_tiled, PAGE, 16, 64, False, q_codes, step.scales[0], k,
    )  # fmt: skip
    for part, (wide, codes) in enumerate([(q, q_codes), (k, k_codes)]):
        assert_close(wide, step.normed(part, False), 1e-5)
        assert_rounded(codes, step.normed(part, False) / 0.5)
    assert_rounded(v_codes, step.parts[2].double() / 0.03)
    if is_tiled:
        like = tiled_caches(fast_device)
        caches = untiled(*[x.view(y.shape) for x, y in zip(caches, like, strict=True)])
    step.assert_cached(caches, step.normed(1, False))


@pytest.mark.parametrize(
    ("is_interleaved", "axes"), [(False, [0] * 5 + [1] * 2 + [2]), (True, [0, 1, 2, 0, 1, 0, 0, 0])]
)
def test_each_pair_turns_by_its_own_axis(fast_device, is_interleaved, axes):
    step, caches = Step(fast_device, 8), new_cache(fast_device, 2, PAGES * PAGE, 2, DEPTH)
    positions = torch.randint(9, (3, TOKENS), device=fast_device)
    q = torch.empty_like(step.parts[0])
    aiter.fused_qk_norm_mrope_3d_cache_pts_quant_shuffle(
        step.qkv, *step.weights, step.cos_sin, positions, TOKENS, 4, 2, 2, DEPTH, True, [5, 2, 1],
        is_interleaved, 0.1, q, *caches, step.slots, *step.scales, None, None, False, False, 0, 0,
        16, True,
    )  # fmt: skip
    step.angles = torch.stack([step.table[positions[a], i] for i, a in enumerate(axes)], 1)
    assert_close(q, step.normed(0, add=1), 1e-5)
    step.assert_cached(caches[:, None], step.normed(1, add=1))


@pytest.mark.parametrize(("layout", "queries"), [("interleaved", [0, 2]), ("blocked", [0, 1])])
def test_a_gated_projection_is_split(fast_device, layout, queries):
    step, caches = Step(fast_device, 16), new_cache(fast_device, 2, PAGES, 2, PAGE, DEPTH)
    q, gate, k, v = triton.fused_qkv_split_qk_norm_rope_cache(
        step.qkv, *step.weights, step.cos, step.sin, step.positions, *caches, step.slots, 2, 2,
        DEPTH, True, None, True, True, *step.scales, 0.1, layout, q_scale=3.0,
    )  # fmt: skip
    assert_close(q, 3 * step.normed(0, add=1)[:, queries], 1e-5)
    assert_same(gate, step.parts[0][:, [i for i in range(4) if i not in queries]])
    assert_close(k, step.normed(1, add=1), 1e-5)
    assert_same(v, step.parts[2])
    step.assert_cached(caches.transpose(2, 3), step.normed(1, add=1))


def with_an_indexer(step, **options):
    aiter.fused_qknorm_idxrqknorm(
        step.qkv, *step.weights, step.cos_sin, step.positions, 4, 2, 64, 0.1, *step.weights, 2,
        **options,
    )  # fmt: skip
    return step.qkv.view(TOKENS, -1, DEPTH).split([4, 2, 2, 2, 1], 1)


@pytest.mark.parametrize("skips", [False, True])
def test_without_a_cache_an_indexers_projection_changes_in_place(skips):
    step = Step("cpu", 32, (4, 2, 2, 2, 1))
    for part, found in enumerate(with_an_indexer(step, skip_index_branch=skips)):
        stays = part == 2 or (skips and part > 2)
        assert_close(found, step.parts[part].double() if stays else step.normed(part, add=1), 1e-5)


@pytest.mark.parametrize("kind", ["fp8_e4m3_static", "fp8"])
def test_an_indexers_keys_are_cached_too(fast_device, kind):
    step, caches = Step(fast_device, 32, (4, 2, 2, 2, 1)), tiled_caches(fast_device)
    index_cache, q = (
        new_cache(fast_device, PAGES, PAGE, DEPTH),
        step.qkv.new_empty(TOKENS, 4 * DEPTH),
    )
    scales = step.qkv.new_zeros(2, PAGES, 2, PAGE) if kind == "fp8" else step.scales
    with_an_indexer(
        step, slot_mapping=step.slots, kv_cache_k=caches[0], kv_cache_v=caches[1], block_size=PAGE,
        index_cache=index_cache, q_out=q, kv_cache_dtype=kind, k_scale=scales[0],
        v_scale=scales[1], asm_layout=True,
    )  # fmt: skip
    assert_close(q, step.normed(0, add=1).flatten(1), 1e-5)
    assert_stored(index_cache[:, :, None], step.normed(4, add=1))
    if kind != "fp8":
        step.assert_cached(untiled(*caches), step.normed(1, add=1))
        return
    exact = step.normed(1, add=1), step.parts[2].double()
    for cache, scale, x in zip(untiled(*caches), scales, exact, strict=True):
        expected = x.abs().amax(2) / 448
        assert_close(scale.mT.flatten(0, 1)[step.slots[STORED]], expected[STORED], 1e-5)
        assert_stored(cache, x / expected[..., None])


def every_call(qkv, weights, cos_sin, positions, slots, scale):
    q, k, v = qkv.view(TOKENS, -1, DEPTH).split([4, 2, 2], 1)
    tiles, plain = tiled_caches(qkv.device), new_cache(qkv.device, 8, PAGES, PAGE, 2, DEPTH)
    cos, sin = cos_sin.chunk(2, 1)
    outs = [torch.zeros_like(q) for _ in range(3)]
    norm = qkv, weights[0], weights[1], cos_sin
    first = triton.fused_qk_rope_reshape_and_cache(
        q, k, v, *tiles, slots, positions, cos, sin, scale, scale, True, False
    )
    aiter.fused_qk_norm_rope_cache_pts_quant_shuffle(
        *norm, positions, TOKENS, 4, 2, 2, DEPTH, True, 0.1, outs[0], plain[0], plain[1], slots,
        scale, scale, None, None, False, True, PAGE, 16,
    )  # fmt: skip
    aiter.fused_qk_norm_mrope_3d_cache_pts_quant_shuffle(
        *norm, positions.expand(3, -1), TOKENS, 4, 2, 2, DEPTH, True, [24, 20, 20], True, 0.1,
        outs[1], plain[2], plain[3], slots, scale, scale, None, None, False, False, PAGE, 16,
    )  # fmt: skip
    second = triton.fused_qkv_split_qk_norm_rope_cache(
        *norm[:3],
        cos,
        sin,
        positions,
        plain[4],
        plain[5],
        slots,
        4,
        2,
        DEPTH,
        kv_cache_layout="NHD",
    )
    aiter.fused_qk_rope_concat_and_cache_mla(
        q[..., :64], q[..., 64:], k[..., :64], k[..., 64:], plain[6], outs[2], slots, scale, scale,
        positions, cos[:, :32], sin[:, :32], True, True,
    )  # fmt: skip
    aiter.fused_qknorm_idxrqknorm(third := qkv.clone(), *norm[1:], positions, 4, 2, DEPTH, 0.1)
    return *first, *second, *outs, plain, third


@pytest.mark.slow
def test_the_calls_compile_and_read_no_value(default_device):
    step = Step(default_device, 64)
    arguments = step.qkv, step.weights, step.cos_sin, step.positions, step.slots, step.scales[0]
    assert all(result.is_meta for result in every_call(*[x.to("meta") for x in arguments]))
    compiled = torch.compile(every_call, fullgraph=True, backend="aot_eager")
    for found, expected in zip(compiled(*arguments), every_call(*arguments), strict=True):
        assert_same(found.float(), expected.float())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("qkv", torch.zeros(TOKENS, 7 * DEPTH)),
        ("qw", torch.ones(64)),
        ("cos_sin", torch.ones(9, 64)),
        ("positions", torch.zeros(TOKENS)),
        ("slot_mapping", torch.arange(4)),
        ("k_cache", new_cache("cpu", PAGES, PAGE, 1, DEPTH)),
        ("v_cache", torch.zeros(PAGES, PAGE, 2, DEPTH, dtype=BYTE)),
        ("per_tensor_k_scale", torch.ones(2)),
        ("q_out", torch.zeros(TOKENS, 2, DEPTH)),
        ("q_out_fp8", new_cache("cpu", TOKENS, 4, DEPTH)),
        ("v_norm", True),
    ],
)
def test_the_error_names_the_argument(name, value):
    step, caches = Step("cpu", 64), new_cache("cpu", 2, PAGES, PAGE, 2, DEPTH)
    call = aiter.fused_qk_norm_rope_cache_pts_quant_shuffle
    arguments = inspect.signature(call).bind(
        step.qkv, *step.weights, step.cos_sin, step.positions, TOKENS, 4, 2, 2, DEPTH, True, 0.1,
        step.parts[0], *caches, step.slots, *step.scales, None, None, False, False, PAGE, 16,
    ).arguments  # fmt: skip
    with pytest.raises((TypeError, ValueError), match=name):
        call(**arguments | {name: value})
    assert caches.float().isnan().all()
