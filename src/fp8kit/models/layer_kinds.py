"""What a layer is to its model: a plain product, a head, a router, or tied to another."""

from __future__ import annotations

from collections import Counter

import torch
from torch.nn import Module, Parameter

from fp8kit.integrations.transformers.library import (
    has_plain_forward,
    is_conv1d,
    is_mixer,
    output_heads,
)
from fp8kit.nn.distributed.local_parts import is_distributed, local_part
from fp8kit.nn.distributed.master_weight import MasterWeight

HEAD_NAMES = ("head", "classifier", "score", "qa_outputs", "embed_out", "logits_proj")


def is_linear(module: Module) -> bool:
    return isinstance(module, torch.nn.Linear) or is_conv1d(module)


def is_plain_linear(module: Module) -> bool:
    """A layer with its own `forward`, more state or a computed weight does more than ours."""
    owner: type[Module] = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    is_ours = owner.__module__.startswith("fp8kit.")
    if not (owner.forward is torch.nn.Linear.forward or is_ours or has_plain_forward(owner)):
        return False
    if has_own_forward(module):
        return False
    if module._modules or module._buffers or module._parameters.keys() - {"weight", "bias"}:
        return False
    return is_ordinary_parameter(module._parameters.get("weight"))


def has_own_forward(module: Module) -> bool:
    """Set on the object, by something other than accelerate."""
    return "forward" in vars(module) and not hasattr(module, "_hf_hook")


def is_ordinary_parameter(value: object) -> bool:
    """Lazy parameters and other libraries' tensor subclasses are not."""
    if is_distributed(value):
        return type(local_part(value)) in (torch.Tensor, Parameter, MasterWeight)
    return type(value) in (Parameter, MasterWeight)


def shared_parameters(model: Module) -> set[int]:
    """The `id` of each parameter that more than one module holds."""
    owners = Counter(
        id(parameter) for module in model.modules() for parameter in module.parameters(False)
    )
    return {key for key, count in owners.items() if count > 1}


def bypassed_layers(model: Module) -> set[Module]:
    """Layers that are never called, because their parent multiplies by their weight itself."""
    return {
        child
        for parent in model.modules()
        for name, child in parent.named_children()
        if (name == "out_proj" and type(parent).forward is torch.nn.MultiheadAttention.forward)
        or (name == "linear" and type(parent).__name__ == "LinearCrossEntropyLoss")
        or (name == "dt_proj" and is_mixer(parent))
    }


def find_heads(model: Module) -> set[Module]:
    if "_orig_mod" in model._modules:  # torch.compile's wrapper
        return find_heads(model.get_submodule("_orig_mod"))
    roots = output_heads(model)
    roots += [
        child
        for name, child in model.named_children()
        if name in HEAD_NAMES or name.endswith("_head")
    ]
    return {module for root in roots for module in root.modules()}


def is_router_name(name: str, is_beside_experts: bool) -> bool:
    """Routers and gates are tiny, and a small error there picks or weighs another expert.

    Servers never quantise them. Elsewhere than beside experts, `gate` is a projection of an MLP.
    """
    return name in ("router", "shared_expert_gate") or (name == "gate" and is_beside_experts)


def find_routers(model: Module) -> set[Module]:
    return {
        module
        for parent in model.modules()
        for name, child in parent.named_children()
        if is_router_name(name, hasattr(parent, "experts"))
        for module in child.modules()
    }
