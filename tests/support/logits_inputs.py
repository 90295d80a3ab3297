"""Arguments for the logits, each with its answer from the oracle."""

import torch

from fp8kit.check.oracles import logits_oracle, oracle
from tests.support import E4M3, random_operand


def indices(values, device="cpu"):
    return torch.as_tensor(values, dtype=torch.int32).to(device)


def queries_and_weights(shape, dtype, device):
    q = (32 * torch.randn(shape, device=device)).to(dtype)
    return q, torch.randn(shape[:-1], device=device).flatten(0, -2)


def contiguous_call(starts, ends, keys, heads=32, depth=64, dtype=E4M3, device="cpu"):
    q, weights = queries_and_weights((len(starts), heads, depth), dtype, device)
    k = random_operand((keys, depth), "row", dtype, device)
    return [q, k, weights, indices(starts, device), indices(ends, device)]


def expected_logits(q, k, weights, starts, ends):
    return logits_oracle.logits(q.float().double(), oracle.values(k), weights, starts, ends)


class PagedCall:
    """Pages in random order. Keys that no sequence has are NaN, and so must never be counted."""

    def __init__(
        self, lengths, page_size, n=2, heads=32, depth=64, dtype=E4M3, device="cpu", width=None
    ):
        each = -(-max(lengths) // page_size)
        pages = len(lengths) * each
        self.q, self.weights = queries_and_weights((len(lengths), n, heads, depth), dtype, device)
        self.codes = (32 * torch.randn(pages, page_size, depth, device=device)).to(dtype)
        self.scales = 2 ** (4 * torch.rand(pages, page_size, device=device) - 8)
        self.lengths = indices(lengths, device)
        self.table = indices(torch.randperm(pages).view(len(lengths), each), device)
        unused = torch.arange(each * page_size, device=device) >= self.lengths[:, None]
        slots = self.table[:, :, None] * page_size + torch.arange(page_size, device=device)
        self.scales.view(-1)[slots.flatten(1)[unused]] = torch.nan
        self.width = max(lengths) if width is None else width

    def arguments(self, preshuffled=False):
        cache = logits_oracle.cache_of(self.codes, self.scales, preshuffled)
        return [self.q, cache, self.weights, self.lengths, self.table, self.width]

    def expected(self):
        keys = self.codes.float().double() * self.scales[..., None]
        rest = self.weights, self.lengths, self.table, self.width
        return logits_oracle.paged_logits(self.q.float().double(), keys, *rest)


def assert_logits(actual, expected):
    assert actual.dtype == torch.float32
    assert logits_oracle.error(actual, expected) <= 1e-3
