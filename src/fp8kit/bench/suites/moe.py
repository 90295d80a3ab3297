"""`fp8kit bench moe`: a whole layer of experts, frozen or trained, beside the same in bf16.

The peer sorts the tokens, calls `torch._grouped_mm` twice and sums the weighed results. `frozen` is
the device time from ids to the summed result, over 2 to 24 routings in rotation. `train` is the
wall time of both eager passes. Tokens choose experts evenly at random, unless they are skewed.

The floor is the time for the used experts' codes at 3 TB/s or for the products at 1350 TFLOP/s,
whichever is longer. The timed result, and in training all four gradients, must lie within 10% of
float64 on the unquantised weights, and bf16's within 2%. No plan is tuned on DeepSeek-V2-Lite's
layer, 64x6x2048x1408, or on Qwen3-Next's, 512x10x2048x512.

In a profile on an H200, Qwen's training step at 4096 tokens takes 2.9 ms: 1.15 in the six products,
1.11 in quantising and transposing the weights, and 0.24 in the quantisers that gather tokens. A
product that encodes the weights as it reads them saves only 5% of the two launches that it replaces
there, and loses with more tokens.
"""

from __future__ import annotations

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8kit.bench.harness.gemm_race import refusal_of
from fp8kit.bench.harness.memory import kept_bytes, spare_bytes
from fp8kit.bench.harness.results import Measurement, Pair, ShapeResult, is_ours, our_name
from fp8kit.bench.harness.samples import normal_values
from fp8kit.bench.harness.shapes import Shape, parse_shape
from fp8kit.bench.harness.timing import ROUNDS, Call, both_passes, race, race_eager
from fp8kit.bench.suites.grouped import bf16_product
from fp8kit.bench.suites.moe_inputs import (
    BF16_BOUND,
    FP8_BOUND,
    Batch,
    Sizes,
    exact_results,
    random_batches,
    random_weights,
    worst_error,
)
from fp8kit.check.cases.training import TRAINING_RECIPES
from fp8kit.devices import fp8_dtype
from fp8kit.nn.inputs import quantize_weight
from fp8kit.nn.moe.layer import fused_moe
from fp8kit.recipes import OWN_RULES, RECIPES
from fp8kit.tensor import QTensor

# One rank's part of a layer. Tensor parallelism divides the inner size.
MODELS = {
    "qwen3-30b-a3b": Sizes(128, 8, 2048, 768),
    "mixtral-tp2": Sizes(8, 2, 4096, 7168),
    "deepseek-v3-tp8": Sizes(256, 8, 7168, 256),
}
PEERS = {"frozen": "bf16", "train": "bf16 compiled"}

_DEFAULT_RECIPES = {"frozen": ("blockwise",), "train": ("rowwise", "blockwise")}
_GPU_TOKENS = {"frozen": (1, 32, 512, 8192), "train": (8192,)}
_STANDARD_TRAINING = {MODELS["qwen3-30b-a3b"]: (4096, 16384), MODELS["mixtral-tp2"]: (8192,)}
_SMALL, _SMALL_TOKENS = Sizes(10, 2, 256, 128), {"frozen": (1, 32), "train": (128,)}

# What an H100 can reach, in a microsecond.
_H100_BYTES, _H100_OPERATIONS = 3e6, 1.35e9

_Layer = Callable[..., Tensor]  # with the positional arguments of `fused_moe`


class Case(NamedTuple):
    kind: str  # a key of PEERS
    tokens: int
    sizes: Sizes
    skewed: bool
    recipes: Sequence[str]

    @property
    def name(self) -> str:
        return f"{self.kind} skewed" if self.skewed else self.kind

    @property
    def shape(self) -> Shape:
        return self.tokens, *self.sizes

    @property
    def pairs(self) -> list[Pair]:
        return [Pair(our_name(recipe), PEERS[self.kind]) for recipe in self.recipes]


def parse_sizes(text: str) -> Sizes:
    try:
        sizes = MODELS.get(text.strip().lower()) or Sizes(*parse_shape(text, "EKHI"))
    except ValueError:
        raise ValueError(
            f"a shape must be one of {', '.join(MODELS)}, or experts x top k x hidden x inner in "
            f"positive integers, such as 128x8x2048x768; got {text!r}."
        ) from None
    if sizes.top_k > sizes.experts:
        raise ValueError(f"a shape's top k must be at most its number of experts; got {text!r}.")
    return sizes


def chosen_cases(
    kinds: Sequence[str],
    layers: Sequence[Sizes],
    tokens: Sequence[int],
    recipes: Sequence[str],
    skewed: bool,
    on_gpu: bool,
) -> list[Case]:
    """What is empty takes its default. Cases with the same sizes follow one another."""
    kinds = kinds or list(PEERS)
    if "train" in kinds and (others := [each for each in recipes if each not in TRAINING_RECIPES]):
        raise ValueError(
            f"--recipe {others[0]} is not timed in training, so it needs --case frozen."
        )

    def default_tokens(kind: str, sizes: Sizes) -> Sequence[int]:
        if on_gpu and kind == "train" and not layers:
            return _STANDARD_TRAINING.get(sizes, ())
        return (_GPU_TOKENS if on_gpu else _SMALL_TOKENS)[kind]

    return [
        Case(kind, count, sizes, skewed, tuple(dict.fromkeys(recipes or _DEFAULT_RECIPES[kind])))
        for sizes in dict.fromkeys(layers or (MODELS.values() if on_gpu else [_SMALL]))
        for kind in dict.fromkeys(kinds)
        for count in dict.fromkeys(tokens or default_tokens(kind, sizes))
    ]


def scratch_ratio(result: ShapeResult, entrant: str) -> float | None:
    """A call's scratch memory, over one bf16 result for each token and expert that it goes to."""
    (tokens, _, top_k, hidden, _), spare = result.shape, result.entrants[entrant].spare_bytes
    return None if spare is None else spare / (tokens * top_k * hidden * torch.bfloat16.itemsize)


def bf16_layer(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, shares: Tensor) -> Tensor:
    experts, slots = ids.flatten().sort(stable=True)
    every_id = torch.arange(len(down), device=x.device)
    offsets = torch.searchsorted(experts, every_id, right=True, out_int32=True)
    gate, up = bf16_product(x[slots // ids.shape[1]], gate_up, offsets).chunk(2, 1)
    rows = bf16_product(torch.nn.functional.silu(gate) * up, down, offsets)
    by_token: Tensor = rows[slots.argsort()].unflatten(0, ids.shape)
    return (by_token * shares.to(x.dtype)[..., None]).sum(1)


class Experts:
    """One layer's weights, which serve all its cases."""

    def __init__(self, sizes: Sizes, device: torch.device) -> None:
        self.sizes, self.device = sizes, device
        self.weights = random_weights(sizes, device)
        self._codes: dict[str, list[QTensor]] = {}

    def measure(self, case: Case) -> ShapeResult:
        _, top_k, hidden, inner = self.sizes
        expert_bytes, slots = 3 * hidden * inner, case.tokens * top_k
        batches = random_batches(self.sizes, case.tokens, case.skewed, self.device)
        if case.kind == "train":
            return ShapeResult(case.shape, self._trained(case, batches), case.name, eager=True)
        used = statistics.mean(len(batch.ids.unique()) for batch in batches)
        floor = max(used / _H100_BYTES, 2 * slots / _H100_OPERATIONS) * expert_bytes
        return ShapeResult(case.shape, self._frozen(case, batches), case.name, floor=floor)

    def _frozen(self, case: Case, batches: Sequence[Batch]) -> dict[str, Measurement]:
        def calls_of(layer: _Layer, weights: Sequence[Tensor | QTensor]) -> list[Call]:
            return [functools.partial(layer, x, *weights, *routing) for x, *routing in batches]

        calls = {
            our_name(each): calls_of(
                functools.partial(fused_moe, recipe=each), self._frozen_in(each)
            )
            for each in case.recipes
        }
        calls[PEERS["frozen"]] = calls_of(bf16_layer, self.weights)
        refused = _drop_if_refused(calls, PEERS["frozen"])
        expected, found = exact_results(batches[-1], self.weights), {}
        for name, (microseconds, result) in race(calls, self.device).items():
            error, spare = worst_error([result], expected), spare_bytes(calls[name][0], self.device)
            found[name] = Measurement(
                microseconds, error, _is_right(name, error), spare_bytes=spare, tokens=case.tokens
            )
        return found | refused

    def _trained(self, case: Case, batches: Sequence[Batch]) -> dict[str, Measurement]:
        weights = [each.detach().requires_grad_() for each in self.weights]
        grad = normal_values(batches[0].x.shape, self.device, 2)
        layers: dict[str, _Layer] = {
            our_name(each): functools.partial(fused_moe, recipe=each) for each in case.recipes
        }
        torch.compiler.reset()  # Dynamo keeps only eight versions of a function
        # On a CPU, compiling takes minutes and says nothing about any GPU.
        layers[PEERS["train"]] = torch.compile(
            bf16_layer, fullgraph=True, dynamic=False, disable=not grad.is_cuda
        )
        # Twice, so that the wait for the device at the end of a round counts for little.
        calls = {
            name: [_training_step(layer, batch, weights, grad) for batch in batches] * 2
            for name, layer in layers.items()
        }
        refused = _drop_if_refused(calls, PEERS["train"])
        (x, ids, shares), found = batches[-1], {}
        expected = exact_results(batches[-1], weights, grad)
        for name, timed in race_eager(calls, self.device, ROUNDS).items():
            error = worst_error(timed.result, expected)
            found[name] = Measurement(
                timed.microseconds,
                error,
                _is_right(name, error),
                kept_bytes=kept_bytes(_on_leaves(layers[name], ids), x, shares, *weights),
                tokens=case.tokens,
                rounds=timed.rounds,
            )
        return found | refused

    def _frozen_in(self, recipe: str) -> list[QTensor]:
        if recipe not in self._codes:
            scaling = OWN_RULES.weight(RECIPES[recipe], fp8_dtype(self.weights[0].device))
            self._codes[recipe] = [quantize_weight(each, scaling) for each in self.weights]
        return self._codes[recipe]


def _training_step(layer: _Layer, batch: Batch, weights: Sequence[Tensor], grad: Tensor) -> Call:
    leaves = [batch.x.detach().requires_grad_(), batch.shares.detach().requires_grad_(), *weights]
    forward = functools.partial(_on_leaves(layer, batch.ids), *leaves)
    return functools.partial(both_passes, forward, leaves, grad)


def _on_leaves(layer: _Layer, ids: Tensor) -> _Layer:
    """As a function of what gets a gradient, in the order of `exact_results`."""
    return lambda x, shares, gate_up, down: layer(x, gate_up, down, ids, shares)


def _drop_if_refused(calls: dict[str, list[Call]], peer: str) -> dict[str, Measurement]:
    """PyTorch's grouped product does not take every size."""
    if not (refusal := refusal_of(calls[peer][0])):
        return {}
    del calls[peer]
    return {peer: Measurement(note=refusal)}


def _is_right(entrant: str, error: float) -> bool:
    return error <= (FP8_BOUND if is_ours(entrant) else BF16_BOUND)
