"""FP8 attention for diffusers' layers, whichever processor they have.

Processors and the native attention backend all end in PyTorch's attention. While a converted layer
runs, those calls are offered to `fp8_attention`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module
from torch.overrides import TorchFunctionMode

from fp8kit.integrations.patching import Patch, wrap
from fp8kit.models.attention import fp8_attention, is_converted, leave_call
from fp8kit.models.libraries import is_instance

_LAYER_CLASSES = ("diffusers.Attention", "diffusers.AttentionModuleMixin")


def attention_layers(model: Module) -> Iterator[tuple[Module, None]]:
    for module in model.modules():
        if any(is_instance(module, name) for name in _LAYER_CLASSES):
            yield module, None


def route_attention(layers: list[Module]) -> None:
    for layer in layers:
        vars(layer)["fp8_routing"] = Patch(wrap, type(layer), "forward", _forward)


def _forward(forward: Callable[..., Any], layer: Module, /, *args: Any, **kwargs: Any) -> Any:
    if not is_converted(layer):
        return forward(layer, *args, **kwargs)
    with _Offering(layer) as mode:
        result = forward(layer, *args, **kwargs)
    if not torch.compiler.is_compiling() and not mode.was_called:
        leave_call(layer, "its processor or backend did not use PyTorch's attention")
    return result


class _Offering(TorchFunctionMode):
    def __init__(self, layer: Module) -> None:
        super().__init__()
        self.layer, self.was_called = layer, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention:
            self.was_called = True
            if (result := self._attend(*args, **kwargs or {})) is not None:
                return result
        if func is Tensor.unflatten:  # whose body Dynamo cannot trace
            func = torch.unflatten
        return func(*args, **kwargs or {})

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor | None:
        return fp8_attention(
            self.layer, query, key, value, attn_mask, is_causal, dropout_p, scale=scale
        )
