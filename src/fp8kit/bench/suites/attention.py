"""`fp8kit bench attention`: prompts and decoding, beside PyTorch's attention in bf16.

Prompts start from bf16, so their times include the quantising, which on an H200 is 6 to 20% of
them. Decoding has one query for each sequence. Ours reads pages of 64, and the peer contiguous
keys.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from fp8kit.bench.harness.results import Measurement, Pair, ShapeResult, is_ours, our_name
from fp8kit.bench.harness.samples import normal_values, shuffled_pages, spread_over
from fp8kit.bench.harness.shapes import Shape, parse_shape
from fp8kit.bench.harness.timing import Call, input_copies, race
from fp8kit.check.cases.attention import ATTENTION_BOUND
from fp8kit.check.oracles import attention_oracle, oracle
from fp8kit.ops.attention.kv_cache import KVCache
from fp8kit.ops.attention.paged import paged_attention
from fp8kit.ops.attention.prompt import attention

# Sequences, heads of queries and of keys, keys, and a head's size.
AXES = "BHGTD"
STANDARD_SHAPES: dict[str, tuple[Shape, ...]] = {
    "causal": ((4, 32, 8, 4096, 128), (1, 32, 8, 16384, 128)),
    "full": ((1, 24, 24, 4608, 128), (1, 40, 40, 16384, 128), (8, 16, 16, 4096, 64)),
    "short": tuple(
        (batch, 32, 8, keys, 128)
        for batch, keys in ((32, 128), (1, 512), (8, 512), (1, 1024), (1, 2048))
    ),
    "window": ((4, 32, 8, 4096, 128), (1, 64, 8, 8192, 64)),
    "wide": ((1, 16, 8, 4096, 256), (1, 16, 8, 16384, 256)),
    "decode": tuple(
        (batch, 32, 8, keys, 128)
        for batch, keys in ((1, 32768), (32, 4096), (64, 16384), (256, 1024))
    ),
}
SMALL_SHAPES: dict[str, tuple[Shape, ...]] = dict.fromkeys(STANDARD_SHAPES, ((2, 4, 2, 200, 64),))
_ENTRANTS = {"causal": "prompt", "full": "prompt", "decode": "paged"}
WINDOW = 128

_PAGE_SIZE, _BF16_BOUND = 64, 0.01
_CHECKED_ROWS, _CHECKED_SEQUENCES = 16, 2


def parse_sizes(text: str) -> Shape:
    shape = parse_shape(text, AXES)
    if shape[1] % shape[2]:
        raise ValueError(f"H must be a multiple of G, the heads of the keys; got {text!r}.")
    return shape


def our_entrant(case: str) -> str:
    return our_name(_ENTRANTS.get(case, case))


PAIRS = tuple(Pair(ours, "bf16") for ours in dict.fromkeys(map(our_entrant, STANDARD_SHAPES)))


def random_inputs(case: str, shape: Shape, device: torch.device) -> list[list[Tensor]]:
    """Copies of the queries, keys and values, each laid out as a projection writes it."""
    batch, heads, key_heads, keys, size = shape
    sizes = (1 if case == "decode" else keys, heads), (keys, key_heads), (keys, key_heads)
    return [
        [
            normal_values((batch, rows, count, size), device, 3 * copy + seed).transpose(1, 2)
            for seed, (rows, count) in enumerate(sizes)
        ]
        for copy in range(input_copies(2 * batch * keys * key_heads * size, device))
    ]


def our_call(case: str, q: Tensor, k: Tensor, v: Tensor) -> Call:
    if case == "decode":
        return _paged(q, k, v)
    return functools.partial(attention, q, k, v, **_mask_of(case))


def error_measure(case: str, q: Tensor, k: Tensor, v: Tensor) -> Callable[[Tensor], float]:
    """Against float64, on some queries of the last sequences."""
    rows = spread_over(0, q.shape[2], _CHECKED_ROWS).to(q.device)
    some = slice(-_CHECKED_SEQUENCES, None)
    expected = attention_oracle.attention(q[some], k[some], v[some], rows=rows, **_mask_of(case))
    return lambda result: oracle.relative_error(result[some, :, rows], expected)


def _mask_of(case: str) -> dict[str, Any]:
    return {
        "causal": case not in ("full", "decode"),
        "window": WINDOW if case == "window" else None,
    }


def measure(case: str, shape: Shape, device: torch.device) -> ShapeResult:
    batch, heads, key_heads, keys, size = shape
    inputs, (is_causal, window) = random_inputs(case, shape, device), _mask_of(case).values()
    queries, code_bytes = inputs[0][0].shape[2], 2 * batch * keys * key_heads * size
    peer = _windowed_in_bf16(keys, device) if window else functools.partial(_in_bf16, is_causal)
    calls: dict[str, list[Call]] = {
        our_entrant(case): [our_call(case, *each) for each in inputs],
        "bf16": [functools.partial(peer, *each) for each in inputs],
    }
    error_of = error_measure(case, *inputs[-1])
    seen, found = min(window or keys, keys), {}
    cells = batch * heads * (seen * keys - seen * (seen - 1) // 2 if is_causal else queries * keys)
    for name, (microseconds, result) in race(calls, device).items():
        error = error_of(result)
        moved = code_bytes + code_bytes * 4 // size if is_ours(name) else 2 * code_bytes
        found[name] = Measurement(
            microseconds,
            error,
            error <= (ATTENTION_BOUND if is_ours(name) else _BF16_BOUND),
            operations=4 * cells * size,
            moved_bytes=moved if case == "decode" else None,
        )
    return ShapeResult(shape, found, case)


def _paged(q: Tensor, k: Tensor, v: Tensor) -> Call:
    batch, heads, keys, size = k.shape
    table, slots = shuffled_pages(batch, keys, _PAGE_SIZE, q.device)
    cache = KVCache(table.numel(), _PAGE_SIZE, heads, size, device=q.device)
    cache.store(k.transpose(1, 2).flatten(0, 1), v.transpose(1, 2).flatten(0, 1), slots)
    lengths = table.new_full((batch,), keys)
    return lambda: paged_attention(q.transpose(1, 2), cache, lengths, table).transpose(1, 2)


def _in_bf16(is_causal: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """On NVIDIA by cuDNN, which is the fastest there, wherever that takes the shape."""
    order = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]
    is_nvidia = q.is_cuda and not torch.version.hip
    with sdpa_kernel(order, set_priority=True) if is_nvidia else contextlib.nullcontext():
        return scaled_dot_product_attention(q, k, v, is_causal=is_causal, enable_gqa=True)


def _windowed_in_bf16(keys: int, device: torch.device) -> Callable[..., Any]:
    """On a GPU by FlexAttention, which passes over the keys outside the window as a mask cannot."""
    from torch.nn.attention import flex_attention as flex

    def is_seen(batch: object, head: object, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query - key < WINDOW)

    if device.type != "cuda":
        mask = is_seen(0, 0, torch.arange(keys)[:, None], torch.arange(keys))
        return functools.partial(scaled_dot_product_attention, attn_mask=mask, enable_gqa=True)
    blocks = flex.create_block_mask(is_seen, None, None, keys, keys, device)
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    return functools.partial(compiled, block_mask=blocks, enable_gqa=True)
