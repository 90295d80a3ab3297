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

from fp8kit.blocks import Block
from fp8kit.checks import FLOAT_DTYPES, check_dtype
from fp8kit.nn.frozen_state import adapt_state, keys_of
from fp8kit.nn.layer_state import is_inside_save_pretrained, refuse_save_pretrained
from fp8kit.nn.peft_parameters import is_search_by_peft, route_adapters_to_frozen_modules
from fp8kit.nn.read_only import Project, ReadOnlyWeight, refuse_write
from fp8kit.recipes import Recipe
from fp8kit.tensor import QTensor

_INTEGER_OF_SIZE = {1: torch.uint8, 4: torch.int32}


def stored_weight(data: Tensor, scale: Tensor, block: Block) -> QTensor:
    """accelerate offloads parameters and may leave buffers, and the two must share a device."""
    return QTensor(data, scale.to("meta") if data.is_meta else scale, block)


class FrozenModule(Module):
    """Each of `weight_names` is stored as plain tensors under `keys_of(name)`.

    Codes are [..., N, K], and a static input scale has one number for each matrix. The name itself
    is left for a read-only view in `compute_dtype`.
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
        # PEFT assigns a layer its own weight when it unloads an adapter.
        elif getattr(value, "codes", None) is not getattr(self, keys_of(name).data):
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
        if torch.compiler.is_compiling():
            # Dynamo cannot make the subclass; it drops these values again if nothing reads them.
            return self.dequantized(name)
        codes = getattr(self, keys_of(name).data)
        shape = codes.mT.shape if self.is_transposed else codes.shape
        read = partial(self.dequantized, name)
        return ReadOnlyWeight.create(read, project, codes, shape, self.compute_dtype)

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

    def _save_to_state_dict(self, *args: Any, **kwargs: Any) -> None:
        if is_inside_save_pretrained():
            refuse_save_pretrained()
        super()._save_to_state_dict(*args, **kwargs)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for name in self.weight_names:
            if prefix + name in state_dict:
                self._adapt_float_weight(state_dict, prefix, name)
            is_static = self.input_scale_of(name) is not None
            keys = keys_of(name, prefix)
            adapt_state(state_dict, keys, self.qweight_of(name), self.recipe_of(name), is_static)
        for name in self.weight_names:  # only now, so that a refusal changes nothing
            key = keys_of(name).input_scale
            if self.input_scale_of(name) is None and prefix + key in state_dict:
                weight = self.qweight_of(name)
                setattr(self, key, weight.scale.new_empty(weight.shape[:-2]))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _adapt_float_weight(self, state: dict[str, Any], prefix: str, name: str) -> None:
        keys = keys_of(name, prefix)
        raise ValueError(
            f"{prefix}{name} cannot be loaded into an FP8 layer, which needs {keys.data} and "
            f"{keys.scale}. Load float weights before converting the model."
        )
