"""What a layer is to its model: a plain product, experts, a head, a router, or tied to another."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

import torch
from torch.nn import Module, Parameter

from fp8kit.models.libraries import LIBRARIES, class_name, experts_interface, has_device_hook
from fp8kit.nn.distributed.local_parts import is_distributed, local_part
from fp8kit.nn.distributed.master_weight import MasterWeight
from fp8kit.nn.frozen.module import FrozenModule

_HEAD_NAMES = ("head", "classifier", "score", "qa_outputs", "embed_out", "logits_proj")


def is_linear(module: Module) -> bool:
    return isinstance(module, torch.nn.Linear) or is_transposed_linear(module)


def is_transposed_linear(module: Module) -> bool:
    """Its weight is [K, N], as in GPT-2's Conv1D."""
    return transposed_base(type(module)) is not None


def was_transposed_linear(layer: Module) -> bool:
    """Whether it is one, or is frozen in the place of one."""
    return transposed_base(replaced_class(layer)) is not None


def transposed_base(kind: type) -> type | None:
    names = [name for library in LIBRARIES for name in library.transposed_classes]
    return next((base for base in kind.__mro__ if class_name(base) in names), None)


def replaced_class(layer: Module) -> type:
    """That of the float layer whose place a frozen one took; for any other layer, its own."""
    kind: type = vars(layer).get("replaced_class", type(layer))
    return kind


def is_plain_linear(module: Module) -> bool:
    """A layer with its own `forward`, more state or a computed weight does more than ours."""
    owner: type[Module] = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    is_ours = owner.__module__.startswith("fp8kit.")
    is_known = any(class_name(owner) in library.linear_classes for library in LIBRARIES)
    if not (owner.forward is torch.nn.Linear.forward or is_ours or is_known):
        return False
    if has_own_forward(module):
        return False
    if module._modules or module._buffers or module._parameters.keys() - {"weight", "bias"}:
        return False
    return is_ordinary_parameter(module._parameters.get("weight"))


def has_own_forward(module: Module) -> bool:
    """Set on the object, by something other than a hook that moves it between devices."""
    return "forward" in vars(module) and not has_device_hook(module)


def is_ordinary_parameter(value: object) -> bool:
    """Lazy parameters and other libraries' tensor subclasses are not."""
    if is_distributed(value):
        return type(local_part(value)) in (torch.Tensor, Parameter, MasterWeight)
    return type(value) in (Parameter, MasterWeight)


def holds_experts(module: Module) -> bool:
    """Whether it seems to keep experts' float weights in stacks, where no Linear shows them."""
    if isinstance(module, FrozenModule):
        return False
    name = type(module).__name__
    has_matrices = any(parameter.ndim >= 2 for parameter in module.parameters(recurse=False))
    is_named_so = "Expert" in name and not name.endswith(("Norm", "Router", "Gate"))
    return (is_named_so and has_matrices) or experts_interface(module) is not None


def product_weights(module: Module) -> tuple[str, ...]:
    """The names of the weights of float experts, or of a linear layer."""
    experts = experts_interface(module)
    return experts.weight_names(module) if experts else ("weight",)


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
        or any(library.bypasses(parent, name) for library in LIBRARIES)
    }


def is_in_head(path: str) -> bool:
    """By a module's dotted name in its model. A library may know of more heads."""
    top = path.partition(".")[0]
    return top in _HEAD_NAMES or top.endswith("_head")


def is_in_router(path: str, has_experts: Callable[[str], bool]) -> bool:
    """Routers and gates are tiny, and a small error there picks or weighs another expert.

    Servers never quantise them. A `gate` is a projection of an MLP, unless `has_experts` says so
    of its parent's name.
    """
    parts = path.split(".")
    return any(
        part in ("router", "shared_expert_gate")
        or (part == "gate" and has_experts(".".join(parts[:index])))
        for index, part in enumerate(parts)
    )


def find_heads(model: Module) -> set[Module]:
    model = _without_compile_wrapper(model)
    roots = [head for library in LIBRARIES for head in library.heads(model)]
    roots += [child for name, child in model.named_children() if is_in_head(name)]
    return {module for root in roots for module in root.modules()}


def find_routers(model: Module) -> set[Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    return {
        module
        for path, module in modules.items()
        if is_in_router(path, lambda parent: hasattr(modules[parent], "experts"))
    }


def _without_compile_wrapper(model: Module) -> Module:
    inner = dict(model.named_children()).get("_orig_mod")
    return model if inner is None else _without_compile_wrapper(inner)
