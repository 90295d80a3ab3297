"""What all modules with frozen FP8 weights share: how those are stored, moved, read and loaded."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fp8kit.blocks import Block, scale_shape
from fp8kit.checks import FLOAT_DTYPES, check_dtype, check_tensor
from fp8kit.formats import FP8_DTYPES
from fp8kit.nn.accelerate_loading import route_entries_to_frozen_modules
from fp8kit.nn.frozen.read_only import Project, ReadOnlyWeight, TracedWeight, refuse_write
from fp8kit.nn.frozen.state import (
    Record,
    adapt_state,
    check_stored_shape,
    checked_scale,
    is_record,
    keys_of,
)
from fp8kit.nn.peft_parameters import is_search_by_peft, route_adapters_to_frozen_modules
from fp8kit.recipes import Recipe
from fp8kit.tensor import QTensor

_INTEGER_OF_SIZE = {1: torch.uint8, 4: torch.int32}


def stored_weight(data: Tensor, scale: Tensor, block: Block) -> QTensor:
    """accelerate offloads parameters and may leave buffers, and the two must share a device."""
    return QTensor(data, scale.to("meta") if data.is_meta else scale, block)


class FrozenModule(Module):
    """Each of `weight_names` is stored as plain tensors under `keys_of(name)`.

    Codes are [..., N, K], and a static input scale has one number for each matrix. The name itself
    is left for a read-only view in `compute_dtype`, and in a state dict for the weight's `Record`.
    """

    weight_names: tuple[str, ...] = ()
    is_transposed = False  # the float weights were [..., K, N], and still read so
    compute_dtype: torch.dtype

    def qweight_of(self, name: str) -> QTensor:
        keys = keys_of(name)
        return stored_weight(
            getattr(self, keys.data), getattr(self, keys.scale), self._block_of(name)
        )

    def recipe_of(self, name: str) -> Recipe:
        raise NotImplementedError

    def input_scale_of(self, name: str) -> Tensor | None:
        scale: Tensor | None = getattr(self, keys_of(name).input_scale)
        return scale

    def dequantized(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        values = self.qweight_of(name).dequantize(dtype or self.compute_dtype).detach()
        return values.mT.contiguous() if self.is_transposed else values

    def with_adapters(self, wrapper: Any, adapters: list[str]) -> AbstractContextManager[object]:
        """Add the products of these adapters of PEFT's `ParamWrapper` to those of its weight."""
        raise NotImplementedError

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Any]]:
        registered = super().named_parameters(prefix, recurse, remove_duplicate)
        if recurse or torch.compiler.is_compiling() or not is_search_by_peft(sys._getframe(1)):
            return registered
        route_adapters_to_frozen_modules()
        return chain(registered, [(name, getattr(self, name)) for name in self.weight_names])

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.weight_names:
            super().__setattr__(name, value)
        elif is_record(value):  # `torch.func.functional_call` sets every entry of a state dict
            if Record.from_tensor(name, value) != self._record_of(name):
                raise ValueError(f"{name} was saved with another recipe. Use load_state_dict.")
        # PEFT assigns a layer its own weight when it unloads an adapter.
        elif getattr(value, "source", None) != (self, name):
            refuse_write()

    def __delattr__(self, name: str) -> None:
        if name in self.weight_names:
            refuse_write()
        super().__delattr__(name)

    def _block_of(self, name: str) -> Block:
        return self.recipe_of(name).weight_block

    def _register_frozen(
        self, name: str, data: Tensor, scale: Tensor, input_scale: Tensor | None
    ) -> None:
        keys = keys_of(name)
        self.register_parameter(keys.data, Parameter(data, requires_grad=False))
        self.register_buffer(keys.scale, scale)
        self.register_buffer(keys.input_scale, input_scale)

    def _read_only(self, name: str, project: Project | None = None) -> Tensor:
        if torch.compiler.is_compiling():  # these values are dropped again if nothing reads them
            traced: Tensor = TracedWeight(self.dequantized(name))
            return traced
        codes = getattr(self, keys_of(name).data)
        shape = codes.mT.shape if self.is_transposed else codes.shape
        read = partial(self.dequantized, name)
        return ReadOnlyWeight.create(
            read, project, (self, name), shape, self.compute_dtype, codes.device
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> FrozenModule:
        """Let `.to()`, `.half()` and the like move codes and scales, but never convert them."""
        protected = [getattr(self, key) for name in self.weight_names for key in keys_of(name)]
        compute_dtype = fn(protected[1].new_empty(0, dtype=self.compute_dtype)).dtype
        check_dtype("The dtype of an FP8 layer", compute_dtype, FLOAT_DTYPES)

        def apply(tensor: Tensor) -> Tensor:
            if not any(tensor is each for each in protected):
                return fn(tensor)
            bits = tensor.detach().view(_INTEGER_OF_SIZE[tensor.element_size()])
            result = fn(bits)
            if result.dtype != bits.dtype:  # `.type()` converts integers too
                result = bits.to(result.device)
            return result.view(tensor.dtype)

        super()._apply(apply, recurse)
        self.compute_dtype = compute_dtype
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        if "accelerate" in sys.modules:  # its loader asks for the state dict before it sets any
            route_entries_to_frozen_modules()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self.weight_names:  # last, so that it falls into the shard of its codes
            destination[prefix + name] = self._record_of(name).to_tensor()

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        records = {}
        for name in self.weight_names:
            if prefix + name in state_dict and not is_record(state_dict[prefix + name]):
                self._adapt_float_weight(state_dict, prefix, name)
            current = self.qweight_of(name)
            if record := adapt_state(state_dict, prefix, name, current, self._record_of(name)):
                records[name] = record
                if current.data.is_meta and hasattr(self, "_hf_hook"):
                    raise ValueError(
                        f"{prefix}{name} is offloaded, so only its scales would be loaded. Load "
                        "the state dict before dispatching the model."
                    )
        for name, record in records.items():  # only now, so that a refusal changes nothing
            self._make_room(name, record, state_dict[keys_of(name, prefix).data].dtype)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _record_of(self, name: str) -> Record:
        is_static = self.input_scale_of(name) is not None
        return Record(self.recipe_of(name), self._block_of(name), is_static)

    def _set_recipe(self, name: str, record: Record) -> None:
        raise NotImplementedError

    def _set_format(self, name: str, dtype: torch.dtype) -> None:
        codes = getattr(self, keys_of(name).data)
        if codes.dtype != dtype:
            codes.data = codes.data.view(dtype)

    def _make_room(self, name: str, record: Record, dtype: torch.dtype) -> None:
        """Become the layer that was saved. Tensors that fit stay, since a graph may hold them."""
        keys, weight = keys_of(name), self.qweight_of(name)
        shape = scale_shape(record.scale_block, weight.shape)
        scale = getattr(self, keys.scale)
        if scale.shape != shape:
            setattr(self, keys.scale, scale.new_empty(shape))
        if not record.has_input_scale:
            setattr(self, keys.input_scale, None)
        elif self.input_scale_of(name) is None:
            setattr(self, keys.input_scale, scale.new_empty(weight.shape[:-2]))
        self._set_format(name, dtype)
        self._set_recipe(name, record)

    def _weight_behind(self, key: str) -> str | None:
        return next((name for name in self.weight_names if key in (name, *keys_of(name))), None)

    def _accept_entry(self, key: str, value: Tensor, dtype: torch.dtype | None = None) -> None:
        """For loaders that set one tensor at a time, and cast the model to `dtype` as they go."""
        own_key = key.rpartition(".")[2]
        name = self._weight_behind(own_key)
        assert name is not None
        if own_key == name:
            self._accept_record(key, name, value)
        elif own_key == keys_of(name).data:
            check_tensor(key, value, FP8_DTYPES)
            check_stored_shape(key, value, getattr(self, own_key).shape)
            self._set_format(name, value.dtype)  # its scales may be in another file
            if dtype in FLOAT_DTYPES:
                self.compute_dtype = dtype
        else:
            checked_scale(key, value, getattr(self, own_key).shape)

    def _accept_record(self, key: str, name: str, value: Tensor) -> None:
        if not is_record(value):
            raise ValueError(f"{key} is a float weight. Load it before converting the model.")
        record, shape = Record.from_tensor(key, value), getattr(self, keys_of(name).data).shape
        fits = scale_shape(record.scale_block, shape) == scale_shape(self._block_of(name), shape)
        if not fits or record.has_input_scale != self._record_of(name).has_input_scale:
            raise ValueError(
                f"{key} was saved with {record.recipe} and "
                f"{'a' if record.has_input_scale else 'no'} static input scale, so this layer has "
                "other scales. Call model.load_state_dict(state, assign=True), and dispatch the "
                "model afterwards."
            )
        self._set_recipe(name, record)

    def _adapt_float_weight(self, state: dict[str, Any], prefix: str, name: str) -> None:
        keys = keys_of(name, prefix)
        raise ValueError(
            f"{prefix}{name} cannot be loaded into an FP8 layer, which needs {keys.data} and "
            f"{keys.scale}. Load float weights before converting the model."
        )
