"""store_paged_keys, and the layout of the cache that it writes."""

import pytest
import torch

import fp8kit
from fp8kit.check.oracles import logits_oracle
from tests.support import (
    E4M3,
    INF,
    NAN,
    assert_same,
    each_format,
    expected_quantization,
    name_of,
    strided,
)


def stored_and_expected(keys, slots, pages, page_size, dtype=E4M3, pow2=False, preshuffled=False):
    """Both as buffers that have other bytes before, between and after the pages."""
    depth, capacity = keys.shape[1], pages * page_size
    codes = torch.randint(256, (capacity, depth), dtype=torch.uint8)
    scales = torch.rand(capacity)

    def buffer():
        cache = logits_oracle.cache_of(
            codes.view(pages, page_size, depth), scales.view(pages, page_size), preshuffled
        )
        return torch.nn.functional.pad(cache.flatten(1), (16, 16, 1, 1), value=0xA5)

    stored = buffer().to(keys.device)
    cache = stored[1:-1, 16:-16].unflatten(1, (page_size, 1, depth + 4))
    fp8kit.store_paged_keys(keys, cache, slots, dtype, pow2=pow2, preshuffled=preshuffled)
    new_codes, new_scales = expected_quantization(keys, dtype, "row", pow2)
    for key, slot in enumerate(slots.tolist()):
        if 0 <= slot < capacity:
            codes[slot], scales[slot] = new_codes[key], new_scales[key, 0]
    return stored, buffer()


@pytest.mark.parametrize(("preshuffled", "byte"), [(False, 26149), (True, 25957)])
def test_a_code_and_its_scale_land_at_the_published_offsets(device, preshuffled, byte):
    keys, cache = torch.zeros(1, 128), torch.zeros(4, 64, 1, 132, dtype=torch.uint8, device=device)
    keys[0, 37] = 448 * 1.5
    slots = torch.tensor([3 * 64 + 6], device=device)
    fp8kit.store_paged_keys(keys.to(device), cache, slots, E4M3, preshuffled=preshuffled)
    expected = torch.zeros(cache.numel(), dtype=torch.uint8)
    expected[byte], expected[33562], expected[33563] = 0x7E, 0xC0, 0x3F
    assert_same(cache.flatten(), expected)


@pytest.mark.ragged
@each_format
@pytest.mark.parametrize("pow2", [False, True])
@pytest.mark.parametrize(
    ("page_size", "depth", "preshuffled"), [(1, 128, False), (5, 33, False), (32, 160, True)]
)
def test_keys_are_stored_as_quantize_gives_them(device, page_size, depth, preshuffled, pow2, dtype):
    keys = torch.randn(20, depth) * 2.0 ** torch.randint(-20, 20, (20, 1))
    keys[0], keys[1, 0], keys[2, -1] = 0, NAN, -INF
    slots = torch.randperm(24 * page_size, device=device)[:20]
    keys = keys.to(device, torch.bfloat16)
    assert_same(*stored_and_expected(keys, slots, 24, page_size, dtype, pow2, preshuffled))


@pytest.mark.ragged
@pytest.mark.parametrize(
    "slots", [[-1, 3, 12, -4, 0, 2**31 - 1, -(2**31)], [-1, 12], [2**32 + 1, 5], []], ids=str
)
def test_a_slot_outside_the_cache_is_skipped(device, slots):
    dtype = torch.int64 if 2**32 + 1 in slots else torch.int32
    slots = torch.tensor(slots, dtype=dtype, device=device)
    assert_same(*stored_and_expected(torch.randn(len(slots), 32, device=device), slots, 3, 4))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=name_of)
def test_strided_keys_of_any_float_type(device, dtype):
    keys = strided(torch.randn(5, 48, device=device).half().to(dtype)).requires_grad_()
    slots = strided(torch.tensor([7, 0, 2, 11, 3], device=device))
    cache = torch.zeros(3, 4, 1, 52, dtype=torch.uint8, device=device)
    expected = torch.zeros_like(cache)
    fp8kit.store_paged_keys(keys, cache, slots, None)
    plain_keys = keys.detach().contiguous()
    fp8kit.store_paged_keys(plain_keys, expected, slots.contiguous(), fp8kit.fp8_dtype(device))
    assert_same(cache, expected)
    assert_same(cache[0].flatten()[:48], fp8kit.quantize(plain_keys).data.view(torch.uint8)[1])


@pytest.mark.parametrize(
    ("place", "value", "error", "message"),
    [
        (0, torch.zeros(2, 32, dtype=torch.uint8), TypeError, "keys.dtype must be one of"),
        (0, torch.ones(2, 1, 32), ValueError, r"keys must have shape \(T, D\)"),
        (0, torch.ones(2, 64), ValueError, r"cache must have shape \(pages, P, 1, 68\)"),
        (2, torch.arange(3), ValueError, r"slots must have shape \(2,\)"),
        (2, torch.zeros(2), TypeError, "slots.dtype must be one of"),
        (2, torch.arange(2, device="meta"), ValueError, "slots must be on the same device"),
        (3, torch.uint8, TypeError, "dtype must be one of torch.float8"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(place, value, error, message):
    cache = torch.zeros(3, 4, 1, 36, dtype=torch.uint8)
    arguments = [torch.ones(2, 32), cache, torch.arange(2), E4M3]
    arguments[place] = value
    with pytest.raises(error, match=message):
        fp8kit.store_paged_keys(*arguments)
    assert not cache.any()
