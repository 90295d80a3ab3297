"""accelerate: its hooks on layers that are converted, and its loader on frozen ones.

With a `device_map`, `load_checkpoint_in_model` passes `load_state_dict` by and sets one tensor at a
time. It would cast codes and scales to its `dtype`, and has no place for a recipe. So the two
functions that it hands tensors to are wrapped. Other modules' tensors go through them untouched.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, nullcontext
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from fp8kit.blocks import scale_shape
from fp8kit.checkpoints.file_names import INDEX_SUFFIX, PICKLE, SAFETENSORS
from fp8kit.checkpoints.folder import INDEX_LIMIT, list_file
from fp8kit.checkpoints.text import read_json
from fp8kit.checks import FLOAT_DTYPES, check_tensor
from fp8kit.formats import FP8_DTYPES
from fp8kit.integrations.patching import wrap
from fp8kit.models import frozen_on_load
from fp8kit.models.libraries import Library
from fp8kit.nn.frozen.module import FrozenModule, fit_to_cards
from fp8kit.nn.frozen.state import Record, check_stored_shape, checked_scale, is_record, keys_of

IMPORTED_WITH = "accelerate.utils.modeling.load_checkpoint_in_model"

# To offload a tensor, the loader first empties the module's, and shows the value in the next call.
_emptied: dict[str, tuple[FrozenModule, str, torch.dtype]] = {}


def device_hook(module: Module) -> Any:
    return getattr(module, "_hf_hook", None)


def in_memory(module: Module) -> AbstractContextManager[Any]:
    """Inside it, a module that is offloaded holds its own tensors."""
    if device_hook(module) is None:
        return nullcontext()
    from accelerate.utils import align_module_device

    context: AbstractContextManager[Any] = align_module_device(module)
    return context


def patch() -> None:
    import accelerate
    from accelerate.utils import modeling

    for owner in (accelerate, accelerate.big_modeling):
        wrap(owner, "load_checkpoint_in_model", _load_checkpoint)
    wrap(accelerate.big_modeling, "attach_align_device_hook_on_blocks", _dispatch)
    wrap(modeling, "set_module_tensor_to_device", _set_tensor)
    wrap(modeling, "offload_weight", _offload_tensor)


def _carry_hook(old: Module, new: Module, _parents: object) -> None:
    if (hook := device_hook(old)) is not None:
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, hook)


def _rebind_hook(module: Any) -> None:
    """The hook holds on to the `forward` of the class that the module had at the time."""
    if device_hook(module) is not None:
        module._old_forward = type(module).forward.__get__(module)


def _load_checkpoint(
    original: Callable[..., None], model: Module, checkpoint: Any, *args: Any, **kwargs: Any
) -> None:
    """It passes over any key that the model lacks when it starts."""
    if frozen_on_load.is_allowed(model):
        frozen_on_load.freeze_stored(model, _stored_keys(Path(checkpoint)))
    original(model, checkpoint, *args, **kwargs)
    fit_to_cards(model)


def _dispatch(original: Callable[..., None], model: Module, *args: Any, **kwargs: Any) -> None:
    """`dispatch_model` moves one tensor at a time, which a layer does not notice."""
    original(model, *args, **kwargs)
    fit_to_cards(model)


def _stored_keys(path: Path) -> Collection[str]:
    """Of a file of weights, an index or a folder with either. accelerate names what is absent."""
    if path.is_dir():
        found = [path / PICKLE, path / SAFETENSORS, *path.glob(f"*{INDEX_SUFFIX}")]
        path = next(filter(Path.is_file, found), path)
    if path.suffix == ".json" and path.is_file():
        index = read_json(path, INDEX_LIMIT)
        return list(index.get("weight_map", index))
    return list_file(path) if path.is_file() else ()


def _set_tensor(
    original: Callable[..., None],
    module: Module,
    tensor_name: str,
    device: Any,
    value: Tensor | None = None,
    dtype: torch.dtype | None = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    path, _, own_key = tensor_name.rpartition(".")
    layer = attrgetter(path)(module) if path else module
    if isinstance(layer, FrozenModule) and (name := _weight_behind(layer, own_key)):
        if value is not None:
            _accept_entry(layer, name, tensor_name, value, dtype)
        elif dtype is not None:
            _emptied[tensor_name] = layer, name, dtype
        if own_key == name:  # the recipe, which is no parameter
            return
        dtype = None
    original(module, tensor_name, device, value, dtype, *args, **kwargs)


def _offload_tensor(
    original: Callable[..., Any], weight: Tensor, weight_name: str, *args: Any, **kwargs: Any
) -> Any:
    if weight_name in _emptied:
        layer, name, dtype = _emptied.pop(weight_name)
        _accept_entry(layer, name, weight_name, weight, dtype)
    return original(weight, weight_name, *args, **kwargs)


def _weight_behind(layer: FrozenModule, key: str) -> str | None:
    return next((name for name in layer.weight_names if key in (name, *keys_of(name))), None)


def _accept_entry(
    layer: FrozenModule, name: str, key: str, value: Tensor, dtype: torch.dtype | None
) -> None:
    own_key = key.rpartition(".")[2]
    if own_key == name:
        _accept_record(layer, name, key, value)
    elif own_key == keys_of(name).data:
        check_tensor(key, value, FP8_DTYPES)
        check_stored_shape(key, value, getattr(layer, own_key).shape)
        layer.set_format(name, value.dtype)  # its scales may be in another file
        if dtype in FLOAT_DTYPES:
            layer.compute_dtype = dtype
    elif own_key == keys_of(name).scale:
        if layer.recipe_of(name).microscaling:  # its record may come later
            layer.expect_mx(name, is_regrouped=value.dtype != torch.uint8)
        checked_scale(key, value, getattr(layer, own_key).shape, layer.recipe_of(name).scale_dtype)
    else:
        checked_scale(key, value, getattr(layer, own_key).shape)


def _accept_record(layer: FrozenModule, name: str, key: str, value: Tensor) -> None:
    if not is_record(value):
        raise ValueError(f"{key} is a float weight. Load it before converting the model.")
    record = Record.from_tensor(key, value)
    if record.recipe.microscaling and layer.recipe_of(name).microscaling:
        layer.expect_mx(name, record.recipe.is_regrouped)
    own, shape = layer.record_of(name), getattr(layer, keys_of(name).data).shape
    fits = scale_shape(record.scale_block, shape) == scale_shape(own.scale_block, shape)
    fits &= record.recipe.scale_dtype == own.recipe.scale_dtype
    if not fits or record.has_input_scale != own.has_input_scale:
        raise ValueError(
            f"{key} was saved with {record.recipe} and "
            f"{'a' if record.has_input_scale else 'no'} static input scale, so this layer has "
            "other scales. Call model.load_state_dict(state, assign=True), and dispatch the "
            "model afterwards."
        )
    layer.set_recipe(name, record)


LIBRARY = Library(
    has_device_hook=lambda module: device_hook(module) is not None,
    after_replacing=_carry_hook,
    after_changing_class=_rebind_hook,
)
