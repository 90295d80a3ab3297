"""LoRA's `target_parameters` on frozen weights, which is how PEFT adapts stacked experts.

PEFT looks for its targets in `named_parameters`, and leaves out those that it does not find, often
without a word. So a frozen module lists its read-only weights while PEFT injects an adapter, and
only then. PEFT applies them as parametrisations, which need a real parameter; on a frozen module
the adapter's product is added to the weight's instead.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, functional

from fp8kit.integrations.patching import wrap
from fp8kit.models.frozen_experts import FrozenExperts
from fp8kit.models.layer_kinds import was_transposed_linear
from fp8kit.nn.frozen.module import FrozenModule

_lists_weights = ContextVar("lists_weights", default=False)


def patch() -> None:
    from peft.tuners import tuners_utils
    from peft.tuners.lora import layer

    if not hasattr(layer, "ParamWrapper"):  # a release without target_parameters
        return
    wrap(FrozenModule, "named_parameters", _named_parameters)
    wrap(tuners_utils.BaseTuner, "inject_adapter", _with_weights_listed)
    wrap(tuners_utils, "clone_module", with_weights_hidden)  # it registers what it finds on a copy
    wrap(layer.ParamWrapper, "_activate_lora", _activate)


def with_weights_hidden(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _listing(False):
        return function(*args, **kwargs)


def check_orientation(wrapper: Any) -> None:
    """Such an adapter, trained on the float layer, would be applied transposed."""
    base = wrapper.get_base_layer()
    is_frozen_conv1d = isinstance(base, FrozenModule) and was_transposed_linear(base)
    if is_frozen_conv1d and hasattr(wrapper, "parameter_name"):
        raise ValueError(
            "target_parameters must not name the weight of a frozen Conv1D. Name the layer in "
            "target_modules, or call fp8kit.dequantize_model before adding the adapter."
        )


def _with_weights_listed(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with _listing(True):
        return function(*args, **kwargs)


@contextmanager
def _listing(lists_weights: bool) -> Iterator[None]:
    token = _lists_weights.set(lists_weights)
    try:
        yield
    finally:
        _lists_weights.reset(token)


def _named_parameters(
    original: Callable[..., Iterator[tuple[str, Tensor]]],
    module: FrozenModule,
    prefix: str = "",
    recurse: bool = True,
    remove_duplicate: bool = True,
) -> Iterator[tuple[str, Tensor]]:
    registered = original(module, prefix, recurse, remove_duplicate)
    if recurse or torch.compiler.is_compiling() or not _lists_weights.get():
        return registered
    return chain(registered, [(name, getattr(module, name)) for name in module.weight_names])


def _activate(
    original: Callable[..., AbstractContextManager[object]],
    wrapper: Any,
    active_adapters: list[str],
) -> AbstractContextManager[object]:
    check_orientation(wrapper)
    base = wrapper.get_base_layer()
    if not isinstance(base, FrozenModule) or wrapper.parameter_name not in base.weight_names:
        return original(wrapper, active_adapters)
    adapters = [name for name in active_adapters if name in wrapper.lora_A]
    if isinstance(base, FrozenExperts):
        products = [_LowRank.of(wrapper, name, base.was_transposed).multiply for name in adapters]
        return base.adding(wrapper.parameter_name, products)

    def add_products(_: Module, inputs: tuple[Tensor], result: Tensor) -> Tensor:
        (x,) = inputs
        for adapter in adapters:
            result = result + functional.linear(x, wrapper.get_delta_weight(adapter).to(x.dtype))
        return result

    return base.register_forward_hook(add_products)


class _LowRank(NamedTuple):
    """An adapter of stacked experts, which adds `scaling * left @ right` to their [E, N, K]."""

    left: Tensor
    right: Tensor
    scaling: float

    @staticmethod
    def of(wrapper: Any, adapter: str, is_transposed: bool) -> _LowRank:
        count = wrapper.num_experts
        left = wrapper.lora_B[adapter].weight.unflatten(1, (-1, count)).permute(2, 0, 1)
        right = wrapper.lora_A[adapter].weight.unflatten(0, (count, -1))
        # Their product lies as the float weight did only if PEFT swapped the features.
        if getattr(wrapper, "_did_swap_in_out_features", False) == is_transposed:
            left, right = right.mT, left.mT
        return _LowRank(left, right, wrapper.scaling[adapter])

    def multiply(self, rows: Tensor, ids: Tensor) -> Tensor:
        """Two dense products over all experts, with each row masked to its own in between."""
        count, rank, _ = self.right.shape
        is_own = ids[:, None] == torch.arange(count * rank, device=ids.device) // rank
        inner = functional.linear(rows, self.right.flatten(0, 1).to(rows.dtype)).where(is_own, 0)
        left = self.left.transpose(0, 1).flatten(1).to(rows.dtype)
        return functional.linear(inner, left) * self.scaling
