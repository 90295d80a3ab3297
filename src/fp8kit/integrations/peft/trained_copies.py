"""PEFT's `modules_to_save` on a frozen model: the copy that is trained gets float weights.

A copy that stayed frozen would learn only its bias. PEFT has no hook, so the calls that make and
load the copy are wrapped.
"""

from __future__ import annotations

from functools import cache, wraps
from typing import Any

from torch.nn import Module
from torch.nn.modules.module import register_module_module_registration_hook

from fp8kit.integrations.peft import adapters
from fp8kit.models.dequantize import dequantize_model
from fp8kit.nn.frozen.module import FrozenModule
from fp8kit.nn.frozen.state import keys_of


@cache
def thaw_trained_copies() -> None:
    """From the first one that PEFT makes, since importing it to be ready would take seconds."""

    def watch(parent: Module, name: str, _: Module | None) -> None:
        if name == "original_module" and adapters.is_trained_copy(parent):
            _wrap_update()
            _wrap_loading()

    register_module_module_registration_hook(watch)


@cache
def _wrap_update() -> None:
    from peft.utils import ModulesToSaveWrapper

    copy_module = ModulesToSaveWrapper.update

    @wraps(copy_module)
    def update(wrapper: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        copy_module(wrapper, adapter_name, *args, **kwargs)
        copy = wrapper.modules_to_save[adapter_name]
        if any(isinstance(each, FrozenModule) for each in copy.modules()):
            is_trained = any(each.requires_grad for each in copy.parameters())
            dequantize_model(copy).requires_grad_(is_trained)

    ModulesToSaveWrapper.update = update


@cache
def _wrap_loading() -> None:
    """A stored adapter may hold a frozen copy. Its codes never trained, so they are the base's."""
    from peft import peft_model

    set_state = peft_model.set_peft_model_state_dict

    @wraps(set_state)
    def load(
        model: Any, state: dict[str, Any], adapter_name: str = "default", **options: Any
    ) -> Any:
        state = dict(state)
        for path, wrapper in model.named_modules():
            if adapters.is_trained_copy(wrapper) and adapter_name in wrapper.modules_to_save:
                for key, weight in wrapper.modules_to_save[adapter_name].state_dict().items():
                    prefix, dot, name = f"{path}.{key}".rpartition(".")
                    frozen = keys_of(name, prefix + dot)
                    if frozen.data in state:
                        state[f"{path}.{key}"] = weight
                        for each in frozen:
                            state.pop(each, None)
        return set_state(model, state, adapter_name, **options)

    peft_model.set_peft_model_state_dict = load
