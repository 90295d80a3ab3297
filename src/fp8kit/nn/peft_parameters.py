"""LoRA's `target_parameters` on frozen weights, which is how PEFT adapts stacked experts.

PEFT looks for its targets in `named_parameters`, and leaves out those that it does not find, often
without a word. It applies them as parametrisations, which need a real parameter. It has no hook for
either step, so a frozen module shows its read-only weights to PEFT alone, and the one method that
applies them is wrapped.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import cache, wraps
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class LowRank(NamedTuple):
    """An adapter of stacked experts, which adds `scaling * left @ right` to their [E, N, K]."""

    left: Tensor
    right: Tensor
    scaling: float

    @staticmethod
    def of(wrapper: Any, adapter: str, is_transposed: bool) -> LowRank:
        count = wrapper.num_experts
        left = wrapper.lora_B[adapter].weight.unflatten(1, (-1, count)).permute(2, 0, 1)
        right = wrapper.lora_A[adapter].weight.unflatten(0, (count, -1))
        # Their product lies as the float weight did only if PEFT swapped the features.
        if getattr(wrapper, "_did_swap_in_out_features", False) == is_transposed:
            left, right = right.mT, left.mT
        return LowRank(left, right, wrapper.scaling[adapter])

    def multiply(self, rows: Tensor, ids: Tensor) -> Tensor:
        """Two dense products over all experts, with each row masked to its own in between."""
        count, rank, _ = self.right.shape
        is_own = ids[:, None] == torch.arange(count * rank, device=ids.device) // rank
        inner = functional.linear(rows, self.right.flatten(0, 1).to(rows.dtype)).where(is_own, 0)
        left = self.left.transpose(0, 1).flatten(1).to(rows.dtype)
        return functional.linear(inner, left) * self.scaling


def is_search_by_peft(caller: FrameType) -> bool:
    return (
        caller.f_globals.get("__name__", "").startswith("peft.")
        and caller.f_code.co_name != "_share_weights"  # it registers what it finds on a copy
    )


def check_orientation(wrapper: Any) -> None:
    """Such an adapter, trained on the float layer, would be applied transposed."""
    if hasattr(wrapper, "parameter_name") and getattr(
        wrapper.get_base_layer(), "was_conv1d", False
    ):
        raise ValueError(
            "target_parameters must not name the weight of a frozen Conv1D. Name the layer in "
            "target_modules, or call fp8kit.dequantize_model before adding the adapter."
        )


@cache
def route_adapters_to_frozen_modules() -> None:
    from peft.tuners.lora import layer

    if not hasattr(layer, "ParamWrapper"):  # a release without target_parameters
        return
    parametrize = layer.ParamWrapper._activate_lora

    @wraps(parametrize)
    def activate(wrapper: Any, active_adapters: list[str]) -> AbstractContextManager[object]:
        check_orientation(wrapper)
        base, context = wrapper.get_base_layer(), parametrize
        if wrapper.parameter_name in getattr(base, "weight_names", ()):
            context = base.with_adapters
            active_adapters = [name for name in active_adapters if name in wrapper.lora_A]
        result: AbstractContextManager[object] = context(wrapper, active_adapters)
        return result

    layer.ParamWrapper._activate_lora = activate
