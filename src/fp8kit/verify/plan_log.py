"""Which kernels a model's FP8 layers really run on."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch

from fp8kit.nn import Linear
from fp8kit.nn.inputs import quantize_input
from fp8kit.ops.gemm.explain import explain


@contextlib.contextmanager
def count_plans(model: torch.nn.Module) -> Iterator[Counter[tuple[str, str]]]:
    """Counts the calls of FP8 layers by (backend, kernel). It quantises each input once more."""
    calls: Counter[tuple[str, str]] = Counter()

    def record(layer: Linear, inputs: tuple[Any, ...]) -> None:
        operand = quantize_input(inputs[0], layer.recipe, layer.weight_data.dtype, None)
        plan = explain(operand, layer.qweight, bias=layer.bias, out_dtype=inputs[0].dtype)
        calls[plan.backend, plan.kernel] += 1

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, Linear):
                hooks.enter_context(module.register_forward_pre_hook(record))
        yield calls
