"""Both passes of one Llama decoder block, trained whole or through LoRA."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import fp8kit
from fp8kit.bench.harness.memory import weight_bytes
from fp8kit.bench.harness.samples import normal_values
from fp8kit.bench.harness.timing import both_passes
from fp8kit.bench.suites import causal_lm
from fp8kit.check.cases.case import worst_of
from fp8kit.check.oracles import oracle

_LORA_RANK = 16
_ADAPTER_GAIN = 0.25


class BlockStep:
    """The input needs a gradient too, as it does in every block but the first."""

    def __init__(self, model: Any, x: Tensor, grad: Tensor, mask: Tensor | None = None) -> None:
        self.block, self.grad, x = model.model.layers[0], grad, x.detach().requires_grad_()
        positions = torch.arange(x.shape[1], device=x.device)[None]
        rotation = model.model.rotary_emb(x, positions)
        self.forward = functools.partial(self.block, x, mask, position_embeddings=rotation)
        trained = {name: each for name, each in self.block.named_parameters() if each.requires_grad}
        self.leaves = [x, *(trained[name] for name in sorted(trained))]

    def run(self) -> tuple[Any, ...]:
        return both_passes(self.forward, self.leaves, self.grad)

    def peak_bytes(self) -> int:
        """The block's weights, and the most that one step allocates on the GPU."""
        for leaf in self.leaves:
            leaf.grad = None
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        self.run()
        return weight_bytes(self.block) + torch.cuda.max_memory_allocated() - before


class Blocks:
    """Blocks with the same weights, on the same input of `tokens`, a batch by a length."""

    def __init__(
        self, sizes: Mapping[str, int], tokens: tuple[int, int], lora: bool, device: torch.device
    ) -> None:
        self.sizes = {**sizes, "num_hidden_layers": 1, "vocab_size": 256}
        self.lora, self.device = lora, device
        shape = (*tokens, sizes["hidden_size"])
        self.x, self.grad = (normal_values(shape, device, seed) for seed in (1, 2))

    def step(self, recipe: str | None) -> BlockStep:
        """In FP8, or without a recipe in bf16."""
        return BlockStep(self._model(recipe), self.x, self.grad)

    def error(self, results: Sequence[Tensor | None]) -> float:
        """The worst of a step's output and gradients, against the same block in float32."""
        return worst_of(
            math.inf if actual is None else oracle.relative_error(actual, expected.double())
            for actual, expected in zip(results, self._expected, strict=True)
        )

    @functools.cached_property
    def _expected(self) -> tuple[Any, ...]:
        # Without a mask, float32 attention with shared keys would keep every score in memory.
        length = self.x.shape[1]
        causal = torch.ones(1, 1, length, length, dtype=torch.bool, device=self.device).tril()
        return BlockStep(self._model(None).float(), self.x.float(), self.grad.float(), causal).run()

    def _model(self, recipe: str | None) -> Any:
        """A model of one block, so that the converters and PEFT are called as users call them."""
        model = causal_lm.random_model(self.sizes, self.device).requires_grad_().train()
        if recipe is not None:
            (fp8kit.quantize_model if self.lora else fp8kit.prepare_training)(model, recipe=recipe)
        if self.lora:
            _add_adapters(model)
        return model


def _add_adapters(model: Any) -> None:
    """They get values as if trained: PEFT starts B at zero, which leaves A no gradient to check."""
    import peft

    peft.get_peft_model(model, peft.LoraConfig(r=_LORA_RANK, target_modules="all-linear"))
    adapters = {name: each for name, each in model.named_parameters() if "lora_" in name}
    for seed, name in enumerate(sorted(adapters), start=3):
        weight, gain = adapters[name].detach(), _ADAPTER_GAIN if "lora_B" in name else 1
        values = normal_values(weight.shape, weight.device, seed)
        weight.copy_(values * (gain / math.sqrt(weight.shape[1])))
