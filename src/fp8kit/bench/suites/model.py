"""`fp8kit bench model`: a language model in FP8, or one block of it, beside the same in bf16.

`decode` and `prefill` compile one decoder layer, use it for all with a static cache, and replay the
step as a graph. Their logits are checked against bf16's. With a static cache, transformers'
attention copies each of Llama's keys and values four times over, for both models. On an H100 that
is a third of FP8's step at batch 32, and it grows with the context.

The other cases are wall times, taken in turn with bf16. Each generated token must lie near the bf16
model's top logit. `train`, `compiled` and `lora` are checked against float32, and `lora` has PEFT's
rank 16 on all seven layers of a frozen block and of a bf16 one.
"""

from __future__ import annotations

import functools
import gc
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8kit.bench.harness.memory import weight_bytes
from fp8kit.bench.harness.results import Measurement, ShapeResult, our_name
from fp8kit.bench.harness.shapes import Shape
from fp8kit.bench.harness.timing import Timed, race, race_eager, wait_for
from fp8kit.check.oracles import oracle
from fp8kit.integrations.transformers.generation.prepare import prepare_generation
from fp8kit.verify.twin import quantized_twin, twin

SIZES = {
    "llama-3-8b": {
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    "small": {
        "num_hidden_layers": 2,
        "hidden_size": 256,
        "intermediate_size": 896,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "vocab_size": 1024,
    },
    "qwen3-30b-a3b": {
        "num_hidden_layers": 8,  # of 48, which take 92 GB in both types together
        "hidden_size": 2048,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "vocab_size": 151936,
    },
    "small-moe": {
        "num_hidden_layers": 2,
        "hidden_size": 128,
        "moe_intermediate_size": 128,
        "num_experts": 16,
        "num_experts_per_tok": 8,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "vocab_size": 1024,
    },
}
# The blocks come first, while the whole model does not yet take up the device's memory.
STANDARD_CASES = (
    "train-2048", "train-8192", "decode-1", "decode-32", "prefill-4096", "eager-1", "generate-1",
    "prepared-1",
)  # fmt: skip
SMALL_CASES = ("train-128", "decode-1", "prefill-128", "eager-1", "generate-1", "prepared-1")
EXPERT_CASES = ("generate-1", "generate-32", "prepared-1")
CASE_FORMS = (
    "decode-BATCH, eager-BATCH, generate-BATCH, prepared-BATCH, prefill-TOKENS, "
    "train-[BATCHx]TOKENS, compiled-[BATCHx]TOKENS or lora-[BATCHx]TOKENS"
)
PEER = "bf16"
EAGER_ROUNDS = {"eager": 9, "generate": 5, "prepared": 5, "train": 15, "compiled": 3, "lora": 15}

# For FP8 and for bf16. Logits are held against the bf16 model's own forward pass.
_LOGIT_BOUNDS, _TOKEN_BOUNDS, _BLOCK_BOUNDS = (0.15, 0.05), (0.25, 0.1), (0.16, 0.05)
_ROUTED_TOKEN_BOUNDS = 0.3, 0.2  # rounding also changes which experts a token goes to
_EAGER_STEPS = 4
# A compiled block takes the card to its power limit, and the clock needs seconds to settle there.
_SUSTAINED_STEPS = 160
_GENERATED_TOKENS, _GENERATING = 96, ("generate", "prepared")


class Case(NamedTuple):
    name: str
    batch: int
    new_tokens: int
    context: int  # the new tokens and those in the cache

    @property
    def kind(self) -> str:
        return self.name.partition("-")[0]

    @property
    def is_block(self) -> bool:
        return self.kind in ("train", "compiled", "lora")

    def shape(self, sizes: Mapping[str, int]) -> Shape:
        """Layers, hidden size, batch, new tokens and context."""
        return (1 if self.is_block else sizes["num_hidden_layers"], sizes["hidden_size"], *self[1:])


def _parse_case(text: str, context: int) -> Case:
    name = text.strip().lower()
    if match := re.fullmatch(r"(decode|eager|generate|prepared)-([1-9]\d*)", name):
        if match[1] in _GENERATING:
            return Case(name, int(match[2]), _GENERATED_TOKENS, context + _GENERATED_TOKENS)
        return Case(name, int(match[2]), 1, context)
    of_block = r"(?:train|compiled|lora)-(?:([1-9]\d*)x)?"
    if match := re.fullmatch(rf"(?:prefill-|{of_block})([1-9]\d*)", name):
        return Case(name, int(match[1] or 1), int(match[2]), int(match[2]))
    raise ValueError(f"a case must be {CASE_FORMS}, such as decode-32; got {text!r}.")


def chosen_cases(names: Sequence[str], size: str, context: int, on_gpu: bool) -> list[Case]:
    """Without `names`, the size's default ones."""
    has_experts = _has_experts(SIZES[size])
    defaults = EXPERT_CASES if has_experts else STANDARD_CASES if on_gpu else SMALL_CASES
    cases = list(dict.fromkeys(_parse_case(name, context) for name in names or defaults))
    # The other cases' bounds do not allow for a changed choice of experts.
    if has_experts and (others := [each.name for each in cases if each.kind not in _GENERATING]):
        raise ValueError(
            f"a case of {size} must be generate-BATCH or prepared-BATCH; got {others[0]!r}."
        )
    return cases


def _has_experts(sizes: Mapping[str, int]) -> bool:
    return "num_experts" in sizes


class Rivals:
    """Both models, which stay on the device together so that they can be timed in turn."""

    def __init__(self, sizes: Mapping[str, int], recipe: str, device: torch.device) -> None:
        self.sizes, self.recipe, self.device = sizes, recipe, device

    @functools.cached_property
    def models(self) -> dict[str, Any]:
        """Built once, and not for the cases that need only a block."""
        from fp8kit.bench.suites import causal_lm  # imports transformers

        original = causal_lm.random_model(self.sizes, self.device)
        return {our_name(self.recipe): quantized_twin(original, self.recipe), PEER: original}

    def weight_bytes(self) -> dict[str, int]:
        return {name: weight_bytes(model) for name, model in self.models.items()}

    def measure(self, case: Case, rounds: int | None = None) -> ShapeResult:
        """`rounds` is for the eager cases."""
        is_eager = case.kind in EAGER_ROUNDS
        if is_eager:
            of_models = self._eager if case.kind == "eager" else self._generate
            measure = self._block if case.is_block else of_models
            found = measure(case, rounds or EAGER_ROUNDS[case.kind])
        else:
            found = self._compiled(case)
        return ShapeResult(case.shape(self.sizes), found, case.name, is_eager)

    @torch.no_grad()
    def _compiled(self, case: Case) -> dict[str, Measurement]:
        from fp8kit.bench.suites import causal_lm

        past, new, expected = self._step_inputs(case)
        torch.compiler.reset()  # Dynamo keeps only eight versions of a function
        gc.collect()  # an earlier case's graph must not be freed in the middle of a capture
        calls = {}
        for name, model in self.models.items():
            cache = causal_lm.static_cache(self.models[PEER], past, case.new_tokens)
            calls[name] = [causal_lm.compiled_step(model, new, cache)]
        found = {}
        for name, (microseconds, logits) in race(calls, self.device).items():
            error = oracle.relative_error(logits, expected)
            correct = error <= _LOGIT_BOUNDS[name == PEER]
            found[name] = Measurement(microseconds, error, correct, tokens=new.numel())
        return found

    @torch.no_grad()
    def _eager(self, case: Case, rounds: int) -> dict[str, Measurement]:
        from fp8kit.bench.suites import causal_lm

        past, new, expected = self._step_inputs(case)
        calls = {}
        for name, model in self.models.items():
            cache = causal_lm.dynamic_cache(self.models[PEER], past)
            calls[name] = [causal_lm.eager_step(model, new, cache)] * _EAGER_STEPS
        error_of = functools.partial(oracle.relative_error, expected=expected)
        return _checked(case, race_eager(calls, self.device, rounds), error_of, _LOGIT_BOUNDS)

    def _generate(self, case: Case, rounds: int) -> dict[str, Measurement]:
        from fp8kit.bench.suites import causal_lm

        prompt = self._tokens(case.batch, case.context - case.new_tokens)
        options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": case.new_tokens}
        notes = {}
        calls = {
            name: functools.partial(each.generate, prompt, **options)
            for name, each in self.models.items()
        }
        if case.kind == "prepared":
            ours, start = our_name(self.recipe), time.perf_counter()
            prepared = prepare_generation(twin(self.models[ours]))
            calls[ours] = functools.partial(prepared.generate, prompt, **options)
            calls[PEER] = functools.partial(calls[PEER], cache_implementation="static")
            torch.compiler.reset()  # or another batch would be compiled for any size
            for name, call in calls.items():
                call()
                wait_for(self.device)
                notes[name] = f"its first call took {time.perf_counter() - start:.1f} s in all"
                start = time.perf_counter()
        times = race_eager({name: [call] for name, call in calls.items()}, self.device, rounds)
        error_of = functools.partial(
            causal_lm.generation_error, self.models[PEER], prompt, case.new_tokens
        )
        bounds = _ROUTED_TOKEN_BOUNDS if _has_experts(self.sizes) else _TOKEN_BOUNDS
        found = _checked(case, times, error_of, bounds)
        return {name: replace(each, note=notes.get(name, "")) for name, each in found.items()}

    def _block(self, case: Case, rounds: int) -> dict[str, Measurement]:
        from fp8kit.bench.suites.decoder_block import Blocks

        blocks = Blocks(self.sizes, (case.batch, case.new_tokens), case.kind == "lora", self.device)
        steps = {our_name(self.recipe): blocks.step(self.recipe), PEER: blocks.step(None)}
        if case.kind == "compiled":
            torch.compiler.reset()  # Dynamo keeps only eight versions of a function
            for step in steps.values():
                step.block.compile(fullgraph=True, dynamic=False)
        is_sustained = case.kind == "compiled" and self.device.type == "cuda"
        count = _SUSTAINED_STEPS if is_sustained else _EAGER_STEPS
        calls = {name: [step.run] * count for name, step in steps.items()}
        found = _checked(case, race_eager(calls, self.device, rounds), blocks.error, _BLOCK_BOUNDS)
        if self.device.type != "cuda":
            return found
        return {name: replace(found[name], peak_bytes=steps[name].peak_bytes()) for name in steps}

    def _step_inputs(self, case: Case) -> tuple[Tensor, Tensor, Tensor]:
        """The tokens in the cache, the new ones, and the logits to expect."""
        from fp8kit.bench.suites import causal_lm

        tokens = self._tokens(case.batch, case.context)
        expected = causal_lm.last_logits(self.models[PEER], tokens).double()
        return tokens[:, : -case.new_tokens], tokens[:, -case.new_tokens :].contiguous(), expected

    def _tokens(self, *shape: int) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.randint(self.sizes["vocab_size"], shape, generator=generator).to(self.device)


def _checked(
    case: Case,
    times: Mapping[str, Timed],
    error_of: Callable[[Any], float],
    bounds: tuple[float, float],
) -> dict[str, Measurement]:
    found, tokens = {}, case.batch * case.new_tokens
    for name, timed in times.items():
        error = error_of(timed.result)
        correct = error <= bounds[name == PEER]
        found[name] = Measurement(
            timed.microseconds, error, correct, tokens=tokens, rounds=timed.rounds
        )
    return found
