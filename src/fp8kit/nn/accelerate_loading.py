"""accelerate's `load_checkpoint_in_model` with a `device_map`, on frozen layers.

It passes `load_state_dict` by and sets one tensor at a time. It would cast codes and scales to its
`dtype`, and has no place for a recipe. It has no hook, so the two functions that it hands tensors
to are wrapped. Other modules' tensors go through them untouched.
"""

from __future__ import annotations

from functools import cache, wraps
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module


@cache
def route_entries_to_frozen_modules() -> None:
    from accelerate.utils import modeling

    set_tensor, offload = modeling.set_module_tensor_to_device, modeling.offload_weight
    # To offload a tensor, it first empties the module's, and shows the value only in the next call.
    emptied: dict[str, tuple[Any, torch.dtype]] = {}

    @wraps(set_tensor)
    def set_entry(
        module: Module,
        tensor_name: str,
        device: Any,
        value: Tensor | None = None,
        dtype: torch.dtype | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        path, _, key = tensor_name.rpartition(".")
        layer: Any = attrgetter(path)(module) if path else module
        if hasattr(layer, "_accept_entry") and (name := layer._weight_behind(key)):
            if value is not None:
                layer._accept_entry(tensor_name, value, dtype)
            elif dtype is not None:
                emptied[tensor_name] = layer, dtype
            if key == name:  # the recipe, which is no parameter
                return
            dtype = None
        set_tensor(module, tensor_name, device, value, dtype, *args, **kwargs)

    @wraps(offload)
    def offload_entry(weight: Tensor, weight_name: str, *args: Any, **kwargs: Any) -> Any:
        if weight_name in emptied:
            layer, dtype = emptied.pop(weight_name)
            layer._accept_entry(weight_name, weight, dtype)
        return offload(weight, weight_name, *args, **kwargs)

    modeling.set_module_tensor_to_device, modeling.offload_weight = set_entry, offload_entry
