"""PEFT's record: its adapters and trained copies, and their state where the base is frozen."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.nn import Module

from fp8kit.blocks import Block, scale_shape
from fp8kit.integrations.model_guards import first_frozen
from fp8kit.integrations.patching import wrap
from fp8kit.integrations.peft import target_parameters
from fp8kit.models.dequantize import dequantize_model
from fp8kit.models.layer_kinds import is_transposed_linear
from fp8kit.models.libraries import Library, is_instance
from fp8kit.nn.frozen.state import Record, is_record, keys_of, stored_weight
from fp8kit.recipes import RECIPES

IMPORTED_WITH = "peft.peft_model.PeftModel"


def patch() -> None:
    from peft import peft_model
    from peft.utils import ModulesToSaveWrapper

    target_parameters.patch()
    wrap(ModulesToSaveWrapper, "update", _make_trained_copy)
    wrap(peft_model, "set_peft_model_state_dict", _load_adapter)


def is_wrapper(module: Module) -> bool:
    """PEFT's layer around a `base_layer`."""
    return is_instance(module, "peft.BaseTunerLayer")


def _adapter_parts(model: Module) -> set[Module]:
    """The modules that PEFT added to be trained: adapters, and the copies in `modules_to_save`."""
    return {
        part
        for module in model.modules()
        if is_wrapper(module) or is_instance(module, "peft.AuxiliaryTrainingWrapper")
        for name, child in module.named_children()
        if name != "base_layer"
        for part in child.modules()
    }


def _tell_orientation(_old: Module, new: Module, parents: list[tuple[Module, str]]) -> None:
    """PEFT notes once which way round the weight lies, and DoRA and merging go by that."""
    part: Any
    for wrapper in (parent for parent, name in parents if name == "base_layer"):
        for part in wrapper.modules():
            if hasattr(part, "fan_in_fan_out"):
                part.fan_in_fan_out = is_transposed_linear(new)


def _make_trained_copy(
    update: Callable[..., None], wrapper: Any, adapter_name: str, *args: Any, **kwargs: Any
) -> None:
    """For `modules_to_save`. A copy that stayed frozen would learn only its bias."""

    def copy_and_dequantize() -> None:
        update(wrapper, adapter_name, *args, **kwargs)
        copy = wrapper.modules_to_save[adapter_name]
        if first_frozen(copy) is not None:
            is_trained = any(each.requires_grad for each in copy.parameters())
            dequantize_model(copy).requires_grad_(is_trained)

    target_parameters.with_weights_hidden(copy_and_dequantize)


def _load_adapter(
    set_state: Callable[..., Any],
    model: Module,
    state: dict[str, Any],
    adapter_name: str = "default",
    **options: Any,
) -> Any:
    """A stored adapter may hold a frozen copy. Its codes never trained, so they are the base's."""
    state = dict(state)
    wrapper: Any
    for path, wrapper in model.named_modules():
        is_copy = is_instance(wrapper, "peft.ModulesToSaveWrapper")
        if is_copy and adapter_name in wrapper.modules_to_save:
            for key, weight in wrapper.modules_to_save[adapter_name].state_dict().items():
                prefix, dot, name = f"{path}.{key}".rpartition(".")
                frozen = keys_of(name, prefix + dot)
                if frozen.data in state:
                    state[f"{path}.{key}"] = weight
                    for each in frozen:
                        state.pop(each, None)
    return set_state(model, state, adapter_name, **options)


def _guard(model: Module) -> None:
    for part in _adapter_parts(model) if first_frozen(model) is not None else ():
        has_weight = "weight" in dict(part.named_parameters(recurse=False))
        if has_weight and "fp8_loads_frozen" not in vars(part):
            vars(part)["fp8_loads_frozen"] = True
            part.register_load_state_dict_pre_hook(_dequantize_entry)


def _dequantize_entry(_: Module, state: dict[str, Any], prefix: str, *_rest: Any) -> None:
    """An adapter may be frozen in a state dict, which may not say the recipe: try the named."""
    keys = keys_of("weight", prefix)
    if keys.data not in state or keys.scale not in state:
        return
    blocks: list[Block] = [recipe.weight_block for recipe in RECIPES.values()]
    if is_record(record := state.get(prefix + "weight")):
        blocks = [Record.from_tensor(prefix + "weight", record).scale_block]
    for block in blocks:
        if state[keys.scale].shape == scale_shape(block, state[keys.data].shape):
            weight = stored_weight(state.pop(keys.data), state.pop(keys.scale), block)
            state[prefix + "weight"] = weight.dequantize()
            return
    # PEFT loads with strict=False, which would pass over the entry and leave the adapter as it is.
    raise ValueError(
        f"{keys.scale} must be scaled as in one of {', '.join(RECIPES)} to be loaded into a float "
        f"adapter; got shape {tuple(state[keys.scale].shape)} for codes of "
        f"{tuple(state[keys.data].shape)}. Dequantise it into {prefix}weight first."
    )


LIBRARY = Library(
    is_adapter=is_wrapper,
    adapter_parts=_adapter_parts,
    after_replacing=_tell_orientation,
    guard=_guard,
)
