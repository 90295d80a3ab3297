"""Inputs for attention, and its roundings in float64."""

import math

import torch

import fp8kit
from fp8kit.check.oracles import attention_oracle, oracle

error = oracle.relative_error


def operands(device, queries, keys, heads=(2, 1), size=32, width=None, batch=1, dtype=None):
    shapes = (heads[0], queries, size), (heads[1], keys, size), (heads[1], keys, width or size)
    return [torch.randn(batch, *each).to(device, dtype or torch.bfloat16) for each in shapes]


def assert_attention(q, k, v, bound=0.07, **options):
    result = fp8kit.attention(q, k, v, **options)
    assert (result.shape, result.dtype) == ((*q.shape[:3], v.shape[3]), q.dtype)
    assert error(result, attention_oracle.attention(q, k, v, **options)) <= bound
    return result


def cached_values(cache):
    keys = oracle.values(cache.keys) * cache.key_scales[..., None]
    keys = keys if cache.key_center is None else keys + cache.key_center
    return keys, oracle.values(cache.values) * cache.value_scales[..., None]


class Sequences:
    """In a cache whose pages are shuffled, and whose unused places hold NaN."""

    def __init__(self, device, lengths, page_size=16, heads=2, size=32, **options):
        width = max(1, math.ceil(max(lengths) / page_size))
        pages = len(lengths) * width + 1
        self.cache = fp8kit.KVCache(pages, page_size, heads, size, device=device, **options)
        self.table = torch.randperm(pages)[1:].view(-1, width).to(device, torch.int32)
        self.lengths = torch.tensor(lengths, dtype=torch.int32, device=device)
        for part in self.cache.parts()[:4]:
            if part.ndim > 1:
                part.copy_(torch.full((), torch.nan))
        for row, length in enumerate(lengths):
            k, v = (
                torch.randn(length, *each.shape[2:], device=device)
                for each in self.cache.parts()[:2]
            )
            self.cache.store(k, v * 2 ** torch.randn_like(v[..., :1]), self.slots(row, 0, length))

    def slots(self, row, start, end):
        places, page_size = (
            torch.arange(start, end, device=self.table.device),
            self.cache.keys.shape[1],
        )
        return self.table[row, places // page_size] * page_size + places % page_size

    def queries(self, tokens=1, group=2, dtype=torch.float32):
        heads, size = self.cache.keys.shape[2:]
        return torch.randn(len(self.table), tokens, heads * group, size).to(
            self.table.device, dtype
        )

    def attend(self, q, **options):
        return fp8kit.paged_attention(q, self.cache, self.lengths, self.table, **options)

    def expected(self, q, **options):
        values = cached_values(self.cache)
        return attention_oracle.paged_attention(q, *values, self.lengths, self.table, **options)

    def assert_right(self, q, **options):
        result, bound = self.attend(q, **options), 4e-3 if q.dtype == torch.bfloat16 else 1.5e-3
        assert (result.shape[:3], result.dtype) == (q.shape[:3], q.dtype)
        assert all(
            error(*pair) <= bound for pair in zip(result, self.expected(q, **options), strict=True)
        )
        return result
