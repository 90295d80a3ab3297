"""What all modules with frozen FP8 weights share: how those are stored, moved, read and loaded."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from inspect import ismethod
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fp8kit.backends.arguments import as_integers
from fp8kit.blocks import Block, scale_shape
from fp8kit.checks import FLOAT_DTYPES, check_dtype
from fp8kit.encoding import plain_scale
from fp8kit.nn.frozen.read_only import Project, ReadOnlyWeight, TracedWeight, refuse_write
from fp8kit.nn.frozen.regrouping import fit_to_card, mx_recipe
from fp8kit.nn.frozen.state import Record, adapt_state, is_record, keys_of, stored_weight
from fp8kit.recipes import Recipe
from fp8kit.tensor import QTensor, with_scale_dtype

# Called when a frozen module is made, unpickled or asked for its state, so that code which would
# mishandle one can be prepared in time.
USE_HOOKS: list[Callable[[], object]] = []


class FrozenModule(Module):
    """Each of `weight_names` is stored as plain tensors under `keys_of(name)`.

    Codes are [..., N, K], and a static input scale has one number for each matrix. The name itself
    is left for a read-only view in `compute_dtype`, and in a state dict for the weight's `Record`.
    """

    weight_names: tuple[str, ...] = ()
    was_transposed = False  # the float weights were [..., K, N], and still read so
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
        return values.mT.contiguous() if self.was_transposed else values

    def record_of(self, name: str) -> Record:
        is_static = self.input_scale_of(name) is not None
        return Record(self.recipe_of(name), self._block_of(name), is_static)

    def set_recipe(self, name: str, record: Record) -> None:
        raise NotImplementedError

    def set_format(self, name: str, dtype: torch.dtype) -> None:
        codes = getattr(self, keys_of(name).data)
        if codes.dtype != dtype:
            codes.data = codes.data.view(dtype)

    def fit_to_card(self) -> None:
        """Regroup MXFP8 weights if their card cannot multiply them. Making, moving and loading a
        module do so; a loader that puts its tensors in place must call this."""
        for name in self.weight_names:
            if not (recipe := self.recipe_of(name)).microscaling:
                continue
            weight, keys = self.qweight_of(name), keys_of(name)
            if fitted := fit_to_card(weight, recipe, weight.device):
                weight, recipe = fitted
                setattr(self, keys.data, Parameter(weight.data, requires_grad=False))
                setattr(self, keys.scale, weight.scale)
                self.set_recipe(name, Record.of_mx(recipe))

    def expect_mx(self, name: str, is_regrouped: bool) -> None:
        """Make room for an MXFP8 weight in the form that the card which saved it gave it."""
        record = Record.of_mx(mx_recipe(self.recipe_of(name), is_regrouped))
        self._make_room(name, record, getattr(self, keys_of(name).data).dtype)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.weight_names:
            super().__setattr__(name, value)
        elif is_record(value):  # `torch.func.functional_call` sets every entry of a state dict
            if Record.from_tensor(name, value) != self.record_of(name):
                raise ValueError(f"{name} was saved with another recipe. Use load_state_dict.")
        # Its own weight changes nothing. It is assigned that when an adapter is unloaded.
        elif getattr(value, "source", None) != (self, name):
            refuse_write()

    def __delattr__(self, name: str) -> None:
        if name in self.weight_names:
            refuse_write()
        super().__delattr__(name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _call_use_hooks()

    def _block_of(self, name: str) -> Block:
        return self.recipe_of(name).weight_block

    def _register_frozen(
        self, name: str, data: Tensor, scale: Tensor, input_scale: Tensor | None
    ) -> None:
        keys, recipe = keys_of(name), self.recipe_of(name)
        if recipe.microscaling and input_scale is not None:
            raise ValueError(f"{keys.input_scale} must be None: microscaling has no static scales.")
        weight = QTensor(data, scale, self._block_of(name))
        scale = with_scale_dtype(weight, recipe.scale_dtype, keys.scale).scale
        self.register_parameter(keys.data, Parameter(data, requires_grad=False))
        self.register_buffer(keys.scale, plain_scale(scale))
        self.register_buffer(keys.input_scale, input_scale)
        _call_use_hooks()

    def _read_only(self, name: str, project: Project | None = None) -> Tensor:
        if torch.compiler.is_compiling():  # these values are dropped again if nothing reads them
            traced: Tensor = TracedWeight(self.dequantized(name))
            return traced
        codes = getattr(self, keys_of(name).data)
        shape = codes.mT.shape if self.was_transposed else codes.shape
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
            bits = as_integers(tensor.detach())
            result = fn(bits)
            if result.dtype != bits.dtype:  # `.type()` converts integers too
                result = bits.to(result.device)
            return result.view(tensor.dtype)

        super()._apply(apply, recurse)
        self.compute_dtype = compute_dtype
        if protected[1].device != getattr(self, keys_of(self.weight_names[0]).scale).device:
            self.fit_to_card()
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        _call_use_hooks()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self.weight_names:  # last, so that it falls into the shard of its codes
            destination[prefix + name] = self.record_of(name).to_tensor()

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        records = {}
        for name in self.weight_names:
            if prefix + name in state_dict and not is_record(state_dict[prefix + name]):
                self._adapt_float_weight(state_dict, prefix, name)
            current = self.qweight_of(name)
            if record := adapt_state(state_dict, prefix, name, current, self.record_of(name)):
                records[name] = record
                # A wrapper around `forward` then brings the codes from elsewhere for each call.
                if current.data.is_meta and not ismethod(self.forward):
                    raise ValueError(
                        f"{prefix}{name} is offloaded, so only its scales would be loaded. Load "
                        "the state dict before dispatching the model."
                    )
        for name, record in records.items():  # only now, so that a refusal changes nothing
            self._make_room(name, record, state_dict[keys_of(name, prefix).data].dtype)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def _make_room(self, name: str, record: Record, dtype: torch.dtype) -> None:
        """Become the layer that was saved. Tensors that fit stay, since a graph may hold them."""
        keys = keys_of(name)
        codes, scale = getattr(self, keys.data), getattr(self, keys.scale)
        shape = scale_shape(record.scale_block, codes.shape)
        scale_dtype = plain_scale(scale.new_empty(0, dtype=record.recipe.scale_dtype)).dtype
        if (scale.shape, scale.dtype) != (shape, scale_dtype):
            setattr(self, keys.scale, scale.new_empty(shape, dtype=scale_dtype))
        if not record.has_input_scale:
            setattr(self, keys.input_scale, None)
        elif self.input_scale_of(name) is None:
            setattr(self, keys.input_scale, scale.new_empty(codes.shape[:-2], dtype=torch.float32))
        self.set_format(name, dtype)
        self.set_recipe(name, record)

    def _adapt_float_weight(self, state: dict[str, Any], prefix: str, name: str) -> None:
        keys = keys_of(name, prefix)
        raise ValueError(
            f"{prefix}{name} cannot be loaded into an FP8 layer, which needs {keys.data} and "
            f"{keys.scale}. Load float weights before converting the model."
        )


def fit_to_cards(model: Module) -> None:
    for module in model.modules():
        if isinstance(module, FrozenModule):
            module.fit_to_card()


def _call_use_hooks() -> None:
    for hook in USE_HOOKS:
        hook()
