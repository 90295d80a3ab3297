"""Why a module cannot be frozen in FP8, or had better not be."""

from __future__ import annotations

from torch.nn import Module

from fp8kit.models import layer_kinds, libraries
from fp8kit.nn.distributed.local_parts import is_distributed
from fp8kit.nn.frozen.module import FrozenModule


class ReasonsToLeave:
    """`quantize_model` chooses by these reasons and the report gives them, so the two agree."""

    def __init__(self, model: Module, convert_head: bool = False) -> None:
        self.convert_head = convert_head
        self.heads = layer_kinds.find_heads(model)
        self.routers = layer_kinds.find_routers(model)
        self.shared = layer_kinds.shared_parameters(model)
        self.adapters = libraries.adapter_parts(model)

    def of(self, module: Module) -> str | None:
        if isinstance(module, FrozenModule):
            return "frozen already"
        if module in self.adapters:
            return "part of an adapter"
        if module in self.routers:
            return "a router"
        if module in self.heads and not self.convert_head:
            return "the output head"
        if reason := _reason_in_class(module):
            return reason
        weights = [getattr(module, name) for name in layer_kinds.product_weights(module)]
        if any(is_distributed(weight) for weight in weights):
            return "its weight is sharded"
        if module not in self.heads and any(id(weight) in self.shared for weight in weights):
            return "its weight is tied"
        return None


def _reason_in_class(module: Module) -> str | None:
    if layer_kinds.is_linear(module):
        if layer_kinds.is_plain_linear(module):
            return None
        return "it has a forward, state or computed weight of its own"
    if not layer_kinds.holds_experts(module):
        return "not a linear layer"
    if libraries.experts_interface(module) and not layer_kinds.has_own_forward(module):
        return None
    return "these experts do not run through transformers' experts interface"
