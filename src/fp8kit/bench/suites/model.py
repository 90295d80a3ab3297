"""`fp8kit bench model`: a Llama after `quantize_model`, beside the same model in bf16."""

from __future__ import annotations

import gc
import re
from collections.abc import Mapping
from typing import NamedTuple

import torch

from fp8kit.bench.harness.results import Measurement, ShapeResult
from fp8kit.bench.harness.shapes import Shape
from fp8kit.bench.harness.timing import race
from fp8kit.check.oracles import oracle
from fp8kit.verify.twin import quantized_twin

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
}
STANDARD_CASES = ("decode-1", "decode-32", "prefill-4096", "eager-1")
SMALL_CASES = ("decode-1", "prefill-128", "eager-1")
PEER = "bf16"

# On the logits, against the bf16 model's own forward pass.
_FP8_BOUND, _BF16_BOUND = 0.15, 0.05
_EAGER_STEPS = 4


class Case(NamedTuple):
    name: str
    batch: int
    new_tokens: int
    context: int  # the new tokens and those in the cache

    def shape(self, sizes: Mapping[str, int]) -> Shape:
        """Layers, hidden size, batch, new tokens and context."""
        return (sizes["num_hidden_layers"], sizes["hidden_size"], *self[1:])


def parse_case(text: str, context: int) -> Case:
    match = re.fullmatch(r"(decode|eager|prefill)-([1-9]\d*)", text.strip().lower())
    if match is None:
        raise ValueError(
            "a case must be decode-BATCH, eager-BATCH or prefill-TOKENS, such as decode-32; "
            f"got {text!r}."
        )
    size = int(match[2])
    if match[1] == "prefill":
        return Case(match[0], 1, size, size)
    return Case(match[0], size, 1, context)


def our_name(recipe: str) -> str:
    return f"fp8kit {recipe}"


class Rivals:
    """Both models, which stay on the device together so that they can be timed in turn."""

    def __init__(self, sizes: Mapping[str, int], recipe: str, device: torch.device) -> None:
        from fp8kit.bench.suites import llama  # imports transformers

        self.sizes, self.device = sizes, device
        original = llama.random_llama(sizes, device)
        self.models = {our_name(recipe): quantized_twin(original, recipe), PEER: original}

    def weight_bytes(self) -> dict[str, int]:
        return {
            name: sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
            for name, model in self.models.items()
        }

    @torch.no_grad()
    def measure(self, case: Case) -> ShapeResult:
        from fp8kit.bench.suites import llama

        original, generator = self.models[PEER], torch.Generator().manual_seed(0)
        tokens = torch.randint(
            self.sizes["vocab_size"], (case.batch, case.context), generator=generator
        ).to(self.device)
        expected = llama.last_logits(original, tokens).double()
        past, new = tokens[:, : -case.new_tokens], tokens[:, -case.new_tokens :].contiguous()

        is_eager = case.name.startswith("eager")
        torch.compiler.reset()  # Dynamo keeps only eight versions of a function
        gc.collect()  # an earlier case's graph must not be freed in the middle of a capture
        calls = {}
        for name, model in self.models.items():
            if is_eager:
                step = llama.eager_step(model, new, llama.dynamic_cache(original, past))
                calls[name] = [step] * _EAGER_STEPS
            else:
                cache = llama.static_cache(original, past, case.new_tokens)
                calls[name] = [llama.compiled_step(model, new, cache)]

        found = {}
        for name, (microseconds, logits) in race(calls, self.device, graphs=not is_eager).items():
            error = oracle.relative_error(logits, expected)
            correct = error <= (_BF16_BOUND if name == PEER else _FP8_BOUND)
            found[name] = Measurement(microseconds, error, correct, tokens=new.numel())
        return ShapeResult(case.shape(self.sizes), found, case.name, is_eager)
