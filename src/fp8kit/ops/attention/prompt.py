"""attention: floats in and out, and both products in FP8."""

from __future__ import annotations

from collections.abc import Iterator

from torch import Tensor

from fp8kit.backends import load_backend, plan_context
from fp8kit.backends.attention import Prompt, Softmax
from fp8kit.checks import FLOAT_DTYPES, check_shape, check_tensor, check_tensor_on
from fp8kit.ops.attention.checks import (
    check_axes,
    check_grouped_heads,
    check_head_size,
    check_no_gradient,
    check_per_sequence,
    check_positions,
    checked_softmax,
)
from fp8kit.plans.attention import plan_attention
from fp8kit.runtime import operator, planned, replayed


@replayed
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    key_starts: Tensor | None = None,
    key_ends: Tensor | None = None,
) -> Tensor:
    """`softmax(q @ k.mT * scale) @ v` for `q` of [B, H, S, D] and `k` and `v` of [B, Hkv, T, D].

    The operands are floats with any strides. H is a multiple of Hkv, heads have up to 256 elements,
    and those of `v` may have another size. The result has the type of `q`, and if the heads of `q`
    lie within its tokens, so do the result's. There is no gradient: an input that requires one
    raises, unless gradients are off.

    - With `causal`, the queries are the last S of the T positions, and see no later key. PyTorch's
      `is_causal` takes the first S.
    - `scale` is `D ** -0.5` by default.
    - With a `window`, which is always causal, a query sees that many keys, its own included.
    - With `softcap`, scores become `softcap * tanh(score / softcap)`.
    - `sinks`, [H], is one more score in each softmax, which has no value and no cap.
    - Batch b sees the keys from `key_starts[b]` up to `key_ends[b]`, which are integers of [B].
      What lies outside that range changes no bit.

    A query that sees no key gives zeros. A NaN or infinity spoils the queries that see its token,
    and no others.

    Every backend rounds the same values to E4M3, with scales that are powers of two, so backends
    agree within 1%. Cards without FP8 units multiply those values in float16.

    - Each run of 32 channels of the queries and keys is first mixed by a Hadamard matrix, which
      spreads outliers. Each head's center, a median of 64 evenly spaced keys, is taken from its
      keys, so that large constant channels cost nothing.
    - Each query has a scale. Keys and values have one for 128 positions of a head, and one that is
      30000 times smaller than another in its block loses digits.
    - A weight's code is its score in eighths of a power of two, within 8% of the exponential. There
      is a scale for each query and tile of keys, so that light keys do not underflow beside a heavy
      one. A weight that is 30000 times lighter than another in its tile is lost.
    - The softmax divides by the sum of the rounded weights, and sums leave the FP8 units at least
      every 128 terms.
    """
    _check_operands(q, k, v)
    softmax = checked_softmax(q, q.shape[1], scale, window, softcap, sinks)
    for name, bound in (("key_starts", key_starts), ("key_ends", key_ends)):
        if bound is not None:
            check_per_sequence(name, bound, q)
    check_no_gradient("attention", q=q, k=k, v=v, sinks=sinks)
    is_causal = bool(causal) or window is not None
    return _attention(Prompt(q, k, v, is_causal, key_starts, key_ends), softmax)


def _check_operands(q: Tensor, k: Tensor, v: Tensor) -> None:
    check_tensor("q", q, FLOAT_DTYPES)
    check_axes("q", q, "B, H, S, D")
    for name, each in (("k", k), ("v", v)):
        check_tensor_on(name, each, FLOAT_DTYPES, "q", q.device)
        check_axes(name, each, "B, Hkv, T, D")
    check_shape("k", k, (q.shape[0], *k.shape[1:3], q.shape[3]), "with the B and D of q")
    check_shape("v", v, (*k.shape[:3], v.shape[3]), "with the B, Hkv and T of k")
    check_grouped_heads(q.shape[1], k.shape[1], "k")
    for name, each in (("q", q), ("v", v)):
        check_head_size(name, each.shape[3])
        check_positions(name, each.shape[2])


@operator
def _attention(prompt: Prompt, softmax: Softmax) -> Iterator[Tensor]:
    q, (batch, heads, queries, depth), width = prompt.q, prompt.q.shape, prompt.v.shape[3]
    if q.stride(1) < q.stride(2):  # as a projection wrote it, and as the next one reads it
        out = q.new_empty((batch, queries, heads, width)).permute(0, 2, 1, 3)
    else:
        out = q.new_empty((batch, heads, queries, width))
    yield out
    plan = planned(
        plan_attention, depth, width, softmax.softcap is not None, plan_context(q.device)
    )
    if not prompt.k.shape[2]:
        out.fill_(0)
    elif out.numel():
        load_backend(plan.backend, q.device).prompt_attention(prompt, softmax, out, plan)
