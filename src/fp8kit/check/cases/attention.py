"""Cases for attention over a prompt and over a paged cache, and for the cache's writer."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8kit.backends.attention import HeadNorms
from fp8kit.check.cases.case import (
    Case,
    card_dtypes,
    random_operand,
    random_values,
    share_wrong,
    worst_of,
)
from fp8kit.check.oracles import attention_oracle, oracle
from fp8kit.devices import Architecture
from fp8kit.formats import dtype_name
from fp8kit.ops.attention.kv_cache import KVCache
from fp8kit.ops.attention.paged import paged_attention
from fp8kit.ops.attention.prompt import attention
from fp8kit.ops.attention.rotary import embed_positions
from fp8kit.plans.attention import attention_candidates, padded_size, paged_candidates
from fp8kit.plans.gemm import PlanContext
from fp8kit.plans.plan import Plan
from fp8kit.plans.selection import tuned_by
from fp8kit.plans.tuning import Subject, Tuning, choice_of

ATTENTION_BOUND = 0.07  # rounding queries, keys, weights and values leaves 0.058
PAGED_BOUND = 4e-3  # against the values in the cache; a bfloat16 result leaves 0.002

_QUERIES, _KEYS, _HEADS, _GROUP, _LENGTHS = 70, 150, 2, 4, (201, 3)


class _Prompt(NamedTuple):
    depth: int
    width: int
    dtype: torch.dtype = torch.bfloat16
    options: str = "causal"


class _Pages(NamedTuple):
    dtype: torch.dtype
    page_size: int
    size: int
    tokens: int = 1
    is_wrapped: bool = False  # with static scales, and its values laid out as its keys are

    @property
    def name(self) -> str:
        name = f"pages of {self.page_size}, heads of {self.size}, {dtype_name(self.dtype)}"
        return name + f", {self.tokens} tokens" * (self.tokens > 1) + ", wrapped" * self.is_wrapped


def attention_cases(architecture: Architecture) -> Iterator[Case]:
    for depth, width, dtype, options in (
        _Prompt(128, 128),
        _Prompt(64, 64, torch.float16, "window, sinks, padding"),
        _Prompt(256, 256, options="softcap"),
        _Prompt(40, 24, torch.float32, "padding"),
    ):
        run = functools.partial(_prompt_error, _Prompt(depth, width, dtype, options))
        name = f"prompt, heads of {depth}, {dtype_name(dtype)}, {options}"
        subject = Subject("attention", sizes := (padded_size(depth), padded_size(width)))
        plans = attention_candidates(*sizes, options == "softcap", PlanContext(architecture))
        for plan in plans:
            forced = functools.partial(_with_plan, subject, plan, run)
            yield Case(
                "attention", name, forced, ATTENTION_BOUND, plan if architecture.gpu else None
            )
    own, foreign, e5m2 = card_dtypes(architecture)
    for kind in (
        _Pages(own, 64, 128),
        _Pages(foreign, 16, 64, is_wrapped=True),
        _Pages(own, 32, 256),
        _Pages(e5m2, 3, 40, tokens=5),
    ):
        yield Case("paged_attention", kind.name, functools.partial(_paged_error, kind), PAGED_BOUND)
    for kind in (_Pages(own, 64, 128), _Pages(own, 16, 64)):
        subject = Subject("paged_attention", sizes := (_GROUP, kind.size))
        by_tile = {plan.tile: plan for plan in paged_candidates(*sizes, True, architecture)}
        for plan in list(by_tile.values())[1:]:
            run = functools.partial(
                _with_plan, subject, plan, functools.partial(_paged_error, kind)
            )
            yield Case("paged_attention", kind.name, run, PAGED_BOUND, plan)
    yield Case("paged_attention", "storing", functools.partial(_store_error, own))
    for size, half, is_normed in ((128, 64, True), (80, 12, False)):
        run = functools.partial(_rotary_error, size, half, is_normed)
        yield Case("attention", f"RoPE on {2 * half} of {size} channels", run, PAGED_BOUND)


def _with_plan(
    subject: Subject, plan: Plan, run: Callable[[torch.device], float], device: torch.device
) -> float:
    with tuned_by(Tuning({subject: choice_of(plan)})):
        return run(device)


def _normal(*shape: int) -> Tensor:
    return random_values(shape, torch.float32, torch.device("cpu"))


def _prompt_error(kind: _Prompt, device: torch.device) -> float:
    """The worst head's. Keys have a large mean, and each block of them a scale of its own."""
    sizes = torch.tensor([0.5, 1.0]).repeat_interleave(128)[:_KEYS, None]
    q, k = _normal(1, 2 * _HEADS, _QUERIES, kind.depth), _normal(1, _HEADS, _KEYS, kind.depth)
    v = _normal(1, _HEADS, _KEYS, kind.width + 1)[..., 1:] / sizes**3
    every: dict[str, Any] = {
        "causal": {"causal": True},
        "window": {"window": 50},
        "sinks": {"sinks": torch.linspace(-1, 4, 2 * _HEADS).to(device)},
        "softcap": {"softcap": 1.5},
        "padding": {
            "key_starts": torch.tensor([85], device=device),
            "key_ends": torch.tensor([_KEYS - 3], device=device),
        },
    }
    options = {key: x for name in kind.options.split(", ") for key, x in every[name].items()}
    operands = [each.to(device, kind.dtype) for each in (q, k * sizes + 2, v)]
    pairs = attention(*operands, **options)[0], attention_oracle.attention(*operands, **options)[0]
    return worst_of(map(oracle.relative_error, *pairs))


def _paged_error(kind: _Pages, device: torch.device) -> float:
    """The pages lie backwards, and what follows a sequence in its last page is NaN."""
    width = max(_LENGTHS) // kind.page_size + 1
    shape, table = (2 * width, kind.page_size, _HEADS), torch.arange(2 * width).flip(0).view(2, -1)
    cache, exact = KVCache(*shape, kind.size, dtype=kind.dtype, device=device), []
    parts = list(cache.parts()[:4])
    for side in range(2):
        stored = random_operand(
            _HEADS, kind.size, kind.dtype, "row", device, side, shape[0] * shape[1]
        )
        codes, scales = stored.data.view(*shape, -1), stored.scale.view(shape) / 4
        if kind.is_wrapped:
            parts[side], parts[side + 2] = codes, (scales := scales[0, 0])
        for row, length in zip(table, _LENGTHS, strict=True):
            unused = codes[row[length // kind.page_size], length % kind.page_size :]
            unused.copy_(torch.full(unused.shape, torch.nan))
        parts[side].copy_(codes)
        parts[side + 2].copy_(scales)
        exact.append(oracle.values(codes) * scales[..., None])
    q = _normal(2, kind.tokens, _GROUP * _HEADS, kind.size).to(device, torch.bfloat16)
    places = torch.tensor(_LENGTHS, device=device), table.to(device, torch.int32)
    sinks = torch.linspace(-1, 4, _GROUP * _HEADS).to(device)
    options: dict[str, Any] = {"window": 150, "softcap": 2.0, "sinks": sinks}
    options["key_starts"] = torch.tensor([70, 1], device=device)
    options = options if kind.is_wrapped else {}
    expected = attention_oracle.paged_attention(q, exact[0], exact[1], *places, **options)
    found = paged_attention(q, KVCache.wrap(*parts), *places, **options)
    return worst_of(map(oracle.relative_error, found, expected))


def _store_error(dtype: torch.dtype, device: torch.device) -> float:
    """The share of wrong values in a cache of three pages. Two of the slots are not in it."""
    cache, slots = KVCache(3, 16, _HEADS, 128, dtype=dtype, device=device), torch.arange(48).flip(0)
    slots[1], slots[4], shares = -1, 48, []
    given = _normal(2, 48, _HEADS, 128).bfloat16()
    cache.store(given[0].to(device), given[1].to(device), slots.to(device))
    for x, codes, scales in zip(given, cache.parts()[:2], cache.parts()[2:4], strict=True):
        expected = oracle.quantized_values(x.flatten(0, 1), dtype, 1, 128).view(x.shape)
        expected[[1, 4]] = 0
        found = oracle.values(codes) * scales[..., None]
        shares.append(share_wrong(found.flatten(0, 1), expected.flip(0)))
    return worst_of(shares)


def _rotary_error(size: int, half: int, is_normed: bool, device: torch.device) -> float:
    """Five of seven heads, of which three are queries."""
    x, weights = _normal(9, 7, size).to(device, torch.bfloat16)[:, :5], _normal(2, size).to(device)
    angles = 3 * _normal(9, half).to(device)
    norms = HeadNorms(weights[0], weights[1], 3, 0.1) if is_normed else None
    exact = oracle.rms_norm(x, weights[[0, 0, 0, 1, 1]], 0.1) if is_normed else x.double()
    turned = (
        torch.complex(exact[..., :half], exact[..., half : 2 * half]) * (1j * angles[:, None]).exp()
    )
    expected = torch.cat([turned.real, turned.imag, exact[..., 2 * half :]], 2)
    return oracle.relative_error(embed_positions(x, angles.cos(), angles.sin(), norms), expected)
