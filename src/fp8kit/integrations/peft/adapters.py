"""Finding PEFT's adapters in a model, without importing PEFT."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch.nn import Module

from fp8kit.blocks import Block, scale_shape
from fp8kit.nn.frozen.state import Record, is_record, keys_of
from fp8kit.nn.peft_parameters import route_adapters_to_frozen_modules
from fp8kit.recipes import RECIPES
from fp8kit.tensor import QTensor


def is_wrapper(module: Module) -> bool:
    """PEFT's layer around a `base_layer`."""
    return _is_peft(module, "BaseTunerLayer")


def is_trained_copy(module: Module) -> bool:
    """PEFT's layer around one of `modules_to_save`."""
    return _is_peft(module, "ModulesToSaveWrapper")


def adapted_layers(model: Module) -> set[Module]:
    wrappers: Iterable[Any] = filter(is_wrapper, model.modules())
    return {wrapper.get_base_layer() for wrapper in wrappers}


def adapter_parts(model: Module) -> set[Module]:
    """The modules that PEFT added to be trained: adapters, and the copies in `modules_to_save`."""
    return {
        part
        for module in model.modules()
        if is_wrapper(module) or _is_peft(module, "AuxiliaryTrainingWrapper")
        for name, child in module.named_children()
        if name != "base_layer"
        for part in child.modules()
    }


def prepare_for_frozen_base(model: Module) -> None:
    """For adapters that were added while the model was a float one."""
    if any(is_wrapper(module) for module in model.modules()):
        route_adapters_to_frozen_modules()
    for part in adapter_parts(model):
        hooks = [getattr(each, "hook", None) for each in part._load_state_dict_pre_hooks.values()]
        if "weight" in part._parameters and _dequantize_entry not in hooks:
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
            weight = QTensor(state.pop(keys.data), state.pop(keys.scale), block)
            state[prefix + "weight"] = weight.dequantize()
            return
    # PEFT loads with strict=False, which would pass over the entry and leave the adapter as it is.
    raise ValueError(
        f"{keys.scale} must be scaled as in one of {', '.join(RECIPES)} to be loaded into a float "
        f"adapter; got shape {tuple(state[keys.scale].shape)} for codes of "
        f"{tuple(state[keys.data].shape)}. Dequantise it into {prefix}weight first."
    )


def _is_peft(module: Module, class_name: str) -> bool:
    return any(
        kind.__name__ == class_name and kind.__module__.startswith("peft.")
        for kind in type(module).__mro__
    )
