"""Frozen experts: each of their two weights is one QTensor of [E, N, K]."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from fp8kit.activations import Activation
from fp8kit.blocks import Block
from fp8kit.checks import OUTPUT_DTYPES, check_tensor
from fp8kit.encoding import plain_scale
from fp8kit.formats import dtype_name
from fp8kit.models.layer_swap import change_class, combined_class
from fp8kit.models.stack_layout import StackLayout
from fp8kit.nn.frozen.module import FrozenModule
from fp8kit.nn.frozen.state import Record, check_stored_shape, keys_of, stored_weight
from fp8kit.nn.moe.arguments import Amendment, Projection
from fp8kit.nn.moe.layer import run_experts
from fp8kit.recipes import Recipe
from fp8kit.runtime import replayed
from fp8kit.tensor import QTensor

# From rows that are sorted by expert, and each row's expert, a term to add to their product.
AddedProduct = Callable[[Tensor, Tensor], Tensor]
_Fields = tuple[Any, Any, Tensor | None, Tensor | None, Recipe]  # as `_projection` takes them
_FROZEN_ATTRIBUTES = (
    *("weight_names", "recipes", "compute_dtype", "was_transposed"),
    *("stack_blocks", "fp8_steps", "fp8_keys", "added_products"),
)


class Steps(NamedTuple):
    """What a float module does around its two products, found once, when it is frozen."""

    is_transposed: bool
    bias_names: tuple[str | None, str | None]
    activation: Activation | None  # None if only the module's own code computes it
    has_norm: bool


class _Blocks(NamedTuple):
    """The stacks'. A replay takes a record for one setting, but searches a plain tuple."""

    up: Block
    down: Block


class FrozenExperts(FrozenModule):
    """A library's subclass adds `forward`, and goes before the class of its float experts.

    A weight's recipe says how each gate, up or down matrix is scaled on its own. The block of its
    stack may be finer: see `StackLayout`.
    """

    recipes: dict[str, Recipe]
    stack_blocks: _Blocks
    fp8_steps: Steps
    fp8_keys: dict[str, tuple[str, str, str, str | None]]  # each weight's own, and its bias's
    added_products: dict[str, Sequence[AddedProduct]]
    float_class: type

    @classmethod
    def take_over(
        cls,
        experts: Any,
        qweights: Mapping[str, QTensor],
        recipes: dict[str, Recipe],
        input_scales: Mapping[str, Tensor],
    ) -> FrozenExperts:
        """Replace the float weights that `recipes` names. Contiguous tensors are not copied."""
        (up, down), steps = recipes, cls._steps_of(experts)
        compute_dtype = getattr(experts, down).dtype
        for name in recipes:
            delattr(experts, name)
        classes: tuple[type, type] = cls, type(experts)
        change_class(experts, combined_class(*classes, "Frozen"))
        frozen: FrozenExperts = experts
        frozen.weight_names, frozen.recipes = tuple(recipes), recipes
        frozen.stack_blocks = _Blocks(qweights[up].block, qweights[down].block)
        frozen.fp8_steps, frozen.was_transposed = steps, steps.is_transposed
        frozen.fp8_keys = {
            name: (*keys_of(name), bias)
            for name, bias in zip(recipes, steps.bias_names, strict=True)
        }
        frozen.compute_dtype, frozen.added_products = compute_dtype, {}
        for name in recipes:
            weight, scale = qweights[name].unshuffle(), input_scales.get(name)
            frozen._register_frozen(
                name,
                weight.data.detach().contiguous(),
                weight.scale.detach().contiguous(),
                None if scale is None else scale.detach().contiguous(),
            )
        frozen.fit_to_card()
        return frozen

    def thaw(self, weights: Mapping[str, Tensor]) -> Module:
        """Undo `take_over`, with these float weights."""
        for name in self.weight_names:
            for key in keys_of(name):
                delattr(self, key)
        for name in _FROZEN_ATTRIBUTES:
            delattr(self, name)
        change_class(self, self.float_class)
        for name, weight in weights.items():
            self.register_parameter(name, Parameter(weight, requires_grad=False))
        return self

    def mix(
        self, x: Tensor, ids: Tensor, weights: Tensor | None, weigh_input: bool = False
    ) -> Tensor:
        """`fused_moe` with these weights."""
        (up, down), steps, blocks = self.weight_names, self.fp8_steps, self.stack_blocks
        first, second, activation = self._fields(up), self._fields(down), steps.activation
        if activation and not (torch.is_grad_enabled() or self.added_products or steps.has_norm):
            return _infer(x, ids, weights, activation, weigh_input, blocks, *first, *second)
        projections = (
            _projection(blocks.up, *first, self._amendment(up, False)),
            _projection(blocks.down, *second, self._amendment(down, steps.has_norm)),
        )
        return run_experts(
            x, *projections, ids, weights, activation or self._activate, None, weigh_input
        )

    @contextmanager
    def adding(self, name: str, products: Sequence[AddedProduct]) -> Iterator[None]:
        """For adapters, whose change to a weight cannot be added to its codes."""
        self.added_products[name] = products
        try:
            yield
        finally:
            del self.added_products[name]

    def recipe_of(self, name: str) -> Recipe:
        return self.recipes[name]

    def set_recipe(self, name: str, record: Record) -> None:
        self.recipes[name] = record.recipe
        blocks = dict(zip(self.weight_names, self.stack_blocks, strict=True))
        self.stack_blocks = _Blocks(*(blocks | {name: record.scale_block}).values())

    def stored_layout(self, name: str) -> StackLayout:
        """A checkpoint with stacked experts may have scaled gate and up as one matrix."""
        stack, layout = self.qweight_of(name), self._layout(name)
        if layout.stack_block(stack.shape) == stack.block:
            return layout
        return StackLayout("tensor" if stack.block == "outer" else stack.block)

    def extra_repr(self) -> str:
        lines = [
            f"{name}: format={dtype_name(self.qweight_of(name).dtype)}, "
            f"weight_block={recipe.weight_block!r}, input_block={recipe.input_block!r}"
            for name, recipe in self.recipes.items()
        ]
        return "\n".join([*lines, f"activation: {self.fp8_steps.activation or 'its own'}"])

    def _fields(self, name: str) -> _Fields:
        # Module finds its tensors only after Python has searched in vain, which is slow.
        (data, scale, input_scale, bias), recipe = self.fp8_keys[name], self.recipes[name]
        parameters, buffers = self._parameters, self._buffers
        try:
            biases = None if bias is None else parameters[bias]
            return parameters[data], buffers[scale], buffers[input_scale], biases, recipe
        except KeyError:  # a wrapper has made attributes of them
            held = getattr(self, data), getattr(self, scale), getattr(self, input_scale)
            return *held, None if bias is None else getattr(self, bias), recipe

    def _amendment(self, name: str, has_norm: bool) -> Amendment | None:
        is_amended = has_norm or self.added_products.get(name)
        return partial(self._amend, name, has_norm) if is_amended else None

    def _amend(
        self, name: str, has_norm: bool, rows: Tensor, result: Tensor, ids: Tensor
    ) -> Tensor:
        for product in self.added_products.get(name, ()):
            result = result + product(rows, ids)
        return self._normalize(result, ids) if has_norm else result

    @staticmethod
    def _steps_of(experts: Module) -> Steps:
        raise NotImplementedError

    def _activate(self, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def _normalize(self, rows: Tensor, ids: Tensor) -> Tensor:
        """What follows the second product, for rows that are sorted by expert."""
        raise NotImplementedError

    def _layout(self, name: str) -> StackLayout:
        """The one in which this weight would be quantised."""
        raise NotImplementedError

    def _block_of(self, name: str) -> Block:
        return self.stack_blocks[self.weight_names.index(name)]

    def _adapt_float_weight(self, state: dict[str, Any], prefix: str, name: str) -> None:
        """A state dict may have FP8 layers beside float experts, which are quantised here."""
        key, keys, current = prefix + name, keys_of(name, prefix), self.qweight_of(name)
        if keys.data in state or keys.scale in state:
            raise ValueError(f"The state dict must have {key} or its FP8 form; it has both.")
        check_tensor(key, state[key], OUTPUT_DTYPES)
        check_stored_shape(key, state[key], self._read_only(name).shape)
        weights = state.pop(key).mT if self.was_transposed else state.pop(key)
        device = weights.device if current.data.is_meta else current.device
        pow2 = self.recipes[name].pow2
        stack = self.stored_layout(name).quantize(weights, current.dtype, pow2, device)
        scale = stack.scale.to(current.scale.dtype)
        state[keys.data], state[keys.scale] = stack.data, plain_scale(scale)
        # Float experts have no static scale to load, even into a layer that was calibrated.
        record = self.record_of(name)._replace(has_input_scale=keys.input_scale in state)
        state[key] = record.to_tensor()


def _projection(
    block: Block,
    codes: Tensor,
    scale: Tensor,
    input_scale: Tensor | None,
    bias: Tensor | None,
    recipe: Recipe,
    amend: Amendment | None = None,
) -> Projection:
    return Projection(stored_weight(codes, scale, block), bias, recipe, None, input_scale, amend)


@replayed
def _infer(
    x: Tensor,
    ids: Tensor,
    weights: Tensor | None,
    activation: Activation,
    weigh_input: bool,
    blocks: _Blocks,
    *fields: Any,
) -> Tensor:
    """Without gradients the whole call is one replay, which makes no QTensor."""
    up, down = _projection(blocks.up, *fields[:5]), _projection(blocks.down, *fields[5:])
    return run_experts(x, up, down, ids, weights, activation, None, weigh_input)
