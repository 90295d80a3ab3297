"""LoRA's `target_parameters` on frozen weights, which is how PEFT adapts stacked experts.

PEFT looks for its targets in `named_parameters`, and leaves out those that it does not find, often
without a word. It applies them as parametrisations, which need a real parameter. It has no hook for
either step, so a frozen module shows its read-only weights to PEFT alone, and the one method that
applies them is wrapped.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from functools import cache
from types import FrameType
from typing import Any


def is_search_by_peft(caller: FrameType) -> bool:
    return (
        caller.f_globals.get("__name__", "").startswith("peft.")
        and caller.f_code.co_name != "_share_weights"  # it registers what it finds on a copy
    )


@cache
def route_adapters_to_frozen_modules() -> None:
    from peft.tuners.lora import layer

    if not hasattr(layer, "ParamWrapper"):  # a release without target_parameters
        return
    parametrize = layer.ParamWrapper._activate_lora

    def activate(wrapper: Any, active_adapters: list[str]) -> AbstractContextManager[object]:
        base, context = wrapper.get_base_layer(), parametrize
        if wrapper.parameter_name in getattr(base, "weight_names", ()):
            context = base.with_adapters
            active_adapters = [name for name in active_adapters if name in wrapper.lora_A]
        result: AbstractContextManager[object] = context(wrapper, active_adapters)
        return result

    layer.ParamWrapper._activate_lora = activate
