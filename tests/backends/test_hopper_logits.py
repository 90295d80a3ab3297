"""The logits kernel of sm90: which calls it gets, and each of its shapes of tile."""

import pytest
import torch

import fp8kit
from fp8kit.backends.keys import Keys, keys_in_cache
from fp8kit.devices import architecture_of
from fp8kit.ops.indexer import logits
from fp8kit.plans.logits import parts_in_waves, programs_to_deal
from fp8kit.plans.plan import Tile
from tests.support import E4M3, E4M3FNUZ, E5M2
from tests.support.logits_inputs import (
    PagedCall,
    assert_logits,
    contiguous_call,
    expected_logits,
    indices,
)

SIZES = [
    (64, 128, 1),
    (64, 128, 4),
    (128, 128, 2),
    (100, 112, 1),
    (24, 48, 3),
    (16, 32, 9),
    (1, 16, 1),
]


def kernel_for(monkeypatch, keys, heads=64, dtype=E4M3):
    monkeypatch.setattr(logits, "architecture_of", lambda _: architecture_of("sm90"))
    q = torch.empty(1, 2, heads, keys.codes.shape[2], dtype=dtype)
    return logits._plan_for(q, keys, 256).kernel


def pages(size=64, depth=128, dtype=E4M3, preshuffled=False):
    cache = torch.empty(4, size, 1, depth + 4, dtype=torch.uint8)
    return keys_in_cache(cache, dtype, preshuffled, indices([[0, 1, 2, 3]]))


def contiguous(scales):
    return Keys(torch.empty(1, 99, 128, dtype=E4M3), scales[None])


@pytest.mark.parametrize(("heads", "depth", "n"), SIZES)
def test_aligned_keys_in_whole_tiles_get_it(monkeypatch, heads, depth, n):
    assert kernel_for(monkeypatch, pages(128, depth), heads) == "streamed"
    assert kernel_for(monkeypatch, contiguous(torch.empty(99)), heads) == "streamed"


def test_what_tma_cannot_fetch_gets_the_portable_kernel(monkeypatch):
    scales = torch.empty(200)
    for keys in (
        *(pages(32), pages(96), pages(depth=100), pages(depth=256), pages(preshuffled=True)),
        *map(contiguous, (scales[1:100], scales[:198:2], scales[:1].expand(99))),
    ):
        assert kernel_for(monkeypatch, keys) == "logits"
    assert kernel_for(monkeypatch, pages(), heads=129) == "logits"
    assert kernel_for(monkeypatch, pages(dtype=E4M3FNUZ), dtype=E4M3FNUZ) == "logits"


@pytest.mark.parametrize(
    ("blocks", "keys", "warps", "parts"),
    [
        (256, 8192, 8, 1),  # two waves, both almost full
        (16, 16384, 8, 8),  # one wave
        (132, 131072, 8, 8),  # one long window must not be left to one program
        (128, 8192, 4, 3),  # three programs on each SM
        (1, 1000, 4, 4),  # no share is tiny
        (5000, 1, 4, 1),
    ],
)
def test_programs_fill_whole_waves(blocks, keys, warps, parts):
    tile = Tile(128 if warps == 4 else 512, 64, 128, warps, 4)
    assert parts_in_waves(blocks, keys, tile, architecture_of("sm90")) == parts


@pytest.mark.parametrize(
    ("sequences", "keys", "programs"),
    [(64, 32768, 396), (128, 1024, 396), (129, 32768, 0), (1, 2**20, 0), (4, 2048, 0)],
)
def test_one_wave_is_dealt_by_length_where_shares_outnumber_it(sequences, keys, programs):
    tile = Tile(128, 64, 128, 4, 3)
    assert programs_to_deal(sequences, keys, tile, architecture_of("sm90")) == programs


@pytest.mark.hopper
@pytest.mark.ragged
@pytest.mark.usefixtures("poisoned_allocations")
@pytest.mark.parametrize(
    ("lengths", "n", "width"),
    [
        ([3, 60001], 2, 60001),
        ([1024] * 128, 1, 1024),
        ([0] * 39 + [1], 4, 2601),
        ([-5, 2900, 0, *range(1, 2601, 41)], 3, 2601),
    ],
    ids=["one long", "all full", "nearly empty", "uneven"],
)
def test_programs_that_are_dealt_by_length_write_every_cell(lengths, n, width):
    paged = PagedCall(lengths, 64, n, 64, 128, E4M3, "cuda", width)
    paged.lengths = paged.lengths.long().repeat_interleave(2)[::2]
    assert_logits(fp8kit.paged_mqa_logits(*paged.arguments()), paged.expected())


@pytest.mark.hopper
@pytest.mark.ragged
@pytest.mark.usefixtures("poisoned_allocations")
@pytest.mark.parametrize(("heads", "depth", "n"), SIZES)
def test_every_shape_of_tile(heads, depth, n):
    dtype = E5M2 if n == 3 else E4M3
    starts = torch.randint(-20, 1200, (37,)).sort().values
    ends = starts + torch.randint(-9, 900, (37,))
    call = contiguous_call(starts, ends, 1301, heads, depth, dtype, "cuda")
    call[1].scale[::7] *= -1
    assert_logits(fp8kit.mqa_logits(*call), expected_logits(*call))

    paged = PagedCall([2, 2500, 0, 257], 64 * n, n, heads, depth, dtype, "cuda", width=2601)
    paged.table = paged.table.long()
    paged.table[1, 1:4] = torch.tensor([-1, len(paged.codes), 2**32])
    assert_logits(fp8kit.paged_mqa_logits(*paged.arguments()), paged.expected())
